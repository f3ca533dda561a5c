"""Models, data and oracles that several test files share."""

import keras
import numpy as np
import pytest
from keras import layers, ops

BACKEND = keras.backend.backend()
KERAS_3_15 = keras.__version__.startswith("3.15.")


def unless_keras_3_15(reason, on=BACKEND):
    return pytest.mark.skipif(KERAS_3_15 and on == BACKEND, reason=reason)


def table(rows=50, columns=4, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, columns)).astype("float32"), rng.normal(size=(rows, 1)).astype("float32")


def mlp(optimizer="sgd", loss="mse", hidden=(), **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, "tanh"), *(make() for make in hidden), layers.Dense(1)]
    )
    model.compile(optimizer, loss, **options)
    return model


NOISY = (layers.BatchNormalization, lambda: layers.Dropout(0.3))


def wide(optimizer=None, noisy=True, ballast_units=0, **options):
    """Little to compute and much to keep: a sample takes 64 KiB in each of several tensors."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64, 4)),
            layers.Dense(256, "relu"),
            layers.Dense(4, "tanh"),
            layers.GlobalAveragePooling1D(),
            *([layers.Dense(ballast_units, "tanh"), layers.Dense(4, "tanh")] if ballast_units else []),
            *(make() for make in NOISY if noisy),
            layers.Dense(1),
        ]
    )
    model.compile(optimizer or keras.optimizers.Adam(2**-8), "mse", metrics=["mae"], **options)
    return model


def wide_data(rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 1, 4)) + rng.normal(size=(rows, 64, 4))
    return x.astype("float32"), x.mean(axis=(1, 2))[:, None].astype("float32")


def values(variables):
    return [np.array(ops.convert_to_numpy(variable)) for variable in variables]


def assert_close(actual, expected, tolerance=1e-5):
    for a, b in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance, equal_nan=False)


def assert_same_model(actual, expected, tolerance=1e-5):
    assert_close(actual.get_weights(), expected.get_weights(), tolerance)


def assert_same_history(actual, expected, tolerance=1e-5):
    assert list(actual.history) == list(expected.history)
    assert_close(actual.history, expected.history, tolerance)


class Recorder(keras.callbacks.Callback):
    """Notes every call that it gets, with its logs."""

    def __init__(self):
        super().__init__()
        self.calls, self.logs = [], []
        for name in dir(keras.callbacks.Callback):
            if name.startswith("on_") and not name.startswith("on_batch"):
                setattr(self, name, lambda *args, logs=None, name=name: self._note(name, *args, logs))

    def _note(self, name, *args):
        logs = next((dict(arg) for arg in args if isinstance(arg, dict)), {})
        self.calls.append((name, [arg for arg in args if isinstance(arg, int)], sorted(logs), self.params["steps"]))
        self.logs.append(values(keras.tree.flatten(logs)))


def at_epoch(epoch, action):
    return keras.callbacks.LambdaCallback(on_epoch_begin=lambda now, logs: now == epoch and action())
