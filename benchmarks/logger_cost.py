"""The share of a small MLP's fit that `MemoryLogger` takes, which is too small to show in a ratio of two runs.

It adds up the time in the logger's hooks and the processor time of its sampling thread.

KERAS_BACKEND=jax python benchmarks/logger_cost.py
"""

import tempfile
import time

import numpy as np
from workloads import mlp

from keras_memguard import MemoryLogger
from keras_memguard.monitoring.monitor import Monitor

spent = []


def clock(owner, name, now):
    function = getattr(owner, name)

    def clocked(*args, **kwargs):
        start, result = now(), function(*args, **kwargs)
        spent.append(now() - start)
        return result

    setattr(owner, name, clocked)


clock(Monitor, "_sample", time.thread_time)
for hook in ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end"):
    clock(MemoryLogger, hook, time.perf_counter)
with tempfile.NamedTemporaryFile() as log:
    model, x, start = mlp(), np.ones((32_000, 20), "float32"), time.perf_counter()
    model.fit(x, x[:, :1], epochs=30, verbose=0, callbacks=[MemoryLogger(log.name)])
    print(f"{sum(spent) / (time.perf_counter() - start):.2%}")
