"""JAX as a whole: its processes and caches."""

import atexit
import faulthandler
import os
from collections.abc import Sequence

import jax
import keras
import numpy as np

from keras_memguard.backends import Backend, Processes
from keras_memguard.backends.jax.devices import JaxDevices
from keras_memguard.backends.jax.engine import JaxEngine
from keras_memguard.keras_internals import trainers
from keras_memguard.memory import nvml

_EXIT_SECONDS = 10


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
    engine, devices, processes = JaxEngine, JaxDevices, JaxProcesses()
    empties_variables = True
    hooks, settle = staticmethod(trainers.jax_hooks), staticmethod(trainers.jax_settle)

    def cap(self, size: int) -> bool:
        if total := next((card.total for card in nvml.cards({}).values()), None):
            os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)  # Another name for the same.
            os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{size / total:.6f}"
        return bool(total) and jax.default_backend() == "gpu"

    def drop_caches(self) -> None:
        super().drop_caches()
        jax.clear_caches()


BACKEND = Jax()
