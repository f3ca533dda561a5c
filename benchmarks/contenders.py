"""The ways to do a workload. Each takes it and a fresh model, and returns the call to be timed."""

import math
import time
from unittest import mock

import keras
import numpy as np

from keras_memguard import MemoryGuard, MemoryLogger, is_out_of_memory, safe_evaluate, safe_fit, safe_predict
from keras_memguard.planning.foresight import Foresight

SAFE = {"fit": safe_fit, "evaluate": safe_evaluate, "predict": safe_predict}


class OwnTime(float):
    """Seconds that a contender has timed itself."""


class Batches(keras.utils.Sequence):
    """What people write by hand."""

    def __init__(self, x, y, size):
        super().__init__()
        self.x, self.y, self.size, self.order = x, y, size, np.random.permutation(len(x))

    def __len__(self):
        return math.ceil(len(self.x) / self.size)

    def __getitem__(self, i):
        rows = np.sort(self.order[i * self.size : (i + 1) * self.size])
        return self.x[rows].astype("float32"), self.y[rows]


def plain(work, model, *callbacks):
    arguments = work.arguments()
    arguments["callbacks"] = [*callbacks, *arguments.get("callbacks", [])]
    return lambda: getattr(model, work.method)(**arguments)


def safe(work, model):
    arguments = work.arguments()
    return lambda: SAFE[work.method](model, **arguments)


def sequence(work, model):
    arguments = work.arguments()
    batches = Batches(arguments.pop("x"), arguments.pop("y"), arguments.pop("batch_size", 32))
    return lambda: model.fit(batches, **arguments)


def catch_and_halve(work, model):
    def call():
        arguments = {"batch_size": 32} | work.arguments()
        while True:
            try:
                model.fit(**arguments)
                return arguments["batch_size"]
            except Exception as error:
                if not is_out_of_memory(error) or arguments["batch_size"] == 1:
                    raise
            arguments["batch_size"] //= 2

    return call


def later_epochs(fit, model, arguments):
    """Only the steps after the first epoch, which has found the size and compiled."""
    marks = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: marks.append(time.perf_counter()))
    fit(model, **arguments, callbacks=[clock])
    return OwnTime(marks[-1] - marks[0])


def only_fitting(most):
    """Tell the guard what fits, so that every run splits alike."""
    foresee = Foresight.foresee

    def told(self, batch, sizes, *args):
        return foresee(self, batch, [min(sizes[0], most)], *args)

    return mock.patch.object(Foresight, "foresee", told)


def in_quarters(on_oom):
    """As after a recovery, with only a quarter of the batch fitting."""

    def contender(work, model):
        arguments = work.arguments() | {"on_oom": on_oom}
        size = arguments["batch_size"]
        arguments["batch_size"] *= 4

        def call():
            with only_fitting(size):
                return later_epochs(safe_fit, model, arguments)

        return call

    return contender


def keras_accumulation(work, model):
    model.compile(keras.optimizers.Adam(gradient_accumulation_steps=4), model.loss)
    return lambda: later_epochs(keras.Model.fit, model, work.arguments())


CONTENDERS = {
    "plain": plain,
    "safe": safe,
    "MemoryGuard": lambda work, model: plain(work, model, MemoryGuard()),
    "MemoryLogger": lambda work, model: plain(work, model, MemoryLogger()),
    "Sequence": sequence,
    "catch-and-halve": catch_and_halve,
    "started small": lambda work, model: lambda: later_epochs(keras.Model.fit, model, work.arguments()),
    "halved": in_quarters("halve"),
    "gradient_accumulation_steps": keras_accumulation,
    "accumulated": in_quarters("accumulate"),
}
