"""The devices that JAX runs a model's steps on."""

from typing import Any

import jax
import keras

from keras_memguard.backends import Device, Devices
from keras_memguard.keras_internals import trainers


def is_host(device: Any) -> bool:
    return device.platform == "cpu"


def _name(device: Any) -> str:
    return f"{device.platform.upper()}:{device.id}"


def _computing(model: Any) -> list[Any]:
    """JAX moves weights to the default device, unless they have been put on another explicitly."""
    if distribution := keras.distribution.distribution():
        return list(distribution.device_mesh.backend_mesh.local_devices)
    pinned = [x for x in trainers.jax_weights(model) if getattr(x, "committed", False)]
    default = jax.config.jax_default_device  # A device, a platform's name or None.
    if pinned:
        return list(pinned[0].sharding.addressable_devices)
    return jax.local_devices(backend=default)[:1] if isinstance(default, str | None) else [default]


class JaxDevices(Devices):
    dies_without_memory = True  # XLA reports a failure for its own buffers, and aborts for those of its libraries.

    def __init__(self, model: Any = None) -> None:
        self.all = jax.local_devices() if model is None else _computing(model)
        self._scope = self.all[0]

    def has_accelerator(self) -> bool:
        return not is_host(self.all[0])

    def _stats(self) -> dict[str, dict[str, int]]:
        return {_name(device): stats for device in self.all if (stats := device.memory_stats())}

    def in_use(self) -> list[Device]:
        return [Device(name, s["bytes_in_use"], s.get("peak_bytes_in_use", 0)) for name, s in self._stats().items()]

    def capacity(self, device: Device) -> int | None:
        return self._stats()[device.name].get("bytes_limit") or None

    def cards(self) -> dict[int, str]:
        return {device.local_hardware_id: device.device_kind for device in self.all if device.platform == "gpu"}
