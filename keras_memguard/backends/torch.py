"""torch as a whole: its devices and processes."""

import contextlib
import datetime
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import torch
import torch.distributed

from keras_memguard.backends import anatomy
from keras_memguard.backends.engine import Engine, Mode
from keras_memguard.backends.hooks import Hook
from keras_memguard.backends.protocol import Backend, Device
from keras_memguard.backends.torch_engine import TorchEngine, current_device
from keras_memguard.errors import classify
from keras_memguard.memory.tracebacks import let_go


class Torch(Backend):
    def engine(self, model: Any, mode: Mode, function: Any) -> Engine:
        return TorchEngine(model, mode, function)

    def has_accelerator(self) -> bool:
        return current_device().type != "cpu"

    def _number(self) -> int | None:
        device = current_device()
        if device.type != "cuda":
            return None
        return torch.cuda.current_device() if device.index is None else device.index

    def devices(self) -> list[Device]:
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

    def free(self) -> None:
        if self.has_accelerator():
            getattr(torch, current_device().type).empty_cache()

    def hooks_before(self, model: Any) -> list[Hook]:
        build = model._symbolic_build

        # If an operation has no "meta" version, Keras builds the model by running a whole batch.
        def build_on_less(iterator: Any = None, data_batch: Any = None) -> None:
            unbuilt = anatomy.Unbuilt(anatomy.optimizers(model))
            try:
                return build(iterator, data_batch)
            except RuntimeError as error:
                if not classify(error):
                    raise
                let_go(error)
            unbuilt.restore()
            if data_batch is None:
                iterator.reset()
                data_batch = next(iter(iterator))[-1][0]
            build(data_batch=keras.tree.map_structure(lambda x: x if x is None else x[:2], data_batch))

        return [Hook(model, "_symbolic_build", build_on_less)]

    @contextlib.contextmanager
    def keeping_scopes(self) -> Iterator[None]:
        with super().keeping_scopes(), torch.set_grad_enabled(torch.is_grad_enabled()):
            yield

    def processes(self) -> tuple[int, int]:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 1

    def agree(self, values: Sequence[int]) -> list[int]:
        if self.processes()[1] == 1:
            return list(values)
        least = torch.tensor(values, device="cpu")
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, _voters(torch.distributed.group.WORLD))
        return least.tolist()


@functools.lru_cache(maxsize=1)
def _voters(world: Any) -> Any:
    """A group of its own, on the CPU: a vote needs no device memory, and meets no other collective."""
    return torch.distributed.new_group(backend="gloo", timeout=datetime.timedelta(minutes=30))


BACKEND = Torch()
