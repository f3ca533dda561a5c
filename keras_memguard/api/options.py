"""Check the options of `safe_fit` and `MemoryGuard`, before any training."""

import math
from numbers import Real
from typing import Any

from keras_memguard import strategies
from keras_memguard.core import MIB, Options, check_count, reject
from keras_memguard.core.scaling import RULES
from keras_memguard.core.units import parse_bytes


def check_options(
    on_oom: Any = "halve", lr_scaling: Any = "auto", min_batch_size: Any = None, memory_limit: Any = None
) -> Options:
    for name, value, choices in (
        ("on_oom", on_oom, tuple(strategies.BY_OPTION)),
        ("lr_scaling", lr_scaling, ("auto", *RULES)),
    ):
        if value not in choices:
            reject(name, value, f"one of {choices}")
    if min_batch_size is not None:
        min_batch_size = check_count("min_batch_size", min_batch_size)
    if memory_limit is not None:
        limit = parse_bytes(memory_limit) if isinstance(memory_limit, str) else memory_limit
        # A bare 6 is far more likely to mean gigabytes than bytes.
        if not isinstance(limit, Real) or not MIB <= float(limit) < math.inf:
            reject("memory_limit", memory_limit, 'a number of bytes (1 MiB or more) or a size such as "6GB"')
        memory_limit = int(float(limit))
    return Options(on_oom, lr_scaling, min_batch_size, memory_limit)
