"""How much memory a step may add to what is in use, and how much one really adds."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from keras_memguard import backends
from keras_memguard.backends import Devices
from keras_memguard.memory import heap, host
from keras_memguard.memory.peaks import Peaks, Reading
from keras_memguard.memory.threads import repeating

HOST = "Host"
_GIVEN = "of memory_limit"
_SAMPLE_SECONDS = 0.005
_SAFE_SHARE, _CLOSE_CALL, _HOPELESS = 0.9, 1.1, 2  # Of what is free.


class Budget(NamedTuple):
    name: str
    free: int
    total: int
    # Passing it would end the process or break the user's limit. Otherwise an allocation just fails.
    hard: bool
    wasted: int = 0  # Of what is free, by an allocator that reserves more than it uses.
    holes: int = 0  # In the heap, beside what is free: not to be planned on, though a step may fit into them.

    @property
    def usable(self) -> int:
        return self.free - self.wasted

    @property
    def room(self) -> float:
        """What to plan for. Where failing is harmless, a close call is worth a try."""
        return self.usable * (_SAFE_SHARE if self.hard else _CLOSE_CALL)

    @property
    def worth_a_try(self) -> float:
        """Where failing is harmless, the user's own size is passed over only if it needs more than this."""
        return self.usable * _HOPELESS

    @property
    def most(self) -> float:
        """What is worth a try if the run would end otherwise."""
        if self.name == _GIVEN:
            return self.free
        return (self.free + self.holes) * _CLOSE_CALL + host.swap(self.name) if self.hard else math.inf


def budget(devices: Devices, memory_limit: int | None) -> Budget | None:
    """The tightest limit on the devices that compute, or None if none is known."""
    found = [
        Budget(f"on {device.name}", capacity - device.used, capacity, hard=False)
        for device in devices.in_use()
        if (capacity := devices.capacity(device))
    ]
    if not devices.has_accelerator():
        found += host_budgets(devices)
    if memory_limit:
        found.append(given_budget(devices, memory_limit))
    # When a step fails on one replica, the others may wait for it for good.
    if backends.active().processes.replicas() > 1 or devices.are_mirrored:
        found = [limit._replace(hard=True) for limit in found]
    return tightest(found)


def tightest(found: Iterable[Budget]) -> Budget | None:
    return min(found, key=lambda limit: limit.room, default=None)


def host_budgets(devices: Devices) -> list[Budget]:
    cached, found = devices.cached_on_host(), []
    dies = devices.dies_without_memory and not devices.has_accelerator()
    for name, free, total, fatal in host.limits():
        wasted = free // 2 if not fatal and dies and devices.reserves_double() else 0
        holes = 0 if fatal else heap.idle()
        reusable = 0 if dies else holes
        found.append(Budget(name, free + cached + reusable, total, fatal or dies, wasted, holes - reusable))
    return found


def on_host(devices: Devices, memory_limit: int | None) -> list[Budget]:
    """The limits on what is read and gathered."""
    if memory_limit and not devices.has_accelerator():
        return [*host_budgets(devices), given_budget(devices, memory_limit)]
    return host_budgets(devices)


def room_to_read(devices: Devices, memory_limit: int | None) -> float:
    """On a CPU, batches also count against the allocator's own limit."""
    limit = None if devices.has_accelerator() else budget(devices, memory_limit)
    return limit.usable if limit else host.tightest().free


def room_to_gather(devices: Devices, memory_limit: int | None) -> float:
    return min(limit.most for limit in on_host(devices, memory_limit))


def given_budget(devices: Devices, memory_limit: int) -> Budget:
    """What the user's limit leaves, whatever this machine has."""
    if devices.has_accelerator():
        used = max((device.used for device in devices.in_use()), default=0)
    else:
        used = host.resident() - devices.cached_on_host()
    return Budget(_GIVEN, memory_limit - used, memory_limit, hard=True)


def read_usage(devices: Devices) -> Reading:
    """(In use, high-water mark) for the host and for each device."""
    on_devices = {device.name: (device.used, device.peak) for device in devices.in_use()}
    return {HOST: (host.resident(), host.high_water()), **on_devices}


def peaks_on(devices: Devices, reset: bool) -> Peaks:
    """With `reset` they are exact, but the process's and the framework's own peak counters restart."""

    def reset_marks() -> None:
        host.reset_high_water()
        devices.reset_peaks()

    return Peaks(functools.partial(read_usage, devices), reset_marks if reset else None)


def peak_of(devices: Devices, run: Callable[[], object]) -> int:
    """The most that `run` adds to the memory in use on any device that computes."""
    heap.trim()
    cached = devices.cached_on_host()
    peaks = peaks_on(devices, reset=True)
    before = peaks.sample()
    with repeating(peaks.sample, _SAMPLE_SECONDS):
        run()
    added = {place: peak - before.get(place, 0) for place, peak in peaks.take().items()}
    on_host = added.pop(HOST)
    if added and (devices.has_accelerator() or all(map(devices.capacity, devices.in_use()))):
        return max(added.values())
    # An allocator that keeps figures reuses what it has cached, and leaves small tensors to malloc.
    return on_host + min(sum(added.values()), cached)
