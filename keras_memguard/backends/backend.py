"""A framework as a whole: its devices, its processes, and what a model needs while it is guarded."""

import contextlib
import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from keras_memguard.backends.engine import COMPILED, Engine
from keras_memguard.keras_internals import scopes
from keras_memguard.keras_internals.feed import Feed
from keras_memguard.keras_internals.hooks import Hook
from keras_memguard.memory import heap


class Device(NamedTuple):
    """A device, as the framework's own allocator sees it."""

    name: str
    used: int
    peak: int


class Devices(ABC):
    dies_without_memory = False  # Whether a failed host allocation ends the process, rather than raising.

    @abstractmethod
    def has_accelerator(self) -> bool: ...

    @abstractmethod
    def in_use(self) -> list[Device]:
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
        """Whether the allocator on a CPU can reserve twice the memory that it touches, which an rlimit counts."""
        return False

    def collect(self) -> None:
        """Free garbage and allocator caches, and nothing that is costly to make again."""
        gc.collect()
        heap.trim()

    def hoarders(self, objects: Sequence[Any]) -> int:
        """The bytes that datasets among `objects` keep as whole tensors."""
        return 0

    def on_host(self) -> AbstractContextManager[Any]:
        """Within this, new tensors and datasets stay on the host."""
        return contextlib.nullcontext()


class Processes:
    """Those that train together."""

    needs_even_shards = False  # Whether a batch must divide evenly among the replicas.

    def rank(self) -> int:
        """This process's number, from 0."""
        return 0

    def count(self) -> int:
        return 1

    def replicas(self) -> int:
        """The replicas among which Keras's `DataParallel` deals a batch, in all processes together."""
        return self.count()

    def agree(self, values: Sequence[int]) -> list[int]:
        """The least of each value among all processes."""
        return list(values)

    def leave(self) -> None:
        """This process has failed: let it end without the others, which may be waiting for it in a collective."""
        return None


class Backend:
    engine: Callable[..., Engine]  # Takes the model, the mode, and the function that Keras has made for it.
    devices: Devices
    processes = Processes()
    empties_variables = False  # Whether Keras takes the values out of a model's variables during a call.

    def as_dataset(self, feed: Feed) -> Any:
        """What Keras's trainer iterates over to get the feed's batches."""
        return feed.tickets()

    def repeated(self, row: Any, count: int) -> Any:
        """An array of one row as the model would get `count` of it, in no more memory."""
        return np.broadcast_to(row, (count, *row.shape[1:]))

    def drop_caches(self) -> None:
        """Forget compiled steps, and whatever else keeps dead models alive."""
        COMPILED.clear()

    def hooks(self, model: Any) -> list[Hook]:
        """Whatever else the model needs while it is guarded."""
        return []

    def keeping_scopes(self) -> AbstractContextManager[Any]:
        """However this block ends, the thread is then in the scopes that it was in before."""
        return scopes.restored()

    def settle(self, model: Any) -> None:
        """Leave the model usable after a call that has raised."""
        return None
