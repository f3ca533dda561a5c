"""Before a new shape runs, find out how many of its rows a step can take."""

import math
from collections.abc import Callable

from keras_memguard.backends import Batch, Engine
from keras_memguard.core import MIB, Options, tolerating_faults
from keras_memguard.core.segments import Way
from keras_memguard.keras_internals import anatomy
from keras_memguard.memory import heap, host
from keras_memguard.planning.budget import Budget, budget, room_to_read
from keras_memguard.planning.meters import footprint, meter_for
from keras_memguard.planning.room import Room
from keras_memguard.planning.search import largest_fit
from keras_memguard.planning.stuck import Measured, Shortfall, Stuck
from keras_memguard.state.undo import Undo
from keras_memguard.strategies import Forecast

# Shares of the free memory.
_NO_NEED_TO_MEASURE = 0.6
_LEAVES_ROOM = 0.8
NEGLIGIBLE = 0.01
_ALWAYS_SPARE = 0.05
_CROWDED = 1 / 3  # A step that needs more cannot afford holes in the heap.
_STILL_ALIKE = 0.9
_MANY_HOLES = 16 * MIB
_LOADING_BYTES = 16  # For each element: the next batch and a copy of this one, in 64 bits.

type Obstacle = Callable[[int | None], str | None]  # Why the batch cannot be cut, at all or to this size.


