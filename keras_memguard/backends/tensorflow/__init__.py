"""TensorFlow as a whole: its devices and their allocators."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from keras_memguard.backends import Backend, Device, Devices, Engine
from keras_memguard.backends.tensorflow import placement
from keras_memguard.backends.tensorflow.engine import TensorFlowEngine
from keras_memguard.backends.tensorflow.replicas import MirroredEngine
from keras_memguard.core import MIB, Mode
from keras_memguard.keras_internals.feed import Feed
from keras_memguard.memory import nvml

_CONTEXT_BYTES = 400 * MIB  # About what CUDA and its libraries take outside the allocator.


def _short(device: Any) -> str:
    return ":".join(device.name.split(":")[-2:])


class TensorFlowDevices(Devices):
    dies_without_memory = True
    _most_on_host = 0

    def _accelerators(self) -> list[Any]:
        return [device for device in tf.config.list_logical_devices() if device.device_type != "CPU"]

    def has_accelerator(self) -> bool:
        return bool(self._accelerators())

    def in_use(self) -> list[Device]:
        found = []
        for name in list(map(_short, self._accelerators())) or ["CPU:0"]:
            try:
                info = tf.config.experimental.get_memory_info(name)
            except ValueError:  # The default CPU allocator keeps no figures.
                continue
            found.append(Device(name, info["current"], info["peak"]))
        return found

    def cached_on_host(self) -> int:
        # The CPU allocators that keep figures, such as oneDNN's, never give anything back.
        for device in self.in_use():
            if device.name == "CPU:0":
                self._most_on_host = max(self._most_on_host, device.peak)
                return self._most_on_host - device.used
        return 0

    def reserves_double(self) -> bool:
        return bool(self.in_use())  # Those allocators grow by doubling.

    def reset_peaks(self) -> None:
        self.cached_on_host()
        for device in self.in_use():
            tf.config.experimental.reset_memory_stats(device.name)

    def _gpus(self) -> list[tuple[Any, float | None]]:
        """The card behind each logical GPU, and its configured limit in MiB."""
        return [
            (card, getattr(part, "memory_limit", None))
            for card in tf.config.get_visible_devices("GPU")
            for part in tf.config.get_logical_device_configuration(card) or [None]
        ]

    def cards(self) -> dict[str, tuple[int, str]]:
        details = tf.config.experimental.get_device_details
        return {
            f"GPU:{i}": (int(card.name.rsplit(":", 1)[1]), details(card).get("device_name", ""))
            for i, (card, _) in enumerate(self._gpus())
        }

    def capacity(self, device: Device) -> int | None:
        kind, number = device.name.split(":")
        if kind == "CPU":
            limit = os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB")
            return int(limit) * MIB if limit else None
        if kind != "GPU":
            return None
        if configured := self._gpus()[int(number)][1]:
            return int(configured * MIB)
        # TensorFlow does not tell its own limit. It has what it reserved, and may take what is free.
        known = self.cards()
        cards, ordinal = nvml.cards(dict(known.values())), known[device.name][0]
        if ordinal >= len(cards) or (total := cards[ordinal].total) is None:
            return None
        return total - (cards[ordinal].others or 0) - _CONTEXT_BYTES

    def hoarders(self, objects: Sequence[Any]) -> int:
        datasets = [x for x in objects if issubclass(type(x), tf.data.Dataset)]
        held = {id(t): t for dataset in datasets for t in getattr(dataset, "_tensors", ())}
        return sum(t.shape.num_elements() * t.dtype.size for t in held.values() if t.dtype.is_numeric)

    def on_host(self) -> AbstractContextManager[Any]:
        return placement.data_on_host()


class TensorFlow(Backend):
    devices = TensorFlowDevices()

    def engine(self, model: Any, mode: Mode, function: Any) -> Engine:
        mirrored = model.distribute_strategy.num_replicas_in_sync > 1
        return (MirroredEngine if mirrored else TensorFlowEngine)(model, mode, function)

    def as_dataset(self, feed: Feed) -> Any:
        # Keras passes a dataset that is already distributed through, and only iterates over it.
        return type("Stream", (tf.distribute.DistributedDataset,), {"__iter__": lambda _: feed.tickets()})()


BACKEND = TensorFlow()
