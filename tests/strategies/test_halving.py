"""What halving does to the rate, the counters and the logs, against runs made by hand."""

import faults
import keras
import numpy as np
import pytest
import zoo
from api.test_parity import Batches, tf_data
from keras import layers, ops
from keras.optimizers import SGD, Adam, AdamW, schedules
from models import (
    BACKEND,
    NOISY,
    Recorder,
    assert_close,
    assert_same_history,
    assert_same_model,
    mlp,
    table,
    unless_keras_3_15,
)

from keras_memguard import MemoryGuard, safe_fit, safe_predict
from keras_memguard.state import undo

X, Y = table()
QUIET = {"shuffle": False, "verbose": 0}


def halved(model, size=4, x=X, y=Y, **kwargs):
    """Asked for 16."""
    with faults.above(size):
        history = safe_fit(model, x, y, **{"batch_size": 16, "epochs": 2, **QUIET, **kwargs})
    assert history.memguard.batch_size == size
    assert faults.has_nothing_of_ours(model)
    return history


def summed():
    return keras.losses.MeanSquaredError(reduction="sum")


@pytest.mark.parametrize(
    ("make", "by_hand", "options"),
    [
        pytest.param(lambda: mlp(SGD(0.04, 0.9)), lambda: mlp(SGD(0.01, 0.9)), {}, id="SGD is linear"),
        pytest.param(lambda: mlp(SGD(0.01), summed()), lambda: mlp(SGD(0.01), summed()), {}, id="summed SGD"),
        pytest.param(
            lambda: mlp(AdamW(0.02, weight_decay=0.4, use_ema=True), hidden=NOISY),
            lambda: mlp(AdamW(0.01, weight_decay=0.2, use_ema=True), hidden=NOISY),
            {},
            id="decay per sample stays",
        ),
        pytest.param(
            lambda: mlp(Adam(0.04, gradient_accumulation_steps=3)),
            lambda: mlp(Adam(0.01, gradient_accumulation_steps=3)),
            {"lr_scaling": "linear"},
            id="accumulating optimizer",
        ),
        pytest.param(lambda: zoo.mixed(SGD(2**-4)), lambda: zoo.mixed(SGD(2**-6)), {}, id="mixed_float16"),
        pytest.param(
            lambda: zoo.compiled(
                lambda: zoo.Chain(layers.Dense(3), *(f() for f in NOISY)), Adam(0.02), "mse", run_eagerly=True
            ),
            lambda: zoo.compiled(
                lambda: zoo.Chain(layers.Dense(3), *(f() for f in NOISY)), Adam(0.02), "mse", run_eagerly=True
            ),
            {"lr_scaling": "none"},
            id="unbuilt and eager",
        ),
    ],
)
def test_rules(make, by_hand, options):
    model = make()
    halved(model, x=X[:48], y=Y[:48], **options)
    expected = by_hand()
    expected.fit(X[:48], Y[:48], 4, 2, **QUIET)
    assert_same_model(model, expected, 1e-4 if "unbuilt" in str(options) else 1e-5)


def test_a_summed_loss_is_logged_for_the_users_batch():
    assert_same_history(halved(mlp(SGD(0.0), summed())), mlp(SGD(0.0), summed()).fit(X, Y, 16, 2, **QUIET))


@pytest.mark.parametrize("data", [Batches, tf_data, lambda: (Batches()[i % 4] for i in range(8))])
def test_every_kind_of_dataset(data):
    model, expected, recorder = mlp(SGD(0.04)), mlp(SGD(0.01)), Recorder()
    history = halved(model, 4, data(), None, batch_size=None, steps_per_epoch=4, callbacks=[recorder])
    assert_same_history(history, expected.fit(X, Y, 4, 2, **QUIET))
    assert_same_model(model, expected)
    assert [call[1] for call in recorder.calls if call[0] == "on_train_batch_end"] == [[0], [1], [2], [3]] * 2
    assert history.memguard.requested_batch_size == 16


