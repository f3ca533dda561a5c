"""Let Ctrl-C take effect between steps.

Python raises `KeyboardInterrupt` wherever it happens to be, also within a lock, a `finally` or an
`__exit__`, so no cleaning up is safe from it.
"""

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_PATIENCE_SECONDS = 1.0
_RETRIES = 100  # Over as long again, to find the program outside an `__enter__` or `__exit__`.


class _Press(threading.Thread):
    """A Ctrl-C that is being held. If no step ends in time, as in a long callback, it is sent again."""

    def __init__(self) -> None:
        super().__init__(name="keras_memguard", daemon=True)
        self.taken, self._receiver = threading.Event(), threading.get_ident()
        self.overdue, self.retries = False, 0

    def run(self) -> None:
        while not self.taken.wait(_PATIENCE_SECONDS / (_RETRIES if self.overdue else 1)):
            self.overdue = True
            if sys.platform == "win32":
                signal.raise_signal(signal.SIGINT)
            else:  # Only a signal to that very thread ends its sleep.
                signal.pthread_kill(self._receiver, signal.SIGINT)


_held: list[_Press] = []


def _hold(number: int, frame: FrameType | None) -> None:
    if not _held:
        _held.append(_Press())
        _held[0].start()
    elif (press := _held[0]).overdue:
        press.retries += 1
        # Stopped as they change scope, TensorFlow and JAX would stay in a trace for good.
        callers = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
        if callers.isdisjoint(("__enter__", "__exit__")) or press.retries > _RETRIES:
            deliver()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def is_held() -> bool:
    return bool(_held) and _on_main_thread()


def deliver() -> None:
    """Raise the `KeyboardInterrupt` that is being held, if there is one."""
    if is_held():
        press = _held.pop()
        press.taken.set()
        press.join()
        raise KeyboardInterrupt


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Hold Ctrl-C until `deliver` or the end of the block, unless the program handles it in its own way."""
    if not _on_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _hold)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is _hold:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        deliver()
