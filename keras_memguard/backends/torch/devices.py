"""The device that torch runs a model's steps on: Keras moves every tensor to that of the present scope."""

from typing import Any

import torch

from keras_memguard.backends import Device, Devices
from keras_memguard.keras_internals import trainers


def current_device() -> Any:
    device = torch.device(trainers.torch_device())
    is_open = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_open else device


class TorchDevices(Devices):
    def __init__(self, model: Any = None) -> None:
        self.device = current_device()
        self._scope, self._kind = str(self.device), self.device.type

    def has_accelerator(self) -> bool:
        return self._kind != "cpu"

    def in_use(self) -> list[Device]:
        if self._kind == "mps":
            return [Device("MPS:0", torch.mps.current_allocated_memory(), 0)]
        if self._kind != "cuda":
            return []
        stats = torch.cuda.memory_stats_as_nested_dict(self.device).get("allocated_bytes", {}).get("all", {})
        return [Device(f"GPU:{self.device.index}", stats.get("current", 0), stats.get("peak", 0))]

    def reset_peaks(self) -> None:
        if self._kind == "cuda" and torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats(self.device)

    def capacity(self, device: Device) -> int | None:
        if self._kind == "mps":  # It allows more, but the system then swaps.
            return torch.mps.recommended_max_memory()
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        return min(free + torch.cuda.memory_reserved(self.device), allowed)

    def cards(self) -> dict[int, str]:
        return {self.device.index: torch.cuda.get_device_name(self.device)} if self._kind == "cuda" else {}

    def collect(self) -> None:
        super().collect()
        if self.in_use():
            torch.get_device_module(self.device).empty_cache()
