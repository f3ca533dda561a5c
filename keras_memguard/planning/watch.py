"""Between steps, notice that memory has grown, and whether it is about to be gone."""

import time
from collections import deque

from keras_memguard.backends import Devices
from keras_memguard.core import MIB
from keras_memguard.core.units import GIB
from keras_memguard.memory import host
from keras_memguard.planning.budget import HOST, budget

_FASTEST_GROWTH = 8 * GIB  # Bytes a second. The looks are so close that this cannot get past them.
_LOOK_SHARE = 0.01  # Of the time, while nothing is growing.
_FALLS = 3  # In a row, to tell growth from one large allocation.


class Watch:
    """One for each guarded call."""

    def __init__(self, devices: Devices, memory_limit: int | None) -> None:
        self._devices, self._memory_limit = devices, memory_limit
        self._least: dict[str, int] = {}  # In use at each place, at any look.
        self._mapped: int | None = None
        self._last: tuple[int, int] | None = None  # A look's step, and the bytes then left before a kill.
        self._falls: deque[float] = deque(maxlen=_FALLS)  # What each step has kept, from one look to the next.
        self._used = 0  # At all places together, at the latest look.
        self._step = 0
        self._due = 0.0
        self.is_fatal = False  # Whether the process would not survive the next step.

    def begin_pass(self) -> None:
        """What callbacks take between two epochs does not tell what the next step will."""
        self._last = None

    def still_has(self, least_free: float) -> bool:
        """Whether so much is free for the next step."""
        self._step += 1
        if self.is_fatal:
            return False
        if (start := time.monotonic()) < self._due:
            return True
        before = self._used
        spare, fatal, falls = self._look(least_free)
        if spare < 0 or fatal.free < _next_fall(falls):
            self._devices.collect()  # It may only be garbage.
            spare, fatal, falls = self._look(least_free)
        self._last, self._falls = (self._step, fatal.free), deque(falls, _FALLS)
        self.is_fatal = fatal.free < (fall := _next_fall(falls)) and fatal.free + host.swap(fatal.name) < fall
        # Garbage that has just been freed can hide growth, so a drop is not steady either.
        is_steady = len(falls) == _FALLS and max(falls[-1], abs(self._used - before)) < MIB
        pause = min((time.monotonic() - start) / _LOOK_SHARE, 1) if is_steady else 0
        # A step that is still running may be what has taken it, so a shortage is looked at again.
        self._due = 0 if spare < 0 else start + max(min(spare, fatal.free) / _FASTEST_GROWTH, pause)
        return spare >= 0 and not self.is_fatal

    def _look(self, least_free: float) -> tuple[float, host.Limit, list[float]]:
        """The bytes beyond `least_free`, the nearest limit that kills, and the latest falls."""
        in_use = self._in_use()
        self._used = sum(in_use.values())
        for place, used in in_use.items():
            self._least[place] = min(used, self._least.get(place, used))
        fatal = min((limit for limit in host.limits() if limit.fatal), key=lambda limit: limit.free)
        latest = [(self._last[1] - fatal.free) / (self._step - self._last[0])] if self._last else []
        self._mapped = self._mapped or host.mapped()
        # The pages of a memmap that a loader has read are resident, but the system takes them back.
        mapped = 0 if self._devices.has_accelerator() else max(host.mapped() - self._mapped, 0)
        given = self._memory_limit and self._memory_limit + mapped
        limit = budget(self._devices, given) if least_free >= 0 else None
        spare = limit.usable + limit.holes - least_free if limit else fatal.free
        return spare, fatal, [*self._falls, *latest][-_FALLS:]

    def grown(self) -> dict[str, int]:
        """By place, what the memory in use has gained since steps have been running."""
        return {place: used - self._least[place] for place, used in self._in_use().items() if place in self._least}

    def _in_use(self) -> dict[str, int]:
        on_devices = {device.name: device.used for device in self._devices.in_use()}
        return {HOST: host.private() - self._devices.cached_on_host(), **on_devices}


def _next_fall(falls: list[float]) -> float:
    """What the coming step will keep, with the batch that is loaded beside it."""
    return 2 * min(falls) if len(falls) == _FALLS else 0
