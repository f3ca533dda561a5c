"""Test a loss that the user's own code computes, by running the step on real rows and watching what comes of it.

In training that is the gradients, which are not applied. In evaluation it is the logs.
"""

import math
from typing import Any

import keras
import numpy as np

from keras_memguard.backends import Batch, Engine
from keras_memguard.core import Cuts, even_cuts
from keras_memguard.core.coupling import REPEATS, Tie, both_ends, differ, shift, shuffled
from keras_memguard.keras_internals import anatomy, updates
from keras_memguard.strategies.shares import Shares, as_part

_PIECES_TRIED = 8  # For a gradient.
_NO_GRADIENT = 1e-7
# Accelerators choose their kernels by the batch size, and some of those multiply float32 in fewer bits.
# That alone moves the gradients of a ResNet50 by 0.8%.
_BETWEEN_KERNELS = 3e-2


class StepProbe:
    """Its steps leave traces: run it in a trial."""

    def __init__(self, engine: Engine, tolerance: float, summed: frozenset[int]) -> None:
        self.engine, self._tolerance, self._summed, self._shares = engine, tolerance, summed, Shares(engine)
        self._between_sizes = max(tolerance, _BETWEEN_KERNELS * engine.devices.has_accelerator())

    def test(self, batch: Batch, cuts: Cuts) -> Tie:
        engine, rows = self.engine, cuts[0][1]
        tie = Tie.UNTESTED
        if rows >= 2 * engine.replicas:
            tie = self._compare(batch.select(both_ends(batch.rows, rows)))
        if tie in (Tie.UNTESTED, Tie.SIZE) and engine.mode == "train":
            pieces = [batch.cut(start, stop) for start, stop in cuts if stop - start == rows]
            tried = pieces[:: math.ceil(len(pieces) / _PIECES_TRIED)]
            if not any(map(self._has_gradient, tried)):
                return Tie.NO_GRADIENT
        return tie

    def shift(self, batch: Batch, cuts: Cuts) -> float:
        """By how much halving moves the logged losses, or else the gradients, going by two halves of a piece."""
        engine, rows = self.engine, batch.select(both_ends(batch.rows, cuts[0][1]))

        def logged(piece: Batch, args: dict[str, Any]) -> Any:
            self._reset_metrics()
            gradients, logs = engine.run(piece, self._gradients, args)[0]
            found = _vector(engine, [x for path, x in keras.tree.flatten_with_path(logs) if "loss" in str(path)])
            return found if found.size else _vector(engine, gradients)

        pieces = (self._shares.pieces(rows, even_cuts(rows.rows, count, engine.replicas)) for count in (1, 2))
        whole, halves = (np.mean([logged(*pair) for pair in each], 0) for each in pieces)
        return shift(whole, halves) * math.log2(batch.rows / rows.rows)

    def _reset_metrics(self) -> None:
        variables = self.engine.variables
        for slot in (
            slot for variable in self.engine.model.metrics_variables for slot in variables.slots(variable)
        ):
            variables.write(slot, np.zeros_like(variables.read(slot)))

    def _has_gradient(self, piece: Batch) -> bool:
        seen = self._measure(piece, 1)[0]
        return not seen.size or not np.abs(seen).max() < _NO_GRADIENT

    def _compare(self, rows: Batch) -> Tie:
        engine = self.engine
        # Replicas compute their losses apart, so each row stays with its own.
        reordered = rows.select(shuffled(rows.rows, math.ceil(rows.rows / engine.replicas)))
        first, again = (self._measure(rows, 1)[0] for _ in range(2))
        if not first.any() or not np.isfinite(first).all():
            return Tie.UNTESTED
        repeats = range(REPEATS if differ([first], [again], self._tolerance / 10) else 1)

        def tell_apart(batches: list[Batch], count: int) -> bool:
            # In turns, so that state which drifts from step to step affects both alike.
            runs = np.array([[self._measure(each, count)[0] for each in batches] for _ in repeats])
            return self._differ(runs[:, 0], runs[:, 1], self._tolerance)

        if tell_apart([rows, reordered], 1):
            return Tie.ORDER
        # Each row twice, dealt into two pieces in two ways. All pieces have one size, so they round alike.
        doubled = np.arange(2 * rows.rows)
        if tell_apart([rows.select(index) for index in (doubled // 2, doubled % rows.rows)], 2):
            return Tie.SIZE
        runs = np.array([[self._measure(rows, 1)[0], *self._measure(rows, 2)] for _ in repeats])
        if not self._differ(runs[:, 0], runs[:, 1], self._between_sizes):
            return Tie.MEAN
        return Tie.SIZE if self._differ(runs[:, 0], runs[:, 2], self._between_sizes) else Tie.SUM

    def _differ(self, first: Any, second: Any, tolerance: float) -> bool:
        if self.engine.mode == "train":
            return differ(first, second, tolerance)
        return any(differ(a[:, None], b[:, None], tolerance) for a, b in zip(first.T, second.T, strict=True))

    def _measure(self, batch: Batch, count: int) -> tuple[Any, Any]:
        """What comes of a batch in `count` pieces, if its loss is a mean and if it is a sum."""
        engine = self.engine
        pieces = self._shares.pieces(batch, even_cuts(batch.rows, count, engine.replicas))
        if engine.mode == "train":
            runs = [(piece.rows, engine.run(piece, self._gradients, args)[0][0]) for piece, args in pieces]
            seen = np.array([_vector(engine, logs) for _, logs in runs])
            return np.average(seen, 0, [rows for rows, _ in runs]), seen.sum(0)
        self._reset_metrics()
        *_, logs = (engine.run(piece, self._logs, args)[0] for piece, args in pieces)
        compiled = tuple(metric.name for metric in anatomy.compiled_metrics(engine.model))
        own = [value for path, value in keras.tree.flatten_with_path(logs) if not str(path[-1]).endswith(compiled)]
        return _vector(engine, own), _vector(engine, own) * count

    def _logs(self, data: Any, args: dict[str, Any]) -> tuple[Any, list[Any]]:
        with as_part(self.engine, data, args, self._summed):
            return self.engine.step(data), []

    def _gradients(self, data: Any, args: dict[str, Any]) -> tuple[Any, list[Any]]:
        with updates.steadied(self.engine.model), updates.gradients_watched(self.engine.model) as seen:
            logs = self._logs(data, args)[0]
        return [{str(i): summary for i, summary in enumerate(seen)}, logs], []


def _vector(engine: Engine, values: Any) -> Any:
    return np.concatenate([[], *(array.astype("float64").ravel() for array in engine.tensors.arrays(values))])
