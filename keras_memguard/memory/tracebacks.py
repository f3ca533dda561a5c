"""Tracebacks keep every tensor of a failed step alive; this lets go of them."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from keras_memguard.core import classify


def frames(error: BaseException) -> Iterator[FrameType]:
    """The frames that `error` holds, innermost first, with those that Keras filters out of sight."""
    seen: set[int] = set()
    errors: list[BaseException | None] = [error]
    for current in errors:
        if current is None or id(current) in seen:
            continue
        seen.add(id(current))
        errors += [current.__cause__, current.__context__]
        for shown, _ in reversed(list(traceback.walk_tb(current.__traceback__))):
            frame: FrameType | None = shown
            while frame is not None and id(frame) not in seen:
                seen.add(id(frame))
                yield frame
                frame = frame.f_back


def let_go(error: BaseException) -> None:
    """Drop the variables of the finished frames of `error`. It still prints as before."""
    for frame in list(frames(error)):
        with contextlib.suppress(RuntimeError):  # Still running, or a suspended generator.
            frame.clear()


def shortage_from(error: Exception) -> Exception:
    """Let go of an error about memory, and return it. Any other is raised again as it was."""
    if not classify(error):
        raise error
    let_go(error)
    return error


def last_error() -> BaseException | None:
    """The error that a notebook or the prompt keeps for post-mortem debugging."""
    return getattr(sys, "last_value", None)
