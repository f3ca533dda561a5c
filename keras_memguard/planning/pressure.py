"""Memory that something else has taken may come back: wait a moment for it, and notice when it has."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from keras_memguard.backends import Devices
from keras_memguard.core import MIB, interrupts
from keras_memguard.memory import host
from keras_memguard.planning.budget import Budget

PATIENCE_SECONDS = 5.0
_LOOK_SECONDS = 0.05
_MOST_WAITS = 3  # In one pass. A program that keeps coming back is there to stay.
_ALIKE = 0.9  # Of what was free.
_CLEARLY_MORE, _NOISE = 1.25, 16 * MIB


@dataclass
class Marks:
    """What has been free, in bytes. It lasts from call to call."""

    ran_with: int | None = None  # When the latest plan first ran.
    ours: int = 0  # What this process held then.
    shrunk_with: int | None = None  # When a size was last ruled out; -1 if that is not known.
    growths: int = 0
    passes: int = 0  # In a row, at whose start the memory has been back.


class Pressure:
    def __init__(self, devices: Devices, budget: Callable[[], Budget | None], marks: Marks) -> None:
        self._devices, self._budget, self._marks = devices, budget, marks
        self._waits = 0  # In this pass.
        self._has_benefit = True  # Of the doubt, once in a call.

    def _free(self) -> int | None:
        return limit.free + limit.holes if (limit := self._budget()) else None

    def _ours(self) -> int:
        devices = self._devices
        return max((x.used for x in devices.in_use()), default=0) if devices.has_accelerator() else host.private()

    def note_run(self) -> None:
        self._marks.ran_with, self._marks.ours = self._free(), self._ours()

    def note_shrinking(self) -> None:
        free = self._free()
        self._marks.shrunk_with, self._marks.passes = -1 if free is None else free, 0

    def has_less(self) -> bool:
        """Than when the latest plan first ran."""
        before, now = self._marks.ran_with, self._free()
        return now is not None and (before is None or now < before * _ALIKE)

    def passes(self) -> bool:
        """A size that had run does not fit. If another program is the cause, wait, and say if it has gone."""
        marks, now = self._marks, self._free()
        if now is None or marks.ran_with is None or self._waits >= _MOST_WAITS:
            return False
        if now >= marks.ran_with * _ALIKE:  # It may have gone already. But a size that only just fits fails so too.
            self._has_benefit, had = False, self._has_benefit
            return had
        if now + max(self._ours() - marks.ours, 0) >= marks.ran_with * _ALIKE:
            return False
        self._waits += 1
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.has_less():
            if time.monotonic() > deadline:
                return False
            time.sleep(_LOOK_SECONDS)
            interrupts.deliver()
        return True

    def has_eased(self) -> bool:
        """As a pass starts, whether larger sizes deserve another look. Each time, that takes twice as long."""
        marks, self._waits = self._marks, 0
        if marks.shrunk_with is None:
            return False
        is_back = (free := self._free()) is not None and free > marks.shrunk_with * _CLEARLY_MORE + _NOISE
        marks.passes = (marks.passes + 1) * is_back
        if marks.passes < 2**marks.growths:
            return False
        marks.shrunk_with, marks.growths = None, marks.growths + 1
        return True
