"""Whatever a step writes is undone, after a failure and after a trial."""

import collections
import random

import faults
import keras
import numpy as np
import pytest
import zoo
from keras import layers, ops
from keras.optimizers import SGD
from models import BACKEND, assert_close, assert_same_model, table, values

from keras_memguard import estimate_memory, safe_evaluate, safe_fit, safe_predict
from keras_memguard.state import undo

X, Y = table(48)
QUIET = {"shuffle": False, "verbose": 0}


class MeanTeacher(keras.Model):
    """Its step writes a frozen layer, in the way that is usual on each back end."""

    def __init__(self, units):
        super().__init__()
        self.student, self.teacher = layers.Dense(units), layers.Dense(units, trainable=False)
        self.student.build((None, 4)), self.teacher.build((None, 4))

    def call(self, x):
        return ops.mean(self.student(x), axis=1, keepdims=True)

    def train_step(self, *args):
        if BACKEND == "jax":
            logs, (weights, frozen, *rest) = super().train_step(*args)
            return logs, (weights, [(a + b) / 2 for a, b in zip(frozen, weights, strict=True)], *rest)
        logs = super().train_step(*args)
        for slow, fast in zip(self.teacher.weights, self.student.weights, strict=True):
            if BACKEND == "torch":
                slow.value.data.lerp_(fast.value.data, 0.5)
            else:
                slow.assign((slow + fast) / 2)
        return logs


@pytest.mark.parametrize("units", [2, 2**17], ids=["undo point", "snapshot"])
def test_a_frozen_teacher(units, monkeypatch):
    monkeypatch.setattr(undo, "_STEP_SHARE", 0)
    model, expected = (zoo.compiled(lambda: MeanTeacher(units), SGD(rate), "mse") for rate in (0.04, 0.01))
    estimate_memory(model, X, Y, 16)
    with faults.above(4):
        safe_fit(model, X, Y, 16, **QUIET)
    expected.fit(X, Y, 4, **QUIET)
    assert_same_model(model, expected)


class Counter(layers.Layer):
    def build(self, shape):
        self.rows = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.rows.assign_add(ops.cast(ops.shape(x)[0], "float32"))
        return x


@pytest.mark.parametrize("call", [safe_fit, safe_evaluate, safe_predict])
def test_a_frozen_layer_that_counts(call):
    model = zoo.compiled(
        lambda: keras.Sequential([keras.Input((4,)), Counter(trainable=False), layers.Dense(1)]), "sgd", "mse"
    )
    with faults.above(4):
        call(model, *(X, Y)[: 1 + (call is not safe_predict)], batch_size=16, verbose=0)
    assert float(model.layers[0].rows.numpy()) == len(X)


def test_batch_norm_that_adapts_during_evaluation():
    def make():
        inputs = keras.Input((4,))
        return keras.Model(inputs, layers.Dense(1)(layers.BatchNormalization(momentum=0.5)(inputs, training=True)))

    model = zoo.compiled(make, "sgd", "mse")
    before = model.get_weights()
    with faults.above(4), pytest.raises(RuntimeError, match="OOM"):
        safe_evaluate(model, X, Y, 16, verbose=0)
    assert_close(model.get_weights(), before, 0)


@pytest.mark.only("tensorflow", "torch")
def test_variables_that_the_model_does_not_own():
    def make(rate):
        seen, seeds, tracker = keras.Variable(0.0), keras.random.SeedGenerator(0), keras.metrics.Sum()

        def note(x):
            seen.assign_add(keras.random.uniform((), seed=seeds))
            tracker.update_state(x)

        class Noting(keras.Sequential):
            def train_step(self, data):
                note(data[0])
                return super().train_step(data)

        return zoo.compiled(lambda: Noting([layers.Dense(1)]), SGD(rate), "mse"), [seen, seeds.state, tracker.total]

    (model, actual), (by_hand, expected) = make(0.04), make(0.01)
    with faults.above(4):
        safe_fit(model, X, Y, 16, **QUIET)
    by_hand.fit(X, Y, 4, **QUIET)
    assert_close(values(actual), values(expected))


class Annealed(keras.Sequential):
    """An eager step that keeps its state in Python."""

    def __init__(self):
        super().__init__([keras.Input((4,)), layers.Dense(1)])
        self.steps, self.sizes, self.recent = 0, [], collections.deque(maxlen=3)
        self.totals, self.rng = {"rows": 0}, np.random.default_rng(0)

    def train_step(self, *args):
        *state, (x, y, *_) = args
        self.steps += 1
        self.sizes.append(len(x)), self.recent.append(self.steps)
        self.totals["rows"] += len(x)
        noise = self.rng.random() + np.random.random() + random.random()
        return super().train_step(*state, (x * min(self.steps / 8, 1) + noise, y))


def test_the_python_state_of_an_eager_step():
    model = zoo.compiled(Annealed, SGD(0.04), "mse", run_eagerly=True)
    estimate_memory(model, X, Y, 16)
    with faults.above(4):
        safe_fit(model, X, Y, 16, **QUIET)
    expected = zoo.compiled(Annealed, SGD(0.01), "mse", run_eagerly=True)
    for start in range(0, len(X), 4):
        expected.train_on_batch(X[start : start + 4], Y[start : start + 4])
    assert_same_model(model, expected)
    assert (model.steps, model.sizes, list(model.recent), model.totals["rows"]) == (12, [4] * 12, [10, 11, 12], 48)


@pytest.mark.only("torch")
def test_torch_buffers_and_plain_tensors():
    import torch

    class Remembering(layers.Layer):
        def __init__(self):
            super().__init__()
            self.queue = ops.zeros(4)
            self.register_buffer("rows", ops.zeros(()))

        def call(self, x):
            if not x.is_meta:
                self.queue += x.detach().sum(0) * torch.is_grad_enabled()
                self.rows.add_(len(x))
            return x

        def compute_output_shape(self, shape):
            return shape

    def make():
        return keras.Sequential([keras.Input((4,)), Remembering(), layers.Dense(1)])

    model, expected = (zoo.compiled(make, "sgd", "mse") for _ in range(2))
    for each in (model, expected):
        each.fit(X, Y, 4, **QUIET)
    with faults.above(4):
        safe_fit(model, X, Y, 16, **QUIET)
    expected.fit(X, Y, 4, **QUIET)
    assert_close(*(values([each.layers[0].queue, each.layers[0].rows]) for each in (model, expected)))