def test_a_sequential_model_with_no_input_has_no_fixed_batch_size():
    model, expected = (
        zoo.compiled(lambda: keras.Sequential([layers.Dense(1)]), SGD(r), "mse") for r in (0.04, 0.01)
    )
    halved(model, x=X[:48], y=Y[:48])
    expected.fit(X[:48], Y[:48], 4, 2, **QUIET)
    assert_same_model(model, expected)


@unless_keras_3_15("it has no such option", on="torch")
def test_steps_per_execution():
    model, expected = mlp(SGD(0.04), steps_per_execution=3), mlp(SGD(0.01))
    halved(model)
    expected.fit(X, Y, 4, 2, **QUIET)
    assert_same_model(model, expected)


@pytest.mark.only("tensorflow", "torch")
def test_both_optimizers_of_a_gan_are_undone_and_rescaled():
    model = zoo.gan(0.04, 0.02)
    halved(model, y=None)
    expected = zoo.gan(0.01, 0.01, oracle=True)
    expected.fit(X, batch_size=4, epochs=2, **QUIET)
    assert_same_model(model, expected)
    assert [int(optimizer.iterations) for optimizer in model.optimizers.values()] == [8, 8]


def test_a_model_that_writes_to_its_input():
    def make(rate):
        def scale(x):
            x /= 4  # In place, on torch.
            return x

        return zoo.compiled(lambda: zoo.Chain(scale, keras.layers.Dense(1)), SGD(rate), "mse")

    model, expected = make(0.04), make(0.01)
    halved(model)
    expected.fit(X.copy(), Y, 4, **QUIET), expected.fit(X.copy(), Y, 4, **QUIET)
    assert_same_model(model, expected)


@pytest.fixture
def with_64_bits():
    before = keras.config.x64_mode()
    keras.config.set_x64_mode("explicit_x64")
    yield
    if BACKEND == "jax":
        import jax

        jax.config.update("jax_explicit_x64_dtypes", "warn")  # Keras leaves it on.
    keras.config.set_x64_mode(before)


