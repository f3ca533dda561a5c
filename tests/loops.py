"""Loops of fits on fresh models. Each gives the resident bytes after each fit."""

import tempfile

import keras
import psutil
from keras import layers
from models import table

from keras_memguard import MemoryGuard, safe_fit

X, Y = table(128, 64)


def build(units=2048):
    """With Adam's state it takes about 50 MiB."""
    model = keras.Sequential(
        [keras.Input((64,)), layers.Dense(units, "relu"), layers.Dense(2048, "relu"), layers.Dense(1)]
    )
    model.compile("adam", "mse")
    return model


def resident():
    return psutil.Process().memory_info().rss


def folds(count, guarded):
    held = []
    for _ in range(count):
        model = build()
        (safe_fit if guarded else keras.Model.fit)(model, X, Y, 64, verbose=0)
        held.append(resident())
    return held


def search(count, guarded):
    import keras_tuner

    held = []

    class Noting(keras_tuner.GridSearch):
        def on_trial_end(self, trial):
            super().on_trial_end(trial)
            held.append(resident())

    with tempfile.TemporaryDirectory() as folder:
        tuner = Noting(lambda hp: build(hp.Int("units", 2049 - count, 2048, 1)), "loss", directory=folder)
        tuner.search(X, Y, batch_size=64, verbose=0, callbacks=[MemoryGuard()] * guarded)
    return held
