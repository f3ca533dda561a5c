"""The devices that a model computes on."""

import contextlib
import gc
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import keras

from keras_memguard.memory import heap


class Device(NamedTuple):
    """A device, as the framework's own allocator sees it."""

    name: str
    used: int
    peak: int


class Devices(ABC):
    """Made from a model, in the thread that calls Keras, whose device scope no other thread sees.

    With no model, they are all that this process uses.
    """

    dies_without_memory = False  # Whether a failed host allocation ends the process, rather than raising.
    are_mirrored = False  # Whether a `tf.distribute` strategy has a replica on each of several.
    _scope: Any

    @abstractmethod
    def has_accelerator(self) -> bool: ...

    @abstractmethod
    def in_use(self) -> list[Device]:
        """Those whose allocator keeps figures."""

    @abstractmethod
    def capacity(self, device: Device) -> int | None:
        """The most that the allocator can come to use there, if that is known."""

    @abstractmethod
    def cards(self) -> dict[int, str]:
        """The cards' names, by CUDA's number for each."""

    def scope(self) -> AbstractContextManager[Any]:
        """The user's device scope, for another thread to enter."""
        return keras.device(self._scope)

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