@unless_keras_3_15("it has no such mode")
@pytest.mark.parametrize("units", [2, 2**16], ids=["undo point", "snapshot"])
def test_64_bit_inputs_and_weights_stay_whole(units, with_64_bits, monkeypatch):
    def make():
        dense = [layers.Dense(size, dtype="float64") for size in (units, 1)]
        return zoo.Chain(lambda x: ops.cast(x // 2**20 // 2**20, "float64"), *dense, dtype="float64")

    monkeypatch.setattr(undo, "_STEP_SHARE", 0)
    x = np.arange(2804)[:, None] % 3 * 2**40
    model, expected = (zoo.compiled(make, SGD(rate), "mse") for rate in (0.04, 0.01))
    halved(model, x=x[:48], y=Y[:48])
    expected.fit(x[:48], Y[:48], 4, 2, **QUIET)
    assert [weight.dtype for weight in model.get_weights()] == ["float64"] * 4
    assert_same_model(model, expected, 1e-9)
    assert_close(safe_predict(model, x, 4, verbose=0), expected.predict(x, 4, verbose=0))


def test_a_vae_that_draws_random_numbers_is_split():
    model = zoo.vae(Adam(0.02))
    halved(model, x=X[:48], y=None)
    expected = zoo.vae(Adam(0.01))
    expected.fit(X[:48], batch_size=4, epochs=2, **QUIET)
    assert_same_model(model, expected)


def test_a_schedule_is_read_once_for_each_of_the_users_batches(tmp_path):
    schedule = schedules.CosineDecay(0.02, 12)
    model = mlp(Adam(schedule))
    halved(model)
    expected = mlp(Adam(0.0))
    for batch in range(8):
        expected.optimizer.learning_rate = float(schedule(batch)) / 2
        for start in range(batch % 4 * 16, min(batch % 4 * 16 + 16, 50), 4):
            expected.train_on_batch(X[start : start + 4], Y[start : start + 4])
    assert_same_model(model, expected)
    model.save(tmp_path / "model.keras")
    assert float(keras.saving.load_model(tmp_path / "model.keras").optimizer.learning_rate) == float(schedule(8))


@pytest.mark.parametrize(
    "callback",
    [
        lambda: keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        lambda: keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9),
    ],
)
def test_callbacks_read_and_set_the_unscaled_rate(callback):
    model, expected = mlp(SGD(0.08)), mlp(SGD(0.02))
    rates = halved(model, epochs=3, callbacks=[callback()]).history["learning_rate"]
    by_hand = expected.fit(X, Y, 4, 3, callbacks=[callback()], **QUIET).history["learning_rate"]
    assert_close(rates, [rate * 4 for rate in by_hand])
    assert_same_model(model, expected)


def test_a_second_call_does_not_compound():
    model, expected = mlp(Adam(0.02)), mlp(Adam(0.01))
    halved(model, epochs=1)
    halved(model, epochs=1)
    expected.fit(X, Y, 4, 2, **QUIET)
    assert_same_model(model, expected)
    # Plain Keras then goes on at the user's rate, from the user's count of batches.
    expected.optimizer.learning_rate = 0.02
    expected.optimizer.iterations.assign(8)
    model.fit(X, Y, 16, **QUIET), expected.fit(X, Y, 16, **QUIET)
    assert_same_model(model, expected)


def test_the_smaller_size_survives_a_recompile():
    model, guard = zoo.frozen(0.04), MemoryGuard()
    with faults.above(4) as failed:
        model.fit(X, Y, 16, 2, callbacks=[guard, zoo.Unfreeze(0.02)], **QUIET)
    expected = zoo.frozen(0.01)
    expected.fit(X, Y, 4, 2, callbacks=[zoo.Unfreeze(0.005)], **QUIET)
    assert_same_model(model, expected)
    assert failed == [("train", 16), ("train", 8)]


def test_batch_norm_on_single_values_sets_the_floor_and_small_batches_are_warned_of(caplog):
    halved(mlp(hidden=NOISY), 4)
    assert sum("BatchNorm now sees fewer than 8" in line for line in caplog.messages) == 1
    with faults.above(1), pytest.raises(RuntimeError, match="Even a batch of 2 does not fit"):
        safe_fit(mlp(hidden=NOISY), X, Y, 4, **QUIET)


class Tally(layers.Layer):
    """Counts how often each sample, whose number is its first feature, has been trained on."""

    def build(self, shape):
        self.counts = self.add_weight(shape=(64,), initializer="zeros", trainable=False)
        self.smallest = self.add_weight(shape=(), initializer=keras.initializers.Constant(99), trainable=False)

    def call(self, x, training=False):
        if training:
            self.counts.assign_add(ops.sum(ops.one_hot(ops.cast(x[:, 0], "int32"), 64), axis=0))
            self.smallest.assign(ops.minimum(self.smallest, ops.cast(ops.shape(x)[0], "float32")))
        return x


def tallied(rows):
    model = zoo.compiled(lambda: keras.Sequential([keras.Input((1,)), Tally(), layers.Dense(1)]), SGD(1e-6), "mse")
    return model, np.arange(rows, dtype="float32")[:, None], np.zeros(rows, "float32")


@pytest.mark.parametrize("seed", range(5))
def test_every_sample_is_trained_on_once_an_epoch(seed):
    rng = np.random.default_rng(seed)
    rows, size = int(rng.integers(20, 64)), int(rng.integers(8, 40))
    model, x, y = tallied(rows)
    counts = []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: counts.append(model.layers[0].counts.numpy()))
    options = {"shuffle": [True, False, "batch"][seed % 3], "on_oom": ["halve", "accumulate"][seed % 2]}
    with faults.nth(*rng.choice(6, 2, replace=False)) as failed:
        safe_fit(model, x, y, size, 3, 0, [note], **options)
    assert len(failed) == 2
    assert_close(counts, [(np.arange(64) < rows) * epoch for epoch in (1, 2, 3)], 0)
    assert int(model.optimizer.iterations) == 3 * -(-rows // size)


def test_a_size_that_does_not_divide_leaves_no_runt():
    model, x, y = tallied(50)
    with faults.above(13):
        assert safe_fit(model, x, y, 50, verbose=0).memguard.batch_size == 13
    assert float(model.layers[0].smallest.numpy()) == 12
