"""Seeded draws of a whole program, which fails somewhere within a step, against the same run made by hand."""

import math
from unittest import mock

import faults
import keras
import numpy as np
import pandas as pd
import pytest
import tripwire
import zoo
from keras import layers, ops, optimizers
from models import assert_close, values

from keras_memguard import ArraySequence, backends, safe_fit

SIZE, RATE, DECAY = 16, 2**-6, 0.5


class Averaged(keras.Layer):
    """Keeps a frozen copy of a layer's weights, which follows them."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = layers.Dense(6), layers.Dense(6, trainable=False)

    def build(self, shape):
        self.student.build(shape), self.teacher.build(shape)

    def call(self, x, training=False):
        for slow, fast in zip(self.teacher.weights, self.student.weights, strict=True) if training else ():
            slow.assign(ops.stop_gradient(0.5 * ops.add(slow, fast)))
        return self.student(x)


MIDDLES = {
    "dense": lambda: [layers.Dense(6)],
    "noisy": lambda: [layers.Dense(6, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.3, seed=1)],
    "teacher": lambda: [Averaged()],
}
KINDS = {
    "sequential": lambda stack: keras.Sequential([keras.Input((4,)), *stack]),
    "subclassed": lambda stack: zoo.Chain(*stack),
}
OPTIMIZERS = {
    "SGD": {"momentum": 0.9},
    "Adam": {"use_ema": True},
    "AdamW": {"amsgrad": True},
    "Nadam": {},
    "RMSprop": {"clipnorm": 0.5},
    "Lamb": {},
}


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return math.ceil(len(self.x) / SIZE)

    def __getitem__(self, i):
        return self.x[i * SIZE : (i + 1) * SIZE], self.y[i * SIZE : (i + 1) * SIZE]


def tf_data(x, y):
    import tensorflow as tf

    return {"x": tf.data.Dataset.from_tensor_slices((x, y)).batch(SIZE)}


def generator(x, y):
    batches = Batches(x, y)
    return {"x": (batches[i % len(batches)] for i in range(99)), "steps_per_epoch": len(batches)}


FORMS = {
    "arrays": lambda x, y: {"x": x.astype("float64"), "y": y, "batch_size": SIZE},
    "pandas": lambda x, y: {"x": pd.DataFrame(x), "y": pd.DataFrame(y), "batch_size": SIZE},
    "ArraySequence": lambda x, y: {"x": ArraySequence(x, y, batch_size=SIZE)},
    "PyDataset": lambda x, y: {"x": Batches(x, y)},
    "tf.data": tf_data,
    "generator": generator,
}
# Each with the factor that it puts on the rate in each epoch.
CALLBACKS = {
    "none": (list, 1),
    "batch hook": (lambda: [keras.callbacks.TerminateOnNaN()], 1),
    "scheduler": (lambda: [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)], 0.5),
}


class Program:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)

        def draw(options):
            return list(options)[rng.integers(len(options))]

        self.middle, self.kind, self.optimizer = draw(MIDDLES), draw(KINDS), draw(OPTIMIZERS)
        self.form, self.callbacks, self.number = draw(FORMS), draw(CALLBACKS), draw([float, np.float32, np.float64])
        self.place, self.most = tripwire.PLACES[seed % 4], draw([4, 8])
        self.calls = [draw([1, 2]) for _ in range(draw([1, 2, 3]))]  # The epochs of each.
        rows = draw([48, 72, 100])
        self.marked = int(rng.integers(rows // SIZE * SIZE))
        self._x, self._y = rng.uniform(-1, 1, (rows, 4)).astype("float32"), rng.random((rows, 1), "float32")
        self._x[self.marked, 0] = tripwire.MARK

    def __repr__(self):
        return str({name: value for name, value in vars(self).items() if name[0] != "_"})

    def model(self):
        def make():
            last = layers.Dense(1, kernel_constraint=tripwire.Update())
            return KINDS[self.kind]([tripwire.Forward(), *MIDDLES[self.middle](), tripwire.Backward(), last])

        tripwire.arm()
        options = {"weight_decay": self.number(DECAY), **OPTIMIZERS[self.optimizer]}
        return zoo.compiled(
            make, getattr(optimizers, self.optimizer)(RATE, **options), "mse", metrics=[tripwire.error]
        )

    def guarded(self):
        model, logs = self.model(), []
        tripwire.arm(self.most, self.place)
        for epochs in self.calls:
            data, callbacks = FORMS[self.form](self._x, self._y), CALLBACKS[self.callbacks][0]()
            history = safe_fit(model, **data, epochs=epochs, callbacks=callbacks, shuffle=False, verbose=0).history
            logs += zip(history["loss"], history["error"], strict=True)
        assert tripwire.card.failures
        return model, logs

    def by_hand(self):
        model, logs, rate, batches = self.model(), [], RATE, Batches(self._x, self._y)
        optimizer, traced, size = model.optimizer, {}, SIZE  # A later call starts at the size that worked.
        for epochs in self.calls:
            for _ in range(epochs):
                rate *= CALLBACKS[self.callbacks][1]
                pieces = []
                for i in range(len(batches)):
                    size = self.most if i == self.marked // SIZE else size
                    factor = size / SIZE if self.optimizer == "SGD" else math.sqrt(size / SIZE)
                    optimizer.learning_rate, optimizer.weight_decay = rate * factor, DECAY * size / SIZE / factor
                    model.train_function = traced.get(size)  # A trace keeps the decay that it saw.
                    for start in range(0, len(batches[i][0]), size):
                        piece = (array[start : start + size] for array in batches[i])
                        pieces.append((model.train_on_batch(*piece), min(size, len(batches[i][0]) - start)))
                    traced[size] = model.train_function
                logs.append(np.average([values for values, _ in pieces], 0, [rows for _, rows in pieces]).tolist())
            optimizer.finalize_variable_values(model.trainable_weights)
            model.set_weights(model.get_weights())  # JAX cannot donate weights that are also their own average.
        return model, logs, rate, len(batches) * sum(self.calls)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.core if seed < 4 else pytest.mark.slow) for seed in range(16)]
)
def test_any_program_equals_the_run_made_by_hand(seed):
    program = Program(seed)
    print(program)
    with mock.patch.object(backends.active().devices, "collect"), faults.sharing_at_once():
        model, logs = program.guarded()
    expected, expected_logs, rate, batches = program.by_hand()
    assert_close(*(values(each.variables + each.optimizer.variables[2:]) for each in (model, expected)))
    assert_close(logs, expected_logs)
    assert (float(model.optimizer.learning_rate), int(model.optimizer.iterations)) == (rate, batches)
    assert model.optimizer.weight_decay == DECAY
