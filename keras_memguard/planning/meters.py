"""What a step needs at each size: by the compiler's own figures, or from trials that leave no trace."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from keras_memguard import backends
from keras_memguard.backends import Batch, Engine
from keras_memguard.memory.tracebacks import shortage_from
from keras_memguard.planning.budget import peak_of
from keras_memguard.state.undo import Undo

type Room = Callable[[], float]  # The bytes that a step may add, which measuring itself uses up.

_STRIDE = 4  # A small measurement is trusted for at most this many times its rows.


class Meter(ABC):
    """`piece` gives a batch of any number of rows. Lists of sizes have the largest first."""

    def __init__(self, engine: Engine, undo: Undo, piece: Callable[[int], Batch]) -> None:
        self._engine, self._undo, self._piece = engine, undo, piece
        self.needs: dict[int, int] = {}
        self.failures: dict[int, Exception] = {}

    @property
    def failure(self) -> Exception | None:
        """The latest."""
        return next(reversed(self.failures.values()), None)

    @abstractmethod
    def choose(self, left: list[int], best: int | None, room: Room) -> int | None:
        """Which of the sizes that are `left` to look at next, if `best` is the largest known to fit."""

    @abstractmethod
    def fits(self, size: int, sizes: list[int], room: Room) -> bool: ...

    def bound(self, rows: int) -> int:
        return self._engine.probes.footprint(self._piece(rows))

    def measure(self, rows: int) -> int | None:
        """The bytes that a step on `rows` adds to those in use, or None if it ran out of memory."""
        if rows in self.needs or rows in self.failures:
            return self.needs.get(rows)
        return self._take(rows, trial=not self._engine.has_analysis)

    def confirm(self, rows: int) -> int | None:
        """Run one more trial and keep the higher figure: threads make peaks vary, and libraries add scratch."""
        return self._take(rows, trial=True)

    def _take(self, rows: int, trial: bool) -> int | None:
        engine = self._engine
        try:
            piece = self._piece(rows)
            engine.prepare(piece)
            if trial:
                self._undo.refresh()
                if not self.needs or (engine.compiles_each_size and rows not in self.needs):
                    self._trial(piece)  # The first run also compiles and starts threads.
            need = self._trial(piece) if trial else engine.probes.analysis(piece)
            self.needs[rows] = max(need, self.needs.get(rows, 0))
        except Exception as error:
            self.failures[rows] = shortage_from(error)
            self.needs.pop(rows, None)
        return self.needs.get(rows)

    def _trial(self, piece: Batch) -> int:
        with self._undo.trial():
            return peak_of(lambda: self._engine.run(piece))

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
        known = max(size for size in self.needs if size <= rows or size == min(self.needs))
        need = self.needs[known]
        if self._engine.has_analysis:
            return need * rows / known
        return min(need * rows / known, need + self.bound(rows) - self.bound(known))


class CompilerMeter(Meter):
    """The compiler's figures are safe to ask for at any size, but each costs a compilation."""

    _scratch: float | None = None  # What a trial took for each sample beyond the compiler's figure.

    def choose(self, left: list[int], best: int | None, room: Room) -> int | None:
        def least(size: int) -> float:  # Half the rows need at least half as much.
            known = (need * size / rows for rows, need in self.needs.items() if rows > size)
            return max(known, default=0) + (self._scratch or 0) * size

        return None if best else next((size for size in left[:-1] if least(size) <= room()), left[-1])

    def fits(self, size: int, sizes: list[int], room: Room) -> bool:
        if (need := self.measure(size)) is None or need > room():
            return False
        bound, most = self.bound(size), room()
        if bound <= most or size == sizes[-1]:
            return True
        if self._scratch is None and backends.active().processes.count() == 1:  # A trial would wait for the others.
            safe = next((rows for rows in sizes if bound * rows / size <= most), sizes[-1])
            planned, most = self.measure(safe), room()  # Before the trial, whose memory comes back late.
            real = self.confirm(safe)
            self._scratch = (real - planned) / safe if planned and real else None
        return self._scratch is not None and need + self._scratch * size <= most


class TrialMeter(Meter):
    """A trial can kill the process, so none runs at a size that the smaller ones speak against."""

    def choose(self, left: list[int], best: int | None, room: Room) -> int | None:
        if best is None:
            return left[-1]
        sure = (size for size in left if size <= best * _STRIDE and self.at_most(size) <= room())
        return next(sure, None) or (left[-1] if self.likely(left[-1]) <= room() else None)

    def fits(self, size: int, sizes: list[int], room: Room) -> bool:
        if size == sizes[0] != sizes[-1]:
            return True  # The real step is its trial.
        need = self.measure(size)
        if need is not None and room() / _STRIDE < need <= room():  # The decision is close.
            need = self.confirm(size)
        return need is not None and need <= room()


def meter_for(engine: Engine, undo: Undo, piece: Callable[[int], Batch]) -> Meter:
    return (CompilerMeter if engine.has_analysis else TrialMeter)(engine, undo, piece)
