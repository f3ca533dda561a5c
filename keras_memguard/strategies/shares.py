"""Weigh the pieces of a batch so that their losses add up to the whole's."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from keras import ops

from keras_memguard.backends import Batch, Engine, Lasting
from keras_memguard.core import Cuts
from keras_memguard.keras_internals import anatomy, losses


def as_part(
    engine: Engine, data: Any, args: dict[str, Any], summed: frozenset[int] = frozenset(), own_update: bool = False
) -> AbstractContextManager[None]:
    """For a body, with the arguments that `Shares.pieces` gives. The `summed` losses need no weight."""
    pairs = enumerate(zip(args.get("divisors", ()), args.get("totals", ()), strict=True))
    shares = {i: ops.divide_no_nan(part, total) for i, (part, total) in pairs if part is not None}
    shares |= dict.fromkeys(summed, 1.0)
    weight = engine.output_loss_weight(args["whole"])
    return losses.as_part(engine.model, losses.rows_of(data), args["whole"], weight, shares, own_update)


class Shares:
    """Each piece counts by what its loss is divided by: its rows, its unmasked steps or its weights."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.unknown: set[str] = engine.compiled.setdefault(
            "unknown", set()
        )  # Losses that reduce in a way of their own.
        own_step = engine.mode == "train" and anatomy.overrides(engine.model, "train_step")
        self._by_rows = own_step or losses.has_own_loss(engine.model)

    def _divisors(self, data: Any, args: Any) -> tuple[Any, list[Any]]:
        return {}, losses.divisors(self._engine.model, data, self.unknown)

    def pieces(self, batch: Batch, cuts: Cuts, by_rows: bool = False) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """Each piece, with the arguments that tell a body its part of the batch."""
        engine = self._engine
        found: list[list[Any]] = []
        for piece in () if self._by_rows or by_rows else engine.parts(batch, cuts):
            found.append(engine.run(piece, Lasting("divisors", self._divisors))[1])
            self._by_rows = all(divisor is None for divisor in found[-1])
            if self._by_rows:
                found.clear()
                break
        totals = [
            None if parts[0] is None else functools.reduce(engine.plus, parts) for parts in zip(*found, strict=True)
        ]
        whole = {"whole": engine.rows_in_step(batch)}
        for i, piece in enumerate(engine.parts(batch, cuts)):
            yield piece, {**whole, "divisors": found[i], "totals": totals} if found else whole
