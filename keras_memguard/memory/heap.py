"""glibc's heap, which keeps the memory that a step has freed. With another C library, this does nothing."""

import ctypes
import functools
import os
import sys
import weakref
from typing import Any

from keras_memguard.core import MIB

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # `mallopt`'s names for its settings.
_TIGHT = MIB // 8  # Blocks from this size on go back to the system when they are freed.
_LOOSE = 32 * MIB  # What glibc comes to by itself, in a program that frees large blocks.
_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Figures(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS.split()]


@functools.cache
def _glibc() -> Any:
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        return None
    if hasattr(libc, "mallinfo2"):  # Since glibc 2.33.
        libc.mallinfo2.restype = _Figures
    return libc


def trim() -> None:
    """Hand freed heap back to the system, which glibc does not do unasked."""
    if libc := _glibc():
        libc.malloc_trim(0)


def idle() -> int:
    """The holes in the heap. They can be used again, but an rlimit counts them even after `trim`."""
    return libc.mallinfo2().fordblks if hasattr(libc := _glibc(), "mallinfo2") else 0


class Tight:
    """While one of these exists, tensors leave no holes in the heap, so that a step that fits once fits each time.

    Their pages are then fresh at every step, which is slower.
    """

    _count = 0

    def __init__(self) -> None:
        Tight._change(1)
        weakref.finalize(self, Tight._change, -1)

    @classmethod
    def is_on(cls) -> bool:
        return cls._count > 0

    @classmethod
    def _change(cls, by: int) -> None:
        cls._count += by
        if (libc := _glibc()) and "MALLOC_MMAP_THRESHOLD_" not in os.environ:  # Else the user has chosen.
            size = _TIGHT if cls.is_on() else _LOOSE
            libc.mallopt(_MMAP_THRESHOLD, size)
            libc.mallopt(_TRIM_THRESHOLD, 2 * size)
