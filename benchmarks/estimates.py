"""How close `estimate_memory` comes to the peak that the kernel measures in a plain `fit`. Linux only.

python benchmarks/estimates.py [BACKEND ...]
"""

import ctypes
import multiprocessing
import os
import statistics
import subprocess
import sys
from pathlib import Path

BATCH_SIZES = {"MLP": 8192, "CNN": 256, "U-Net": 32, "LSTM": 256, "Transformer": 64}


def build(name):
    import keras
    import numpy as np
    from keras import layers

    if name == "MLP":
        x = inputs = keras.Input((256,))
        for _ in range(4):
            x = layers.Dense(1024, "relu")(x)
    elif name == "CNN":
        x = inputs = keras.Input((48, 48, 3))
        for filters in (32, 32, 64):
            x = layers.MaxPooling2D()(layers.BatchNormalization()(layers.Conv2D(filters, 3, activation="relu")(x)))
        x = layers.Flatten()(x)
    elif name == "U-Net":
        inputs = keras.Input((96, 96, 1))
        skip = layers.Conv2D(16, 3, padding="same", activation="relu")(inputs)
        x = layers.Conv2D(32, 3, padding="same", activation="relu")(layers.MaxPooling2D()(skip))
        x = layers.Concatenate()([layers.Conv2DTranspose(16, 2, strides=2)(x), skip])
        x = layers.Conv2D(16, 3, padding="same", activation="relu")(x)
    elif name == "LSTM":
        inputs = keras.Input((150, 16))
        x = layers.LSTM(128)(inputs)
    else:
        x = inputs = keras.Input((192, 64))
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
            x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "relu")(x)))
    model = keras.Model(inputs, layers.Dense(1)(x))
    model.compile("adam", "mse")
    rows = BATCH_SIZES[name]
    return model, np.ones((rows, *inputs.shape[1:]), "float32"), np.ones((rows, *model.output.shape[1:]), "float32")


def estimated(name):
    from keras_memguard import estimate_memory

    model, x, y = build(name)
    return estimate_memory(model, x, y, len(x)).peak


def measured(name):
    """The weights and Adam's slots, and the most that steps 2 to 4 add to what steps on two samples leave."""
    import keras

    def high_water():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    def reset():
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return high_water()

    model, x, y = build(name)
    model.fit(x[:5], y[:5], 2, verbose=0)  # Two sizes, after which TensorFlow traces no more.
    before = reset()
    start = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == 1 and reset())
    model.fit(x, y, len(x), epochs=4, verbose=0, callbacks=[start])
    variables = model.weights + model.optimizer.variables
    return high_water() - before + sum(keras.ops.convert_to_numpy(variable).nbytes for variable in variables)


def compare(backend):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["keras_memguard"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name, size in BATCH_SIZES.items():
            ours, truth = (statistics.median(pool.map(way, [name] * 3, 1)) / 2**20 for way in (estimated, measured))
            print(
                f"| {backend} | {name} | {size} | {ours:.0f} | {truth:.0f} | {ours / truth - 1:+.0%} |", flush=True
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        compare(os.environ["KERAS_BACKEND"])
    else:
        print(
            "| Back end | Model | Batch | Estimate (MiB) | Measured (MiB) | Error |\n" + "| --- " * 6 + "|",
            flush=True,
        )
        for backend in sys.argv[1:] or ["tensorflow", "jax", "torch"]:
            env = os.environ | {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
            subprocess.run([sys.executable, __file__, "--here"], env=env, check=True)
