"""JAX as a whole: its devices and processes."""

import atexit
import faulthandler
from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np

from keras_memguard.backends import Backend, Device, Devices, Processes
from keras_memguard.backends.jax.engine import JaxEngine
from keras_memguard.keras_internals import trainers

_EXIT_SECONDS = 10


def _name(device: Any) -> str:
    return f"{device.platform.upper()}:{device.id}"


class JaxDevices(Devices):
    dies_without_memory = True  # XLA reports a failure for its own buffers, and aborts for those of its libraries.

    def has_accelerator(self) -> bool:
        return jax.default_backend() != "cpu"

    def _stats(self) -> dict[str, dict[str, int]]:
        found = {_name(device): device.memory_stats() for device in jax.local_devices()}
        found = {name: stats for name, stats in found.items() if stats}
        busy = {name: stats for name, stats in found.items() if stats.get("peak_bytes_in_use")}
        return busy or dict(list(found.items())[:1])

    def in_use(self) -> list[Device]:
        return [Device(name, s["bytes_in_use"], s.get("peak_bytes_in_use", 0)) for name, s in self._stats().items()]

    def capacity(self, device: Device) -> int | None:
        return self._stats()[device.name].get("bytes_limit") or None

    def cards(self) -> dict[str, tuple[int, str]]:
        gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
        return {_name(device): (device.local_hardware_id, device.device_kind) for device in gpus}


class JaxProcesses(Processes):
    needs_even_shards = True

    def rank(self) -> int:
        return jax.process_index() if keras.distribution.distribution() else 0

    def count(self) -> int:
        return jax.process_count() if keras.distribution.distribution() else 1

    def replicas(self) -> int:
        distribution = keras.distribution.distribution()
        return distribution.device_mesh.shape[0] if distribution else 1

    def agree(self, values: Sequence[int]) -> list[int]:
        if self.count() == 1:
            return list(values)
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(np.array(values, "int32")).min(axis=0).tolist()

    def leave(self) -> None:
        # At exit JAX waits five minutes for the others, and they learn nothing until this process is gone.
        if self.count() > 1:
            atexit.register(faulthandler.dump_traceback_later, _EXIT_SECONDS, exit=True, file=2)


class Jax(Backend):
    engine, devices, processes = JaxEngine, JaxDevices(), JaxProcesses()
    empties_variables = True
    hooks, settle = staticmethod(trainers.jax_hooks), staticmethod(trainers.jax_settle)

    def drop_caches(self) -> None:
        super().drop_caches()
        jax.clear_caches()


BACKEND = Jax()
