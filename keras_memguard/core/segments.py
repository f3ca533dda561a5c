"""Cut a forward pass into segments, of which only the boundaries are kept (Chen et al., arXiv 1604.06174)."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

FEW_FOR_BATCH_NORM = 8  # With fewer rows than this, its statistics harm the model.
SHARES = 8  # The share that is recomputed is counted in so many parts.
_WORTH_IT = 0.8  # A segment keeps at most this share of what it makes.
_PEAKS_TRIED = [2 ** (-step / 8) for step in range(1, 64)]  # As shares of all that the pass makes.


class Way(NamedTuple):
    """How a step spares memory for its batch, and leaves its loss as it is."""

    share: float = 0.0  # Of all that segments can save.
    pieces: int = 1  # That the rows of each call are dealt into.

    def __bool__(self) -> bool:
        return self != PLAIN


PLAIN = Way()


@dataclass
class Part:
    """A layer's call, a graph of layers, or one node of such a graph. Sizes are bytes."""

    key: int = 0
    made: int = 0  # All the tensors that it makes, with those of its `parts`.
    # The size of each output, and the position of the last of its neighbours to read it.
    outputs: list[tuple[int, float]] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)  # In the order in which they run.
    is_graph: bool = False  # Only then is all known that happens between its parts, so that they can be joined.
    is_repeatable: bool = True


class Span(NamedTuple):
    """The nodes from `start` to `stop` of the graph with this `key`; with no `stop`, the layer with it."""

    key: int
    start: int
    stop: int
    made: int
    kept: int

    @property
    def saved(self) -> int:
        return self.made - self.kept


def cut(whole: Part) -> list[Span]:
    """The segments with the lowest peak, which is what a segment makes beside all that those before it keep.

    >>> chain = Part(1, 1000, parts=[Part(0, 100, [(100, i + 1)]) for i in range(10)], is_graph=True)
    >>> [(span.start, span.stop) for span in cut(chain)]
    [(0, 4), (4, 7), (7, 9)]
    """
    best = _cut(whole, whole.made, _Cutting())
    for most in (whole.made * share for share in _PEAKS_TRIED):
        if most < best.peak:
            if (way := _cut(whole, most, _Cutting())).peak > most:
                break  # A lower peak would take many small segments, whose boundaries cost more than it seems.
            best = way
    return list(best.spans)


def peak(spans: list[Span]) -> int:
    before = itertools.accumulate((span.kept for span in spans), initial=0)
    return max((kept + span.made for span, kept in zip(spans, before, strict=False)), default=0)


def first(spans: list[Span], share: float) -> list[Span]:
    """Those that make up this share of the saving. What the later layers keep is freed before these run again."""
    before = list(itertools.accumulate((span.saved for span in spans), initial=0))
    return [span for span, saved in zip(spans, before, strict=False) if saved < share * before[-1]]


def least_share(least: float, plain: float, room: float) -> float:
    """The share to recompute, for a step that needs `least` bytes with all and `plain` with none.

    >>> least_share(100, 900, 500)
    0.5
    """
    return 1.0 if room <= least else max(math.ceil((plain - room) / (plain - least) * SHARES), 1) / SHARES


class _Cutting(NamedTuple):
    """One way to cut the pass up to some point."""

    kept: int = 0
    peak: int = 0
    spans: tuple[Span, ...] = ()

    def then(self, made: int, span: Span | None = None) -> _Cutting:
        peak = max(self.peak, self.kept + made)
        return (
            _Cutting(self.kept + span.kept, peak, (*self.spans, span))
            if span
            else _Cutting(self.kept + made, peak, self.spans)
        )


def _cut(whole: Part, most: float, before: _Cutting) -> _Cutting:
    """The way that keeps the least, of those that pass a peak of `most` bytes by the least."""
    best = [before]  # For each number of parts from the first on.
    for stop, last in enumerate(whole.parts, 1):
        ways = [_cut(last, most, best[-1]) if last.parts else best[-1].then(last.made)]
        ways += [best[start].then(span.made, span) for start, span in _ending_at(whole, stop, most)]
        best.append(min(ways, key=lambda way: (max(way.peak, most), way.kept)))
    return best[-1].then(max(whole.made - sum(part.made for part in whole.parts), 0))


def _ending_at(whole: Part, stop: int, most: float) -> Iterator[tuple[int, Span]]:
    made = kept = 0
    for start in reversed(range(0 if whole.is_graph else stop - 1, stop)):
        part = whole.parts[start]
        if part.is_graph or not part.is_repeatable or made > most:
            return
        made, kept = made + part.made, kept + sum(size for size, reader in part.outputs if reader >= stop)
        if kept < made * _WORTH_IT:
            yield (
                start,
                Span(whole.key, start, stop, made, kept) if whole.is_graph else Span(part.key, 0, 0, made, kept),
            )
