"""A framework as a whole: its processes, and what a model needs while it is guarded."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from keras_memguard.backends.devices import Devices
from keras_memguard.backends.engine import COMPILED, Engine
from keras_memguard.keras_internals import scopes
from keras_memguard.keras_internals.feed import Feed
from keras_memguard.keras_internals.hooks import Hook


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
    devices: Callable[..., Devices]  # Takes the model, or nothing.
    processes = Processes()
    empties_variables = False  # Whether Keras takes the values out of a model's variables during a call.

    def cap(self, size: int) -> bool:
        """Before any device is used, limit the allocator to so many bytes. Returns whether it has such a limit."""
        return False

    def as_dataset(self, feed: Feed) -> Any:
        """What Keras's trainer iterates over to get the feed's batches."""
        return feed.tickets()

    def repeated(self, row: Any, count: int) -> Any:
        """An array of one row as the model would get `count` of it, in no more memory."""
        return np.broadcast_to(row, (count, *row.shape[1:]))

    def drop_caches(self) -> None:
        """Forget compiled steps, and whatever else keeps dead models alive."""
        COMPILED.clear()

    def hooks(self, model: Any, settle: Callable[[], None]) -> list[Hook]:
        """Whatever else the model needs while it is guarded. `settle` ends the steps that are still running."""
        return []

    def keeping_scopes(self) -> AbstractContextManager[Any]:
        """However this block ends, the thread is then in the scopes that it was in before."""
        return scopes.restored()

    def settle(self, model: Any) -> None:
        """Leave the model usable after a call that has raised."""
        return None
