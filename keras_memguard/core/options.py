"""The options of `safe_fit` and `MemoryGuard`, and the errors for invalid arguments."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, NoReturn

from keras_memguard.core.scaling import RULES
from keras_memguard.core.units import MIB, parse_bytes

ON_OOM = ("halve", "accumulate", "recompute", "raise")

type Mode = Literal["train", "test", "predict"]


@dataclass(frozen=True)
class Options:
    on_oom: str = "halve"
    lr_scaling: str = "auto"
    min_batch_size: int | None = None
    memory_limit: int | None = None


def check_options(
    on_oom: Any = "halve", lr_scaling: Any = "auto", min_batch_size: Any = None, memory_limit: Any = None
) -> Options:
    for name, value, choices in (
        ("on_oom", on_oom, ON_OOM),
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


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        reject(name, value, "a positive integer")
    return int(value)


def reject(name: str, value: Any, expected: str) -> NoReturn:
    raise ValueError(f"Invalid value for argument `{name}`. Expected {expected}. Received: {name}={value!r}")
