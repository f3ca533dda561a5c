"""on_oom="halve": each piece is an update of its own, at a rescaled rate."""

import functools
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from keras_memguard import scaling
from keras_memguard.backends import anatomy, updates
from keras_memguard.backends.engine import Batch, Body, Engine
from keras_memguard.pieces import Cuts, Method


class Halving(Method):
    def __init__(self, engine: Engine, lr_scaling: str) -> None:
        super().__init__(engine)
        self._lr_scaling = lr_scaling
        self._bodies: dict[float, Body] = {}
        # For each optimizer, the updates that it has made beyond what `iterations` shows.
        self._extra: list[int] = []

    @functools.cached_property
    def _optimizers(self) -> list[Any]:
        return anatomy.updaters(self.engine.model)

    def _factor(self, optimizer: Any, ratio: float) -> float:
        losses = anatomy.losses(self.engine.model)
        summed = bool(losses) and all(map(anatomy.is_summed, losses))
        sgd = isinstance(optimizer, keras.optimizers.SGD)
        return scaling.rate_factor(self._lr_scaling, ratio, sgd=sgd, summed_loss=summed)

    def rate_factor(self, ratio: float) -> float:
        in_use = anatomy.updaters(self.engine.model)
        return self._factor(in_use[0], ratio) if in_use else 1.0

    def is_plain(self, cuts: Cuts, ratio: float) -> bool:
        return len(cuts) == 1 and ratio == 1 and not self._extra

    def _body(self, ratio: float) -> Body:
        factors = [self._factor(optimizer, ratio) for optimizer in self._optimizers]

        def body(data: Any, args: dict[str, Any]) -> tuple[Any, list[Any]]:
            with self.as_part(data, args, own_update=True), ExitStack() as stack:
                for optimizer, factor, count in zip(self._optimizers, factors, args["counts"], strict=True):
                    stack.enter_context(updates.rescaled(optimizer, factor, ratio, count))
                return self.engine.step(data), []

        return body

    def run(self, batch: Batch, cuts: Cuts, ratio: float) -> Any:
        """Within the batch, optimizers see their true count of updates. After it, the user's batches."""
        engine = self.engine
        if ratio not in self._bodies:
            self._bodies[ratio] = self._body(ratio)
        counts = self._read_counts()
        args = {"whole": engine.rows_in_step(batch), "counts": list(counts)}
        self._write_counts(counts + (self._extra or 0))
        for cut in cuts[:-1]:
            engine.run(engine.cut(batch, *cut), self._bodies[ratio], args)
        before = self._read_counts()
        logs = engine.run(engine.cut(batch, *cuts[-1]), self._bodies[ratio], args)[0]
        self._write_counts(counts + self._read_counts() - before)
        self._extra = (before - counts).tolist()
        return logs

    def _counters(self) -> list[list[Any]]:
        return [self.engine.slots(anatomy.counter(optimizer)) for optimizer in self._optimizers]

    def _read_counts(self) -> Any:
        return np.array([self.engine.read(slots[0]) if slots else 0 for slots in self._counters()], "int32")

    def _write_counts(self, counts: Any) -> None:
        for optimizer, slots, count in zip(self._optimizers, self._counters(), counts, strict=True):
            for slot in slots:
                self.engine.write(slot, np.array(count, anatomy.counter(optimizer).dtype))
