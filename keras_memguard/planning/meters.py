"""What a step needs at each size: by the compiler's own figures, or from trials that leave no trace."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from keras_memguard import backends
from keras_memguard.backends import Batch, Body, Engine
from keras_memguard.keras_internals import anatomy
from keras_memguard.memory.tracebacks import shortage_from
from keras_memguard.planning.budget import peak_of
from keras_memguard.planning.stuck import Shortfall
from keras_memguard.state.undo import Undo

type Room = Callable[[], float]  # The bytes that a step may add, which measuring itself uses up.

_CLEAR_SHARE = 1 / 32  # Of the room: growth that tells the cost of a sample.
_STRIDE = 4  # A small measurement is trusted for at most this many times its rows.
_LEAP = 16  # From a size that has failed without a figure, to one that is likely to give one.


def footprint(engine: Engine, batch: Batch) -> int:
    """A generous bound on what a step adds to the memory in use."""
    return engine.probes.footprint(batch) + _reading(engine, batch)


def _reading(engine: Engine, batch: Batch) -> int:
    return 0 if engine.devices.has_accelerator() else batch.unread_bytes


class Meter(ABC):
    """`piece` gives a batch of any number of rows, and `body` stands in for the model's step.

    Lists of sizes have the largest first.
    """

    may_fail = False  # Whether a trial that is too large does no harm.

    def __init__(self, engine: Engine, undo: Undo, piece: Callable[[int], Batch], body: Body | None = None) -> None:
        self.taken = 0  # Measurements.
        self._warm = 0  # The rows of the latest trial.
        self._engine, self._undo, self._piece, self._body = engine, undo, piece, body
        self.needs: dict[int, int] = {}
        self.failures: dict[int, Exception] = {}
        self._floors: dict[int, int] = {}  # What steps that have failed need at the least.

    @property
    def failure(self) -> Exception | None:
        """The latest."""
        return next(reversed(self.failures.values()), None)

    @abstractmethod
    def choose(self, left: list[int], best: int | None, room: Room) -> int | None:
        """Which of the sizes that are `left` to look at next, if `best` is the largest known to fit."""

    @abstractmethod
    def fits(self, size: int, sizes: list[int], room: Room) -> bool: ...

    def learn_from(self, failed: Shortfall) -> None:
        self._floors[failed.rows] = failed.asked
        if failed.was_compiled and self._engine.has_analysis:
            self.measure(failed.rows)

    def _leap(self, left: list[int], best: int | None, fits: Callable[[int], bool]) -> int | None:
        """Where each size is a compilation: one that gives a figure, and then the likely one."""
        if not self.needs:
            most = min([*self._floors, *self.failures], default=math.inf) / _LEAP
            return next((size for size in left if size <= most), left[-1])
        return next(filter(fits, left), None if best else left[-1])

    def _expected(self, rows: int) -> float:
        """From the two nearest figures. With only one it errs low, so that no size is passed over that fits."""
        near, *others = sorted(self.needs, key=lambda size: abs(math.log(size / rows)))
        need = self.needs[near]
        if others:
            return need + (self.needs[others[0]] - need) * (rows - near) / (others[0] - near)
        if rows <= near:
            return need * rows / near
        fixed = min(anatomy.nbytes(self._engine.model.trainable_variables), need / 2)
        slopes = [(floor - need) / (size - near) for size, floor in self._floors.items() if size > near]
        return need + max([(need - fixed) / near, *slopes]) * (rows - near)

    def bound(self, rows: int) -> int:
        return footprint(self._engine, self._piece(rows))

    def measure(self, rows: int) -> int | None:
        """The bytes that a step on `rows` adds to those in use, or None if it ran out of memory."""
        if rows in self.needs or rows in self.failures:
            return self.needs.get(rows)
        return self._take(rows, trial=not self._engine.has_analysis)

    def confirm(self, rows: int) -> int | None:
        """Run one more trial and keep the higher figure: threads make peaks vary, and libraries add scratch."""
        return self._take(rows, trial=True)

    def _take(self, rows: int, trial: bool) -> int | None:
        engine, self.taken = self._engine, self.taken + 1
        tunes_each_size = engine.compiles_each_size or engine.devices.has_accelerator()
        is_new = not self._warm or (tunes_each_size and rows != self._warm)
        is_cold = is_new and not engine.has_analysis
        if is_cold and self._warm:
            engine.forget(self._piece(self._warm).shapes)
        try:
            piece = self._piece(rows)
            engine.prepare(piece)
            if trial:
                self._undo.refresh()
                if is_cold:
                    self._trial(piece)  # The first run compiles, and cuDNN's autotuning takes all that is free.
                self._warm = rows
            need = self._trial(piece) if trial else engine.probes.analysis(piece, self._body)
            need += _reading(engine, piece)
            self.needs[rows] = max(need, self.needs.get(rows, 0))
        except Exception as error:
            self.failures[rows] = shortage_from(error)
            self.needs.pop(rows, None)
        return self.needs.get(rows)

    def _trial(self, piece: Batch) -> int:
        _ = piece.leaves  # Reading is counted apart.
        with self._undo.trial():
            return peak_of(self._engine.devices, lambda: self._engine.run(piece, self._body))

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

    def with_scratch(self, rows: int) -> float:
        """The likely need, with what libraries take behind a compiler's back."""
        return self.likely(rows)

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
    _tried = 0  # The rows of that trial.

    def choose(self, left: list[int], best: int | None, room: Room) -> int | None:
        return self._leap(left, best, lambda size: self._expected(size) + (self._scratch or 0) * size <= room())

    def with_scratch(self, rows: int) -> float:
        return self.likely(rows) + (0 if rows == self._tried else self._scratch or 0) * rows

    def fits(self, size: int, sizes: list[int], room: Room) -> bool:
        if (need := self.measure(size)) is None or need > room():
            return False
        bound, most = self.bound(size), room()
        if bound <= most or size == sizes[-1]:
            return True
        if self._scratch is None and backends.active().processes.count() == 1:  # A trial would wait for the others.
            safe = next((rows for rows in sizes if bound * rows / size <= most), sizes[-1])
            planned = self.measure(safe)
            real, self._tried = self.confirm(safe), safe
            self._scratch = (real - planned) / safe if planned and real else None
        return self._scratch is not None and self.with_scratch(size) <= room()


