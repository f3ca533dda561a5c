"""Make one guarded call to `fit`, `evaluate` or `predict`, and leave nothing behind."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_memguard import backends, diagnosis, release
from keras_memguard.backends import anatomy, feed
from keras_memguard.backends.engine import Mode
from keras_memguard.backends.hooks import Hook, patched
from keras_memguard.errors import classify, is_lost_peer
from keras_memguard.guard import MemoryGuard
from keras_memguard.job import Job
from keras_memguard.logger import MemoryLogger
from keras_memguard.memory.tracebacks import let_go
from keras_memguard.narration import tell
from keras_memguard.report import Event
from keras_memguard.session import check_job

_METHODS = {"train": "fit", "test": "evaluate", "predict": "predict"}


class Call:
    """The arguments of a call, by name, for whatever signature the model's method has."""

    def __init__(
        self, model: Any, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any], **options: Any
    ) -> None:
        anatomy.check_model(model)
        self.model, self.mode = model, mode
        name = _METHODS[mode]
        self._method = anatomy.unhooked(model, name)
        signature = inspect.signature(self._method)
        if not any(p.name == "callbacks" or p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            raise TypeError(f"`{type(model).__name__}.{name}` takes no `callbacks`, so it cannot be guarded.")
        signature.bind(*args, **kwargs)
        # An override that takes `*args` passes them on to Keras's method.
        own = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        keras_names = list(inspect.signature(getattr(keras.Model, name)).parameters)[1:]
        self._positional = (own + keras_names[len(own) :])[: len(args)]
        self.arguments = dict(zip(self._positional, args, strict=True)) | kwargs
        # Only Keras's own code is known to take a stream in place of arrays.
        self.can_stream = not anatomy.overrides(model, name) and not anatomy.has_own_steps(model, mode)

        given = self.arguments.get("callbacks")
        listed = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else given
        self.callbacks = keras.tree.flatten(listed) if listed else []
        self._guard = self._choose_guard(options)
        self.job = Job(self._guard.options)
        check_job(model, self.job, mode)
        if backends.active().processes()[0] and self.can_stream:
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

    def run(self, **methods: Callable[..., Any]) -> Any:
        """`methods` stand in for the model's own meanwhile."""
        backend = backends.active()
        try:
            with self._guarding(methods), backend.keeping_scopes(), self._arrays_on_host():
                if (done := self._try()) is None:
                    message = "The data could not be copied to the device whole, so it is kept on the host."
                    tell(self.job.report, Event("transfer", message, self.mode))
                    release.collect()
                    with backend.on_host():
                        return self._invoke()
                return done[0]
        except BaseException as error:
            backend.settle(self.model)
            backend.leave()
            if isinstance(error, Exception) and not diagnosis.is_explained(error):
                if classify(error):
                    diagnosis.explain_outside(error, self.model, self.job.options, self.job.started)
                elif backend.processes()[1] > 1 and is_lost_peer(error):
                    diagnosis.explain_lost_peer(error)
            raise

    def _arrays_on_host(self) -> contextlib.AbstractContextManager[None]:
        """Keras copies validation arrays only after an epoch, when it is too late to start again."""
        unstreamed = "test" not in self.job.feeds and self.mode == "train"
        validates = feed.are_arrays(self.arguments.get("validation_data") or self.arguments.get("x"))
        wanted = unstreamed and validates and any(map(self.arguments.get, ("validation_data", "validation_split")))
        return feed.arrays_kept(backends.active().on_host) if wanted else contextlib.nullcontext()

    def _try(self) -> tuple[Any] | None:
        """The call's result, or None if the data failed to copy before any step."""
        try:
            return (self._invoke(),)
        except Exception as error:
            if classify(error) != "transfer" or self.job.started:
                raise
            let_go(error)
            return None

    def _invoke(self) -> Any:
        unbuilt = anatomy.Unbuilt(filter(None, [getattr(self.model, "optimizer", None)]))
        named = dict(self.arguments)
        try:
            return self._method(*[named.pop(name) for name in self._positional], **named)
        except Exception as error:
            if classify(error) and not self.job.started:
                unbuilt.restore()
            raise

    @contextlib.contextmanager
    def _guarding(self, methods: dict[str, Callable[..., Any]]) -> Iterator[None]:
        # Loggers go early, so that CSVLogger and TensorBoard see their keys.
        loggers = [callback for callback in self.callbacks if isinstance(callback, MemoryLogger)]
        ordered = [self._guard, *loggers, *(callback for callback in self.callbacks if callback not in loggers)]
        given = self.arguments.get("callbacks")
        with contextlib.ExitStack() as stack:
            parts: list[Any] = [*self.job.feeds.values(), *loggers, self._guard]
            for closing in parts:
                stack.callback(closing.close)
            hooks = [Hook(self.model, name, method) for name, method in methods.items()]
            for hook in hooks + backends.active().hooks_before(self.model):
                stack.callback(hook.remove)
            stack.enter_context(patched(self._guard, job=self.job))
            if isinstance(given, keras.callbacks.CallbackList):
                self._guard.set_model(self.model)
                self._guard.set_params(given.params)
                stack.enter_context(patched(given, callbacks=ordered))
            else:
                self.arguments["callbacks"] = ordered
            yield
