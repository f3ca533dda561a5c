"""The same model and batch size under a real memory cap: `model.fit` dies, `safe_fit` trains."""

import os
import subprocess
import sys
from typing import Any

import keras
import numpy as np
import psutil

from keras_memguard.errors import is_out_of_memory
from keras_memguard.safe import safe_evaluate, safe_fit
from keras_memguard.units import MIB

_CAP_MB = {"tensorflow": 200}  # Of the allocator alone. The other back ends' cap is on the whole process.
_PROCESS_CAP_MB = 400
_SIDE = 48
_BATCH_SIZE = 1024


def launch() -> int:
    """Run the demo in a process of its own, as the cap has to be there when the framework loads."""
    settings = {
        "CUDA_VISIBLE_DEVICES": "-1",
        "JAX_PLATFORMS": "cpu",
        "KERAS_TORCH_DEVICE": "cpu",
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "TF_ENABLE_ONEDNN_OPTS": "0",
        # The allocator that TensorFlow uses on a GPU.
        "TF_CPU_ALLOCATOR_USE_BFC": "true",
        "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(_CAP_MB["tensorflow"]),
    }
    command = [sys.executable, "-u", "-c", f"import sys, {__name__} as demo; sys.exit(demo.run())"]
    return subprocess.run(command, env=os.environ | settings).returncode


def shapes(count: int, seed: int) -> tuple[Any, Any]:
    """Noisy pictures of discs, squares and diamonds, of any size and at any place."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    rows, columns = np.mgrid[:_SIDE, :_SIDE]
    images = np.empty((count, _SIDE, _SIDE, 1), "float32")
    for image, label in zip(images, labels, strict=True):
        radius, (row, column) = rng.uniform(8, 14), rng.uniform(15, _SIDE - 15, 2)
        distance = np.linalg.norm([rows - row, columns - column], ord=(2, np.inf, 1)[label], axis=0)
        image[..., 0] = (distance < radius) + rng.normal(0, 0.1, distance.shape)
    return images, labels


def classifier() -> Any:
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((_SIDE, _SIDE, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(3),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.GlobalMaxPooling2D(),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def run() -> int:
    (x, y), test = shapes(2048, seed=0), shapes(512, seed=1)
    cap = _CAP_MB.get(keras.backend.backend())
    if cap is None:
        if not hasattr(psutil, "RLIMIT_DATA"):
            print("On this system the demo can only cap TensorFlow's memory. Set KERAS_BACKEND=tensorflow.")
            return 1
        classifier().fit(x[:8], y[:8], verbose=0)  # Loads the libraries and starts their threads.
        cap, process = _PROCESS_CAP_MB, psutil.Process()
        hard = process.rlimit(psutil.RLIMIT_DATA)[1]
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + cap * MIB, hard))
    arguments: dict[str, Any] = {"batch_size": _BATCH_SIZE, "epochs": 5, "verbose": 2}
    print(f"Training a small CNN with {cap} MiB of memory, on {keras.backend.backend()}.")
    print(f"\n>>> model.fit(x, y, batch_size={_BATCH_SIZE}, epochs=5)")
    try:
        classifier().fit(x, y, **arguments)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        lines = [line.strip() for line in str(error).splitlines() if is_out_of_memory(RuntimeError(line))]
        print(f"{type(error).__name__}: {''.join(lines[:1]).split('computation: ')[-1]}")
    else:
        print("It did not run out of memory: this system has not applied the cap.")
        return 1
    print(f"\n>>> history = safe_fit(model, x, y, batch_size={_BATCH_SIZE}, epochs=5)")
    model = classifier()
    history = safe_fit(model, x, y, **arguments)
    print(f"\n>>> print(history.memguard)\n{history.memguard}")
    print(f"\nAccuracy on new pictures: {safe_evaluate(model, *test, verbose=0)[1]:.1%}")
    return 0
