"""The state that steps change. A slot is the framework's own storage for one variable on one replica."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_memguard.core import MIB, Mode
from keras_memguard.keras_internals import anatomy, reach

SMALL = MIB  # Variables up to this size in all have an undo point at every step, whatever the step takes.


class State(NamedTuple):
    """The slots that a step may write."""

    settings: list[Any]  # See `anatomy.settings`.
    small: list[Any]
    large: list[Any]
    large_bytes: int


class Variables(ABC):
    def __init__(self, model: Any, mode: Mode) -> None:
        self.model, self.mode = model, mode

    def state(self) -> State:
        attached = reach.attachments(self.model)
        may_update = self.mode == "train" or anatomy.overrides(self.model, f"{self.mode}_step")
        optimizers = anatomy.optimizers(self.model, attached) if may_update else []
        kept = anatomy.settings(self.model, optimizers)
        others = anatomy.written(self.model, attached, optimizers, self.mode) + anatomy.global_seed()
        settings = anatomy.unique(slot for variable in kept for slot in self.slots(variable))
        taken = set(map(id, settings))
        slots = [slot for variable in others for slot in self.slots(variable)] + self.loose_slots(
            attached + self.captured()
        )
        state, total = State([] if self.mode == "predict" else settings, [], [], 0), 0
        for slot in sorted(anatomy.unique(slots), key=self.size):
            if id(slot) not in taken:
                total += self.size(slot)
                (state.large if total > SMALL else state.small).append(slot)
        return state._replace(large_bytes=sum(map(self.size, state.large)))

    @abstractmethod
    def slots(self, variable: Any) -> list[Any]: ...

    def captured(self) -> list[Any]:
        """The framework's variables that traced steps use."""
        return []

    def loose_slots(self, attached: list[Any]) -> list[Any]:
        """State that Keras does not track."""
        return []

    def hold_others(self) -> list[Callable[[], object]]:
        """Functions that put the framework's own optimizers back as they are now, apart from their slots."""
        return []

    @abstractmethod
    def size(self, slot: Any) -> int: ...

    @abstractmethod
    def holder(self, slots: list[Any]) -> Callable[[], list[Any]]:
        """A function that gives the slots' present values, safe from the next step."""

    @abstractmethod
    def read(self, slot: Any) -> Any:
        """A slot's value on the host. It may share the slot's memory."""

    @abstractmethod
    def write(self, slot: Any, value: Any) -> None:
        """Set a slot to a value from `holder` or `read`."""

    def mark(self, slots: list[Any]) -> object:
        """Equal to an earlier mark only if the slots are certainly as they were then."""
        return object()

    def is_damaged(self) -> bool:
        """Whether an unfinished step has taken variables' memory with it."""
        return False

    def clean_up(self, state: State, all_held: bool) -> None:
        """Drop what a failed step has left, and make the state writable again."""
        return None

    def values(self) -> list[tuple[Any, Any]]:
        """The variables that do not hold their own value during a call, each with that value."""
        return []

    @contextlib.contextmanager
    def unchanged(self, slots: list[Any]) -> Iterator[None]:
        """After this, the slots are as they were before."""
        before = [np.array(self.read(slot)) for slot in slots]
        try:
            yield
        finally:
            for slot, value in zip(slots, before, strict=True):
                self.write(slot, value)
