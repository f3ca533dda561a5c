"""The end of the search: no way is left to run a batch. What was measured goes with it, for the diagnosis."""

from collections.abc import Mapping
from typing import NamedTuple


class Measured(NamedTuple):
    """What a meter has found."""

    needs: Mapping[int, float] = {}  # The bytes that a step adds, by its rows. Some are extrapolated.
    survived: frozenset[int] = frozenset()  # The sizes that have been measured.
    per_sample: float | None = None
    failure: Exception | None = None


class Recomputed(NamedTuple):
    """What has come of recomputing."""

    is_possible: bool
    has_saved: bool
    need: float | None  # What a step adds with all recomputed.
    refused: list[str]  # The layers that cannot be run twice to the same effect.


class Shortfall(NamedTuple):
    """A step on so many `rows` has failed, in allocating `asked` bytes."""

    rows: int
    asked: int
    was_compiled: bool


class Stuck(Exception):
    """A batch of `rows` does not fit, and an `obstacle` may be why it is not split.

    With no `rows`, the batch is not the trouble: memory goes with each step, and the next would be killed.
    """

    def __init__(
        self, rows: int, obstacle: str | None = None, measured: Measured | None = None, elsewhere: bool = False
    ) -> None:
        super().__init__()
        self.rows, self.obstacle, self.measured, self.elsewhere = rows, obstacle, measured or Measured(), elsewhere
        self.metrics: list[str] = []  # Those without which it does fit.
        self.recomputed: Recomputed | None = None
        self.bound = 0.0  # On what a step on `rows` adds, a generous one.
