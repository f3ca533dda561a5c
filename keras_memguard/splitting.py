"""Which size a batch runs at, and where it is cut."""

import math
from itertools import accumulate, pairwise

Sample = tuple[int, ...]  # The elements that one sample has in each of a batch's arrays.


def halvings(rows: int, floor: int = 1, unit: int = 1) -> list[int]:
    """The sizes on offer, largest first: multiples of `unit` that leave no piece under `floor`.

    >>> halvings(100, floor=2)
    [100, 50, 25, 13, 7, 4, 2]
    >>> halvings(24, unit=4)
    [24, 12, 8, 4]
    """
    sizes = [rows]
    while (half := math.ceil(sizes[-1] / 2 / unit) * unit) < sizes[-1]:
        if rows // math.ceil(rows / half) < max(floor, unit):
            break
        sizes.append(half)
    return sizes


def cuts(rows: int, size: int, nominal: int, unit: int = 1) -> list[tuple[int, int]]:
    """The (start, stop) of each piece of a batch of `rows`, where a full batch has `nominal`.

    A size that divides the full batch cuts where `fit(batch_size=size)` would. Any other gives
    near-equal pieces. No piece has fewer rows than there are replicas (`unit`).

    >>> cuts(36, 16, nominal=64)
    [(0, 16), (16, 32), (32, 36)]
    >>> cuts(36, 13, nominal=100)
    [(0, 12), (12, 24), (24, 36)]
    """
    if rows <= size:
        return [(0, rows)]
    if nominal % size == 0 and not 0 < rows % size < unit:
        return list(pairwise([*range(0, rows, size), rows]))
    return even_cuts(rows, min(math.ceil(rows / size), rows // unit), unit)


def even_cuts(rows: int, count: int, unit: int = 1) -> list[tuple[int, int]]:
    """`count` near-equal pieces, in multiples of `unit` but for the last."""
    share, larger = divmod(rows // unit, count)
    stops = list(accumulate((share + (i < larger)) * unit for i in range(count)))
    return list(pairwise([0, *stops[:-1], rows]))


def _within(small: Sample, large: Sample) -> bool:
    return len(small) == len(large) and all(a <= b for a, b in zip(small, large, strict=True))


class Sizes:
    """What is known to fit, by size of sample: one oversized batch does not shrink the others."""

    def __init__(self) -> None:
        self._nominal: dict[Sample, int] = {}
        self._caps: dict[Sample, int] = {}
        self._proven: dict[Sample, int] = {}

    def nominal(self, sample: Sample, rows: int) -> int:
        """The rows of a full batch of such samples."""
        self._nominal[sample] = max(rows, self._nominal.get(sample, 0))
        return self._nominal[sample]

    def allowed(self, sample: Sample, sizes: list[int]) -> list[int]:
        """Those of `sizes` that are not known to be too large; at worst, the smallest."""
        cap = min((cap for other, cap in self._caps.items() if _within(other, sample)), default=math.inf)
        return [size for size in sizes if size <= cap] or sizes[-1:]

    def cap(self, sample: Sample, rows: int) -> None:
        self._caps[sample] = min(rows, self._caps.get(sample, rows))

    def prove(self, sample: Sample, rows: int) -> None:
        self._proven[sample] = max(rows, self._proven.get(sample, 0))

    def is_proven(self, sample: Sample, rows: int) -> bool:
        return any(rows <= most and _within(sample, other) for other, most in self._proven.items())

    def doubt(self) -> None:
        """Forget what has fitted, as the model or the free memory has changed."""
        self._proven.clear()