class TrialMeter(Meter):
    """Where a trial can kill the process, none runs at a size that the smaller ones speak against."""

    @property
    def _leaps(self) -> bool:
        return self.may_fail and self._engine.compiles_each_size

    def choose(self, left: list[int], best: int | None, room: Room) -> int | None:
        if self._leaps:
            return self._leap(left, best, lambda size: self._expected(size) <= room())
        is_dear = self._engine.compiles_each_size and not self._engine.is_eager
        if best is None:
            return next((size for size in left[1:] if is_dear and self.bound(size) <= room()), left[-1])
        # Each size on the way would leave the pool of an allocator in smaller parts.
        if self.may_fail and self.needs[best] - min(self.needs.values()) > room() * _CLEAR_SHARE:
            return next((size for size in left if self.likely(size) <= room()), None)
        sure = (size for size in left if (is_dear or size <= best * _STRIDE) and self.at_most(size) <= room())
        return next(sure, None) or (left[-1] if self.likely(left[-1]) <= room() else None)

    def fits(self, size: int, sizes: list[int], room: Room) -> bool:
        if (self._leaps and size > max(self.needs, default=size)) or size == sizes[0] != sizes[-1]:
            return True  # The real step is its trial.
        need = self.measure(size)
        if need is not None and room() / _STRIDE < need <= room():  # The decision is close.
            need = self.confirm(size)
        return need is not None and need <= room()


def meter_for(engine: Engine, undo: Undo, piece: Callable[[int], Batch], body: Body | None = None) -> Meter:
    return (CompilerMeter if engine.has_analysis else TrialMeter)(engine, undo, piece, body)
