"""Each kind of dataset, rate and model meets a real failed allocation."""

import time

import children
import keras
import numpy as np
import pytest
import zoo
from children import BACKEND, in_child
from keras import layers, ops
from keras.optimizers import SGD, schedules
from models import assert_close, values, wide, wide_data
from needs import room_for
from step.test_recovery import FITTING, QUIET, heavy_job
from strategies.test_accumulation import HUNGER, Hungry, room_for_hungry

from keras_memguard import ArraySequence, safe_fit
from keras_memguard.state import snapshot, undo

pytestmark = [pytest.mark.capped, pytest.mark.slow]
only = pytest.mark.only
ASKED = 1024
X, Y = wide_data(2 * ASKED)


def fail_for_real(megabytes):
    """The guard is not shown the limit, or it would foresee it."""
    children.cap(megabytes)
    children.blind()
    return children.count_failures()


def tf_data():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(ASKED)


def py_dataset():
    return type("Own", (ArraySequence,), {})(X, Y, batch_size=ASKED)  # A subclass goes to Keras as it is.


def generator():
    return (py_dataset()[i % 2] for i in range(6))


def data_loader():
    from torch.utils.data import DataLoader

    return DataLoader(list(zip(X, Y, strict=True)), batch_size=ASKED)


# What to give the optimizer, the callbacks, and the rate that they should give each of six batches.
RATES = {
    "schedule": (lambda: schedules.InverseTimeDecay(0.08, 1, 1), list, 0.08 / np.arange(1, 7)),
    "scheduler": (
        lambda: 0.08,
        lambda: [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)],
        np.repeat([0.04, 0.02, 0.01], 2),
    ),
    "plateau": (
        lambda: 0.08,
        lambda: [keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9)],
        np.repeat([0.08, 0.08, 0.04], 2),
    ),
}


def train(data, rates, options):
    room = room_for(FITTING)
    if data is tf_data and BACKEND != "tensorflow":
        next(iter(data()))  # TensorFlow's threads cannot start under the cap.
    failures, (rate, callbacks, _) = fail_for_real(room), RATES[rates]
    model = wide(SGD(rate(), 0.9), noisy=False, **options)
    history = safe_fit(model, data(), epochs=3, steps_per_epoch=2, callbacks=callbacks(), **QUIET)
    return model.get_weights(), history.memguard.events, len(failures)


@pytest.mark.parametrize(
    ("data", "rates", "options"),
    [
        pytest.param(tf_data, "schedule", {}, id="tf.data, schedule"),
        pytest.param(py_dataset, "scheduler", {"run_eagerly": BACKEND != "jax"}, id="PyDataset, scheduler"),
        pytest.param(generator, "plateau", {"jit_compile": BACKEND != "torch"}, id="generator, plateau"),
        pytest.param(data_loader, "schedule", {}, id="DataLoader", marks=only("torch")),
    ],
)
def test_datasets_and_rates(data, rates, options):
    weights, events, failures = in_child(train, data, rates, options)
    assert events and failures
    # A size that only just fits may fail later, so the run made by hand changes size where the report says.
    changes = {2 * event.epoch + event.step: event.new_batch_size for event in events}
    expected, size = wide(SGD(0.0, 0.9), noisy=False), ASKED
    for batch, rate in enumerate(RATES[rates][2]):
        size, first = changes.get(batch, size), batch % 2 * ASKED
        expected.optimizer.learning_rate = rate * size / ASKED
        for start in range(first, first + ASKED, size):
            expected.train_on_batch(X[start : start + size], Y[start : start + size])
    assert_close(weights, expected.get_weights())


def gan(scale):
    model = zoo.gan(0.04 * scale, 0.02 * scale**0.5, oracle=scale < 1)
    model.generator = zoo.Chain(model.generator, Hungry(HUNGER))
    model.generator(X[:2, 0, :2])
    return model


def vae(scale):
    model = zoo.vae(SGD(0.04 * scale))
    model.decoder = zoo.Chain(model.decoder, Hungry(HUNGER))
    return model


def train_own_step(make, size=None):
    failures = [] if size else fail_for_real(room_for_hungry())
    model, fit = make((size or 128) / 128), keras.Model.fit if size else safe_fit
    history = fit(model, X[:128, 0], batch_size=size or 128, **QUIET)
    return values(model.weights), size or history.memguard.batch_size, len(failures)


@pytest.mark.parametrize("make", [pytest.param(gan, marks=only("tensorflow", "torch")), vae])
def test_a_train_step_of_its_own(make):
    weights, size, failures = in_child(train_own_step, make)
    assert size < 128 and failures
    assert_close(weights, train_own_step(make, size)[0])


def mixing_rows(capped):
    failures = fail_for_real(room_for_hungry()) if capped else []
    steps = [Hungry(HUNGER if capped else 4096), lambda x: x - ops.mean(x, axis=0)]
    model = zoo.compiled(lambda: zoo.Chain(layers.Dense(4), *steps, layers.Dense(1)), "sgd", "mse")
    model(X[:2, 0])
    history = (safe_fit if capped else keras.Model.fit)(model, X[:128, 0], Y[:128], 128, **QUIET)
    return model.get_weights(), str(getattr(history, "memguard", "")), len(failures)


def test_rows_that_affect_each_other_stay_together():
    weights, said, failures = in_child(mixing_rows, True)
    assert failures and "stay whole for the loss, as the samples of a batch affect each other" in said
    assert_close(weights, mixing_rows(False)[0])


def heavy(rate):
    return wide(SGD(rate, 0.9), False, 2**15)


def squeezed_in_mid_epoch():
    """The only snapshot is from before the first step."""
    roomy, tight = room_for(1024, heavy_job), room_for(160, heavy_job)
    children.cap(roomy)
    children.unwatched()
    undo._STEP_SHARE, snapshot._RUN_SHARE, held = 0, 1e-9, []

    def squeeze(step, logs):
        if step == 2:
            time.sleep(0.5)  # JAX gives back the last step's memory late.
            held.append(children.ballast(roomy - tight) if BACKEND == "tensorflow" else children.limit_data(tight))

    model, callback = heavy(0.02), keras.callbacks.LambdaCallback(on_train_batch_begin=squeeze)
    report = safe_fit(model, X[:1536], Y[:1536], 512, callbacks=[callback], **QUIET).memguard
    return model.get_weights(), report


def test_a_failure_after_a_snapshot_loses_the_batches_that_it_counts():
    weights, report = in_child(squeezed_in_mid_epoch)
    (event,) = report.events
    # torch fails before it has written anything, and knows it.
    assert (event.step, event.lost) == (2, 0 if BACKEND == "torch" else 2)
    expected = heavy(0.02)
    if not event.lost:
        expected.fit(X[:1024], Y[:1024], 512, **QUIET)
    expected.optimizer.learning_rate = 0.02 * report.learning_rate_scale
    expected.fit(X[1024:1536], Y[1024:1536], report.batch_size, **QUIET)
    assert_close(weights, expected.get_weights())
