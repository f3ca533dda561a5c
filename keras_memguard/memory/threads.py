"""Threads that take little memory, and that the program can do without."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from keras_memguard.core import MIB

_sizing = threading.Lock()


@contextlib.contextmanager
def small_stack() -> Iterator[None]:
    """For a thread that is started within this. An rlimit counts all of the usual 8 MiB."""
    with _sizing:
        before = threading.stack_size(MIB)
        try:
            yield
        finally:
            threading.stack_size(before)


@contextlib.contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` on a thread every so often, until it returns False, or the block or its thread ends."""
    done, owner = threading.Event(), threading.current_thread()

    def loop() -> None:
        while not done.wait(seconds) and action() is not False and owner.is_alive():
            pass

    # No daemon: one that is inside a framework's code when Python exits aborts the process.
    thread = threading.Thread(target=loop, name="keras_memguard")
    try:
        with (
            small_stack(),
            contextlib.suppress(RuntimeError),
        ):  # With no memory for a thread, the block runs unwatched.
            thread.start()
        yield
    finally:
        done.set()
        if thread.is_alive() and thread is not threading.current_thread():  # It may collect this as garbage.
            thread.join()
