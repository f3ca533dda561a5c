"""What an eager step can change besides variables: attributes of the user's layers, and Python's random numbers."""

import contextlib
import functools
import numbers
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state

from keras_memguard.keras_internals import anatomy, reach

type Restore = Callable[[], object]

_GLOBAL_SEED = "global_seed_generator"  # Keras makes it on first use.
_LARGEST_ARRAY = 2**20  # Bytes.
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_TRACKED = (keras.Layer, keras.Metric, keras.Optimizer, keras.Variable, keras.random.SeedGenerator)
_MUTABLE = (list, dict, set, deque, np.ndarray)


class PythonState:
    def __init__(self, model: Any) -> None:
        attached = reach.attachments(model)
        self._has_own_code = bool(reach.own_functions(attached))
        self._unbuilt = [layer for layer in anatomy.layers(model) if not layer.built]
        self._owners = list(filter(reach.is_users_part, attached))
        self._generators = [x for x in attached if type(x) in _GENERATORS]
        if reach.mentions(attached, "random"):
            self._generators += [random, np.random]

    def hold(self) -> Restore:
        """A function that puts the state back as it is now. What building a layer has done, stays."""
        if not self._has_own_code:
            return _nothing
        unbuilt = [layer for layer in self._unbuilt if not layer.built]
        attributes = [(owner, _hold_attributes(vars(owner))) for owner in self._owners]
        generators, seed = list(map(_hold_generator, self._generators)), anatomy.global_seed()

        def restore() -> None:
            built = {id(layer) for layer in unbuilt if layer.built}
            for owner, restore_attributes in attributes:
                if id(owner) not in built:
                    restore_attributes()
            if not built:
                for restore_generator in generators:
                    restore_generator()
                if not seed:
                    global_state.set_global_attribute(_GLOBAL_SEED, None)

        return restore

    def fingerprint(self) -> list[Any]:
        """It is equal to an earlier one, which is still held, only if the state has stayed as it was."""
        held = [(name, value) for owner in self._owners for name, value in vars(owner).items()]
        states = [
            x.getstate() if x is random else np.random.get_state() if x is np.random else x
            for x in self._generators
        ]
        return [
            pickle.dumps(states),
            *((name, _Same(x)) for name, value in held for x in _opened(value) if _is_value(x)),
        ]

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        restore = self.hold()
        try:
            yield
        finally:
            restore()


class _Same:
    """Compares by identity, as tensors do not."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _opened(value: Any) -> list[Any]:
    if not isinstance(value, dict | list | tuple | set | deque):
        return [value]
    return [x for item in (value.values() if isinstance(value, dict) else value) for x in _opened(item)]


def _hold_generator(generator: Any) -> Restore:
    if isinstance(generator, np.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "get_state"):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    return functools.partial(generator.setstate, generator.getstate())


def _is_value(value: Any) -> bool:
    tensor = keras.ops.is_tensor(value) and not isinstance(value, keras.Variable)
    return tensor or isinstance(value, numbers.Number | np.generic | np.ndarray | str | None)


def _hold_attributes(attributes: dict[str, Any]) -> Restore:
    before, variables = attributes.copy(), len(attributes.get("_variables", ()))
    contents = [_hold_contents(v) for k, v in before.items() if isinstance(v, _MUTABLE) and k[0] != "_"]

    def restore() -> None:
        if len(attributes.get("_variables", ())) > variables:  # A metric has built itself.
            return
        for name, value in before.items():
            now = attributes.get(name)
            if now is not value and _is_value(now) and _is_value(value):
                attributes[name] = value
        for restore_contents in contents:
            restore_contents()

    return restore


def _hold_contents(value: Any) -> Restore:
    if isinstance(value, np.ndarray):
        small = value.flags.writeable and value.nbytes <= _LARGEST_ARRAY
        return functools.partial(np.copyto, value, value.copy()) if small else _nothing
    if isinstance(value, list):  # Past the tracking of Keras's own lists.
        start = max(len(value) - reach.LONGEST, 0)
        return functools.partial(list.__setitem__, value, slice(start, None), value[start:])
    held = value.values() if isinstance(value, dict) else value
    if len(value) > reach.LONGEST or any(isinstance(x, _TRACKED) for x in keras.tree.flatten(list(held))):
        return _nothing
    items = dict(value) if isinstance(value, dict) else list(value)
    return lambda: (value.clear(), (value.extend if isinstance(value, deque) else value.update)(items))


def _nothing() -> None:
    pass