class Foresight:
    """`kept` gives the bytes that pieces need beside their step."""

    def __init__(self, engine: Engine, undo: Undo, options: Options, kept: Callable[[], int]) -> None:
        self._engine, self._undo, self._options, self._kept = engine, undo, options, kept
        self._trials_fail: set[Way] = set()  # For some other reason than memory.
        self._has_failed = False
        self._tight: heap.Tight | None = None
        self._measured: dict[Way, Measured] = {}

    @property
    def measured(self) -> Measured:
        """For the way in which steps now run."""
        return self._measured.get(self._engine.recomputer.way, Measured())

    def budget(self) -> Budget | None:
        return budget(self._engine.devices, self._options.memory_limit)

    def foresee(
        self, batch: Batch, sizes: list[int], failed: Shortfall | None, obstacle: Obstacle
    ) -> tuple[int, Forecast]:
        """The largest of `sizes` that a step can take."""
        engine, undo = self._engine, self._undo
        self._has_failed |= bool(failed)
        sizes = self._readable(batch, sizes, obstacle)
        fit, bound, was_tight = sizes[0], math.inf, self._tight
        before = host.private() - anatomy.held_bytes(engine.model)  # Tracing may make variables, too.
        if not failed:
            bound = footprint(engine, self._prepared(batch, fit))
        need, limit = bound, self.budget()
        is_near = limit and need + undo.state.large_bytes > limit.room * _NO_NEED_TO_MEASURE
        if limit and is_near:
            self.tighten()
            self._engine.devices.collect()
            limit = self.budget() or limit
            # Where failing is harmless, measure first only if that is quicker than a failure.
            if (
                limit.hard or failed or not engine.compiles_each_size
            ) and engine.recomputer.way not in self._trials_fail:
                fit, need = self._measure(
                    batch, sizes[:1] if obstacle(None) else sizes, limit, before, failed, obstacle
                )
        if failed:
            self._prepared(batch, fit)
        if not limit:
            return fit, Forecast(bound, copies_fit=True, may_overlap=self._may_overlap(not self._has_failed))
        if need > limit.usable * _CROWDED and (is_near or engine.has_analysis):
            self.tighten()
        elif not failed:
            self._tight = was_tight
        return fit, self.forecast(batch, bound, need, limit)

    def forecast(self, batch: Batch, bound: float, need: float, limit: Budget) -> Forecast:
        # On a card, each of two overlapping steps has an undo point.
        copies, free = self._undo.state.large_bytes * (1 + self._may_overlap(False)), limit.usable
        left = free * _LEAVES_ROOM - need - copies
        two_fit = left >= need + _LOADING_BYTES * batch.elements and not (self._tight or self._has_failed)
        forecast = Forecast(
            bound, left >= 0 or copies <= free * NEGLIGIBLE, self._may_overlap(two_fit), is_tight=bool(self._tight)
        )
        if not limit.hard:
            return forecast
        spare = max(limit.room - need, free * _ALWAYS_SPARE)
        return forecast._replace(spare=spare, least_free=min(need, free * _STILL_ALIKE))

    def _may_overlap(self, two_fit: bool) -> bool:
        """A card's steps use the same memory in turn. On a CPU, one may take its own before the last is back."""
        return self._engine.is_async and (two_fit or self._engine.devices.has_accelerator())

    def tighten(self) -> None:
        if not self._engine.devices.has_accelerator():
            self._tight = self._tight or heap.Tight()

    def close(self) -> None:
        self._tight = None

    def stop_fragmenting(self) -> bool:
        """After a failure of steps that had fitted. Returns whether holes in the heap may have been the cause."""
        if self._tight or heap.idle() < _MANY_HOLES or not self.budget():
            return False
        self.tighten()
        return bool(self._tight)

    def _readable(self, batch: Batch, sizes: list[int], obstacle: Obstacle) -> list[int]:
        """Those at which there is room to read the rows, and for the framework's copy of them."""
        if not batch.unread_bytes or obstacle(None):
            return sizes
        most = room_to_read(self._engine.devices, self._options.memory_limit) / 2 / batch.unread_bytes * batch.rows
        return [size for size in sizes if size <= most] or sizes[-1:]

    def _prepared(self, batch: Batch, rows: int) -> Batch:
        self._engine.prepare(piece := batch.cut(0, rows))
        self._undo.refresh()
        return piece

    def _measure(
        self,
        batch: Batch,
        sizes: list[int],
        limit: Budget,
        before: int,
        failed: Shortfall | None,
        obstacle: Obstacle,
    ) -> tuple[int, float]:
        """The size and what it needs. Its variables aside, the process held `before` bytes until it traced."""
        self._undo.drop()
        if len(sizes) == 1 and not limit.hard:
            return sizes[0], math.inf
        meter = meter_for(self._engine, self._undo, lambda rows: batch.cut(0, rows))
        meter.may_fail = not limit.hard
        untraced = before + anatomy.held_bytes(self._engine.model)
        room = Room(meter, self._engine, limit, self.budget, self._kept(), untraced)
        measured = False
        with tolerating_faults():  # The model may need more rows than a trial has.
            if failed:
                meter.learn_from(failed)
            fit = largest_fit(meter, sizes, room.for_step)
            if fit and fit < batch.rows and room.reserved:
                fit = largest_fit(meter, sizes[sizes.index(fit) :], room.for_piece)
            measured = True
        if not measured:
            self._trials_fail.add(self._engine.recomputer.way)
            return sizes[0], math.inf
        needs = {size: meter.with_scratch(size) for size in sizes if meter.needs and size not in meter.failures}
        line = meter.line()
        self._measured[self._engine.recomputer.way] = Measured(
            needs, frozenset(meter.needs), line and line[1], meter.failure
        )
        gets_its_try = not (limit.hard or failed) and needs.get(batch.rows, math.inf) <= room.limit.worth_a_try
        chosen = batch.rows if gets_its_try else self._last_resort(batch, fit, sizes, room, obstacle)
        for size in set(meter.needs) - {chosen} if chosen < sizes[0] and self._engine.has_analysis else ():
            self._engine.forget(batch.cut(0, size).shapes)
        return chosen, needs.get(chosen, math.inf) + (room.reserved if chosen < batch.rows else 0)

    def _last_resort(self, batch: Batch, fit: int | None, sizes: list[int], room: Room, obstacle: Obstacle) -> int:
        """Where the run would end otherwise, a size gets its try unless it is sure not to fit."""
        limit, needs = room.limit, self.measured.needs

        def within(most: float) -> list[int]:
            return [size for size in needs if room.whole_need(needs[size], size < batch.rows) <= most]

        if fit is None and sizes[-1] not in within(limit.most):
            raise Stuck(sizes[-1], obstacle(None), self.measured)
        fit = fit or max(within(limit.usable), default=sizes[-1])
        may_fit_whole = not limit.hard or sizes[0] in within(limit.most)
        return sizes[0] if fit < sizes[0] and may_fit_whole and obstacle(fit) else fit
