"""Count what a process holds, by kind and by holder. Two counts tell what has grown, and where."""

import gc
import inspect
import itertools
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_memguard.keras_internals import anatomy, reach
from keras_memguard.memory import heap

ARRAYS, TENSORS, OBJECTS, SLACK = "NumPy arrays", "tensors", "Python objects", "slack"
_TRACES = ("FuncGraph", "MeshExecutable")  # TensorFlow's and JAX's.
_BLOCK_BYTES = 64  # Of a small Python object, roughly.
_LARGE = 512  # Bytes. Python's own allocator does not count a larger object.
_MOST_LOOKED_AT = 200_000  # Objects, for each holder.
_AT_ONCE = 10_000


class Census(NamedTuple):
    kinds: Counter[str]  # Bytes.
    holders: Counter[str]  # Bytes, by a name for the user.
    traces: int


def take(model: Any, suspects: Mapping[str, Any]) -> Census:
    """It looks at every object, which takes about a second."""
    kinds = Counter({OBJECTS: sys.getallocatedblocks() * _BLOCK_BYTES, SLACK: heap.idle()})
    objects, seen, traces = gc.get_objects(), set[int](), 0
    for some in itertools.batched(objects, _AT_ONCE, strict=False):
        traces += sum(type(x).__name__ in _TRACES for x in some)
        for value in filter(_may_be_large, gc.get_referents(*some)):
            kind, size = _weighed(value := _owner(value))
            if size > _LARGE and id(value) not in seen:
                seen.add(id(value))
                kinds[kind] += size
    del objects
    names = {f"the variable `{name}`": x for name, x in vars(sys.modules["__main__"]).items() if name[0] != "_"}
    layers = {f"the layer {x.name!r}": x for x in anatomy.layers(model) if reach.is_users(x)}
    holders = {**suspects, **layers, **names}
    seen = {id(model), *map(id, [*suspects.values(), *layers.values()])}
    held = {name: _held_by(x, seen) for name, x in holders.items() if name not in names or id(x) not in seen}
    return Census(kinds, Counter(held), traces)


_KINDS: dict[type, bool] = {}


def _may_be_large(value: Any) -> bool:
    if (cls := type(value)) not in _KINDS:
        _KINDS[cls] = issubclass(cls, np.ndarray | bytes | bytearray | str | list | dict | set) or _is_tensor(cls)
    return _KINDS[cls]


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
    if _may_be_large(value) and _is_tensor(cls):
        dtype = value.dtype
        return TENSORS, math.prod(value.shape) * (getattr(dtype, "itemsize", 0) or getattr(dtype, "size", 0) or 0)
    return OBJECTS, sys.getsizeof(value, 0) if cls.__module__ == "builtins" else _BLOCK_BYTES


def _held_by(holder: Any, seen: set[int]) -> int:
    """The bytes in its reach that no holder before it has."""
    queue, total = [holder], 0
    for value in itertools.islice(queue, _MOST_LOOKED_AT):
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
    if inspect.isfunction(value) if cls.__module__ == "builtins" else False:
        return _named(value)
    return gc.get_referents(value)


def _named(function: Any) -> Iterator[Any]:
    yield from reach.named_by(function)
    yield function.__defaults__
