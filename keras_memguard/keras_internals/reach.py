"""The objects that a model's step can reach: its layers' attributes, and whatever the user's code names."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import keras

_LIBRARIES = ("keras.", "keras_hub.")
_RUN_BY_A_STEP = (keras.Layer, keras.Loss, keras.Metric, keras.Regularizer)
_RUN_BEFORE = ("__init__", "build", "compile", "get_config")
_PLAIN = {type(None), bool, int, float, str}
LONGEST = 1000  # A longer list or dict is data, such as a vocabulary.


def is_users(value: Any) -> bool:
    """Whether a function, or an object's class, comes from outside Keras."""
    return not str((value if inspect.isfunction(value) else type(value)).__module__).startswith(_LIBRARIES)


def is_users_part(value: Any) -> bool:
    return isinstance(value, _RUN_BY_A_STEP) and is_users(value)


def attachments(model: Any) -> list[Any]:
    """Everything in reach, each once, with containers opened."""
    layers = model._flatten_layers()
    queue = [*layers, *vars(model).values(), *model.metrics]
    # What Keras's own layers keep in private is mostly bookkeeping, and would take most of the time.
    queue += [x for layer in layers for name, x in vars(layer).items() if name[0] != "_" or type(x) is FunctionType]
    seen: dict[int, Any] = {}
    found = []
    for value in queue:
        if type(value) in _PLAIN or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, (dict, list, tuple)):
            if len(value) <= LONGEST:
                queue.extend(value.values() if isinstance(value, dict) else value)
            continue
        found.append(value)
        if inspect.ismethod(value):
            queue.append(value.__func__)
        elif inspect.isfunction(value):
            queue.extend(named_by(value))
        elif is_users_part(value):
            queue += [*vars(value).values(), *_methods(value)]
    return found


def own_functions(attached: list[Any]) -> list[FunctionType]:
    return [value for value in attached if inspect.isfunction(value) and _is_own_function(value)]


def mentions(attached: list[Any], name: str) -> bool:
    """Whether the user's code uses an attribute or a global of this name."""
    return any(name in code.co_names for each in own_functions(attached) for code in codes(each.__code__))


def _is_own_function(function: FunctionType) -> bool:
    return is_users(function) and not str(function.__module__).startswith("keras_memguard.")


def _methods(part: Any) -> Iterator[Any]:
    for cls in type(part).__mro__:
        if cls.__module__.startswith(_LIBRARIES):
            return
        yield from (inspect.unwrap(x) for name, x in vars(cls).items() if name not in _RUN_BEFORE and callable(x))


def named_by(function: FunctionType) -> Iterator[Any]:
    """What a function of the user's takes from its closure and its module, except other modules' functions."""
    if not _is_own_function(function):
        return
    if wrapped := vars(function).get("__wrapped__"):
        yield wrapped
        return
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents
    for name in _globals(function.__code__):
        value = function.__globals__.get(name)
        if not inspect.isfunction(value) or value.__module__ == function.__module__:
            yield value


def codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes(inner)


@functools.lru_cache(maxsize=1024)
def _globals(code: CodeType) -> list[str]:
    return [op.argval for each in codes(code) for op in dis.get_instructions(each) if op.opname == "LOAD_GLOBAL"]
