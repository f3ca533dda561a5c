"""Halving against the run made by hand, for every optimizer and wrapper that Keras ships."""

import functools

import faults
import keras
import numpy as np
import pytest
import zoo
from keras import layers, ops, optimizers
from models import BACKEND, assert_close, assert_same_model, mlp, table

from keras_memguard import safe_fit

X, Y = table(48)
QUIET = {"shuffle": False, "verbose": 0}
WRAPPERS = ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
CLASSES = [
    name
    for name, cls in vars(optimizers).items()
    if isinstance(cls, type) and issubclass(cls, keras.Optimizer) and name not in WRAPPERS
]


def check(ours, by_hand, make=mlp, calls=2):
    """Asked for 16 where 4 fit."""
    model = make(ours)
    with faults.above(4):
        for _ in range(calls):
            safe_fit(model, X, Y, 16, **QUIET)
    expected = make(by_hand)
    expected.fit(X, Y, 4, calls, **QUIET)
    assert_same_model(model, expected)
    assert int(model.optimizer.iterations) == 3 * calls
    return model, expected


@pytest.mark.parametrize("name", CLASSES)
def test_every_optimizer_over_two_calls(name):
    factor = 0.25 if name == "SGD" else 0.5

    def make(rate, decay):
        extra = {"adam_weight_decay": np.float32(decay)} if name == "Muon" else {}
        return getattr(optimizers, name)(rate, weight_decay=np.float64(decay), **extra)

    check(make(0.02, 0.5), make(0.02 * factor, 0.5 * 0.25 / factor))


@pytest.mark.parametrize("number", [int, np.float32, np.int64, np.array, ops.convert_to_tensor, keras.Variable])
def test_weight_decay_of_any_type(number):
    check(optimizers.AdamW(0.02, weight_decay=number(1.0)), optimizers.AdamW(0.01, weight_decay=0.5), calls=1)


def test_a_rate_that_is_a_function():
    check(optimizers.Adam(lambda: 0.02), optimizers.Adam(0.01), calls=1)


def test_a_built_in_warm_up_lasts_as_many_of_the_users_batches():
    check(optimizers.ScheduleFreeAdamW(0.02, warmup_steps=5), optimizers.ScheduleFreeAdamW(0.01, warmup_steps=20))


def test_loss_scaling():
    def make(rate, decay):
        return optimizers.LossScaleOptimizer(optimizers.AdamW(rate, np.float32(decay)), dynamic_growth_steps=5)

    check(make(0.02, 0.5), make(0.01, 0.25))


@pytest.mark.parametrize("mapping", ["map", "function"])
def test_an_optimizer_for_each_variable(mapping):
    def make(sgd_rate, adam_rate):
        sgd, adam = optimizers.SGD(sgd_rate, 0.9), optimizers.Adam(adam_rate)
        if mapping == "map":
            return optimizers.MultiOptimizer(optimizers.OptimizerMap(sgd, {".*kernel": adam}))
        return optimizers.MultiOptimizer(lambda variable: adam if variable.name == "kernel" else sgd)

    check(make(0.04, 0.02), make(0.01, 0.01))


def test_a_step_that_the_user_has_compiled():
    """Its trace would keep the rate, and whatever else was patched, from the first time."""
    if BACKEND == "tensorflow":
        from tensorflow import function as compile_step
    elif BACKEND == "jax":
        import jax

        compile_step = functools.partial(jax.jit, static_argnums=0)
    else:
        pytest.skip("torch.compile checks what its trace has read")

    class Compiled(keras.Sequential):
        @compile_step
        def train_step(self, *args):
            if BACKEND == "tensorflow" and ops.max(args[0][1]) > 1e9:  # It needs AutoGraph.
                self.layers[0].bias.assign([0.0])
            return super().train_step(*args)

    def make(optimizer):
        return zoo.compiled(lambda: Compiled([keras.Input((4,)), layers.Dense(1)]), optimizer, "mse")

    model, expected = check(optimizers.SGD(0.04), optimizers.SGD(0.01), make)
    expected.optimizer.learning_rate = 0.04
    assert_close(*(each.fit(X, Y, 4, **QUIET).history for each in (model, expected)))
    assert_same_model(model, expected)
