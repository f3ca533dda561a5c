"""Take batches from Keras and hand them to the loop, faster where nobody could tell.

Small steps run ahead of Keras, many in one dispatch. A slow loader is asked for its next batch during a step.
"""

import contextlib
import functools
import itertools
import math
import time
from collections import deque
from typing import Any

from keras_memguard.backends import Batch, Engine
from keras_memguard.core import MIB
from keras_memguard.keras_internals.keras_call import asks_for_more, steps_ahead
from keras_memguard.memory.tracebacks import shortage_from
from keras_memguard.planning.planner import Planner
from keras_memguard.planning.search import Experience
from keras_memguard.state.undo import Undo
from keras_memguard.step.events import Event, Listener, Ran
from keras_memguard.step.job import Job
from keras_memguard.step.loop import Loop
from keras_memguard.strategies import Plan, Whole

# Steps share a dispatch only while they are so small that dispatching is what takes the time.
_LIGHT_STEP = 96 * MIB
_LIGHT_BATCH = 2**18  # Elements.
_FEWEST_STEPS = 4  # In a pass.
_MOST_AHEAD = 64
_MOST_ELEMENTS = 2**21  # In the batches of one dispatch.
_SLOW_LOAD_SECONDS = 1e-3  # Where a batch takes longer, it gains more to load during a step.
_MOST_SLOW_GROUPS = 2  # In a row. One may be the pipeline's start-up.

type Loaded = tuple[list[Batch], Exception | None]  # The loader's error comes after the steps before it.


class Runner:
    """Stands in for the model's train, test or predict function."""

    def __init__(
        self, engine: Engine, job: Job, experience: Experience, listen: Listener, epochs: int, step: int
    ) -> None:
        self.engine, self._listen, self._epochs = engine, listen, epochs
        self.step = step  # The batches that have run in this pass.
        self._undo = Undo(engine)
        self._planner = Planner(engine, self._undo, job.options, experience, job.watch)
        self._loop = Loop(engine, self._undo, self._planner)
        self._execution = engine.model.steps_per_execution
        self._ahead: deque[Any] = deque()  # The results of steps that have run before Keras asked, or an error.
        self._early: tuple[Any, Loaded] | None = None  # An iterator, and what it gave before Keras asked.
        self._group = 0  # The steps in a shared dispatch.
        self._steps_in_run = 0
        self._loaded_slowly = False
        self._slow_groups = 0
        self._may_share = engine.many_pays_from < math.inf

    def begin_pass(self) -> None:
        self.step = 0

    def end_pass(self) -> None:
        self._undo.make_room()

    def close(self) -> None:
        self._planner.close()

    def __call__(self, *args: Any) -> list[Any]:
        """The outputs of the batches in one of Keras's steps."""
        if not self._ahead:
            batches, error = self._take(args)
            if len(batches) == 1:
                self._ahead.append(self._run(self._loading_beside(batches[0], args)))
            elif batches:
                self._ahead.extend(self._run_together(batches) or list(map(self._run, batches)))
            if error:
                self._ahead.append(error)
        results = [self._ahead.popleft() for _ in range(len(self._ahead) if self._execution > 1 else 1)]
        if isinstance(results[-1], Exception):
            raise results.pop()
        return results

    def _take(self, args: tuple[Any, ...]) -> Loaded:
        early, self._early = self._early, None
        if early and early[0] is args[-1]:
            return early[1]
        # A slow pipeline's short buffer is soon full, and it then idles through the dispatch.
        may_share = self._may_share and self._execution == 1 and self._slow_groups < _MOST_SLOW_GROUPS
        if not (may_share and 1 < self._group <= len(steps_ahead())):
            return self._load(args, self._execution)
        loaded = self._load(args, self._group)
        self._slow_groups = self._slow_groups + 1 if self._loaded_slowly else 0
        self._may_share = len(loaded[0]) > 1
        return loaded

    def _load(self, args: tuple[Any, ...], count: int) -> Loaded:
        batches: list[Batch] = []
        start = time.perf_counter()
        try:
            batches.extend(itertools.islice(self.engine.receive(args), count))
        except Exception as error:
            return batches, error
        self._loaded_slowly = time.perf_counter() - start > _SLOW_LOAD_SECONDS * len(batches)
        return batches, None if batches else StopIteration()

    def _loading_beside(self, batch: Batch, args: tuple[Any, ...]) -> Batch:
        if self._loaded_slowly and self.engine.can_load_beside and self._execution == 1:
            plan = self._planner.known(batch)
            if plan and not plan.risky and plan.forecast.next_batch_fits and asks_for_more():
                try:
                    return self.engine.load_beside(batch, functools.partial(self._load_early, args))
                except Exception as error:
                    shortage_from(error)
        return batch

    def _load_early(self, args: tuple[Any, ...]) -> None:
        self._early = args[-1], self._load(args, 1)

    def _run(self, batch: Batch) -> Any:
        outputs = self._loop.run(batch, self._relay)
        self.step += 1
        return outputs

    def _relay(self, event: Event) -> None:
        self._listen(event, self.engine.mode, self.step)
        if isinstance(event, Ran):
            self._choose_group(event.batch, event.plan)

    def _run_together(self, batches: list[Batch]) -> list[Any] | None:
        """Run steps in one dispatch. If that fails in any way, they are undone, to be run one by one."""
        first, plan = batches[0], self._planner.known(batches[0])
        alike = len(batches) == self._group and all(batch.shapes == first.shapes for batch in batches)
        if self._may_share and alike and plan and not plan.risky and _is_light(first, plan):
            with contextlib.suppress(Exception):
                with self._undo.transaction(copies_fit=True, risky=False, batches=len(batches)):
                    outputs = self.engine.run_many(batches, self._steps_in_run)
                self.step += len(batches)
                return outputs
            self._may_share = False
        return None

    def _choose_group(self, batch: Batch, plan: Plan) -> None:
        steps = steps_ahead().stop if self._may_share and _is_light(batch, plan) else 0
        self._steps_in_run = max(self._steps_in_run, steps * self._epochs)
        if self._execution > 1:
            self._group = self._execution
        elif steps >= _FEWEST_STEPS and self._steps_in_run >= self.engine.many_pays_from:
            most = min(_MOST_AHEAD, _MOST_ELEMENTS // max(batch.elements, 1))
            if self.engine.mode == "predict":  # The outputs of all are on the device together.
                most = min(most, int(_LIGHT_STEP // max(plan.forecast.footprint, 1)))
            self._group = (steps - 1) // math.ceil((steps - 1) / most)  # The last batch may be short.


def _is_light(batch: Batch, plan: Plan) -> bool:
    small = plan.forecast.footprint <= _LIGHT_STEP and batch.elements <= _LIGHT_BATCH
    return small and plan.forecast.copies_fit and isinstance(plan.strategy, Whole)
