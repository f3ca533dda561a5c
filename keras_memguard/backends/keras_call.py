"""What a callback is not told about the `fit`, `evaluate` or `predict` that is calling it."""

import inspect
import sys
from types import FrameType
from typing import Any

import keras

from keras_memguard.backends.feed import is_foreseeable

_BATCH_HOOKS = [name for name in dir(keras.callbacks.Callback) if name.startswith("on_") and "batch" in name]
_PAUSES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def _calling_frame() -> FrameType | None:
    """Keras's own, or an override's. Never a generator's, which `KerasCall` would close."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_name not in ("fit", "evaluate", "predict") or frame.f_code.co_flags & _PAUSES):
        frame = frame.f_back
    return frame


class KerasCall:
    """Keras calls no hook when it raises, so a callback has to look. Until it does, this holds the call's data."""

    def __init__(self) -> None:
        self._frame, self._ended = _calling_frame(), False

    def is_running(self) -> bool:
        # Any thread may ask, and walking the stack of another can crash the interpreter.
        if frame := self._frame:
            try:
                frame.clear()
            except RuntimeError:  # A frame that is executing refuses.
                return True
            self._ended, self._frame = True, None
        return not self._ended


def _unwatched_pass() -> tuple[int, Any] | None:
    """The present step and Keras's iterator, unless a callback could act between two steps."""
    frame = _calling_frame()
    names = frame.f_locals if frame and frame.f_globals.get("__name__", "").startswith("keras.") else {}
    step, steps = names.get("begin_step", names.get("step")), names.get("epoch_iterator")
    if step is None or steps is None or any(map(watches_batches, names["callbacks"].callbacks)):
        return None
    return step, steps


def steps_ahead() -> range:
    """The steps of this pass, from the present one on, if nobody could tell that they ran before Keras asked."""
    step, steps = _unwatched_pass() or (0, None)
    if steps is None or not is_foreseeable(steps.data_adapter):
        return range(0)
    return range(step, steps.num_batches or 0)


def asks_for_more() -> bool:
    """Whether Keras will ask for another batch before any callback acts."""
    step, steps = _unwatched_pass() or (0, None)
    return steps is not None and step + 1 != steps.num_batches


def watches_batches(callback: Any) -> bool:
    """Whether a callback may look at the model, or stop it, between two batches."""
    if type(callback) is keras.callbacks.ProgbarLogger:
        return False
    if type(callback) is keras.callbacks.ModelCheckpoint:
        return callback.save_freq != "epoch"
    return not all(getattr(getattr(callback, name), "_is_default", False) for name in _BATCH_HOOKS)
