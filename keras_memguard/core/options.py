"""The options of `safe_fit` and `MemoryGuard`, and the errors for invalid arguments."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NoReturn

type Mode = Literal["train", "test", "predict"]


@dataclass(frozen=True)
class Options:
    on_oom: str = "halve"
    lr_scaling: str = "auto"
    min_batch_size: int | None = None
    memory_limit: int | None = None


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        reject(name, value, "a positive integer")
    return int(value)


def reject(name: str, value: Any, expected: str) -> NoReturn:
    raise ValueError(f"Invalid value for argument `{name}`. Expected {expected}. Received: {name}={value!r}")
