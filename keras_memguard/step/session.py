"""Put the guarded steps on a model for the length of one Keras call, and take them off again."""

import functools
from typing import Any

import keras

from keras_memguard import backends, strategies
from keras_memguard.core import Mode, Options, interrupts
from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.hooks import Hook
from keras_memguard.keras_internals.keras_call import KerasCall
from keras_memguard.planning.search import Experience
from keras_memguard.step.events import Listener, Unguarded
from keras_memguard.step.job import Job
from keras_memguard.step.runner import Runner


def check_job(model: Any, options: Options, mode: Mode) -> None:
    """Refuse, before any training, what cannot be guarded."""
    anatomy.check_model(model)
    backends.active()
    if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
        raise ValueError(
            "keras_memguard cannot undo a step on weights that `ModelParallel` has sharded. "
            "Use `keras.distribution.DataParallel`, or call Keras without the guard."
        )
    if mode == "train":
        strategies.BY_OPTION[options.on_oom].check(model)


class Session:
    def __init__(self, model: Any, job: Job, mode: Mode, epochs: int, listen: Listener) -> None:
        check_job(model, job.options, mode)
        self.model, self.job, self.mode, self._epochs, self._listen = model, job, mode, epochs, listen
        self.call = KerasCall(found=False)
        self._hooks: list[Hook] = []
        self._steps: dict[Mode, Hook] = {}
        self._runners: dict[Mode, Runner] = {}
        self._trainable: dict[Mode, list[bool]] = {}
        # A callback may evaluate or predict in the middle of a fit.
        modes: tuple[Mode, ...] = ("train", "test", "predict") if mode == "train" else (mode,)
        self._experience = {each: Experience() for each in modes}

    def open(self) -> None:
        self.call = KerasCall(found=not self.job.is_lone)
        self._hooks += backends.active().hooks(self.model, self._settle)
        for mode in self._experience:
            if not anatomy.has_own_steps(self.model, mode):
                # Keras calls this as each call starts, and so does a callback that has recompiled.
                name = f"make_{mode}_function"
                self._hooks.append(
                    Hook(self.model, name, functools.partial(self._make, mode, getattr(self.model, name)))
                )
                self._wrap(mode)
            elif mode == self.mode:
                self._listen(Unguarded(), mode, 0)

    def _settle(self) -> None:
        for runner in self._runners.values():
            runner.settle()

    def let_go_if_ended(self) -> None:
        """Free the steps' copies and batches. Unlike `close`, this is safe from any thread."""
        if not self.call.is_running():
            self._drop_runners()

    def _drop_runners(self) -> None:
        runners, self._runners = self._runners, {}
        for runner in runners.values():
            runner.close()

    def pause(self) -> None:
        """Take the steps off the model. They go on where they were when this is opened again."""
        for hook in [*self._steps.values(), *self._hooks]:
            hook.remove()
        self._steps, self._hooks = {}, []

    def close(self) -> None:
        self.pause()
        self._drop_runners()

    def begin_pass(self, mode: Mode) -> None:
        self.job.watch.begin_pass()
        if runner := self._runners.get(mode):
            runner.begin_pass()
        if feed := self.job.feeds.get(mode):
            feed.running = True

    def end_pass(self, mode: Mode) -> None:
        if feed := self.job.feeds.get(mode):
            feed.running = False

    def end_epoch(self) -> None:
        """Callbacks come next, and may need all the memory that they would have in a plain `fit`."""
        for runner in self._runners.values():
            runner.end_pass()

    def forget_unused(self) -> None:
        for runner in self._runners.values():
            runner.forget_unused()

    def _make(self, mode: Mode, make: Any, force: bool = False) -> Any:
        if mode in self._steps:
            self._steps.pop(mode).remove()
        result = make(force=force)
        if self.call.is_running():
            self._wrap(mode)
        else:
            self.close()
        return result

    def _wrap(self, mode: Mode) -> None:
        name = f"{mode}_function"
        if getattr(self.model, name) is not None:
            step = functools.partial(self._step, mode, anatomy.unhooked(self.model, name))
            self._steps[mode] = Hook(self.model, name, step)

    def _runner(self, mode: Mode, function: Any, args: tuple[Any, ...]) -> Runner:
        """A new one if the model has been recompiled, or a callback has changed `trainable` between passes."""
        runner, before = self._runners.get(mode), self._trainable.get(mode)
        if not (step := runner.step if runner else 0):
            self._trainable[mode] = [x.trainable for x in anatomy.layers(self.model) + self.model.variables]
        refrozen = not step and before != self._trainable[mode]
        if runner is None or refrozen or runner.engine.function is not function or runner.engine.is_stale(args):
            self.job.started.set()
            engine = backends.active().engine(self.model, mode, function)
            self._experience[mode].doubt()
            runner = Runner(engine, self.job, self._experience[mode], self._listen, self._epochs, step)
            self._runners[mode] = runner
        return runner

    def _step(self, mode: Mode, function: Any, *args: Any) -> Any:
        runner = self._runner(mode, function, args)
        outputs, engine = runner(*args), runner.engine
        interrupts.deliver()
        if mode != "predict":
            return engine.reply(outputs[-1])
        if self.job.collector and self.call.is_innermost():
            self.job.collector.add(engine.tensors, outputs)
            return engine.reply({})  # Nothing for Keras to keep on the device.
        return engine.reply(keras.tree.map_structure(engine.tensors.from_host, engine.tensors.gathered(outputs)))
