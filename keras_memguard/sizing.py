"""Find the largest size that fits by measuring, rather than by failing."""

from collections.abc import Callable

from keras_memguard.backends.protocol import Batch, Engine
from keras_memguard.budget import peak_of
from keras_memguard.errors import classify
from keras_memguard.memory.tracebacks import let_go
from keras_memguard.undo import Undo

_STRIDE = 4  # A small measurement is trusted for at most this many times its rows.


class Meter:
    """What a step needs at each size, from trials that leave no trace."""

    def __init__(self, engine: Engine, undo: Undo, piece: Callable[[int], Batch]) -> None:
        self._engine, self._undo, self._piece = engine, undo, piece
        self.exact = engine.footprint_is_exact
        self.needs: dict[int, int] = {}
        self.failure: Exception | None = None

    def bound(self, rows: int) -> int:
        return self._engine.footprint(self._piece(rows))

    def measure(self, rows: int) -> int | None:
        """The bytes that a step on `rows` adds to those in use, or None if it ran out of memory."""
        engine = self._engine
        if rows in self.needs:
            return self.needs[rows]
        try:
            piece = self._piece(rows)
            engine.prepare(piece)
            if self.exact:
                self.needs[rows] = engine.footprint(piece)
                return self.needs[rows]
            self._undo.refresh()
            if not self.needs or engine.compiles_each_size:
                self._trial(piece)  # The first run also compiles and starts threads.
            self.needs[rows] = self._trial(piece)
        except Exception as error:
            if not classify(error):
                raise
            let_go(error)
            self.failure = error
        return self.needs.get(rows)

    def _trial(self, piece: Batch) -> int:
        failure = None
        self._undo.begin(risky=True)
        try:
            with self._engine.alone():
                need = peak_of(lambda: self._engine.run(piece))
        except BaseException as error:
            let_go(failure := error)
        self._undo.roll_back()
        if failure:
            raise failure
        return need

    def line(self) -> tuple[float, float] | None:
        """(Fixed bytes, bytes per sample), through the two largest sizes measured."""
        if len(self.needs) < 2:
            return None
        small, large = sorted(self.needs)[-2:]
        slope = max(self.needs[large] - self.needs[small], 0) / (large - small)
        return self.needs[large] - slope * large, slope

    def likely(self, rows: int) -> float:
        if rows in self.needs:
            return self.needs[rows]
        line = self.line()
        return line[0] + line[1] * rows if line else self.at_most(rows)

    def at_most(self, rows: int) -> float:
        """A step on twice the rows needs at most twice as much, and at most what its tensors add."""
        known = max(self.needs)
        need = self.needs[known]
        if self.exact:
            return need * rows / known
        return min(need * rows / known, need + self.bound(rows) - self.bound(known))


def largest_fit(meter: Meter, sizes: list[int], room: Callable[[int], float]) -> int | None:
    """The largest of `sizes`, given largest first, whose step fits in `room(size)`, if any does."""
    return _descend(meter, sizes, room) if meter.exact else _climb(meter, sizes[::-1], room)


def _descend(meter: Meter, sizes: list[int], room: Callable[[int], float]) -> int | None:
    """For the compiler's own figures: safe to ask for at any size, but each costs a compilation."""
    for size in sizes:
        # Half the rows need at least half as much.
        hopeless = any(need * size / rows > room(size) for rows, need in meter.needs.items())
        if (size == sizes[-1] or not hopeless) and (need := meter.measure(size)) is not None and need <= room(size):
            return size
    return None


def _climb(meter: Meter, sizes: list[int], room: Callable[[int], float]) -> int | None:
    """For trials, which can kill the process: never run a size that the smaller ones speak against."""
    best = None
    size = sizes[0]
    while (need := meter.measure(size)) is not None and need <= room(size):
        best = size
        larger = [s for s in sizes if s > size]
        sure = [s for s in larger if s <= size * _STRIDE and meter.at_most(s) <= room(s)]
        if not sure and (not larger or meter.likely(larger[0]) > room(larger[0])):
            break
        size = sure[-1] if sure else larger[0]
        if size == sizes[-1]:
            return size  # The real step is its trial.
    return best
