"""Take back a failed step.

Settings and small variables have an undo point at every step. So have large ones while copying
them is cheap; otherwise they have a snapshot on the host, as often as 1% of the time buys.
Evaluation and prediction hardly ever write large ones, so there a snapshot covers only a new shape's first step.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from keras_memguard.backends import Engine, State
from keras_memguard.core import classify, interrupts
from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.python_state import PythonState, Restore
from keras_memguard.memory import host
from keras_memguard.memory.tracebacks import let_go
from keras_memguard.state import tallies
from keras_memguard.state.snapshot import Snapshot

_STEP_SHARE = 0.02  # Of a step's time, for an undo point.
_BYTES_PER_SECOND = {False: 4e9, True: 2e11}  # Copying on a CPU, and on an accelerator.
_HOST_SHARE = 0.1  # Of the free RAM. A larger snapshot goes to a file, if it can.
_LAST_RESORT_SHARE = 0.8


type Point = Callable[[bool], None]  # Goes back, at any cost if it is given True.


class NoUndo(Exception):
    """There is no room for a copy of the weights."""


class Undo:
    def __init__(self, engine: Engine, is_lone: bool = False) -> None:
        """If each batch `is_lone`, the weights may change between two, so that no copy serves twice."""
        self.is_lone = is_lone
        self._engine, self._variables, self._training = engine, engine.variables, engine.mode == "train"
        self._accelerator = engine.devices.has_accelerator()
        self._python = PythonState(engine.model) if engine.is_eager else None
        self.state = State([], [], [], 0)
        self.copies_fit = False  # As of the latest transaction.
        self._holders: dict[bool, Callable[[], list[Any]]] = {}
        self._snapshot: Snapshot | None = None
        self._open: list[Point] = []  # Those of the transactions that have not ended, oldest first.
        self._failed: Point | None = None  # Until it has been gone back to.
        self._optimizers: list[Any] = []
        self._lost = 0
        self.spoiled = False  # Whether a step has changed weights of which there was no copy.
        self._step_seconds = self._committed_at = 0.0
        self._unbuilt: tuple[anatomy.Unbuilt, set[int]] | None = None

    @contextlib.contextmanager
    def transaction(self, copies_fit: bool, risky: bool, batches: int = 1) -> Iterator[None]:
        """If the block raises, it leaves no trace. With no `batches`, it is a trial and never leaves one.

        A `risky` step has a shape that has not run yet, so its failure must lose no earlier batch.
        One may begin before the last has ended. If that then fails, it takes this one back too.
        """
        self._roll_back()  # In case the last attempt to do so ran out of memory itself.
        self.copies_fit = copies_fit
        point, start = self._hold(risky, batches), time.perf_counter()
        self._open.append(point)
        try:
            yield
        except BaseException as error:
            if is_shortage := bool(classify(error)):
                let_go(error)  # Undoing needs the memory that its traceback holds.
            self._take_back(point, at_any_cost=is_shortage)
            raise
        if batches and point in self._open:
            self._open.remove(point)
            self._commit(batches, start)
        self._take_back(point)

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """The steps within this involve no other process, and leave no trace."""
        with self.transaction(copies_fit=False, risky=True, batches=0), self._engine.alone():
            yield
        interrupts.deliver()

    def refresh(self, has_run: bool = False) -> None:
        """Look again at which variables there are. Unless a step `has_run`, the first may make more."""
        state, model = self._variables.state(), self._engine.model
        if [list(map(id, slots)) for slots in state[:3]] != [list(map(id, slots)) for slots in self.state[:3]]:
            self.drop()
        found = anatomy.optimizers(model)
        self.state, self._optimizers = state, found if self._training else []
        if not (self._step_seconds or has_run):
            self._unbuilt = anatomy.Unbuilt(found), set(map(id, model.metrics_variables))

    def drop(self) -> None:
        """Free every copy."""
        self._roll_back()
        self._holders.clear()
        self._snapshot = None

    def make_room(self) -> None:
        """Free the copies that a callback could miss the memory of."""
        if self.state.large:
            self._holders.pop(True, None)
        if self._snapshot and self._snapshot.in_memory and not self._is_slight():
            self._snapshot = None

    def take_lost(self) -> int:
        """The batches that going back to a snapshot has cost since this was last asked."""
        lost, self._lost = self._lost, 0
        return lost

    def can_overlap(self, copies_fit: bool, batches: int) -> bool:
        """Whether the next transaction may begin before the last has ended."""
        if self._holds_all(copies_fit, False, batches):
            return self._accelerator or not self.state.large  # On a CPU, a second copy would not earn its memory.
        return not (self._training and self._is_stale(risky=False))  # A snapshot has to be of a finished step.

    def _holds_all(self, copies_fit: bool, risky: bool, batches: int) -> bool:
        cheap = self.state.large_bytes / _BYTES_PER_SECOND[self._accelerator] <= _STEP_SHARE * self._step_seconds
        wanted = cheap or batches > 1 or (self.is_lone if self._training else risky)
        return not self.state.large or (copies_fit and wanted)

    def _is_stale(self, risky: bool) -> bool:
        old = self._snapshot
        return not old or bool(old.batches_since and (risky or old.is_due()))

    def _hold(self, risky: bool, batches: int) -> Point:
        state, variables = self.state, self._variables
        whole, mark = self._holds_all(self.copies_fit, risky, batches), None
        if not whole:
            self._holders.pop(True, None)
            if risky or self._training:
                self._renew_snapshot(risky, is_trial=not batches)
                mark = variables.mark(state.large)
        slots = state.settings + state.small + (state.large if whole else [])
        if whole not in self._holders:
            self._holders[whole] = variables.holder(slots)
        others = [tallies.hold(self._optimizers), *variables.hold_others()]
        others += [self._python.hold()] if self._python else []
        return functools.partial(self._restore, slots, self._holders[whole](), whole, mark, others)

    def _renew_snapshot(self, risky: bool, is_trial: bool) -> None:
        is_missing = is_trial and not (self._snapshot and self._snapshot.is_taken)
        if (is_missing or self._is_stale(risky)) and not self._open:
            self._snapshot = None  # Its memory is needed for the next.
            places = self._places(is_trial) if risky or not self.is_lone else iter(())
            self._snapshot = Snapshot(self._variables, self.state.small + self.state.large, places)
        if is_trial and self._snapshot and not self._snapshot.is_taken:
            raise NoUndo

    def _places(self, is_trial: bool) -> Iterator[bool]:
        """Where to try a snapshot: True for RAM, and False for a file."""
        apart = self.copies_fit or self._accelerator
        if apart and self._is_slight():
            yield True
        yield False
        if (apart or is_trial) and self.state.large_bytes < host.tightest().free * _LAST_RESORT_SHARE:
            yield True

    def _is_slight(self) -> bool:
        return self.state.large_bytes < host.tightest().free * _HOST_SHARE

    def _commit(self, batches: int, start: float) -> None:
        now = time.perf_counter()
        self._step_seconds, self._committed_at = (now - max(start, self._committed_at)) / batches, now
        if self.is_lone or not self._training:
            self._snapshot = None
        elif self._snapshot:
            self._snapshot.batches_since += batches
        if self._unbuilt:
            self._unbuilt = None
            self.refresh()

    def _take_back(self, point: Point, at_any_cost: bool = True) -> None:
        if point in self._open:
            self._failed = point
            del self._open[self._open.index(point) :]
            self._roll_back(at_any_cost)

    def _roll_back(self, at_any_cost: bool = True) -> None:
        if self._failed:
            self._failed(at_any_cost)
            self._failed = None

    def _restore(
        self,
        slots: list[Any],
        values: list[Any],
        whole: bool,
        mark: object,
        others: list[Restore],
        at_any_cost: bool,
    ) -> None:
        """Unless `at_any_cost`, weights that are still usable are kept, rather than batches lost."""
        variables, state, snapshot = self._variables, self.state, self._snapshot
        damaged = variables.is_damaged()
        variables.clean_up(state, whole)
        restored = list(zip(slots, values, strict=True))
        if not whole and snapshot and variables.mark(state.large) != mark:
            if not snapshot.is_taken:
                self.spoiled = True
            elif damaged or at_any_cost or not snapshot.batches_since:
                snapshot.restore()
                self._lost, snapshot.batches_since = self._lost + snapshot.batches_since, 0
            del restored[len(state.settings) :]
        for slot, value in restored:
            variables.write(slot, value)
        for restore in others:
            restore()
        if self._unbuilt:
            optimizers, known = self._unbuilt
            optimizers.restore()
            for metric in self._engine.model.metrics:
                if not known.issuperset(map(id, metric.variables)):
                    metric.reset_state()
