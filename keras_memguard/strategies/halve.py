"""on_oom="halve": each piece is an update of its own, at a rescaled rate."""

import functools
import weakref
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from keras_memguard.backends import Batch, Body, Engine
from keras_memguard.core import Options, scaling
from keras_memguard.core.coupling import Coupling
from keras_memguard.keras_internals import anatomy, updates
from keras_memguard.keras_internals.updates import Count
from keras_memguard.strategies.plan import Plan, Strategy
from keras_memguard.strategies.shares import as_part

# `iterations` shows the user's batches, and Adam's bias correction needs the updates, in later calls too.
_COUNTS: weakref.WeakKeyDictionary[Any, Count] = weakref.WeakKeyDictionary()  # By optimizer.


def _true_count(optimizer: Any, batches: int) -> Count:
    last = _COUNTS.get(optimizer, Count(0, 0))
    if batches < last.batches:  # Earlier weights have been loaded.
        return Count(batches, batches * last.updates // last.batches)
    return Count(batches, last.updates + batches - last.batches)


class Halve(Strategy):
    kind = "halve"

    def __init__(self, engine: Engine, options: Options) -> None:
        super().__init__(engine, options)
        self._bodies: dict[tuple[float, Coupling], Body] = {}

    @functools.cached_property
    def _optimizers(self) -> list[Any]:
        return anatomy.optimizers(self.engine.model)

    def is_needed(self, plan: Plan) -> bool:
        was_halved = bool(_COUNTS) and any(map(_COUNTS.__contains__, anatomy.optimizers(self.engine.model)))
        return len(plan.cuts) > 1 or plan.ratio != 1 or was_halved

    def describe(self, plan: Plan, processes: int) -> str:
        rate = "unchanged" if (factor := self.rate_factor(plan)) == 1 else f"x{factor:.3g}"
        return f"{super().describe(plan, processes)}, learning rate {rate}"

    def rate_factor(self, plan: Plan) -> float:
        in_use = anatomy.updaters(self.engine.model)
        return self._factor(in_use[0], plan.ratio, plan.coupling) if in_use else 1.0

    def _factor(self, optimizer: Any, ratio: float, coupling: Coupling) -> float:
        losses = anatomy.losses(self.engine.model)
        declared = [anatomy.is_summed(loss) or i in coupling.summed for i, loss in enumerate(losses)]
        summed = (bool(declared) and all(declared)) or coupling.is_own_sum
        sgd = isinstance(optimizer, keras.optimizers.SGD)
        return scaling.rate_factor(self.options.lr_scaling, ratio, sgd=sgd, summed_loss=summed)

    def _body(self, ratio: float, coupling: Coupling) -> Body:
        updaters = set(map(id, anatomy.updaters(self.engine.model)))

        def body(data: Any, args: dict[str, Any]) -> tuple[Any, list[Any]]:
            with as_part(self.engine, data, args, own_update=True), ExitStack() as stack:
                for optimizer, count in zip(self._optimizers, args["counts"], strict=True):
                    if id(optimizer) in updaters:
                        factor = self._factor(optimizer, ratio, coupling)
                        stack.enter_context(updates.rescaled(optimizer, factor, ratio, count))
                return self.engine.step(data), []

        return body

    def run(self, batch: Batch, plan: Plan) -> Any:
        """Within the batch, optimizers see their true count of updates. After it, the user's batches."""
        engine, key = self.engine, (plan.ratio, plan.coupling)
        body = self._bodies.get(key) or self._bodies.setdefault(key, self._body(*key))
        start = list(map(_true_count, self._optimizers, self._read_counts(), strict=True))
        args = {"whole": engine.rows_in_step(batch), "counts": [Count(*np.array(c, "int32")) for c in start]}
        self._write_counts([count.updates for count in start])
        for cut in plan.cuts[:-1]:
            engine.run(batch.cut(*cut), body, args)
        before = self._read_counts()
        logs = engine.run(batch.cut(*plan.cuts[-1]), body, args)[0]
        # A batch counts as its last piece does: twice for a critic that is trained twice, never for an idle one.
        end = [Count(c.batches + b - a, b) for c, a, b in zip(start, before, self._read_counts(), strict=True)]
        self._write_counts([count.batches for count in end])
        _COUNTS.update(zip(self._optimizers, end, strict=True))
        return logs

    def _counters(self) -> list[list[Any]]:
        return [self.engine.variables.slots(anatomy.counter(optimizer)) for optimizer in self._optimizers]

    def _read_counts(self) -> list[int]:
        return [int(self.engine.variables.read(slots[0])) if slots else 0 for slots in self._counters()]

    def _write_counts(self, counts: list[int]) -> None:
        for optimizer, slots, count in zip(self._optimizers, self._counters(), counts, strict=True):
            for slot in slots:
                self.engine.variables.write(slot, np.array(count, anatomy.counter(optimizer).dtype))
