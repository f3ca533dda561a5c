"""The one search for a size. Failures narrow the sizes on offer, and measurements choose among them."""

import copy
import math

from keras_memguard.planning.meters import Meter, Room
from keras_memguard.planning.pressure import Marks
from keras_memguard.strategies import Forecast

type Sample = tuple[int, ...]  # See `Batch.sample`.


def largest_fit(meter: Meter, sizes: list[int], room: Room) -> int | None:
    """The largest of `sizes`, given largest first, whose step fits, if any does."""
    best, left = None, sizes
    while left and (size := meter.choose(left, best, room)):
        if meter.fits(size, sizes, room):
            best, left = size, [other for other in left if other > size]
        else:
            left = [other for other in left if other < size]
    return best


def _within(small: Sample, large: Sample) -> bool:
    return len(small) == len(large) and all(a <= b for a, b in zip(small, large, strict=True))


class Experience:
    """What is known to fit, by size of sample: one oversized batch does not shrink the others."""

    def __init__(self, is_of_pieces: bool = False) -> None:
        self._full: dict[Sample, int] = {}
        self._caps: dict[tuple[Sample, float], int] = {}  # The most rows, with at most this share recomputed.
        self._proven: dict[tuple[Sample, int], Forecast] = {}
        self.marks = Marks()
        self.keeps_whole = False  # Whether recomputing comes before any smaller size.
        # The same for the pieces that a model's calls run in, while the loss has the whole batch.
        self._of_pieces = [] if is_of_pieces else [Experience(is_of_pieces=True)]

    @property
    def in_pieces(self) -> Experience:
        return self._of_pieces[0]

    @property
    def is_new(self) -> bool:
        return not self._full

    def take_over(self, earlier: Experience) -> None:
        """From another call, which may still be running."""
        vars(self.marks).update(vars(earlier.marks))
        vars(self).update({name: copy.copy(vars(earlier)[name]) for name in ("_caps", "_proven", "keeps_whole")})
        for mine, theirs in zip(self._of_pieces, vars(earlier)["_of_pieces"], strict=True):
            mine.take_over(theirs)

    def full(self, sample: Sample, rows: int = 0) -> int:
        """The rows of a full batch of such samples, now that one with `rows` has come."""
        self._full[sample] = max(rows, self._full.get(sample, 0))
        return self._full[sample]

    def too_little(self, sample: Sample, rows: int) -> float:
        """The largest share recomputed with which so many rows do not fit; -1 if they may fit as they are."""
        known = (share for (other, share), cap in self._caps.items() if rows > cap and _within(other, sample))
        return max(known, default=-1)

    def cap(self, sample: Sample, rows: int, recomputed: float) -> bool:
        """Returns whether this is news."""
        before = self._caps.get((sample, recomputed), math.inf)
        self._caps[sample, recomputed] = int(min(rows, before))
        return rows < before

    def prove(self, sample: Sample, rows: int, forecast: Forecast) -> None:
        self._proven[sample, rows] = forecast

    def proven(self, sample: Sample, rows: int) -> Forecast | None:
        """The forecast for a step that has run and was at least as large, if there is one."""
        known = self.too_little(sample, rows)
        larger = (
            forecast
            for (other, most), forecast in self._proven.items()
            if rows <= most and _within(sample, other) and forecast.recomputed > known
            if known >= 0 or other == sample or not forecast.recomputed  # A smaller sample may fit as it is.
        )
        return next(larger, None)

    def doubt(self) -> None:
        """Forget what has fitted, as the model or the free memory has changed."""
        self._proven.clear()
        for each in self._of_pieces:
            each.doubt()

    def forget_all(self) -> None:
        """Give every size another try."""
        self._caps, self._proven = {}, {}
        for each in self._of_pieces:
            each.forget_all()

    def forget(self, sample: Sample) -> None:
        """Give every size for such samples another try."""
        self._caps = {key: cap for key, cap in self._caps.items() if key[0] != sample}
