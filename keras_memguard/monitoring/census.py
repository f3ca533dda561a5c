"""Count what a process holds, by kind and by holder. Two counts tell what has grown, and where."""

import gc
import itertools
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_memguard.keras_internals import anatomy, reach
from keras_memguard.memory import heap

ARRAYS, TENSORS, OBJECTS, SLACK = "NumPy arrays", "tensors", "Python objects", "slack"
_TRACES = ("FuncGraph", "MeshExecutable")  # TensorFlow's and JAX's.
_BLOCK_BYTES = 64  # Of a small Python object, roughly.
_LARGE = 512  # Bytes. Python's own allocator does not count a larger object.
_MOST_LOOKED_AT = 20_000  # Objects, for each holder.
_AT_ONCE = 10_000


class Census(NamedTuple):
    kinds: Counter[str]  # Bytes.
    holders: Counter[str]  # Bytes, by a name for the user.
    traces: int


def take(model: Any, suspects: Mapping[str, Any]) -> Census:
    """It looks at every object, so it is slow."""
    kinds = Counter({OBJECTS: sys.getallocatedblocks() * _BLOCK_BYTES, SLACK: heap.idle()})
    types, seen = Counter[type](), set[int]()
    for some in itertools.batched(gc.get_objects(), _AT_ONCE, strict=False):
        types.update(map(type, some))
        for value in map(_owner, _buffers(gc.get_referents(*some))):
            kind, size = _weighed(value)
            if size > _LARGE and id(value) not in seen:
                seen.add(id(value))
                kinds[kind] += size
    traces = sum(count for cls, count in types.items() if cls.__name__ in _TRACES)
    return Census(kinds, _holders(model, suspects), traces)


def _buffers(values: list[Any]) -> Iterator[Any]:
    """There are millions of values, so no Python code runs for each."""
    wanted = {
        cls for cls in set(map(type, values)) if issubclass(cls, np.ndarray | bytes | bytearray) or _is_tensor(cls)
    }
    return itertools.compress(values, map(wanted.__contains__, map(type, values)))


def _holders(model: Any, suspects: Mapping[str, Any]) -> Counter[str]:
    parts = {**suspects, **{f"the layer {x.name!r}": x for x in anatomy.layers(model) if reach.is_users(x)}}
    seen = {id(model), *map(id, parts.values())}
    held = Counter({name: _held_by(part, seen) for name, part in parts.items()})
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if name[0] != "_" and id(value) not in seen and not callable(value):
            seen.add(id(value))
            held[f"the variable `{name}`"] = _held_by(value, seen)
    return held


def _is_tensor(cls: type) -> bool:
    """By name: other objects act on being asked what they are."""
    return any(each.__name__ in ("EagerTensor", "ArrayImpl", "TensorBase") for each in cls.__mro__)


def _owner(value: Any) -> Any:
    while issubclass(type(value), np.ndarray) and isinstance(value.base, np.ndarray):
        value = value.base
    return value


def _weighed(value: Any) -> tuple[str, int]:
    if issubclass(cls := type(value), np.ndarray):
        return ARRAYS, 0 if isinstance(value, np.memmap) else value.nbytes
    if _is_tensor(cls):
        dtype = value.dtype
        return TENSORS, math.prod(value.shape) * (getattr(dtype, "itemsize", 0) or getattr(dtype, "size", 0) or 0)
    return OBJECTS, sys.getsizeof(value, 0) if cls.__module__ == "builtins" else _BLOCK_BYTES


def _held_by(holder: Any, seen: set[int]) -> int:
    """The bytes in its reach that no holder before it has."""
    queue, total = [holder], 0
    for value in queue:
        total += _weighed(value)[1]
        for other in map(_owner, _referents(value)):
            if id(other) not in seen and len(queue) < _MOST_LOOKED_AT:
                seen.add(id(other))
                queue.append(other)
    return total


def _referents(value: Any) -> Iterable[Any]:
    cls = type(value)
    if issubclass(cls, ModuleType | keras.callbacks.CallbackList) or _is_tensor(cls):
        return ()
    if issubclass(cls, type):
        is_users = not value.__module__.startswith(("keras", "builtins", "numpy"))
        return (
            vars(value).values()
            if is_users and issubclass(value, keras.callbacks.Callback | keras.utils.PyDataset)
            else ()
        )
    if cls is FunctionType:
        return [*reach.named_by(value), value.__defaults__]
    return gc.get_referents(value)
