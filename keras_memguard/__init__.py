"""A drop-in for Keras's `model.fit` that survives running out of memory."""

from keras_memguard.errors import is_out_of_memory
from keras_memguard.estimate import Estimate, estimate_memory
from keras_memguard.guard import MemoryGuard
from keras_memguard.logger import MemoryLogger
from keras_memguard.release import release_memory
from keras_memguard.report import Report
from keras_memguard.safe import safe_evaluate, safe_fit, safe_predict
from keras_memguard.sequence import ArraySequence

__all__ = [
    "ArraySequence",
    "Estimate",
    "MemoryGuard",
    "MemoryLogger",
    "Report",
    "estimate_memory",
    "is_out_of_memory",
    "release_memory",
    "safe_evaluate",
    "safe_fit",
    "safe_predict",
]
