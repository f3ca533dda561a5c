"""Put the guarded steps on a model for the length of one Keras call, and take them off again."""

import contextlib
import functools
from typing import Any

import keras

from keras_memguard import backends, interrupts
from keras_memguard.accumulation import check_accumulation
from keras_memguard.backends import anatomy
from keras_memguard.backends.engine import Mode
from keras_memguard.backends.hooks import Hook
from keras_memguard.backends.keras_call import KerasCall
from keras_memguard.job import Job
from keras_memguard.memory.peaks import repeating
from keras_memguard.narration import Narrator, tell
from keras_memguard.recovery import Recovery
from keras_memguard.report import Event
from keras_memguard.splitting import Sizes

_WATCH_SECONDS = 0.1


def check_job(model: Any, job: Job, mode: Mode) -> None:
    """Refuse, before any training, what cannot be guarded."""
    anatomy.check_model(model)
    backends.active()
    if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
        raise ValueError(
            "keras_memguard cannot undo a step on weights that `ModelParallel` has sharded. "
            "Use `keras.distribution.DataParallel`, or call Keras without the guard."
        )
    if mode == "train" and job.options.on_oom == "accumulate":
        check_accumulation(model)


class Session:
    def __init__(self, model: Any, job: Job, mode: Mode) -> None:
        check_job(model, job, mode)
        self.model, self.job, self.mode = model, job, mode
        self.call = KerasCall()
        self._backend = backends.active()
        self._watching = contextlib.ExitStack()
        self._hooks: list[Hook] = []
        self._steps: dict[Mode, Hook] = {}
        self._recoveries: dict[Mode, Recovery] = {}
        self._trainable: list[bool] = []
        # A callback may evaluate or predict in the middle of a fit.
        modes: tuple[Mode, ...] = ("train", "test", "predict") if mode == "train" else (mode,)
        self._narrators = {each: Narrator(job, each) for each in modes}
        self._sizes = {each: Sizes() for each in modes}

    def open(self) -> None:
        self._hooks += self._backend.hooks(self.model)
        for mode in self._narrators:
            name = f"make_{mode}_function"
            if not anatomy.has_own_steps(self.model, mode):
                # Keras calls this as each call starts, and so does a callback that has recompiled.
                self._hooks.append(
                    Hook(self.model, name, functools.partial(self._make, mode, getattr(self.model, name)))
                )
                self._wrap(mode)
            elif mode == self.mode:
                message = f"The model has a `{name}` of its own, or uses NNX, so its steps are not guarded."
                tell(self.job.report, Event("unguarded", message, mode))

    def watch(self) -> None:
        """For a session that nobody will close if its call raises: let go of that call's data soon after."""
        self._watching.enter_context(repeating(self._let_go_once_ended, _WATCH_SECONDS))

    def _let_go_once_ended(self) -> bool:
        if not (running := self.call.is_running()):
            self._recoveries = {}
        return running

    def close(self) -> None:
        self._watching.close()
        for hook in [*self._steps.values(), *self._hooks]:
            hook.remove()
        self._steps, self._hooks, self._recoveries = {}, [], {}

    def begin(self, mode: Mode, epoch: int | None = None) -> None:
        """A pass over the data starts."""
        if mode in self._narrators:
            self._narrators[mode].step = 0
        if epoch is not None:
            for narrator in self._narrators.values():
                narrator.epoch = epoch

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

    def _is_refrozen(self, mode: Mode) -> bool:
        """Eager steps follow `layer.trainable` without a recompile. Callbacks change it between epochs."""
        if mode != "train" or self._narrators[mode].step:
            return False
        before, self._trainable = self._trainable, [layer.trainable for layer in anatomy.layers(self.model)]
        return before != self._trainable

    def _step(self, mode: Mode, function: Any, *args: Any) -> Any:
        self.job.started = True
        recovery = self._recoveries.get(mode)
        changed = self._is_refrozen(mode)
        if (
            changed
            or recovery is None
            or recovery.engine.function is not function
            or recovery.engine.is_stale(args)
        ):
            engine = self._backend.engine(self.model, mode, function)
            recovery = Recovery(engine, self.job, self._sizes[mode], self._narrators[mode])
            self._recoveries[mode] = recovery
        outputs, engine = recovery(*args), recovery.engine
        interrupts.deliver()
        if mode != "predict":
            return engine.reply(outputs[-1])
        if self.job.collector:
            self.job.collector.add(engine, outputs)
            return engine.reply({})  # Nothing for Keras to keep on the device.
        return engine.reply(keras.tree.map_structure(engine.from_host, engine.gathered(outputs)))
