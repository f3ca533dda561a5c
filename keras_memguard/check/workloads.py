"""The models and data that the cases train."""

from typing import Any

import keras
import numpy as np
from keras import layers

from keras_memguard.core import MIB

CAP = 768 * MIB
TOO_MANY = 2**14  # Rows for `wide`. One tensor of such a batch takes 1 GiB.
RATE = 2**-8
QUIET: dict[str, Any] = {"shuffle": False, "verbose": 0}
_COLUMNS = 2**12


def _compiled(stack: list[Any], optimizer: Any) -> Any:
    model = keras.Sequential([*stack, layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def wide(optimizer: Any = None, noisy: bool = True) -> Any:
    """Little to compute and much to keep."""
    keras.utils.set_random_seed(0)
    noise = [layers.BatchNormalization(), layers.Dropout(0.3, seed=1)] if noisy else []
    stack = [keras.Input((64, 4)), layers.Dense(256, "relu"), layers.Dense(4, "tanh")]
    return _compiled([*stack, layers.GlobalAveragePooling1D(), *noise], optimizer or keras.optimizers.Adam(RATE))


def wide_data(rows: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(rows, 1, 4)) + rng.normal(size=(rows, 64, 4))).astype("float32")
    return x, x.mean(axis=(1, 2))[:, None]


def mlp(columns: int = _COLUMNS) -> Any:
    keras.utils.set_random_seed(0)
    return _compiled([keras.Input((columns,)), layers.Dense(16, "tanh")], keras.optimizers.SGD(RATE))


def vast_data() -> tuple[Any, Any]:
    """For `mlp`. As float32 it is a third more than the cap, but its rows overlap, so it takes no memory yet."""
    rows = CAP * 4 // 3 // (_COLUMNS * 4)
    noise = np.random.default_rng(0).normal(size=rows + _COLUMNS - 1)
    return np.lib.stride_tricks.sliding_window_view(noise, _COLUMNS), noise[:rows].astype("float32")


def cnn(side: int, filters: int) -> Any:
    keras.utils.set_random_seed(0)
    convolutions = [layers.Conv2D(filters, 3, activation="relu") for _ in range(3)]
    return _compiled([keras.Input((side, side, 3)), *convolutions, layers.GlobalAveragePooling2D()], "adam")


def ballast(size: int) -> Any:
    """A tensor of so many bytes on the device that computes."""
    tensor = keras.ops.ones(size // 4, "float32") * 2
    keras.ops.convert_to_numpy(keras.ops.max(tensor))  # So that it has been allocated.
    return tensor
