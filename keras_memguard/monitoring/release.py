"""Give back memory that nothing needs any more."""

import gc
from typing import NamedTuple

from keras_memguard import backends
from keras_memguard.core import classify, format_bytes
from keras_memguard.memory import host, tracebacks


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


def release_memory() -> Released:
    """Free what dead models, the last traceback and the allocators' caches hold.

    Live models stay usable; on JAX they compile again. A debugger can no longer show the
    variables of the last error.

    Returns:
        The bytes that came back, as `.host` and `.device`.

    Example:

    ```python
    for train, test in folds:
        model = build()
        safe_fit(model, x[train], y[train])
        del model
        release_memory()
    ```
    """
    backend = backends.active()

    def in_use() -> tuple[int, int]:
        return host.resident(), sum(device.used for device in backend.devices().in_use())

    before = in_use()
    if (error := tracebacks.last_error()) is not None:
        tracebacks.let_go(error)
    backend.drop_caches()
    gc.collect()  # Finalizers that run now free more for the next pass.
    backend.devices().collect()
    return Released(*(max(old - new, 0) for old, new in zip(before, in_use(), strict=True)))
