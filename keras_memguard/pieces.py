"""Ways to run one batch as several pieces. `accumulation.py` and `halving.py` build on these."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from keras import ops

from keras_memguard.backends import losses
from keras_memguard.backends.engine import Batch, Engine

Cuts = list[tuple[int, int]]


class Method(ABC):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def is_plain(self, cuts: Cuts, ratio: float) -> bool:
        """Whether the model's own step, as it is, does this batch."""
        return len(cuts) == 1

    @abstractmethod
    def run(self, batch: Batch, cuts: Cuts, ratio: float) -> Any:
        """Run the pieces. A piece of a full batch is `ratio` of it."""

    def rate_factor(self, ratio: float) -> float:
        return 1.0

    def extra_bytes(self) -> int:
        """What running in pieces needs on top of one piece's step."""
        return 0

    def caveats(self) -> list[str]:
        """Why the result differs from the whole batch's, where it is meant not to."""
        return []

    def as_part(self, data: Any, args: dict[str, Any], own_update: bool = False) -> AbstractContextManager[None]:
        """For a body: `losses.as_part`, from the arguments that `Summing.pieces` gives."""
        pairs = zip(args.get("divisors", ()), args.get("totals", ()), strict=True)
        shares = [None if part is None else ops.divide_no_nan(part, total) for part, total in pairs]
        weight = self.engine.output_loss_weight(args["whole"])
        return losses.as_part(self.engine.model, losses.rows_of(data), args["whole"], weight, shares, own_update)


class Predicting(Method):
    def run(self, batch: Batch, cuts: Cuts, ratio: float) -> Any:
        engine = self.engine
        return engine.gathered([engine.gathered([engine.run(engine.cut(batch, *cut))]) for cut in cuts])


class Summing(Method):
    """Evaluation, whose pieces add up to the whole batch's loss and metrics."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._unknown: set[str] = set()
        self._by_rows = losses.has_own_loss(engine.model)

    def _divisors(self, data: Any, args: Any) -> tuple[Any, list[Any]]:
        return {}, losses.divisors(self.engine.model, data, self._unknown)

    def pieces(self, batch: Batch, cuts: Cuts) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """Each piece, with the arguments that tell a body its part of the batch."""
        engine = self.engine
        found: list[list[Any]] = []
        for piece in () if self._by_rows else engine.parts(batch, cuts):
            found.append(engine.run(piece, self._divisors)[1])
            self._by_rows = all(divisor is None for divisor in found[-1])
            if self._by_rows:
                break
        totals = [
            None if parts[0] is None else functools.reduce(engine.plus, parts) for parts in zip(*found, strict=True)
        ]
        whole = {"whole": engine.rows_in_step(batch)}
        for i, piece in enumerate(engine.parts(batch, cuts)):
            yield piece, whole if self._by_rows else {**whole, "divisors": found[i], "totals": totals}

    def _body(self, data: Any, args: dict[str, Any]) -> tuple[Any, list[Any]]:
        with self.as_part(data, args):
            return self.engine.step(data), []

    def run(self, batch: Batch, cuts: Cuts, ratio: float) -> Any:
        for piece, args in self.pieces(batch, cuts):
            logs = self.engine.run(piece, self._body, args)[0]
        return logs

    @functools.cached_property
    def _known_caveats(self) -> list[str]:
        model = self.engine.model
        found = []
        if losses.has_own_loss(model) or losses.adds_losses(model):
            found.append("the model computes a loss of its own, which is taken to be a mean over samples")
        if name := losses.coupling(model):
            found.append(f"the loss '{name}' mixes the samples of a batch")
        return found

    def caveats(self) -> list[str]:
        own = (f"the loss '{name}' reduces the batch itself, and is taken to be a mean" for name in self._unknown)
        return [*self._known_caveats, *sorted(own)]
