"""What a callback is not told about the `fit`, `evaluate` or `predict` that is calling it."""

import sys
from types import FrameType


def _calling_frame() -> FrameType | None:
    """None if a custom loop drives the callbacks."""
    frame: FrameType | None = sys._getframe()
    while frame and not (
        frame.f_code.co_name in ("fit", "evaluate", "predict")
        and frame.f_globals.get("__name__", "").startswith("keras.")
    ):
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
