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
from keras_memguard.state.snapshot import Snapshot

_STEP_SHARE = 0.02  # Of a step's time, for an undo point.
_BYTES_PER_SECOND = {False: 4e9, True: 2e11}  # Copying on a CPU, and on an accelerator.
_HOST_SHARE = 0.1  # Of the free RAM. A larger snapshot goes to a file, if it can.
_LAST_RESORT_SHARE = 0.8


class NoUndo(Exception):
    """There is no room for a copy of the weights."""


class Undo:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._variables, self._training = engine, engine.variables, engine.mode == "train"
        self._accelerator = engine.devices.has_accelerator()
        self._python = PythonState(engine.model) if engine.is_eager else None
        self.state = State([], [], [], 0)
        self.copies_fit = False  # As of the latest transaction.
        self._holders: dict[bool, Callable[[], list[Any]]] = {}
        self._snapshot: Snapshot | None = None
        self._point: Callable[[bool], None] | None = None
        self._lost = 0
        self.spoiled = False  # Whether a step has changed weights of which there was no copy.
        self._step_seconds = 0.0
        self._unbuilt: tuple[anatomy.Unbuilt, set[int]] | None = None

    @contextlib.contextmanager
    def transaction(self, copies_fit: bool, risky: bool, batches: int = 1) -> Iterator[None]:
        """If the block raises, it leaves no trace. With no `batches`, it is a trial and never leaves one.

        A `risky` step has a shape that has not run yet, so its failure must lose no earlier batch.
        """
        self._roll_back()  # In case the last attempt to do so ran out of memory itself.
        self.copies_fit = copies_fit
        self._point, start = self._hold(risky, batches), time.perf_counter()
        try:
            yield
        except BaseException as error:
            if is_shortage := bool(classify(error)):
                let_go(error)  # Undoing needs the memory that its traceback holds.
            self._roll_back(at_any_cost=is_shortage)
            raise
        if batches:
            self._commit(batches, time.perf_counter() - start)
        self._roll_back()

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """The steps within this involve no other process, and leave no trace."""
        with self.transaction(copies_fit=False, risky=True, batches=0), self._engine.alone():
            yield
        interrupts.deliver()

    def refresh(self) -> None:
        """Look again at which variables there are."""
        state, model = self._variables.state(), self._engine.model
        if [list(map(id, slots)) for slots in state[:3]] != [list(map(id, slots)) for slots in self.state[:3]]:
            self.drop()
        self.state = state
        if not self._step_seconds:  # The first eager step makes optimizers' and metrics' variables as it goes.
            self._unbuilt = anatomy.Unbuilt(anatomy.optimizers(model)), set(map(id, model.metrics_variables))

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

    def _hold(self, risky: bool, batches: int) -> Callable[[bool], None]:
        """An undo point, as the function that goes back to it."""
        state, variables = self.state, self._variables
        cheap = state.large_bytes / _BYTES_PER_SECOND[self._accelerator] <= _STEP_SHARE * self._step_seconds
        wanted = cheap or batches > 1 or (risky and not self._training)
        whole, mark = not state.large or (self.copies_fit and wanted), None
        if not whole:
            self._holders.pop(True, None)
            if risky or self._training:
                self._renew_snapshot(risky, is_trial=not batches)
                mark = variables.mark(state.large)
        slots = state.settings + state.small + (state.large if whole else [])
        if whole not in self._holders:
            self._holders[whole] = variables.holder(slots)
        values, python = self._holders[whole](), self._python.hold() if self._python else None
        return functools.partial(self._restore, slots, values, whole, mark, python)

    def _renew_snapshot(self, risky: bool, is_trial: bool) -> None:
        old = self._snapshot
        if not old or (old.batches_since and (risky or old.is_due())) or (is_trial and not old.is_taken):
            old = self._snapshot = None  # Its memory is needed for the next.
            self._snapshot = Snapshot(self._variables, self.state.small + self.state.large, self._places(is_trial))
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

    def _commit(self, batches: int, seconds: float) -> None:
        self._point, self._step_seconds = None, seconds / batches
        if not self._training:
            self._snapshot = None
        elif self._snapshot:
            self._snapshot.batches_since += batches
        if self._unbuilt:
            self._unbuilt = None
            self.refresh()

    def _roll_back(self, at_any_cost: bool = True) -> None:
        if self._point:
            self._point(at_any_cost)
            self._point = None

    def _restore(
        self,
        slots: list[Any],
        values: list[Any],
        whole: bool,
        mark: object,
        python: Restore | None,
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
        if python:
            python()
        if self._unbuilt:
            optimizers, known = self._unbuilt
            optimizers.restore()
            for metric in self._engine.model.metrics:
                if not known.issuperset(map(id, metric.variables)):
                    metric.reset_state()
