"""Before a new shape runs, find out how many of its rows a step can take."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from keras_memguard import backends
from keras_memguard.backends import Batch, Engine
from keras_memguard.core import Options, tolerating_faults
from keras_memguard.keras_internals import anatomy
from keras_memguard.memory import host
from keras_memguard.planning.budget import Budget, budget
from keras_memguard.planning.meters import Meter, meter_for
from keras_memguard.planning.search import largest_fit
from keras_memguard.state.undo import Undo
from keras_memguard.strategies import Forecast

# Shares of the free memory.
_NO_NEED_TO_MEASURE = 0.6
_LEAVES_ROOM = 0.8
NEGLIGIBLE = 0.01
_ALWAYS_SPARE = 0.05
_LOADING_BYTES = 16  # For each element: the next batch and a copy of this one, in 64 bits.


class Stuck(Exception):
    """No size is left to try."""

    def __init__(
        self, rows: int, obstacle: str | None = None, meter: Meter | None = None, elsewhere: bool = False
    ) -> None:
        super().__init__()
        self.rows, self.obstacle, self.elsewhere = rows, obstacle, elsewhere
        self.failure = meter and meter.failure
        self.per_sample = line[1] if meter and (line := meter.line()) else None


class Foresight:
    """`kept` gives the bytes that pieces need beside their step."""

    def __init__(self, engine: Engine, undo: Undo, options: Options, kept: Callable[[], int]) -> None:
        self._engine, self._undo, self._options, self._kept = engine, undo, options, kept
        self._trials_fail = False  # For some other reason than memory.
        self.meter: Meter | None = None

    def foresee(
        self, batch: Batch, sizes: list[int], failed: bool, obstacle: Callable[[int | None], str | None]
    ) -> tuple[int, Forecast]:
        """The largest of `sizes` that a step can take. `obstacle` tells why the batch cannot be cut to a size."""
        engine, undo, memory_limit = self._engine, self._undo, self._options.memory_limit
        fit, footprint = sizes[0], math.inf
        before = host.private() - anatomy.held_bytes(engine.model)  # Tracing may make variables, too.
        if not failed:
            footprint = engine.probes.footprint(self._prepared(batch, fit))
        need, limit = footprint, budget(memory_limit)
        if limit and need + undo.state.large_bytes > limit.room * _NO_NEED_TO_MEASURE:
            backends.active().devices.collect()
            limit = budget(memory_limit) or limit
            # Where failing is harmless, measure first only if that is quicker than a failure.
            quicker = self._options.on_oom != "raise" and (failed or not engine.compiles_each_size)
            if (limit.hard or quicker) and not self._trials_fail and not obstacle(None):
                fit, need = self._measure(batch, sizes, limit, before, obstacle)
        if failed:
            self._prepared(batch, fit)
        if not limit:
            return fit, Forecast(footprint, copies_fit=True, next_batch_fits=True)
        copies = undo.state.large_bytes
        left = limit.free * _LEAVES_ROOM - need - copies
        spare = max(limit.room - need, limit.free * _ALWAYS_SPARE) if limit.hard else math.inf
        copies_fit = left >= 0 or copies <= limit.free * NEGLIGIBLE
        return fit, Forecast(footprint, copies_fit, left >= _LOADING_BYTES * batch.elements, spare)

    def _prepared(self, batch: Batch, rows: int) -> Batch:
        self._engine.prepare(piece := batch.cut(0, rows))
        self._undo.refresh()
        return piece

    def _measure(
        self, batch: Batch, sizes: list[int], limit: Budget, before: int, obstacle: Callable[[int], str | None]
    ) -> tuple[int, float]:
        """The size and what it needs. Its variables aside, the process held `before` bytes until it traced."""
        self._undo.drop()
        meter = self.meter = meter_for(self._engine, self._undo, lambda rows: batch.cut(0, rows))
        if len(sizes) == 1 and not limit.hard:
            return sizes[0], math.inf
        untraced = before + anatomy.held_bytes(self._engine.model)
        room = _Room(meter, self._engine.has_analysis, limit, self._options.memory_limit, self._kept(), untraced)
        measured = False
        with tolerating_faults():  # The model may need more rows than a trial has.
            fit = largest_fit(meter, sizes, room.for_step)
            if fit and fit < batch.rows and room.reserved:
                fit = largest_fit(meter, sizes[sizes.index(fit) :], room.for_piece)
            measured = True
        if not measured:
            self._trials_fail = True
            return sizes[0], math.inf
        if fit is None and (room.limit.hard or meter.failure):
            raise Stuck(sizes[-1], meter=meter)
        fit = fit or sizes[-1]
        if fit < sizes[0] and not room.limit.hard and obstacle(fit):
            return sizes[0], math.inf  # It may fit after all. If not, the error is the back end's own.
        return fit, meter.likely(fit) + (room.reserved if fit < batch.rows else 0)


@dataclass
class _Room:
    """What a step may add, as the meter's own work uses memory up."""

    meter: Meter
    by_compiler: bool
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
        if self._seen < len(self.meter.needs) and (self.by_compiler or not self._seen):
            self._reread()
        # The compiler's figure is the least that a step needs, so a close call is lost already.
        return min(self.limit.room, self.limit.free) if self.by_compiler else self.limit.room

    def for_piece(self) -> float:
        left = self.for_step() - self.reserved
        # A piece may hold all its gradients at once, where the measured step used each as it came.
        return left if left >= self.totals else -math.inf

    def _reread(self) -> None:
        host.trim()
        self.limit = budget(self.memory_limit) or self.limit
        if self.limit.hard and not self._seen and not backends.active().devices.has_accelerator():
            self._tracing = min(max(host.private() - self.untraced, 0), self.limit.free // 2)
        self._seen = len(self.meter.needs)
