"""A copy of the model's state on the host."""

import contextlib
import io
import pickle
import tempfile
import time
import weakref
from collections.abc import Iterable
from typing import Any

from keras_memguard.backends import Variables

_RUN_SHARE = 0.01  # Of the run's time, for snapshots.


class Snapshot:
    """Goes to the first of `places` that has room, if any has: True is RAM, and False a temporary file."""

    def __init__(self, variables: Variables, slots: list[Any], places: Iterable[bool]) -> None:
        start = time.perf_counter()
        self._variables, self._slots = variables, slots
        self._file: Any = None
        self.is_taken = any(map(self._write, places))
        self.in_memory = isinstance(self._file, io.BytesIO)
        self.batches_since = 0
        now = time.perf_counter()
        self._good_until = now + (now - start) / _RUN_SHARE

    def _write(self, in_memory: bool) -> bool:
        try:
            with contextlib.ExitStack() as closing:
                file = closing.enter_context(io.BytesIO() if in_memory else tempfile.TemporaryFile())  # noqa: SIM115
                for slot in self._slots:
                    pickle.dump(self._variables.read(slot), file, protocol=5)
                file.flush()
                weakref.finalize(self, closing.pop_all().close)
                self._file = file
        except OSError:  # The folder is full, or cannot be written.
            pass
        except MemoryError:
            if not in_memory:
                raise
        return self._file is not None

    def is_due(self) -> bool:
        """Whether the run has gone on for long enough to pay for another."""
        return time.perf_counter() > self._good_until

    def restore(self) -> None:
        assert self._file
        self._file.seek(0)
        for slot in self._slots:
            self._variables.write(slot, pickle.load(self._file))
