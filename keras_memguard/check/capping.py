"""Leave this process so little memory to compute in that allocations really fail."""

from collections.abc import Callable

import psutil

from keras_memguard import backends
from keras_memguard.memory import host


class CannotCap(Exception):
    """This system has no way to."""


def apply(size: int, warm_up: Callable[[], object]) -> None:
    """Call it before any use of the framework. `warm_up` loads the libraries and starts their threads."""
    backend = backends.active()
    if backend.cap(size):
        return
    if backend.devices().has_accelerator():
        raise CannotCap("The memory of this device cannot be capped.")
    if not hasattr(psutil, "RLIMIT_DATA"):
        raise CannotCap("On this system's CPU, only TensorFlow's memory can be capped.")
    warm_up()
    _limit(host.reserved() + size)


def lift() -> None:
    """Where that is possible: on a CPU, plain JAX needs room for two steps at a size that `safe_fit` gives one."""
    if hasattr(psutil, "RLIMIT_DATA"):
        _limit(None)


def _limit(size: int | None) -> None:
    process = psutil.Process()
    most = process.rlimit(psutil.RLIMIT_DATA)[1]
    process.rlimit(psutil.RLIMIT_DATA, (size or most, most))
