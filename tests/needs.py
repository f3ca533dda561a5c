"""What plain Keras needs for a step, by the kernel's count. The caps of the tests are multiples of that.

A job is a function that gives a new model and one batch for it, large enough to dwarf what else a step takes.
"""

import multiprocessing
import os
import time
from pathlib import Path

import children
import keras
from children import BACKEND, MIB
from models import values, wide, wide_data

# An rlimit counts what is only reserved, and a step may take its memory before the last has given its own back.
_RESERVED = 1 if BACKEND == "tensorflow" else 2


def wide_job():
    return wide(), *wide_data(512)


def _measure(job, path):
    children.return_freed_memory()
    model, x, y = job()
    for _ in range(2):  # The first step also compiles.
        time.sleep(0.5)  # JAX gives back the last step's memory late.
        before = children.reset_high_water()
        model.train_on_batch(x, y)
        values(model.weights)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(str((children.high_water() - before) / len(keras.tree.flatten(x)[0]) / MIB))
    draft.replace(path)


def need(rows, job=wide_job):
    """The MiB of a step on so many rows. It forks, so call it in a child that has not yet used the framework."""
    path = Path(os.environ["TEST_RUN_FOLDER"], f"{BACKEND}-{job.__name__}")
    if not path.exists():
        process = multiprocessing.get_context("fork").Process(target=_measure, args=(job, path))
        process.start()
        process.join(children.TIMEOUT)
    return round(rows * float(path.read_text()))


def room_for(rows, job=wide_job):
    """The cap under which steps on so many rows just run."""
    return need(rows * _RESERVED, job)
