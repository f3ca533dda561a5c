"""What the rest of the package asks of a framework as a whole."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import keras

from keras_memguard.backends import scopes
from keras_memguard.backends.engine import COMPILED, Engine, Mode
from keras_memguard.backends.hooks import Hook


class Device(NamedTuple):
    """A device, as the framework's own allocator sees it."""

    name: str
    used: int
    peak: int


class Backend(ABC):
    """Its devices and its processes."""

    # Whether a failed host allocation ends the process rather than raising.
    dies_without_memory = False
    # Whether a batch must divide evenly among the replicas.
    needs_even_shards = False

    @abstractmethod
    def engine(self, model: Any, mode: Mode, function: Any) -> Engine:
        """The engine that stands in for `function`, which Keras made for this mode."""

    def build(self, model: Any, data: Any) -> None:
        """Make the variables that `fit` makes before its first step."""
        model._symbolic_build(data_batch=data)

    @abstractmethod
    def has_accelerator(self) -> bool: ...

    @abstractmethod
    def devices(self) -> list[Device]:
        """The devices in use whose allocator keeps figures."""

    @abstractmethod
    def capacity(self, device: Device) -> int | None:
        """The most that the allocator can come to use there, if that is known."""

    @abstractmethod
    def cards(self) -> dict[str, tuple[int, str]]:
        """By device name, CUDA's number for each card and the card's own name."""

    def reset_peaks(self) -> None:
        return None

    def cached_on_host(self) -> int:
        """Host memory that the allocator has taken for good, and can use again."""
        return 0

    def reserves_double(self) -> bool:
        """Whether steps on a CPU can reserve twice the memory that they touch, which an rlimit counts."""
        return False

    def free(self) -> None:
        """Hand back what the allocator has cached."""
        return None

    def drop_caches(self) -> None:
        """Forget compiled steps, and whatever else keeps dead models alive."""
        COMPILED.clear()

    def hoarders(self, objects: Sequence[Any]) -> int:
        """The bytes that datasets among `objects` keep as whole tensors."""
        return 0

    def on_host(self) -> AbstractContextManager[Any]:
        """Within this, new tensors and datasets stay on the host."""
        return contextlib.nullcontext()

    def sparse_rows(self, sliceable: Any, rows: Any) -> Any:
        """Rows of a sparse or ragged array, from Keras's `Sliceable`, as Keras would feed them."""
        return getattr(sliceable, f"convert_to_{keras.backend.backend()}_compatible")(rows)

    def hooks(self, model: Any) -> list[Hook]:
        """Whatever else the model needs while it is guarded."""
        return []

    def hooks_before(self, model: Any) -> list[Hook]:
        """What the model needs before Keras first calls a callback."""
        return []

    def keeping_scopes(self) -> AbstractContextManager[Any]:
        """However this block ends, the thread is then in the scopes that it was in before."""
        return scopes.restored()

    def settle(self, model: Any) -> None:
        """Leave the model usable after a call that has raised."""
        return None

    def processes(self) -> tuple[int, int]:
        """(This process's number, how many train together)."""
        return 0, 1

    def replicas(self) -> int:
        """The replicas among which Keras's `DataParallel` deals a batch, in all processes together."""
        return self.processes()[1]

    def agree(self, values: Sequence[int]) -> list[int]:
        """The least of each value among all processes."""
        return list(values)

    def leave(self) -> None:
        """This process has failed: let it end without the others, which may be waiting for it in a collective."""
        return None
