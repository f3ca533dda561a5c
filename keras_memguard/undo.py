"""Take back a failed step.

Settings and small variables have an undo point at every step. So have large ones while copying
them is cheap; otherwise they have a snapshot on the host, as often as 1% of the time buys.
"""

import io
import pickle
import tempfile
import time
import weakref
from collections.abc import Callable
from typing import Any

from keras_memguard import backends
from keras_memguard.backends import anatomy
from keras_memguard.backends.engine import Engine, State
from keras_memguard.memory import host

_STEP_SHARE = 0.02  # Of a step's time, for an undo point.
_RUN_SHARE = 0.01  # Of the run's time, for snapshots.
_BYTES_PER_SECOND = {False: 4e9, True: 2e11}  # Copying on a CPU, and on an accelerator.


class Snapshot:
    """Values on the host, or in a temporary file where the host has no room for them."""

    def __init__(self, engine: Engine, slots: list[Any], in_memory: bool) -> None:
        start = time.perf_counter()
        self._engine, self._slots = engine, slots
        self._file = io.BytesIO() if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for slot in slots:
            pickle.dump(engine.read(slot), self._file, protocol=5)
        now = time.perf_counter()
        self.good_until = now + (now - start) / _RUN_SHARE
        self.batches_since = 0

    def restore(self) -> None:
        self._file.seek(0)
        for slot in self._slots:
            self._engine.write(slot, pickle.load(self._file))


class Undo:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._speed = _BYTES_PER_SECOND[backends.active().has_accelerator()]
        self.state = State([], [], [], 0)
        self.copies_fit = False
        self.lost = 0  # Batches that going back to a snapshot has cost.
        self._holders: dict[bool, Callable[[], list[Any]]] = {}
        self._snapshot: Snapshot | None = None
        self._point: list[Any] | None = None
        self.exact = True
        self._mark: object = None
        self._started = self._step_seconds = 0.0
        self._first: tuple[anatomy.Unbuilt, set[int]] | None = None
        self._fresh = True

    def refresh(self) -> None:
        """Look again at which variables there are."""
        state = self._engine.state()
        if [list(map(id, slots)) for slots in state[:3]] != [list(map(id, slots)) for slots in self.state[:3]]:
            self.drop()
        self.state = state
        if self._fresh:  # Eager steps make optimizers' and metrics' variables as they go.
            model = self._engine.model
            self._first = anatomy.Unbuilt(anatomy.optimizers(model)), set(map(id, model.metrics_variables))

    def drop(self) -> None:
        """Free every copy."""
        self._holders.clear()
        self._snapshot = self._point = None

    def _held(self, exact: bool) -> list[Any]:
        return self.state.settings + self.state.small + (self.state.large if exact else [])

    def begin(self, risky: bool, insist: bool = False) -> None:
        """Make an undo point. A `risky` step has a shape that has not run yet, and can lose nothing."""
        state = self.state
        cheap = insist or state.large_bytes / self._speed <= _STEP_SHARE * self._step_seconds
        self.exact = exact = not state.large or (self.copies_fit and cheap)
        if not exact:
            self._holders.pop(True, None)
            old = self._snapshot
            if old is None or (old.batches_since and (risky or time.perf_counter() > old.good_until)):
                del old
                self._snapshot = None
                self._snapshot = Snapshot(self._engine, state.small + state.large, self._host_has_room())
            self._mark = self._engine.mark(state.large)
        if exact not in self._holders:
            self._holders[exact] = self._engine.holder(self._held(exact))
        self._point = self._holders[exact]()
        self._started = time.perf_counter()

    def _host_has_room(self) -> bool:
        apart = self.copies_fit or backends.active().has_accelerator()
        return apart and host.tightest().free > 4 * self.state.large_bytes

    def commit(self, batches: int = 1) -> None:
        self._point = None
        self._step_seconds = (time.perf_counter() - self._started) / batches
        if self._snapshot:
            self._snapshot.batches_since += batches
        if self._fresh:
            self._fresh, self._first = False, None
            self.refresh()

    def roll_back(self, only_if_free: bool = False) -> None:
        """Go back to the undo point. With `only_if_free`, keep usable weights rather than lose batches."""
        point, self._point = self._point, None
        if point is None:
            return
        engine, state, snapshot = self._engine, self.state, self._snapshot
        damaged = engine.is_damaged()
        engine.clean_up(state, self.exact)
        restored = list(zip(self._held(self.exact), point, strict=True))
        if not self.exact and snapshot and engine.mark(state.large) != self._mark:
            if damaged or not (only_if_free and snapshot.batches_since):
                snapshot.restore()
                self.lost += snapshot.batches_since
                snapshot.batches_since = 0
            del restored[len(state.settings) :]
        for slot, value in restored:
            engine.write(slot, value)
        if self._first:
            unbuilt, known = self._first
            unbuilt.restore()
            for metric in engine.model.metrics:
                if not known.issuperset(map(id, metric.variables)):
                    metric.reset_state()
