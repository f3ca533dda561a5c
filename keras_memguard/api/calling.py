"""Make one guarded call to `fit`, `evaluate` or `predict`, and leave nothing behind."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_memguard import backends
from keras_memguard.api.guard import MemoryGuard
from keras_memguard.api.logger import MemoryLogger
from keras_memguard.core import Mode, classify
from keras_memguard.core.errors import is_lost_peer
from keras_memguard.data import streaming
from keras_memguard.data.collector import Collector
from keras_memguard.data.sequence import ArraySequence
from keras_memguard.keras_internals import anatomy, feed, trainers
from keras_memguard.keras_internals.hooks import Hook, patched
from keras_memguard.memory.tracebacks import let_go
from keras_memguard.monitoring import release
from keras_memguard.planning.budget import room_to_read
from keras_memguard.reporting import diagnosis
from keras_memguard.reporting.narration import tell
from keras_memguard.reporting.report import Event, Report
from keras_memguard.step.job import Job
from keras_memguard.step.session import check_job

METHODS: dict[Mode, str] = {"train": "fit", "test": "evaluate", "predict": "predict"}
_TURNS: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()  # By model.


def turn(model: Any, mode: Mode) -> contextlib.AbstractContextManager[Any]:
    """Threads take turns at calls that keep their state on the model, as an evaluation keeps its metrics."""
    if mode == "test" or (mode == "predict" and backends.active().empties_variables):
        return _TURNS.setdefault(model, threading.RLock())
    return contextlib.nullcontext()


@contextlib.contextmanager
def explaining(model: Any, mode: Mode, job: Job) -> Iterator[None]:
    """If this block raises, the model is left usable, and a shortage outside any step gets its diagnosis."""
    backend = backends.active()
    try:
        yield
    except BaseException as error:
        backend.settle(model)
        backend.processes.leave()
        if isinstance(error, Exception) and not diagnosis.is_explained(error):
            if classify(error):
                diagnosis.explain_outside(error, model, mode, job)
            elif backend.processes.count() > 1 and is_lost_peer(error):
                diagnosis.explain_lost_peer(error)
        raise


def callbacks_in(given: Any) -> list[Any]:
    listed = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else given
    return keras.tree.flatten(listed) if listed else []


class Call:
    """The arguments of a call, by name, for whatever signature the model's method has."""

    def __init__(
        self, model: Any, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any], own: Any = None
    ) -> None:
        """`own` is Keras's own method, to call in place of the model's."""
        anatomy.check_model(model)
        self.model, self.mode, self.report = model, mode, Report()
        self._feeds: dict[Mode, feed.Feed] = {}
        names = ["on_oom", "min_batch_size", "memory_limit", *["lr_scaling"] * (mode == "train")]
        options = {name: kwargs.pop(name) for name in names if name in kwargs}
        name = METHODS[mode]
        self._method = own or anatomy.unhooked(model, name)
        signature = inspect.signature(self._method)
        if not any(p.name == "callbacks" or p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            raise TypeError(f"`{type(model).__name__}.{name}` takes no `callbacks`, so it cannot be guarded.")
        signature.bind(*args, **kwargs)
        # An override that takes `*args` passes them on to Keras's method.
        first = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        keras_names = list(inspect.signature(getattr(keras.Model, name)).parameters)[1:]
        self._positional = (first + keras_names[len(first) :])[: len(args)]
        self.arguments = dict(zip(self._positional, args, strict=True)) | kwargs
        # Only Keras's own code is known to take a stream in place of arrays.
        self.can_stream = bool(own or not anatomy.overrides(model, name)) and not anatomy.has_own_steps(model, mode)

        self.callbacks = callbacks_in(self.arguments.get("callbacks"))
        self._guard = self._choose_guard(options)
        self.options = self._guard.options
        check_job(model, self.options, mode)
        self.devices = backends.active().devices(model)
        if backends.active().processes.rank() and self.can_stream:
            self.arguments["verbose"] = 0
        release.forget_last_failure()

    def _choose_guard(self, options: dict[str, Any]) -> MemoryGuard:
        guard = MemoryGuard(**options)
        given = [callback for callback in self.callbacks if isinstance(callback, MemoryGuard)]
        if given and guard.options not in (given[0].options, MemoryGuard().options):
            raise ValueError("Options were given both as arguments and to a `MemoryGuard` in `callbacks`. Use one.")
        self.callbacks = [callback for callback in self.callbacks if callback not in given]
        return given[0] if given else guard

    def data(self) -> tuple[Any, Any, Any]:
        return self.arguments.get("x"), self.arguments.get("y"), self.arguments.get("sample_weight")

    def stream(self, mode: Mode, sequence: ArraySequence, padded: bool = False) -> None:
        """Put a feed in the place of this mode's arrays."""
        room = functools.partial(room_to_read, self.devices, self.options.memory_limit)
        source = self._feeds[mode] = streaming.make_feed(
            sequence, self.devices, room, dealt=mode != "predict", padded=padded
        )
        if mode == "train":
            self.report = Report(sequence.batch_size, streamed=True)
        if mode == self.mode:
            self.arguments |= dict.fromkeys(self.arguments.keys() & {"y", "sample_weight", "class_weight"}) | {
                "x": source
            }
        else:
            self.arguments.update(validation_data=(source,), validation_split=0.0)

    def run(self, collector: Collector | None = None, **methods: Callable[..., Any]) -> Any:
        """`methods` stand in for the model's own meanwhile."""
        backend = backends.active()
        job = Job(self.options, self.devices, feed.loaders_among(self.arguments), self._feeds, collector)
        methods[f"make_{self.mode}_function"] = self._make_function
        with (
            turn(self.model, self.mode),
            explaining(self.model, self.mode, job),
            self._guarding(job, methods),
            backend.keeping_scopes(),
            self._arrays_on_host(),
        ):
            return self._with_data_that_fits(job)

    def _make_function(self, *args: Any, **kwargs: Any) -> Any:
        # Another thread's first call would otherwise make the function too, over this one's hook.
        with Hook.lock:
            return anatomy.unhooked(self.model, f"make_{self.mode}_function")(*args, **kwargs)

    def _arrays_on_host(self) -> contextlib.AbstractContextManager[None]:
        """Keras copies validation arrays only after an epoch, when it is too late to start again."""
        get = self.arguments.get
        validation = (
            get("x") if get("validation_data") is None and get("validation_split") else get("validation_data")
        )
        wanted = "test" not in self._feeds and validation is not None and feed.are_arrays(validation)
        return feed.arrays_kept(self.devices.on_host) if wanted else contextlib.nullcontext()

    def _with_data_that_fits(self, job: Job) -> Any:
        try:
            return self._invoke(job)
        except Exception as error:
            if classify(error) != "transfer" or job.started.is_set():
                raise
            let_go(error)
        message = "The data could not be copied to the device whole, so it is kept on the host."
        tell(self.report, Event("transfer", message, self.mode))
        self.devices.collect()
        with self.devices.on_host():
            return self._invoke(job)

    def _invoke(self, job: Job) -> Any:
        unbuilt = anatomy.Unbuilt(filter(None, [getattr(self.model, "optimizer", None)]))
        named = dict(self.arguments)
        try:
            return self._method(*[named.pop(name) for name in self._positional], **named)
        except Exception as error:
            if classify(error) and not job.started.is_set():
                unbuilt.restore()
            raise

    @contextlib.contextmanager
    def _guarding(self, job: Job, methods: dict[str, Callable[..., Any]]) -> Iterator[None]:
        # Loggers go early, so that CSVLogger and TensorBoard see their keys.
        loggers = [callback for callback in self.callbacks if isinstance(callback, MemoryLogger)]
        ordered = [self._guard, *loggers, *(callback for callback in self.callbacks if callback not in loggers)]
        given = self.arguments.get("callbacks")
        with contextlib.ExitStack() as stack:
            parts: list[Any] = [*self._feeds.values(), *loggers, self._guard]
            for closing in parts:
                stack.callback(closing.close)
            hooks = [Hook(self.model, name, method) for name, method in methods.items()]
            for hook in [*hooks, trainers.build_hook(self.model)]:
                stack.callback(hook.remove)
            stack.enter_context(patched(self._guard, given=(job, self.report)))
            if isinstance(given, keras.callbacks.CallbackList):
                self._guard.set_model(self.model)
                self._guard.set_params(given.params)
                stack.enter_context(patched(given, callbacks=ordered))
            else:
                self.arguments["callbacks"] = ordered
            yield
