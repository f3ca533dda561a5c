"""Find the largest size that fits by measuring, rather than by failing."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from keras_memguard import backends, interrupts
from keras_memguard.backends.engine import Batch, Engine
from keras_memguard.budget import Budget, budget, peak_of
from keras_memguard.errors import classify
from keras_memguard.memory import host
from keras_memguard.memory.tracebacks import let_go
from keras_memguard.undo import Undo

_STRIDE = 4  # A small measurement is trusted for at most this many times its rows.


class Meter:
    """What a step needs at each size, from trials that leave no trace."""

    def __init__(self, engine: Engine, undo: Undo, piece: Callable[[int], Batch]) -> None:
        self._engine, self._undo, self._piece = engine, undo, piece
        self.exact = engine.has_analysis
        self.needs: dict[int, int] = {}
        self.scratch: float | None = None  # What a trial took for each sample beyond the compiler's figure.
        self.failure: Exception | None = None

    def bound(self, rows: int) -> int:
        return self._engine.footprint(self._piece(rows))

    def measure(self, rows: int) -> int | None:
        """The bytes that a step on `rows` adds to those in use, or None if it ran out of memory."""
        if rows not in self.needs:
            self._take(rows, trial=not self.exact)
        return self.needs.get(rows)

    def confirm(self, rows: int) -> int | None:
        """Run one more trial and keep the higher figure: threads make peaks vary, and libraries add scratch."""
        self._take(rows, trial=True)
        return self.needs.get(rows)

    def _take(self, rows: int, trial: bool) -> None:
        engine = self._engine
        try:
            piece = self._piece(rows)
            engine.prepare(piece)
            if not trial:
                self.needs[rows] = engine.analysis(piece)
                return
            self._undo.refresh()
            if not self.needs or (engine.compiles_each_size and rows not in self.needs):
                self._trial(piece)  # The first run also compiles and starts threads.
            self.needs[rows] = max(self._trial(piece), self.needs.get(rows, 0))
        except Exception as error:
            if not classify(error):
                raise
            let_go(error)
            self.needs.pop(rows, None)
            self.failure = error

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
        interrupts.deliver()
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
        known = max(size for size in self.needs if size <= rows or size == min(self.needs))
        need = self.needs[known]
        if self.exact:
            return need * rows / known
        return min(need * rows / known, need + self.bound(rows) - self.bound(known))


@dataclass
class Room:
    """What a step may add, as the meter's own work uses memory up."""

    meter: Meter
    limit: Budget
    memory_limit: int | None
    totals: int  # The gradients that are kept from one piece to the next.
    untraced: int  # The process's memory without a traced step.
    _tracing: int = 0
    _seen: int = 0

    @property
    def reserved(self) -> int:
        """What pieces need beside their step, which is traced anew."""
        return self.totals + self._tracing

    def for_step(self) -> float:
        if self._seen < len(self.meter.needs) and (self.meter.exact or not self._seen):
            self._reread()
        # The compiler's figure is the least that a step needs, so a close call is lost already.
        return min(self.limit.room, self.limit.free) if self.meter.exact else self.limit.room

    def for_piece(self) -> float:
        left = self.for_step() - self.reserved
        # A piece may hold all its gradients at once, where the measured step used each as it came.
        return left if left >= self.totals else -math.inf

    def _reread(self) -> None:
        host.trim()
        self.limit = budget(self.memory_limit) or self.limit
        if self.limit.hard and not self._seen and not backends.active().has_accelerator():
            self._tracing = min(max(host.private() - self.untraced, 0), self.limit.free // 2)
        self._seen = len(self.meter.needs)


def largest_fit(meter: Meter, sizes: list[int], room: Callable[[], float]) -> int | None:
    """The largest of `sizes`, given largest first, whose step fits in `room()`, if any does."""
    return _descend(meter, sizes, room) if meter.exact else _climb(meter, sizes[::-1], room)


def _descend(meter: Meter, sizes: list[int], room: Callable[[], float]) -> int | None:
    """For the compiler's own figures: safe to ask for at any size, but each costs a compilation."""
    for size in sizes:
        # Half the rows need at least half as much.
        known = (need * size / rows for rows, need in meter.needs.items() if rows > size)
        if size > sizes[-1] and max(known, default=0) + (meter.scratch or 0) * size > room():
            continue
        if (need := meter.measure(size)) is None or need > room():
            continue
        bound, most = meter.bound(size), room()
        if bound <= most or size == sizes[-1]:
            return size
        if meter.scratch is None and backends.active().processes()[1] == 1:  # A trial would wait for the others.
            safe = next((rows for rows in sizes if bound * rows / size <= most), sizes[-1])
            planned, most = meter.measure(safe), room()  # Before the trial, whose memory comes back late.
            real = meter.confirm(safe)
            meter.scratch = (real - planned) / safe if planned and real else None
        if meter.scratch is not None and need + meter.scratch * size <= most:
            return size
    return None


def _climb(meter: Meter, sizes: list[int], room: Callable[[], float]) -> int | None:
    """For trials, which can kill the process: never run a size that the smaller ones speak against."""
    best, size, top = None, sizes[0], sizes[-1]
    while True:
        need = meter.measure(size)
        if need is not None and room() / _STRIDE < need <= room():  # The decision is close.
            need = meter.confirm(size)
        if need is not None and need <= room():
            best = size
        else:
            sizes = [s for s in sizes if s < size]
        larger = [s for s in sizes if best and s > best]
        sure = [s for s in larger if best and s <= best * _STRIDE and meter.at_most(s) <= room()]
        if not sure and (not larger or meter.likely(larger[0]) > room()):
            return best
        size = sure[-1] if sure else larger[0]
        if size == top:
            return size  # The real step is its trial.
