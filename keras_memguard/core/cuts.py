"""The sizes that a batch can run at, and where it is then cut."""

import math
from itertools import accumulate, pairwise

type Cuts = list[tuple[int, int]]  # The start and stop of each piece.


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


def cuts_at(rows: int, size: int, full: int, unit: int = 1) -> Cuts:
    """The pieces of a batch of `rows`, where a full batch has `full`.

    A size that divides the full batch cuts where `fit(batch_size=size)` would. Any other gives
    near-equal pieces. No piece has fewer rows than there are replicas (`unit`).

    >>> cuts_at(36, 16, full=64)
    [(0, 16), (16, 32), (32, 36)]
    >>> cuts_at(36, 13, full=100)
    [(0, 12), (12, 24), (24, 36)]
    """
    if rows <= size:
        return [(0, rows)]
    if full % size == 0 and not 0 < rows % size < unit:
        return list(pairwise([*range(0, rows, size), rows]))
    return even_cuts(rows, min(math.ceil(rows / size), rows // unit), unit)


def even_cuts(rows: int, count: int, unit: int = 1) -> Cuts:
    """`count` near-equal pieces, in multiples of `unit` but for the last."""
    share, larger = divmod(rows // unit, count)
    stops = list(accumulate((share + (i < larger)) * unit for i in range(count)))
    return list(pairwise([0, *stops[:-1], rows]))
