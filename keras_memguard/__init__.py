"""A drop-in for Keras's `model.fit` that survives running out of memory."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "ArraySequence",
    "Estimate",
    "MemoryGuard",
    "MemoryLogger",
    "Report",
    "estimate_memory",
    "guarded",
    "is_out_of_memory",
    "release_memory",
    "safe_evaluate",
    "safe_fit",
    "safe_predict",
]

if TYPE_CHECKING:
    from keras_memguard.api import *
else:
    # Keras does not import without its back end, and the commands have to start even then.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.api"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
