"""On JAX a slow loader works while a step runs, and nobody can tell."""

import itertools
import time
from unittest import mock

import faults
import keras
import numpy as np
import pytest
from keras.optimizers import SGD
from models import (
    NOISY,
    assert_close,
    assert_same_history,
    assert_same_model,
    mlp,
    table,
)

from keras_memguard import safe_evaluate, safe_fit, safe_predict

pytestmark = pytest.mark.only("jax")
QUIET = {"shuffle": False, "verbose": 0}
X, Y = table(48)


class Slow(keras.utils.PyDataset):
    """Fills one buffer again and again, aligned so that JAX reads it in place."""

    def __init__(self, broken_at=None):
        super().__init__()
        memory = np.empty(64, "float32")
        self.buffer = memory[-memory.ctypes.data % 64 // 4 :][:32].reshape(8, 4)
        self.broken_at, self.asked = broken_at, []

    def __len__(self):
        return 6

    def __getitem__(self, i):
        self.asked.append(i)
        if i == self.broken_at:
            raise FileNotFoundError("cat.jpg")
        self.buffer[:] = X[i * 8 : i * 8 + 8]
        time.sleep(0.003)
        return self.buffer, Y[i * 8 : i * 8 + 8]


def generated(numbers):
    dataset = Slow()
    return (keras.tree.map_structure(np.copy, dataset[i % 6]) for i in numbers)


def loaded_by_each_step(dataset, **arguments):
    """The latest batch that has been asked for, each time that a step is waited for."""
    import jax

    loaded, wait = [], jax.block_until_ready
    with mock.patch.object(jax, "block_until_ready", lambda x: (loaded.append(dataset.asked[-1]), wait(x))[1]):
        safe_fit(mlp(), dataset, **arguments, **QUIET)
    return loaded


def test_the_next_batch_loads_during_a_step_unless_a_callback_could_act_between():
    assert loaded_by_each_step(Slow(), epochs=2) == [0, 2, 3, 4, 5, 5, 1, 2, 3, 4, 5, 5]
    assert loaded_by_each_step(Slow(), callbacks=[keras.callbacks.TerminateOnNaN()]) == [0, 1, 2, 3, 4, 5]
    elsewhere = keras.callbacks.LambdaCallback()
    elsewhere.on_test_batch_end = print
    assert loaded_by_each_step(Slow(), callbacks=[elsewhere]) == [0, 2, 3, 4, 5, 5]


def test_results_equal_those_of_keras_on_arrays():
    model, plain = (mlp("adam", hidden=NOISY) for _ in range(2))
    history = safe_fit(model, Slow(), epochs=2, validation_data=Slow(), **QUIET)
    assert_same_history(history, plain.fit(X, Y, 8, 2, validation_data=(X, Y), **QUIET))
    assert_same_model(model, plain)
    assert_close(safe_evaluate(model, generated(range(6)), verbose=0), plain.evaluate(X, Y, 8, verbose=0))
    assert_close(safe_predict(model, Slow(), verbose=0), plain.predict(X, verbose=0))


def test_a_step_that_fails_after_the_next_batch_has_loaded_runs_on_its_own_rows():
    model, plain = mlp(SGD(0.04)), mlp(SGD(0.04))
    with faults.late(1):
        safe_fit(model, Slow(), **QUIET)
    plain.fit(X[:16], Y[:16], 8, **QUIET)
    plain.optimizer.learning_rate = 0.02
    plain.fit(X[16:], Y[16:], 4, **QUIET)
    assert_same_model(model, plain)


def test_a_generator_keeps_its_place():
    counters = itertools.count(), itertools.count()
    for fit, numbers in zip((safe_fit, keras.Model.fit), counters, strict=True):
        fit(mlp(), generated(numbers), steps_per_epoch=4, epochs=2, **QUIET)
    assert list(map(next, counters)) == [8, 8]


def test_a_loaders_error_comes_after_the_step_before_it():
    model, plain = mlp(), mlp()
    with pytest.raises(FileNotFoundError, match="cat"):
        safe_fit(model, Slow(broken_at=4), **QUIET)
    plain.fit(X[:32], Y[:32], 8, **QUIET)
    assert_same_model(model, plain)
