"""Run a batch. If memory runs out, undo it, and run it another way."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

from keras_memguard import backends
from keras_memguard.backends import Batch, Engine
from keras_memguard.core import classify
from keras_memguard.memory.tracebacks import shortage_from
from keras_memguard.planning import obstacles
from keras_memguard.planning.planner import Planner
from keras_memguard.planning.stuck import Stuck
from keras_memguard.state.undo import Undo
from keras_memguard.step.events import Abandoned, Event, Ran


class Loop:
    def __init__(self, engine: Engine, undo: Undo, planner: Planner) -> None:
        self._engine, self._undo, self._planner = engine, undo, planner
        self._told: set[object] = set()

    def run(self, batch: Batch, emit: Callable[[Event], None], failure: Exception | None = None) -> Any:
        """A `failure` is that of an attempt by the known plan, which has been undone."""
        planner, failures = self._planner, list[Exception]()
        try:
            if failure:
                failures.append(shortage_from(failure))
                planner.rule_out(batch, planner.known(batch), failure)
            while True:
                plan = None
                try:
                    plan = planner.plan_for(batch)
                    with self._undo.transaction(plan.forecast.copies_fit, plan.risky):
                        outputs = plan.run(batch)
                    break
                except Exception as error:
                    failures.append(shortage_from(error))
                planner.rule_out(batch, plan, failures[-1])
        except BaseException as error:
            self._abandon(batch, error, failures, emit)
        way = (plan.strategy, plan.full, plan.size, plan.forecast.way)
        if plan.risky or failures or way not in self._told:
            self._told.add(way)
            kind, grown_from = classify(failures[0]) if failures else None, planner.succeeded(batch, plan)
            emit(Ran(batch, plan, kind, self._undo.take_lost(), grown_from, planner.is_resumed))
        return outputs

    def _abandon(
        self, batch: Batch, error: BaseException, failures: list[Exception], emit: Callable[[Event], None]
    ) -> NoReturn:
        """Raise the back end's first error if no plan is left, and any other error as it was."""
        self._undo.drop()
        stuck, cause = error if isinstance(error, Stuck) else None, None
        is_fault_in_pieces = failures and not stuck and isinstance(error, Exception)
        if is_fault_in_pieces and (
            reason := obstacles.needs_its_size(self._engine, batch, math.ceil(batch.rows / 2))
        ):
            stuck, cause = Stuck(batch.rows, reason), error
        if stuck:
            backends.active().processes.leave()
            self._planner.examine(batch, stuck)
            error = next(iter(failures), stuck.measured.failure) or MemoryError("The step would not fit in memory.")
        emit(
            Abandoned(
                batch,
                self._engine,
                error,
                stuck,
                classify(failures[0]) if failures else None,
                self._undo.take_lost(),
            )
        )
        if stuck:
            raise error from cause
        raise error
