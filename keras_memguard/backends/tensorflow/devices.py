"""The devices that TensorFlow runs a model's steps on, and their allocators."""

import contextlib
import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context

from keras_memguard.backends import Device, Devices
from keras_memguard.backends.tensorflow import placement
from keras_memguard.backends.tensorflow.variables import components
from keras_memguard.core import MIB

_HOST = "CPU:0"


def _short(names: Iterable[str]) -> list[str]:
    specs = map(tf.DeviceSpec.from_string, dict.fromkeys(names))
    return [f"{spec.device_type}:{spec.device_index or 0}" for spec in specs if spec.device_type]


@functools.cache
def _limits() -> dict[str, int]:
    """Without the context's own configuration, this would also start the cards that the user has hidden."""
    found = device_lib.list_local_devices(context.context().config)
    return dict(zip(_short(x.name for x in found), (x.memory_limit for x in found), strict=True))


def _accelerators(model: Any, scope: str) -> list[str]:
    """Those that the user has chosen, or that hold the weights. With neither, TensorFlow takes the first."""
    known = _short(device.name for device in tf.config.list_logical_devices())
    every = [name for name in known if not name.startswith("CPU")]
    if model is None or not every:
        return every
    asked = _short([scope])
    with contextlib.suppress(RuntimeError):  # The default strategy has no devices of its own.
        asked += _short(model.distribute_strategy.extended.worker_devices)
    holding = _short(slot.device for variable in model.weights for slot in components(variable))
    found = [name for name in every if name in asked + holding]
    return found if found or set(asked) & set(known) else every[:1]


class TensorFlowDevices(Devices):
    dies_without_memory = True
    _most_on_host = 0  # In this process.

    def __init__(self, model: Any = None) -> None:
        with placement.users_device():
            self._scope = context.context().device_name
        self._accelerators = _accelerators(model, self._scope)
        self.are_mirrored = model is not None and model.distribute_strategy.num_replicas_in_sync > 1

    def has_accelerator(self) -> bool:
        return bool(self._accelerators)

    def in_use(self) -> list[Device]:
        found = []
        for name in self._accelerators or [_HOST]:
            try:
                info = tf.config.experimental.get_memory_info(name)
            except ValueError:  # The default CPU allocator keeps no figures.
                continue
            found.append(Device(name, info["current"], info["peak"]))
        return found

    def cached_on_host(self) -> int:
        # The CPU allocators that keep figures, such as oneDNN's, never give anything back.
        for device in self.in_use():
            if device.name == _HOST:
                TensorFlowDevices._most_on_host = max(self._most_on_host, device.peak)
                return self._most_on_host - device.used
        return 0

    def reserves_double(self) -> bool:
        return bool(self.in_use())  # Those allocators grow by doubling.

    def reset_peaks(self) -> None:
        self.cached_on_host()
        for device in self.in_use():
            tf.config.experimental.reset_memory_stats(device.name)

    def cards(self) -> dict[int, str]:
        visible, parts = tf.config.get_visible_devices("GPU"), tf.config.get_logical_device_configuration
        by_logical_number = [card for card in visible for _ in parts(card) or [None]]
        return {
            int(card.name.rsplit(":", 1)[1]): tf.config.experimental.get_device_details(card).get("device_name", "")
            for number, card in enumerate(by_logical_number)
            if f"GPU:{number}" in self._accelerators
        }

    def capacity(self, device: Device) -> int | None:
        if device.name != _HOST:
            return _limits().get(device.name) or None
        limit = os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB")
        return int(limit) * MIB if limit else None

    def hoarders(self, objects: Sequence[Any]) -> int:
        datasets = [x for x in objects if issubclass(type(x), tf.data.Dataset)]
        held = {id(t): t for dataset in datasets for t in getattr(dataset, "_tensors", ())}
        return sum(t.shape.num_elements() * t.dtype.size for t in held.values() if t.dtype.is_numeric)

    def on_host(self) -> contextlib.AbstractContextManager[Any]:
        return placement.data_on_host()
