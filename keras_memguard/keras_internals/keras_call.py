"""What a callback is not told about the `fit`, `evaluate` or `predict` that is calling it."""

import math
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

import keras

from keras_memguard.keras_internals.feed import is_foreseeable

_BATCH_HOOKS = [name for name in dir(keras.callbacks.Callback) if name.startswith("on_") and "batch" in name]
_HOOKS_IN = {
    "fit": [name for name in _BATCH_HOOKS if name.startswith(("on_batch", "on_train"))],
    "evaluate": [name for name in _BATCH_HOOKS if name.startswith("on_test")],
    "predict": [name for name in _BATCH_HOOKS if name.startswith("on_predict")],
}
_STOP_FLAGS = {"fit": "stop_training", "evaluate": "stop_evaluating", "predict": "stop_predicting"}
_CALLS = {*_STOP_FLAGS, "train_on_batch", "test_on_batch", "predict_on_batch"}


def _calling_frame() -> FrameType | None:
    """Keras's own, or an override's."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name not in _CALLS:
        frame = frame.f_back
    return frame


class KerasCall:
    """Keras calls no hook when it raises, so a callback has to look. Until it does, this holds the call's data."""

    def __init__(self, found: bool = True) -> None:
        """One that is not to be `found` counts as running for good."""
        self._frame, self._ended = _calling_frame() if found else None, False

    def is_innermost(self) -> bool:
        """False within a call that a callback or a generator makes."""
        return _calling_frame() is self._frame

    def is_running(self) -> bool:
        # Any thread may ask, so this cannot look for the frame on its own stack.
        if frame := self._frame:
            try:
                frame.clear()
            except RuntimeError:  # A frame that is executing refuses.
                return True
            self._ended, self._frame = True, None
        return not self._ended


def arguments() -> Mapping[str, Any]:
    """Those of the call, by name, among its other variables."""
    return frame.f_locals if (frame := _calling_frame()) else {}


def callbacks() -> list[Any]:
    given = arguments().get("callbacks")
    return given.callbacks if isinstance(given, keras.callbacks.CallbackList) else []


def _unwatched_pass() -> tuple[int, Any] | None:
    """The present step and Keras's iterator, unless the pass may end early or a callback act between two steps."""
    frame = _calling_frame()
    if frame is None or not frame.f_globals.get("__name__", "").startswith("keras."):
        return None
    names = frame.f_locals
    step, steps = names.get("begin_step"), names.get("epoch_iterator")
    if step is None or steps is None or getattr(names["self"], _STOP_FLAGS[frame.f_code.co_name]):
        return None
    given, call = names["callbacks"], frame.f_code.co_name
    is_watched = any(watches_batches(callback, call) for callback in given.callbacks)
    if is_watched or not _has_hooks_of(given, keras.callbacks.CallbackList, call):
        return None
    return step, steps


def steps_ahead() -> range:
    """The steps of this pass, from the present one on, if nobody could tell that they ran before Keras asked."""
    step, steps = _unwatched_pass() or (0, None)
    if steps is None or not is_foreseeable(steps.data_adapter):
        return range(0)
    return range(step, steps.num_batches or 0)


def asks_for_more(taken: int) -> bool:
    """Whether Keras will ask for more than so many batches, from the present one on, before a callback acts."""
    step, steps = _unwatched_pass() or (0, None)
    if steps is None or step + taken >= (steps.num_batches or math.inf):
        return False
    # With `steps_per_epoch`, Keras also stops where the data has ended before, even if there is more this time.
    return steps._steps_seen - steps.steps_per_execution + taken < (steps._num_batches or math.inf)


def is_validation(arguments: dict[str, Any]) -> bool:
    """Whether these are the arguments with which `fit` calls `evaluate`."""
    return bool(arguments.get("_use_cached_eval_dataset"))


def watches_batches(callback: Any, call: str = "fit") -> bool:
    """Whether a callback may look at the model, or stop it, between two batches of such a call."""
    harmless = [keras.callbacks.Callback, keras.callbacks.ProgbarLogger]
    if getattr(callback, "save_freq", None) == "epoch":
        harmless.append(keras.callbacks.ModelCheckpoint)
    # Those two have batch hooks that call other methods, which a subclass may have replaced.
    return not _has_hooks_of(
        callback, type(callback) if type(callback) in harmless else keras.callbacks.Callback, call
    )


def _has_hooks_of(callback: Any, cls: type, call: str) -> bool:
    return all(getattr(getattr(callback, name), "__func__", None) is getattr(cls, name) for name in _HOOKS_IN[call])
