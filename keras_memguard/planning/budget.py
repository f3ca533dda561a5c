"""How much memory a step may add to what is in use, and how much one really adds."""

from collections.abc import Callable
from typing import NamedTuple

from keras_memguard import backends
from keras_memguard.memory import host
from keras_memguard.memory.peaks import Peaks, Reading, repeating

HOST = "Host"
_SAMPLE_SECONDS = 0.005
_SAFE_SHARE, _CLOSE_CALL = 0.9, 1.1  # Of what is free.


class Budget(NamedTuple):
    name: str
    free: int
    total: int
    # Passing it would end the process or break the user's limit. Otherwise an allocation just fails.
    hard: bool

    @property
    def room(self) -> float:
        """What to plan for. Where failing is harmless, a close call is worth a try."""
        return self.free * (_SAFE_SHARE if self.hard else _CLOSE_CALL)


def budget(memory_limit: int | None) -> Budget | None:
    """The tightest limit on the device that computes, or None if none is known."""
    devices = backends.active().devices
    found = [
        Budget(f"on {device.name}", capacity - device.used, capacity, hard=False)
        for device in devices.in_use()
        if (capacity := devices.capacity(device))
    ]
    if not devices.has_accelerator():
        cached = devices.cached_on_host()
        for name, free, total, fatal in host.limits():
            if not fatal and devices.reserves_double():
                free //= 2
            found.append(Budget(f"of {name}", free + cached, total, fatal or devices.dies_without_memory))
    if memory_limit:
        found.append(given_budget(memory_limit))
    if (
        backends.active().processes.replicas() > 1
    ):  # When a step fails on one, the others wait for it, so it cannot be retried.
        found = [limit._replace(hard=True) for limit in found]
    return min(found, key=lambda limit: limit.room, default=None)


def given_budget(memory_limit: int) -> Budget:
    """What the user's limit leaves, whatever this machine has."""
    devices = backends.active().devices
    if devices.has_accelerator():
        used = max((device.used for device in devices.in_use()), default=0)
    else:
        used = host.resident() - devices.cached_on_host()
    return Budget("of memory_limit", memory_limit - used, memory_limit, hard=True)


def read_usage() -> Reading:
    """(In use, high-water mark) for the host and for each device."""
    devices = {device.name: (device.used, device.peak) for device in backends.active().devices.in_use()}
    return {HOST: (host.resident(), host.high_water()), **devices}


def reset_marks() -> None:
    host.reset_high_water()
    backends.active().devices.reset_peaks()


def peak_of(run: Callable[[], object]) -> int:
    """The most that `run` adds to the memory in use on any device that computes."""
    devices = backends.active().devices
    host.trim()
    cached = devices.cached_on_host()
    peaks = Peaks(read_usage, reset_marks)
    before = peaks.sample()
    with repeating(peaks.sample, _SAMPLE_SECONDS):
        run()
    added = {place: peak - before.get(place, 0) for place, peak in peaks.take().items()}
    on_host = added.pop(HOST)
    if added and (devices.has_accelerator() or all(map(devices.capacity, devices.in_use()))):
        return max(added.values())
    # An allocator that keeps figures reuses what it has cached, and leaves small tensors to malloc.
    return on_host + min(sum(added.values()), cached)
