"""torch as a whole: its devices and processes."""

import contextlib
import datetime
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed

from keras_memguard.backends import Backend, Device, Devices, Processes
from keras_memguard.backends.torch.engine import TorchEngine
from keras_memguard.backends.torch.tensors import as_tensor, current_device
from keras_memguard.keras_internals.feed import Feed


class TorchDevices(Devices):
    def has_accelerator(self) -> bool:
        return current_device().type != "cpu"

    def _number(self) -> int | None:
        device = current_device()
        if device.type != "cuda":
            return None
        return torch.cuda.current_device() if device.index is None else device.index

    def in_use(self) -> list[Device]:
        if current_device().type == "mps":
            return [Device("MPS:0", torch.mps.current_allocated_memory(), 0)]
        if (number := self._number()) is None:
            return []
        stats = torch.cuda.memory_stats_as_nested_dict(number).get("allocated_bytes", {}).get("all", {})
        return [Device(f"GPU:{number}", stats.get("current", 0), stats.get("peak", 0))]

    def reset_peaks(self) -> None:
        if (number := self._number()) is not None and torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats(number)

    def capacity(self, device: Device) -> int | None:
        if (number := self._number()) is None:
            return None
        free, total = torch.cuda.mem_get_info(number)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(number))
        return min(free + torch.cuda.memory_reserved(number), allowed)

    def cards(self) -> dict[str, tuple[int, str]]:
        number = self._number()
        return {} if number is None else {f"GPU:{number}": (number, torch.cuda.get_device_name(number))}

    def collect(self) -> None:
        super().collect()
        if self.has_accelerator():
            getattr(torch, current_device().type).empty_cache()


class TorchProcesses(Processes):
    def rank(self) -> int:
        return torch.distributed.get_rank() if self.count() > 1 else 0

    def count(self) -> int:
        joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        return torch.distributed.get_world_size() if joined else 1

    def agree(self, values: Sequence[int]) -> list[int]:
        if self.count() == 1:
            return list(values)
        least = torch.tensor(values, device="cpu")
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, _voters(torch.distributed.group.WORLD))
        return least.tolist()


@functools.lru_cache(maxsize=1)
def _voters(world: Any) -> Any:
    """A group of its own, on the CPU: a vote needs no device memory, and meets no other collective."""
    return torch.distributed.new_group(backend="gloo", timeout=datetime.timedelta(minutes=30))


class Torch(Backend):
    engine, devices, processes = TorchEngine, TorchDevices(), TorchProcesses()

    def as_dataset(self, feed: Feed) -> Any:
        # A `DataLoader` draws a seed as each pass starts. Without that, Dropout would get other masks.
        def start(_: Any) -> Iterator[Any]:
            torch.empty((), dtype=torch.int64).random_()
            return iter(feed)

        return type("Stream", (), {"__iter__": start})()

    def repeated(self, row: Any, count: int) -> Any:
        return as_tensor(row).expand(count, *row.shape[1:])

    @contextlib.contextmanager
    def keeping_scopes(self) -> Iterator[None]:
        with super().keeping_scopes(), torch.set_grad_enabled(torch.is_grad_enabled()):
            yield


BACKEND = Torch()
