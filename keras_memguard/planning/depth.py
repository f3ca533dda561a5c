"""How much of a step has to be recomputed for it to fit."""

import functools
import math

from keras_memguard.backends import Batch, Engine
from keras_memguard.core.segments import Way, least_share
from keras_memguard.keras_internals import anatomy
from keras_memguard.planning.foresight import Foresight
from keras_memguard.planning.meters import Meter, meter_for
from keras_memguard.planning.stuck import Recomputed
from keras_memguard.state.undo import Undo
from keras_memguard.strategies import Forecast

_AIM = 0.8  # Of the free memory, for a step that recomputes only a part.


class NothingSaved(Exception):
    """The model has no segment that is worth recomputing, or none that can be, or no room for its state."""


class Depth:
    def __init__(self, engine: Engine, undo: Undo, foresight: Foresight) -> None:
        self._engine, self._undo, self._foresight = engine, undo, foresight
        self._needs: dict[int, int] = {}  # By rows, with all recomputed.

    def check_room(self) -> None:
        """Spare a compilation and a failure, if the optimizer's state is what does not fit."""
        model, limit = self._engine.model, self._foresight.budget()
        missing = anatomy.nbytes(model.weights) + anatomy.optimizer_bytes(model) - anatomy.held_bytes(model)
        if limit and missing > max(limit.free, 0):
            raise NothingSaved

    def choose(self, batch: Batch, rows: int, forecast: Forecast, kept: int, in_part: bool) -> Forecast:
        """From the forecast for recomputing all, that for recomputing enough to fit beside `kept` bytes.

        Raises whatever the step does when all is recomputed.
        """
        meter = self._measure(batch, rows, 1.0)
        if meter.failure:
            raise meter.failure
        if not self._engine.recomputer.has_segments:
            raise NothingSaved
        self._needs[rows] = meter.needs[rows]
        lighter = self._in_part(batch, rows, forecast.footprint, kept) if in_part else None
        return lighter or forecast._replace(recomputed=1.0)

    def _in_part(self, batch: Batch, rows: int, bound: float, kept: int) -> Forecast | None:
        if not (limit := self._foresight.budget()):
            return None
        least, plain = self._needs[rows], self._foresight.measured.needs.get(rows, 0)
        if plain < limit.usable * _AIM:  # It has only been seen to fail.
            plain = max(self._engine.recomputer.plain_need(least, rows), limit.usable)
        if (share := least_share(least, plain, limit.usable * _AIM - kept)) == 1:
            return None
        need = self._measure(batch, rows, share).needs.get(rows, math.inf) + kept
        limit = self._foresight.budget() or limit  # Compiling has taken some.
        if need > min(limit.room, limit.usable):
            return None
        return self._foresight.forecast(batch, bound, need, limit)._replace(recomputed=share)

    def findings(self, rows: int) -> Recomputed:
        with self._engine.recomputer.at(Way(1.0), rows):
            need = self._needs.get(rows) or self._foresight.measured.needs.get(rows)
        recomputer = self._engine.recomputer
        return Recomputed(recomputer.is_possible, recomputer.has_segments, need, sorted(recomputer.refused))

    def _measure(self, batch: Batch, rows: int, share: float) -> Meter:
        self._undo.drop()
        meter = meter_for(self._engine, self._undo, functools.partial(batch.cut, 0))
        with self._engine.recomputer.at(Way(share), rows):
            meter.measure(rows)
        return meter
