"""Follow the memory of a `fit`: a row of figures for each epoch, and the leaks that they show."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from keras_memguard.backends import Devices
from keras_memguard.core.units import to_mib
from keras_memguard.keras_internals.keras_call import KerasCall
from keras_memguard.memory import host, nvml
from keras_memguard.memory.threads import repeating
from keras_memguard.monitoring.leaks import Leak, Usage, continued, find_leak
from keras_memguard.monitoring.tracing import Shapes, Tracer
from keras_memguard.planning.budget import HOST, peaks_on

type Row = dict[str, Any]
_SAMPLE_SECONDS = 0.1
_SCAN_SECONDS = 5.0  # At the most.
_SCAN_SHARE = 0.0015  # Of the time, for looking at worker processes.


class Monitor:
    """`tick` is called every so often while Keras's `call` runs, and once after it has raised."""

    def __init__(
        self,
        devices: Devices,
        call: KerasCall,
        tick: Callable[[], None],
        reset: bool,
        memory_limit: int | None = None,
    ) -> None:
        self._devices = devices
        self._accelerator = self._devices.has_accelerator()
        self._cards = self._devices.cards()
        self._call, self._tick, self._memory_limit = call, tick, memory_limit
        self._started = self._next_scan = time.monotonic()
        self._workers = self._workers_peak = 0
        self._history: dict[str, list[Usage]] = {}
        self._peaks = peaks_on(devices, reset)
        self._running = contextlib.ExitStack()
        self._running.enter_context(repeating(self._sample, _SAMPLE_SECONDS))

    def stop(self) -> None:
        self._running.close()

    def _sample(self) -> bool:
        running = self._call.is_running()  # If it has raised, it has told no callback.
        self._peaks.sample()
        if time.monotonic() >= self._next_scan:
            start = time.thread_time()
            self._workers = host.workers()
            self._workers_peak = max(self._workers_peak, self._workers)
            self._next_scan = time.monotonic() + min((time.thread_time() - start) / _SCAN_SHARE, _SCAN_SECONDS)
        self._tick()
        return running

    def row(self, epoch: int, finished: bool) -> Row:
        """The figures of this epoch so far. If it is `finished`, the next one begins."""
        peaks = self._peaks.take() if finished else self._peaks.sample()
        if finished and self._workers:
            self._workers = host.workers()
        limit = None if self._accelerator else self._memory_limit
        resident = host.resident()
        used, free = resident + self._workers, host.tightest().free
        free = min(free, limit - resident) if limit else free
        usage = {HOST: Usage(used, max(peaks[HOST] + self._workers_peak, used), free)}
        row: Row = {"epoch": epoch, "seconds": round(time.monotonic() - self._started, 3)}
        row |= _figures("host_", usage[HOST])
        for device in self._devices.in_use():
            limits = filter(
                None, (self._devices.capacity(device), self._memory_limit if self._accelerator else None)
            )
            total = min(limits, default=None)
            peak = max(peaks.get(device.name, 0), device.used)
            usage[device.name] = Usage(device.used, peak, None if total is None else total - device.used)
        if self._accelerator and len(usage) > 1:
            devices = {name: figures for name, figures in usage.items() if name != HOST}
            row |= _figures("gpu_", max(devices.values(), key=lambda figures: figures.peak))
            row["devices"] = {name: _figures("", figures) for name, figures in devices.items()}
        if cards := nvml.cards(self._cards):
            row["nvml"] = [_card(number, card) for number, card in cards.items()]
        if finished:
            self._workers_peak = self._workers
            mapped = resident - host.private()  # Reading through a memmap is no leak.
            usage[HOST] = usage[HOST]._replace(used=used - mapped, peak=usage[HOST].peak - mapped)
            for place, figures in usage.items():
                self._history.setdefault(place, []).append(figures)
        return row

    def leak(self, epoch: int, epochs: int) -> Leak | None:
        """The most urgent leak, as of the end of `epoch`."""
        found = (find_leak(place, history, epoch + 1, epochs) for place, history in self._history.items())
        return min(filter(None, found), key=lambda leak: leak.last_epoch or float("inf"), default=None)

    def may_leak(self, epoch: int, epochs: int) -> bool:
        """Whether one more epoch like this one would show a leak."""
        histories = self._history.items() if epoch + 1 < epochs else ()
        return any(find_leak(place, continued(history), epoch + 2, epochs) for place, history in histories)

    def traced_leak(self, epoch: int, epochs: int, tracer: Tracer, shapes: Sequence[Shapes] = ()) -> Leak | None:
        """The same as `leak`, with its cause. Call it after each epoch, until there is one."""
        if leak := self.leak(epoch, epochs):
            return leak._replace(cause=tracer.cause(leak.place, leak.rate, epoch, shapes))
        if self.may_leak(epoch, epochs):
            tracer.prepare(epoch, shapes)
        return None

    def reread(self) -> None:
        """Correct the last epoch's figures, as memory has been freed since."""
        now = {device.name: device.used for device in self._devices.in_use()}
        now[HOST] = host.private() + self._workers
        for place, history in self._history.items():
            used, peak, free = history[-1]
            freed = used - now.get(place, used)
            history[-1] = Usage(used - freed, peak, None if free is None else free + freed)


def _figures(prefix: str, usage: Usage) -> Row:
    limit = None if usage.free is None else usage.used + usage.free
    return {
        f"{prefix}mem_mb": to_mib(usage.used),
        f"{prefix}peak_mb": to_mib(usage.peak),
        f"{prefix}limit_mb": to_mib(limit),
    }


def _card(number: int, card: nvml.Card) -> Row:
    sizes = {f"{name}_mb": to_mib(getattr(card, name)) for name in ("reserved", "others", "free", "total")}
    return {"index": number, "name": card.name, "uuid": card.uuid, **sizes}
