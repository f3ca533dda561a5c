"""Give back memory that nothing needs any more."""

import gc
import weakref
from typing import Any, NamedTuple

from keras_memguard import backends
from keras_memguard.backends import Devices
from keras_memguard.core import classify, format_bytes
from keras_memguard.memory import host, tracebacks

_WORTH_TIDYING = 1.02  # Times what was in use after the last time.
_seen: weakref.WeakSet[Any] = weakref.WeakSet()  # Models.
_after_tidying: list[int] = []


class Released(NamedTuple):
    """The bytes that `release_memory` got back."""

    host: int
    device: int

    def __repr__(self) -> str:
        return f"Released {format_bytes(self.host)} of host memory and {format_bytes(self.device)} on devices."


def forget_last_failure() -> None:
    """In a notebook, the last out-of-memory error still holds the memory that it ran out of."""
    error = tracebacks.last_error()
    if error is not None and classify(error) and not getattr(error, "_memguard_released", False):
        tracebacks.let_go(error)
        vars(error)["_memguard_released"] = True
        backends.active().devices().collect()


def _in_use(devices: Devices) -> list[int]:
    return [host.resident(), sum(device.used for device in devices.in_use())]


def tidy(model: Any, devices: Devices) -> None:
    """A new model often follows a dead one, whose cycles Python is slow to collect, as it cannot see their size."""
    if model in _seen:
        return
    _seen.add(model)
    if any(now > before * _WORTH_TIDYING for now, before in zip(_in_use(devices), _after_tidying, strict=False)):
        devices.collect()
    elif _after_tidying:
        return
    _after_tidying[:] = _in_use(devices)


def release_memory() -> Released:
    """Free what dead models, the last traceback and the allocators' caches hold.

    Live models stay usable; on JAX they compile again. A debugger can no longer show the
    variables of the last error.

    Returns:
        The bytes that came back, as `.host` and `.device`.

    Example:

    ```python
    del model, history
    print(release_memory())
    ```
    """
    backend = backends.active()
    before = _in_use(backend.devices())
    if (error := tracebacks.last_error()) is not None:
        tracebacks.let_go(error)
    backend.drop_caches()
    gc.collect()  # Finalizers that run now free more for the next pass.
    backend.devices().collect()
    return Released(*(max(old - new, 0) for old, new in zip(before, _in_use(backend.devices()), strict=True)))
