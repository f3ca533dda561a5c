"""Models and data for `speed.py`. The first contender of each is the one that the others are held against."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import h5py
import keras
import numpy as np
import pandas as pd
from contenders import Batches
from keras import layers


class Work(NamedTuple):
    name: str
    method: str
    model: Callable
    arguments: Callable
    contenders: tuple = ("plain", "safe")


class Waiting(Batches):
    """A loader that waits 5 ms for each batch, as for a disk or a server."""

    def __getitem__(self, i):
        time.sleep(0.005)
        return super().__getitem__(i)


def stack(shape, make, dtype=None):
    def model():
        built = keras.Sequential([keras.Input(shape, dtype=dtype), *make(), layers.Dense(1)])
        built.compile("adam", "mse")
        return built

    return model


mlp = stack((20,), lambda: [layers.Dense(64, "relu"), layers.Dense(64, "relu")])
embedding = stack((8,), lambda: [layers.Embedding(100_000, 32), layers.Flatten()], "int32")
cnn = stack(
    (32, 32, 3), lambda: [layers.Conv2D(16, 3, 2, activation="relu"), layers.Conv2D(32, 3), layers.Flatten()]
)
lstm = stack((24, 8), lambda: [layers.LSTM(32)])
light = stack((128, 128, 3), lambda: [layers.Cropping2D(48), layers.Flatten(), layers.Dense(8, "relu")])


def workloads(folder, wanted):
    rng = np.random.default_rng(0)

    def data(rows, *shape, dtype="float32"):
        return {"x": rng.random((rows, *shape), dtype), "y": rng.random((rows, 1), "float32")}

    def usual():
        stop, checkpoint = (
            keras.callbacks.EarlyStopping("loss"),
            keras.callbacks.ModelCheckpoint(folder / "m.weights.h5", save_weights_only=True),
        )
        return [stop, checkpoint, keras.callbacks.CSVLogger(folder / "log.csv"), keras.callbacks.TerminateOnNaN()]

    def frame():
        rows = data(32_000, 20, dtype="float64") | {"epochs": 2}
        return rows | {"x": pd.DataFrame(rows["x"])}

    def dataset(rows, microseconds=0):
        import tensorflow as tf
        from tensorflow.python.data.experimental.ops import testing

        batches = tf.data.Dataset.from_tensor_slices(tuple(rows.values())).batch(32)
        if microseconds:
            batches = batches.apply(testing.sleep(microseconds)).prefetch(2)
        options = tf.data.Options()
        options.autotune.enabled = False  # It idles at the end of one epoch in four, whoever reads the data.
        return {"x": batches.with_options(options), "shuffle": False}

    def after():
        return data(4096, 32, 32, 3) | {"epochs": 3, "batch_size": 64}

    def images(kind):
        rows = data(3072, 128, 128, 3, dtype="float64") | {"epochs": 2}
        if kind == "memmap":
            np.save(folder / "x.npy", rows["x"])
            rows["x"] = np.load(folder / "x.npy", mmap_mode="r")
        elif kind == "HDF5":
            with h5py.File(folder / "x.h5", "w") as file:
                file["x"] = rows["x"]
            rows["x"] = h5py.File(folder / "x.h5")["x"]
        return rows

    everyone = ("plain", "safe", "MemoryGuard", "MemoryLogger", "Sequence", "catch-and-halve")
    watched = {"epochs": 2, "verbose": 1, "callbacks": usual}
    table = {
        "fit, MLP, 1,000 rows": (mlp, lambda: data(1000, 20)),
        "fit, MLP, 4 x 32,000 rows": (mlp, lambda: data(32_000, 20) | {"epochs": 4}, everyone),
        "fit, MLP, progress bar and callbacks": (mlp, lambda: data(32_000, 20) | watched),
        "fit, MLP, DataFrame": (mlp, frame),
        "fit, MLP, tf.data": (mlp, lambda: dataset(data(32_000, 20))),
        "fit, MLP, PyDataset": (mlp, lambda: {"x": Batches(*data(64_000, 20).values(), 32)}),
        "evaluate, MLP": (mlp, lambda: data(48_000, 20)),
        "predict, MLP, batch 32": (mlp, lambda: {"x": data(50_000, 20)["x"], "batch_size": 32}),
        "predict, MLP, batch unset": (mlp, lambda: {"x": data(70_001, 20)["x"]}),
        "fit, embedding table": (embedding, lambda: data(6400, 1) | {"x": rng.integers(100_000, size=(6400, 8))}),
        "fit, CNN": (cnn, lambda: data(8192, 32, 32, 3)),
        "fit, CNN, slow PyDataset": (cnn, lambda: {"x": Waiting(*data(16_384, 32, 32, 3).values(), 64)}),
        "fit, CNN, slow tf.data": (cnn, lambda: dataset(data(16_384, 32, 32, 3), 4000)),
        "fit, LSTM": (lstm, lambda: data(4096, 24, 8)),
        "fit, float64 images": (light, lambda: images("array")),
        "fit, float64 memmap": (light, lambda: images("memmap")),
        "fit, float64 HDF5": (light, lambda: images("HDF5")),
        "fit, CNN, after halving": (cnn, after, ("started small", "halved")),
        "fit, CNN, accumulating": (cnn, after, ("gradient_accumulation_steps", "accumulated")),
    }
    for name, (model, make, *contenders) in table.items():
        if wanted(name):
            yield Work(name, name.split(",")[0], model, functools.partial(afresh, make()), *contenders)


def afresh(given):
    return {"verbose": 0} | given | ({"callbacks": given["callbacks"]()} if "callbacks" in given else {})
