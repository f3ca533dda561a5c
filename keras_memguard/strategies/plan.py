"""A `Plan` says how a batch runs, and a `Strategy` carries it out."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_memguard.backends import Batch, Engine
from keras_memguard.core import Cuts, Options
from keras_memguard.core.coupling import Coupling, Tie
from keras_memguard.core.segments import Way


class Forecast(NamedTuple):
    """What a step needs, and what else fits beside it."""

    footprint: float = math.inf  # A generous bound, in bytes.
    copies_fit: bool = False  # Of the large variables.
    may_overlap: bool = False  # Whether a step can be started before the last has ended.
    spare: float = math.inf  # The bytes that are left, where passing them is fatal.
    least_free: float = -math.inf  # With fewer bytes free, the step is no longer safe to run.
    recomputed: float = 0.0  # The share of its activations that the step has to recompute.
    is_tight: bool = False  # Whether it cannot afford holes in the heap.
    pieces: int = 1  # That the model's calls run in, while the step has the whole batch.
    piece: int = 0  # The most rows in one of those.

    @property
    def way(self) -> Way:
        return Way(self.recomputed, self.pieces)


@dataclass(frozen=True)
class Plan:
    """For batches of one shape. Rows are counted in this process alone."""

    strategy: Strategy
    size: int  # The most rows in a piece.
    full: int  # The rows of a full batch.
    cuts: Cuts
    coupling: Coupling
    forecast: Forecast
    risky: bool  # No piece this large has run yet.
    reason: str | None = None  # Why the batch is kept whole for the loss.

    @property
    def ratio(self) -> float:
        """The share of a full batch that one piece is."""
        return 1 / math.ceil(self.full / self.size)

    def run(self, batch: Batch) -> Any:
        with self.strategy.engine.recomputer.at(self.forecast.way, self.forecast.piece or self.size):
            return self.strategy.run(batch, self)


class Strategy(ABC):
    kind = "split"  # Of the report's event.

    def __init__(self, engine: Engine, options: Options) -> None:
        self.engine, self.options = engine, options

    @abstractmethod
    def run(self, batch: Batch, plan: Plan) -> Any:
        """What the model's step would return for the batch."""

    @staticmethod
    def check(model: Any) -> None:
        """Refuse a model before any training."""
        return None

    def is_needed(self, plan: Plan) -> bool:
        """Whether the batch cannot be left to `Whole`."""
        return len(plan.cuts) > 1

    def describe(self, plan: Plan, processes: int) -> str:
        return f"batch size {plan.full * processes} -> {plan.size * processes}"

    def rate_factor(self, plan: Plan) -> float:
        return 1.0

    def extra_bytes(self) -> int:
        """What running in pieces needs on top of one piece's step."""
        return 0

    def make_room(self, batch: Batch, size: int, spare: float) -> None:
        """Decide what to keep beside the steps on pieces of this size, which leave `spare` bytes."""
        return None

    def gathers_losses(self, batch: Batch) -> bool:
        """Whether the compiled losses get the whole batch's outputs."""
        return False

    def lighten(self) -> bool:
        """After a failure, give up what this strategy keeps beside a step, if that may be the cause."""
        return False

    def doubt(self, batch: Batch) -> str | None:
        """Why the batch had better stay whole for its loss, whatever a test of that would find."""
        return None

    def harm(self, coupling: Coupling) -> str | None:
        """The same, after that test."""
        return self.refusal(coupling)

    def refusal(self, coupling: Coupling) -> str | None:
        """Why the loss rules this strategy out."""
        return str(coupling) if coupling.tie >= Tie.NO_GRADIENT else None

    def caveats(self, coupling: Coupling) -> list[str]:
        """Why the result differs from the whole batch's, in a way that the user may not expect."""
        return [str(coupling)] if coupling.tie >= Tie.UNTESTED else []


class Whole(Strategy):
    """The model's own step."""

    def run(self, batch: Batch, plan: Plan) -> Any:
        return self.engine.run(batch.cut(0, batch.rows))  # If it is read only now, it is not kept.
