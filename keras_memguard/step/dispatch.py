"""Steps that the host starts, and learns the outcome of later. Their transaction stays open until then."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from keras_memguard.backends import Batch

type Finish = Callable[[], Iterable[Any]]  # Waits for the steps, and gives the outputs of each.


class Dispatch:
    """One batch or several, which are kept until they are known to have run. `error` is their loader's."""

    def __init__(self, batches: list[Batch], error: Exception | None = None, ends_load: bool = True) -> None:
        self.batches, self.error, self.ends_load = batches, error, ends_load
        self.outputs: list[Any] | None = None
        self.failure: Exception | None = None
        self._open: tuple[contextlib.ExitStack, Finish] | None = None
        self.is_running = False

    @property
    def is_new(self) -> bool:
        return self._open is None and self.outputs is None and self.failure is None

    def start(self, transaction: AbstractContextManager[None], launch: Callable[[], Finish]) -> None:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(transaction)
                finish, self.is_running = launch(), True
            except Exception as error:  # It may be the doing of the dispatch before, which has to end first.
                finish = functools.partial(_raise, error)
            self._open = stack.pop_all(), finish

    def end(self) -> None:
        """Wait for the steps. If they have failed, they are undone, and so are any that were started after them."""
        if opened := self._open:
            self._open, self.is_running = None, False
            try:
                with opened[0]:
                    self.outputs = list(opened[1]())
            except Exception as error:
                self.outputs, self.failure = None, error

    def forget(self) -> None:
        """Its steps have been undone with those before them."""
        if self._open:
            self._open[0].close()
        self._open, self.failure, self.is_running = None, None, False

    def singly(self) -> list[Dispatch]:
        *first, last = ([batch] for batch in self.batches)
        return [*(Dispatch(each, ends_load=False) for each in first), Dispatch(last, self.error, self.ends_load)]


def _raise(error: Exception) -> Iterable[Any]:
    raise error
