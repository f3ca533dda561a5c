"""The state of a JAX model: the lists of arrays that Keras passes to each step, kept up to date in place."""

import contextlib
import functools
import itertools
from collections import UserList
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from keras_memguard.backends import Devices, State, Variables
from keras_memguard.backends.jax.tensors import copied, local, own_copy, put
from keras_memguard.core import Mode
from keras_memguard.keras_internals import anatomy, trainers


class Slot(NamedTuple):
    group: int
    position: int
    nbytes: int


def _untracked(values: list[Any]) -> UserList[Any]:
    """A view that Keras does not search for variables, as it does a list, after every step."""
    view: UserList[Any] = UserList()
    view.data = values
    return view


class JaxVariables(Variables):
    def __init__(self, model: Any, mode: Mode, donates: bool, replicated: Any, devices: Devices) -> None:
        super().__init__(model, mode)
        self._replicated, self._devices = replicated, devices
        self.groups = [
            getattr(model.optimizer, "variables", []) if name == "optimizer_variables" else getattr(model, name)
            for name in trainers.JAX_GROUPS[mode]
        ]
        self.all: list[Slot] = []
        self._by_variable: dict[int, list[Slot]] = {}
        for i, group in enumerate(self.groups):
            for j, variable in enumerate(group):
                self.all.append(Slot(i, j, anatomy.nbytes([variable])))
                self._by_variable.setdefault(id(variable), []).append(self.all[-1])
        self._lists: Any = None
        self.shown: Any = None  # The same, as Keras gets them back.
        self._state = super().state()
        # Only large variables are donated to the step. The others keep their old value for free.
        self.donated = self._state.large if donates else []
        self.kept = sorted(set(self.all).difference(self.donated))

    def adopt(self, lists: Any) -> None:
        if lists is not self.shown:
            self._lists = tuple(getattr(group, "data", group) for group in lists)
            self.shown = tuple(map(_untracked, self._lists))
        trainers.jax_note_state(self.model, self.mode, self._lists)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Within this, the lists are filled from the variables, as if Keras had been called."""
        self._lists = tuple([variable.value for variable in group] for group in self.groups)
        try:
            yield
        finally:
            for variable, value in self.values():
                variable.assign(value)

    def get(self, slots: list[Slot]) -> list[Any]:
        lists = self._lists
        return [lists[group][position] for group, position, _ in slots]

    def set(self, slots: Iterable[Slot], values: Iterable[Any]) -> None:
        lists = self._lists
        for (group, position, _), value in zip(slots, values, strict=True):
            lists[group][position] = value

    def values(self) -> list[tuple[Any, Any]]:
        return list(zip(itertools.chain(*self.groups), self.get(self.all), strict=True))

    def state(self) -> State:
        return self._state

    def slots(self, variable: Any) -> list[Any]:
        return self._by_variable.get(id(variable), [])

    def size(self, slot: Any) -> int:
        return slot.nbytes

    def holder(self, slots: list[Any]) -> Callable[[], list[Any]]:
        if set(slots).isdisjoint(self.donated):
            return functools.partial(self.get, slots)

        def hold() -> list[Any]:
            # The step takes the copies. If one cannot be made, the step fails, and nobody has to wait to find out.
            values = self.get(slots)
            self.set(self.donated, copied(self.get(self.donated)))
            return values

        return hold

    def read(self, slot: Any) -> Any:
        # A copy: JAX does not donate an array while NumPy has a view of it.
        return np.array(local(self.get([slot])[0]))

    def write(self, slot: Any, value: Any) -> None:
        if not isinstance(value, jax.Array):
            self.set([slot], [None])  # There may be no room for the old value beside the new.
            with self._devices.scope():
                value = put(self._replicated, np.array(value)) if self._replicated else own_copy(value)
        self.set([slot], [value])

    def is_damaged(self) -> bool:
        try:
            jax.block_until_ready(self.get(self.donated))
        except RuntimeError:  # Deleted, or the result of a step that failed.
            return True
        return False
