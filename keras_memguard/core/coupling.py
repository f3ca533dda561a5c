"""What a test has found out about how a loss ties the rows of a batch together."""

import itertools
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

REPEATS = 9  # Of a random measurement. Two sets from one source then seem to differ once in 24,000 times.


class Tie(IntEnum):
    """From harmless to harmful."""

    MEAN = 0  # The whole's loss is the mean of its pieces', weighed as Keras would.
    SUM = 1  # It is their sum, though it does not say so.
    UNTESTED = 2
    SIZE = 3  # It is neither.
    NO_GRADIENT = 4  # At the size in question.
    ORDER = 5


class Coupling(NamedTuple):
    tie: Tie = Tie.MEAN
    subject: str = "the loss"
    summed: frozenset[int] = frozenset()  # The numbers of the compiled losses that are a `Tie.SUM`.
    shift: float = 0.0  # The share by which pieces move a loss that changes with the size.

    @property
    def is_own_sum(self) -> bool:
        """Whether the model's own code sums over the batch, where no weight can be put on it."""
        return self.tie == Tie.SUM and not self.summed

    def __str__(self) -> str:
        return f"{self.subject} {_FINDINGS[self.tie]}"


_FINDINGS = {
    Tie.MEAN: "is a mean over samples",
    Tie.SUM: "is a sum over samples, where Keras expects a mean",
    Tie.UNTESTED: "could not be tested, and may not be a mean over samples",
    Tie.SIZE: "mixes the samples of a batch, so it changes with the batch size",
    Tie.NO_GRADIENT: "compares the samples of a batch, and has no usable gradient on as few as fit",
    Tie.ORDER: "depends on the order of the rows, so pieces would pair or rank them wrongly",
}


def differ(first: Any, second: Any, tolerance: float) -> bool:
    """Whether two sets of measurements, a vector in each row, differ by more than rounding and chance.

    Chance is ruled out if no other way to deal the measurements into two sets puts them as far apart.

    >>> differ([[1.0, 2.0]], [[1.0, 2.1]], 1e-3)
    True
    >>> noise = np.random.default_rng(0).normal(size=(2, REPEATS, 50))
    >>> differ(noise[0], noise[1], 1e-3), differ(noise[0], noise[1] + 1, 1e-3)
    (False, True)
    """
    both, count = np.concatenate([first, second]).astype("float64"), len(first)
    if not np.isfinite(both).all():
        return True
    means = both[:count].mean(0), both[count:].mean(0)
    if np.linalg.norm(means[0] - means[1]) <= tolerance * max(map(np.linalg.norm, means)):
        return False
    both -= both.mean(0)
    signs = _deals(count)
    distances = ((signs @ (both @ both.T)) * signs).sum(1)
    return bool(distances.argmax() == 0)


def shift(whole: Any, pieces: Any) -> float:
    """The share by which the values of a loss in pieces are off those for the whole batch.

    >>> shift([2.0], [1.5])
    0.25
    """
    return float(np.linalg.norm(np.subtract(whole, pieces)) / max(np.linalg.norm(whole), np.finfo("float32").tiny))


def _deals(count: int) -> Any:
    """Each way to deal twice `count` things into two sets, as signs. The first is the way that they came."""
    others = np.array(list(itertools.combinations(range(1, 2 * count), count - 1)), int)
    signs = -np.ones((len(others), 2 * count))
    signs[:, 0] = 1
    np.put_along_axis(signs, others, 1, axis=1)
    return signs


def shuffled(rows: int, block: int) -> Any:
    """Another order, in which each row stays within its block.

    >>> shuffled(2, 2).tolist()
    [1, 0]
    """
    rng = np.random.default_rng(1)
    order = np.arange(rows)
    for start in range(0, rows, block):
        part = order[start : start + block]
        if len(part) == 4:  # The usual pairings, of neighbours and of halves, both change.
            part[:] = part[[0, 3, 1, 2]]
        else:
            cycle = rng.permutation(len(part))
            part[cycle] = part[np.roll(cycle, 1)]
    return order


def both_ends(rows: int, count: int) -> Any:
    """`count` of a batch's rows, which differ as much as any if the data is sorted.

    >>> both_ends(10, 5).tolist()
    [0, 1, 2, 8, 9]
    """
    return np.r_[: count - count // 2, rows - count // 2 : rows]
