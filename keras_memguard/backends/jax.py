"""JAX as a whole: its devices and processes."""

import atexit
import faulthandler
import sys
from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np

from keras_memguard.backends.engine import Engine, Mode
from keras_memguard.backends.hooks import Hook
from keras_memguard.backends.jax_engine import GROUPS, JaxEngine
from keras_memguard.backends.protocol import Backend, Device

_EXIT_SECONDS = 10


def _name(device: Any) -> str:
    return f"{device.platform.upper()}:{device.id}"


class Jax(Backend):
    needs_even_shards = True

    def engine(self, model: Any, mode: Mode, function: Any) -> Engine:
        return JaxEngine(model, mode, function)

    def build(self, model: Any, data: Any) -> None:
        super().build(model, data)
        if hasattr(model, "_record_training_state_sharding_spec"):  # Older Keras's steps read this.
            model._record_training_state_sharding_spec()

    def has_accelerator(self) -> bool:
        return jax.default_backend() != "cpu"

    def _stats(self) -> dict[str, dict[str, int]]:
        found = {_name(device): device.memory_stats() for device in jax.local_devices()}
        found = {name: stats for name, stats in found.items() if stats}
        busy = {name: stats for name, stats in found.items() if stats.get("peak_bytes_in_use")}
        return busy or dict(list(found.items())[:1])

    def devices(self) -> list[Device]:
        return [Device(name, s["bytes_in_use"], s.get("peak_bytes_in_use", 0)) for name, s in self._stats().items()]

    def capacity(self, device: Device) -> int | None:
        return self._stats()[device.name].get("bytes_limit") or None

    def cards(self) -> dict[str, tuple[int, str]]:
        gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
        return {_name(device): (device.local_hardware_id, device.device_kind) for device in gpus}

    def reserves_double(self) -> bool:
        return True  # A step gives its memory back only after the next has taken its own.

    def drop_caches(self) -> None:
        super().drop_caches()
        jax.clear_caches()

    def hooks(self, model: Any) -> list[Hook]:
        get_state = model._get_jax_state

        # Keras empties the variables, and notes where their values are only after a step has returned.
        def note_state(purge_model_variables: bool = False, **groups: bool) -> Any:
            state = get_state(**groups)
            if purge_model_variables:
                model._jax_state = dict(zip(filter(groups.get, GROUPS["train"]), state, strict=True))
                model._jax_state_synced = False
                model._purge_model_variables(**groups)
            return state

        hooks = [Hook(model, "_get_jax_state", note_state)]
        if (optimizer := getattr(model, "optimizer", None)) is not None:
            finalize, handling = optimizer.finalize_variable_values, sys.exception()

            # Keras replaces the weights by their moving average even after an error, zero as it may be.
            def finalize_if_finished(variables: Any) -> None:
                if sys.exception() in (None, handling):
                    finalize(variables)

            hooks.append(Hook(optimizer, "finalize_variable_values", finalize_if_finished))
        return hooks

    def settle(self, model: Any) -> None:
        model.jax_state_sync()
        model._jax_state = None

    def processes(self) -> tuple[int, int]:
        return (jax.process_index(), jax.process_count()) if keras.distribution.distribution() else (0, 1)

    def replicas(self) -> int:
        distribution = keras.distribution.distribution()
        return distribution.device_mesh.shape[0] if distribution else 1

    def agree(self, values: Sequence[int]) -> list[int]:
        if self.processes()[1] == 1:
            return list(values)
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(np.array(values, "int32")).min(axis=0).tolist()

    def leave(self) -> None:
        # At exit JAX waits five minutes for the others, and they learn nothing until this process is gone.
        if self.processes()[1] > 1:
            atexit.register(faulthandler.dump_traceback_later, _EXIT_SECONDS, exit=True, file=2)


BACKEND = Jax()
