"""The guarded step: take the batch, have an undo point, run; on failure undo, choose a size, run again."""

import math
import time
from collections import deque
from typing import Any, NoReturn

from keras_memguard import backends, diagnosis, release, splittable
from keras_memguard.accumulation import Accumulating
from keras_memguard.backends.engine import SLOW_LOAD_SECONDS, Batch, Engine
from keras_memguard.backends.keras_call import asks_for_more, steps_ahead
from keras_memguard.errors import classify
from keras_memguard.halving import Halving
from keras_memguard.job import Job
from keras_memguard.memory.tracebacks import let_go
from keras_memguard.narration import Narrator
from keras_memguard.pieces import Method, Predicting, Summing
from keras_memguard.planning import Plan, Planner, Stuck
from keras_memguard.splitting import Sizes
from keras_memguard.undo import Undo
from keras_memguard.units import MIB

# Steps share a dispatch only while they are so small that dispatching is what takes the time.
_LIGHT_STEP = 96 * MIB
_LIGHT_BATCH = 2**18  # Elements.
_MOST_AHEAD = 64
_MOST_ELEMENTS = 2**21  # In the batches of one dispatch.


def _method(engine: Engine, job: Job) -> Method:
    if engine.mode != "train":
        return Summing(engine) if engine.mode == "test" else Predicting(engine)
    return Accumulating(engine) if job.options.on_oom == "accumulate" else Halving(engine, job.options.lr_scaling)


class Recovery:
    """Stands in for the model's train, test or predict function."""

    def __init__(self, engine: Engine, job: Job, sizes: Sizes, narrator: Narrator) -> None:
        self.engine, self._job, self._narrator = engine, job, narrator
        self._method = _method(engine, job)
        self._undo = Undo(engine)
        self._planner = Planner(engine, self._undo, self._method, job.options, sizes)
        self._execution = engine.model.steps_per_execution
        self._ahead: deque[Any] = deque()  # Results of steps that have run before Keras asked.
        self._group = 0  # The steps in a shared dispatch.
        self._steps_in_run = 0
        self._came_slowly = False  # The batches of the last shared dispatch.
        self._may_share = engine.many_pays_from < math.inf

    def __call__(self, *args: Any) -> list[Any]:
        """The outputs of the batches in one of Keras's steps."""
        if self._ahead:
            self._narrator.step += 1
            return [self._ahead.popleft()]
        if self._execution == 1 and self._may_share and self._group > 1 and self._group <= len(steps_ahead()):
            return self._run_ahead(args)
        return self._run_all(self.engine.receive(args, self._execution))

    def _run_ahead(self, args: tuple[Any, ...]) -> list[Any]:
        start = time.perf_counter()
        batches = self.engine.receive(args, self._group)
        slow = time.perf_counter() - start > SLOW_LOAD_SECONDS * len(batches)
        first, *others = self._run_all(batches)
        # A pipeline's short buffer is soon full, and it then idles through the dispatch. Once may be its start-up.
        if slow and self._came_slowly:
            self._may_share = False
        self._came_slowly = slow
        self._ahead.extend(others)
        self._narrator.step -= len(others)
        return [first]

    def _run_all(self, batches: list[Batch]) -> list[Any]:
        return self._run_together(batches) or list(map(self._run, batches))

    def _run_together(self, batches: list[Batch]) -> list[Any] | None:
        """Run steps in one dispatch. If that fails in any way, they are undone, to be run one by one."""
        first = batches[0]
        if not (self._may_share and 1 < len(batches) == self._group):
            return None
        if any(batch.shapes != first.shapes for batch in batches) or not self._is_light(first):
            return None
        try:
            self._undo.begin(risky=False, insist=True)
            outputs = self.engine.run_many(batches, self._steps_in_run)
        except BaseException as error:
            self._undo.roll_back()
            if not isinstance(error, Exception):
                raise
            self._may_share = False
            return None
        self._undo.commit(len(batches))
        self._narrator.step += len(batches)
        return outputs

    def _is_light(self, batch: Batch) -> bool:
        plan = self._planner.known(batch)
        plain = plan is not None and not plan.risky and self._method.is_plain(plan.cuts, plan.ratio)
        small = self._planner.footprint <= _LIGHT_STEP and batch.elements <= _LIGHT_BATCH
        return plain and small and self._undo.copies_fit

    def _choose_group(self, batch: Batch) -> None:
        steps = steps_ahead().stop if self._may_share and self._is_light(batch) else 0
        self._steps_in_run = max(self._steps_in_run, steps * self._job.epochs)
        if self._execution > 1:
            self._group = self._execution
        elif steps > 3 and self._steps_in_run >= self.engine.many_pays_from:
            most = min(_MOST_AHEAD, _MOST_ELEMENTS // max(batch.elements, 1))
            if self.engine.mode == "predict":  # The outputs of all are on the device together.
                most = min(most, int(_LIGHT_STEP // max(self._planner.footprint, 1)))
            self._group = (steps - 1) // math.ceil((steps - 1) / most)  # The last batch may be short.

    def _run(self, batch: Batch) -> Any:
        failures: list[Exception] = []
        try:
            while (done := self._attempt(batch, failures)) is None:
                pass
        except Stuck as stuck:
            self._give_up(stuck, failures)
        plan, outputs = done
        if plan.risky or failures or not self._narrator.knows(plan):
            self._planner.succeeded(batch, plan)
            self._narrator.ran(plan, self._method, self._undo, classify(failures[0]) if failures else None)
            self._choose_group(batch)
        self._narrator.step += 1
        return outputs

    def _attempt(self, batch: Batch, failures: list[Exception]) -> tuple[Plan, Any] | None:
        """Run the batch; or undo it, add to `failures` and return None."""
        plan = None
        try:
            plan = self._planner.plan(batch)
            if self.engine.is_starved and not plan.risky and self._planner.has_room_to_load and asks_for_more():
                self.engine.load_beside(batch)
            self._undo.begin(plan.risky)
            if self._method.is_plain(plan.cuts, plan.ratio):
                outputs = self.engine.run(batch)
            else:
                outputs = self._method.run(batch, plan.cuts, plan.ratio)
            self._undo.commit()
            return plan, outputs
        except BaseException as error:
            if not isinstance(error, Exception) or not (kind := classify(error)):
                self._stop()
                if failures and isinstance(error, Exception) and not isinstance(error, Stuck):
                    raise Stuck(batch.rows, splittable.needs_its_size(error)) from error
                raise
            let_go(error)
            failures.append(error)
        # Go on outside the handler: its traceback keeps the failed tensors alive.
        self._undo.roll_back()
        release.collect()
        if kind == "maybe" and any(classify(earlier) == "maybe" for earlier in failures[:-1]):
            raise Stuck(0)
        self._planner.failed(batch, plan, kind)
        return None

    def _stop(self) -> None:
        self._undo.roll_back(only_if_free=True)
        self._undo.drop()
        self._narrator.lost(self._undo)

    def _give_up(self, stuck: Stuck, failures: list[Exception]) -> NoReturn:
        self._stop()
        backends.active().leave()
        error = failures[0] if failures else stuck.failure or MemoryError("The step would not fit in memory.")
        diagnosis.explain_step(error, self.engine, stuck, self._job.options)
        raise error from stuck.__cause__
