"""The same model and batch size under a real memory cap: `model.fit` dies, `safe_fit` trains."""

import sys
from typing import Any

import keras
import numpy as np

from keras_memguard import is_out_of_memory, safe_evaluate, safe_fit
from keras_memguard.check import capping
from keras_memguard.core import MIB

_ALLOCATOR_CAP_MB, _PROCESS_CAP_MB = 200, 400  # On TensorFlow the cap is its allocator's alone.
_SIDE = 48
_BATCH_SIZE = 1024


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
    cap = _ALLOCATOR_CAP_MB if keras.backend.backend() == "tensorflow" else _PROCESS_CAP_MB
    try:
        capping.apply(cap * MIB, lambda: classifier().fit(x[:8], y[:8], verbose=0))
    except capping.CannotCap as error:
        print(f"{error} Set KERAS_BACKEND=tensorflow.")
        return 1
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


if __name__ == "__main__":
    sys.exit(run())
