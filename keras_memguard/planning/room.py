"""What a step may add to the memory in use, as the meter's own work uses some up."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from keras_memguard.backends import Engine
from keras_memguard.memory import heap, host
from keras_memguard.planning.budget import Budget
from keras_memguard.planning.meters import Meter

_UNTRIED = 1.2


@dataclass
class Room:
    meter: Meter
    engine: Engine
    limit: Budget
    read_limit: Callable[[], Budget | None]
    totals: int  # The gradients that are kept from one piece to the next.
    untraced: int  # The process's memory without a traced step.
    _tracing: int = 0
    _seen: int = 0

    @property
    def reserved(self) -> int:
        """What pieces need beside their step, which is traced anew."""
        return self.totals + (0 if self.engine.is_eager else self._tracing)

    def for_step(self) -> float:
        if self._seen < self.meter.taken and (self.engine.has_analysis or not self._seen):
            self._reread()
        if self.engine.is_eager:  # If its operations are compiled, that is in the middle of a step.
            return self.limit.room - self._tracing
        # The compiler's figure is the least that a step needs, so a close call is lost already.
        return min(self.limit.room, self.limit.usable) if self.engine.has_analysis else self.limit.room

    def for_piece(self) -> float:
        left = self.for_step() - self.reserved
        # A piece may hold all its gradients at once, where the measured step used each as it came.
        return left if left >= self.totals else -math.inf

    def whole_need(self, step: float, in_pieces: bool) -> float:
        """What a batch needs, if the measured step takes so much."""
        if not (in_pieces and self.totals):
            return step
        # No trial has kept gradients. Beside the totals, a piece may hold all its own, and the update needs more.
        return (max(step, self.totals) + self.reserved) * _UNTRIED

    def _reread(self) -> None:
        heap.trim()
        self.limit = self.read_limit() or self.limit
        traces = self.engine.compiles_each_size or not self.engine.is_eager
        if self.limit.hard and not self._seen and traces and not self.engine.devices.has_accelerator():
            fresh = host.private() - self.untraced - self.limit.holes
            self._tracing = min(max(fresh, 0), self.limit.usable // 2)
        self._seen = self.meter.taken
