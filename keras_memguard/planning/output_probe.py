"""Test the compiled losses on the model's outputs, which takes little memory however large a step is."""

import functools
from typing import Any

import keras
import numpy as np

from keras_memguard.backends import Batch, Engine
from keras_memguard.core import even_cuts, halvings
from keras_memguard.core.coupling import Coupling, Tie, both_ends, differ, shift, shuffled
from keras_memguard.keras_internals import anatomy, losses

_MOST_ROWS = 256  # A contrastive loss takes the square of this.
_MOST_PIECES = 16
_NO_GRADIENT = 1e-5  # Of the whole's.


class OutputProbe:
    def __init__(self, engine: Engine, tolerance: float) -> None:
        self._engine, self._tolerance = engine, tolerance
        self._arguments = functools.partial(losses.arguments, engine.model)

    def read(self, batch: Batch, size: int, room: float) -> list[Any]:
        """Each loss's arguments for as many rows as `room` bytes hold, predicted `size` rows at a time."""
        step = min(size, _MOST_ROWS)

        @functools.cache
        def piece(start: int) -> Any:
            found = self._engine.probes.aside(self._arguments, batch.cut(start, start + step))
            return losses.map_tensors(lambda leaf: np.asarray(self._engine.tensors.to_host(leaf)), found)

        row_bytes = sum(leaf.nbytes for leaf in keras.tree.flatten(piece(0)) if leaf is not None) / step
        most = max(min(_MOST_ROWS, _MOST_PIECES * size, room / row_bytes), 2)
        rows = both_ends(batch.rows, next(count for count in halvings(batch.rows) if count <= most))
        starts = np.minimum(rows // step * step, batch.rows - step).tolist()
        each = [_take(piece(start), [row - start]) for row, start in zip(rows, starts, strict=True)]
        return losses.map_tensors(lambda *column: np.concatenate(column), *each)

    def test(self, found: list[Any], size: int) -> Coupling:
        compiled = losses.compiled(self._engine.model)
        ties, shifts = zip(*(self._test(*pair, size) for pair in zip(compiled, found, strict=True)), strict=True)
        worst = max(range(len(ties)), key=lambda i: (ties[i], shifts[i]))
        summed = frozenset(i for i, tie in enumerate(ties) if tie == Tie.SUM)
        return Coupling(ties[worst], f"the loss '{losses.name_of(compiled[worst])}'", summed, shifts[worst])

    def _test(self, loss: Any, arguments: dict[str, Any], size: int) -> tuple[Tie, float]:
        engine, rows = self._engine, len(keras.tree.flatten(arguments["y_pred"])[0])
        # An untrained model gives every row much the same output, on which any order would look alike.
        rng = np.random.default_rng(0)
        spread = losses.map_tensors(lambda y: _spread(y, rng), arguments["y_pred"])
        arguments = {**arguments, "y_pred": spread}
        function = functools.partial(losses.slope, loss, engine.probes.gradient)

        def measure(index: Any) -> tuple[Any, Any, float]:
            value, gradient, divisor = engine.probes.aside(function, engine.batch(_take(arguments, index)))
            leaves = [engine.tensors.dense(leaf).reshape(len(index), -1) for leaf in keras.tree.flatten(gradient)]
            return (
                engine.tensors.dense(value),
                np.hstack(leaves).astype("float32"),
                len(index) if divisor is None else float(divisor),
            )

        value, gradient, _ = measure(np.arange(rows))

        def differs(other_value: Any, other_gradient: Any) -> bool:
            # A loss can cancel out to nearly nothing, so its value counts only where it has no gradient.
            a, b = (gradient, other_gradient) if gradient.any() else (value, other_value)
            return differ([np.ravel(a)], [np.ravel(b)], self._tolerance)

        once, twice = map(
            engine.tensors.dense,
            engine.probes.aside(lambda given: [function(given)[0] for _ in range(2)], engine.batch(arguments)),
        )
        if not np.isclose(once, twice, 1e-6, 0) or not np.isfinite(gradient).all() or not (gradient.any() or value):
            raise Inconclusive
        order = shuffled(rows, rows)
        other_value, other_gradient, _ = measure(order)
        if differs(other_value, other_gradient[np.argsort(order)]):
            return Tie.ORDER, 0.0
        pieces = [measure(np.arange(*cut)) for cut in even_cuts(rows, max(-(-rows // size), 2))]
        total = sum(divisor for *_, divisor in pieces)
        for tie in (Tie.MEAN, Tie.SUM):
            shares = [1.0 if tie == Tie.SUM or anatomy.is_summed(loss) else d / total for *_, d in pieces]
            parts = [(v * share, g * share) for (v, g, _), share in zip(pieces, shares, strict=True)]
            if not differs(sum(v for v, _ in parts), np.concatenate([g for _, g in parts])):
                return tie, 0.0
        largest = np.max([np.abs(g).max() for _, g, _ in pieces])
        unusable = gradient.any() and not _NO_GRADIENT * np.abs(gradient).max() < largest < np.inf
        moved = shift(value, sum(v * (1 if anatomy.is_summed(loss) else d / total) for v, _, d in pieces))
        return Tie.NO_GRADIENT if unusable and size < rows else Tie.SIZE, moved


class Inconclusive(Exception):
    """The loss is random, or says nothing on these outputs."""


def _spread(outputs: Any, rng: np.random.Generator) -> Any:
    """Probabilities stay probabilities. Half precision would blur the test, and losses do not compute in it."""
    dtype = "float64" if outputs.dtype == "float64" else "float32"
    return outputs.astype(dtype) * rng.uniform(0.5, 1, outputs.shape).astype(dtype)


def _take(structure: Any, index: Any) -> Any:
    return losses.map_tensors(lambda leaf: leaf[index], structure)
