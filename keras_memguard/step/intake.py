"""Take batches from Keras's iterator: one step's, or those of many small steps that can share a dispatch."""

import itertools
import math
import time
from typing import Any

from keras_memguard.backends import Batch, Engine
from keras_memguard.core import MIB
from keras_memguard.keras_internals.keras_call import steps_ahead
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


class Intake:
    def __init__(self, engine: Engine, epochs: int) -> None:
        self._engine, self._epochs = engine, epochs
        self._execution = engine.model.steps_per_execution
        self._group = 0  # The steps in a shared dispatch.
        self._slow_groups = 0
        self._may_share = engine.many_pays_from < math.inf
        self.steps_in_run = 0

    def take(self, args: tuple[Any, ...], taken: int) -> Loaded:
        """`taken` batches, from Keras's present step on, have been taken already."""
        # A slow pipeline's short buffer is soon full, and it then idles through the dispatch.
        may_share = self._may_share and self._execution == 1 and self._slow_groups < _MOST_SLOW_GROUPS
        if not (may_share and 1 < self._group <= len(steps_ahead()) - taken):
            return self._load(args, self._execution)
        start = time.perf_counter()
        batches, error = self._load(args, self._group)
        is_slow = time.perf_counter() - start > _SLOW_LOAD_SECONDS * len(batches)
        self._slow_groups, self._may_share = (self._slow_groups + 1) * is_slow, len(batches) > 1
        return batches, error

    def _load(self, args: tuple[Any, ...], count: int) -> Loaded:
        batches: list[Batch] = []
        try:
            batches.extend(itertools.islice(self._engine.receive(args), count))
        except Exception as error:
            return batches, error
        return batches, None if batches else StopIteration()

    def can_share(self, batches: list[Batch], plan: Plan) -> bool:
        alike = len(batches) == self._group and all(batch.shapes == batches[0].shapes for batch in batches)
        return self._may_share and alike and _is_light(batches[0], plan)

    def stop_sharing(self) -> None:
        self._may_share = False

    def choose_group(self, batch: Batch, plan: Plan) -> None:
        """Called when a batch has run by a new plan."""
        steps = steps_ahead().stop if self._may_share and _is_light(batch, plan) else 0
        self.steps_in_run = max(self.steps_in_run, steps * self._epochs)
        if self._execution > 1:
            self._group = self._execution
        elif steps >= _FEWEST_STEPS and self.steps_in_run >= self._engine.many_pays_from:
            most = min(_MOST_AHEAD, _MOST_ELEMENTS // max(batch.elements, 1))
            if self._engine.mode == "predict":  # The outputs of all are on the device together.
                most = min(most, int(_LIGHT_STEP // max(plan.forecast.footprint, 1)))
            self._group = (steps - 1) // math.ceil((steps - 1) / most)  # The last batch may be short.


def _is_light(batch: Batch, plan: Plan) -> bool:
    small = plan.forecast.footprint <= _LIGHT_STEP and batch.elements <= _LIGHT_BATCH
    return small and plan.forecast.copies_fit and isinstance(plan.strategy, Whole) and not plan.forecast.way
