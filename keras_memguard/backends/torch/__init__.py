"""torch as a whole: its processes, and how Keras is fed."""

import contextlib
import datetime
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed

from keras_memguard.backends import Backend, Processes
from keras_memguard.backends.torch.devices import TorchDevices, current_device
from keras_memguard.backends.torch.engine import TorchEngine
from keras_memguard.backends.torch.tensors import as_tensor
from keras_memguard.keras_internals.feed import Feed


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
    engine, devices, processes = TorchEngine, TorchDevices, TorchProcesses()

    def cap(self, size: int) -> bool:
        device = current_device()
        if device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info(device)[1], device)
        elif device.type == "mps":
            torch.mps.set_per_process_memory_fraction(size / torch.mps.recommended_max_memory())
        return device.type in ("cuda", "mps")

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
