"""Recovery under real allocation failures, against the run made by hand. See `children.cap`."""

import csv
import logging

import children
import keras
import numpy as np
import pytest
from children import BACKEND, Child, in_child
from faults import has_nothing_of_ours
from keras import layers
from models import assert_close, at_epoch, values, wide, wide_data
from needs import room_for

from keras_memguard import MemoryGuard, is_out_of_memory, safe_evaluate, safe_fit, safe_predict
from keras_memguard.state import undo

pytestmark = pytest.mark.capped
only = pytest.mark.only
RATE = 2**-8
QUIET = {"shuffle": False, "verbose": 0}
FITTING = 416  # Rows of the `wide` model, well clear of both 256 and 512.
LEEWAY = 4  # Under an rlimit, what fits once may not fit again, so the guard stays a halving clear of it.
MODES = [
    pytest.param({}, id="default"),
    pytest.param({"jit_compile": True}, id="xla", marks=only("tensorflow")),
    pytest.param({"run_eagerly": True}, id="eager", marks=only("tensorflow")),
]


def plain_fit_error(batch_size, **options):
    children.cap(room_for(FITTING))
    model = wide(**options)
    try:
        model.fit(*wide_data(batch_size), batch_size, **QUIET)
        values(model.weights)  # JAX returns normally, with poisoned weights.
    except Exception as error:
        return is_out_of_memory(error)


def by_hand(size, requested, rows, epochs=1, **options):
    model = wide(keras.optimizers.Adam(RATE * (size / requested) ** 0.5), **options)
    history = model.fit(*wide_data(rows), size, epochs, **QUIET)
    return values(model.variables + model.optimizer.variables[2:]), history.history


def too_many(barely, options):
    """Each halving that TensorFlow has to find by failing costs 10 s."""
    return 512 if barely and BACKEND == "tensorflow" and "jit_compile" not in options else 1024


def recover(blind, options):
    children.cap(room_for(FITTING))
    if blind:
        children.blind()
    failures, model = children.count_failures(), wide(**options)
    requested = too_many(blind, options)
    history = safe_fit(model, *wide_data(requested + 40), requested, 1, **QUIET)
    assert has_nothing_of_ours(model)
    assert (float(model.optimizer.learning_rate), int(model.optimizer.iterations)) == (RATE, 2)
    return values(model.variables + model.optimizer.variables[2:]), history.history, history.memguard, len(failures)


@pytest.mark.parametrize("options", MODES)
@pytest.mark.core
def test_halving_equals_the_run_made_by_hand(options):
    """With BatchNorm, Dropout and Adam: once when the limit is foreseen, and once when it is hit."""
    too_large = []
    for blind, child in [(blind, Child(recover, blind, options)) for blind in (False, True)]:
        state, history, report, failures = child.result()
        requested, size = report.requested_batch_size, report.batch_size
        assert size < requested
        too_large.append(Child(plain_fit_error, min(size * LEEWAY, requested), **options))
        assert failures >= 1 if blind else failures <= 1
        assert report.learning_rate_scale == pytest.approx((size / requested) ** 0.5)
        assert [(event.kind, event.lost) for event in report.events] == [("halve", 0)]
        assert_close((state, history), by_hand(size, requested, requested + 40, **options))
    assert [plain.result() for plain in too_large] == [True, True]  # So the size is not needlessly small.


def cnn():
    keras.utils.set_random_seed(0)
    stack = [keras.Input((32, 32, 1)), layers.Conv2D(96, 1, activation="relu"), layers.GlobalAveragePooling2D()]
    model = keras.Sequential([*stack, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.04), "mse")
    return model


def cnn_job():
    return cnn(), np.ones((128, 32, 32, 1), "float32"), np.ones(128)


def fit_cnn(fit, batch_size):
    children.cap(room_for(60, cnn_job))
    lines = []
    logging.getLogger("keras_memguard").addFilter(lambda record: lines.append(record.getMessage()))
    try:
        history = fit(*cnn_job(), batch_size, verbose=0)
    except Exception as error:
        return is_out_of_memory(error)
    return history.memguard.batch_size, history.memguard.learning_rate_scale, lines


@only("tensorflow")
def test_a_cnn_that_fits_at_32_is_asked_for_128():
    plain = [Child(fit_cnn, keras.Model.fit, size) for size in (128, 64)]
    line = "Not enough host memory at epoch 1, step 1: batch size 128 -> 32, learning rate x0.25."
    assert in_child(fit_cnn, safe_fit, 128) == (32, 0.25, [f"{line} No progress was lost."])
    assert [child.result() for child in plain] == [True, True]


LATE = 512 if BACKEND == "tensorflow" else 2048


def late_failure(folder, size):
    """From the third epoch on something else holds memory; or, given `size`, the run is halved by hand."""
    x, y = wide_data(LATE)
    held = []
    callbacks = [
        keras.callbacks.EarlyStopping("val_loss", min_delta=1e9, patience=3),
        keras.callbacks.CSVLogger(folder / "log.csv"),
        keras.callbacks.ModelCheckpoint(folder / "{epoch}.keras"),
    ]
    arguments = {"validation_data": (x[:16], y[:16]), **QUIET}
    if size:
        model = wide()
        first = model.fit(x, y, LATE, 2, **arguments).history
        model.optimizer.learning_rate = RATE * (size / LATE) ** 0.5
        return model, first, model.fit(x, y, size, 2, **arguments).history
    roomy, tight = room_for(LATE * 2), room_for(LATE // 3)
    children.cap(roomy)
    children.unwatched()

    def squeeze():
        held.append(children.ballast(roomy - tight)) if BACKEND == "tensorflow" else children.limit_data(tight)

    model = wide()
    history = safe_fit(model, x, y, LATE, 10, callbacks=[*callbacks, at_epoch(2, squeeze)], **arguments)
    return model.get_weights(), history.history, history.epoch, history.memguard


def test_a_late_failure_leaves_callbacks_as_an_unbroken_run_would(tmp_path):
    weights, history, epochs, report = in_child(late_failure, tmp_path, None)
    assert [(event.kind, event.epoch, event.message[:6]) for event in report.events] == [("halve", 2, "Out of")]
    expected, first, second = late_failure(tmp_path, report.batch_size)
    assert_close(weights, expected.get_weights())
    assert_close(history, {key: first[key] + second[key] for key in first})
    assert epochs == [0, 1, 2, 3]  # EarlyStopping has kept its count.
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [float(row["loss"]) for row in rows] == history["loss"]
    assert sorted(path.stem for path in tmp_path.glob("*.keras")) == ["1", "2", "3", "4"]
    saved = keras.saving.load_model(tmp_path / "4.keras")
    assert_close(saved.get_weights(), weights, 0)
    assert (float(saved.optimizer.learning_rate), int(saved.optimizer.iterations)) == (RATE, 4)


LENGTHS = (8, 16, 1024, 8, 16)


def sequences():
    keras.utils.set_random_seed(0)
    stack = [keras.Input((None, 4)), layers.Dense(384, "relu"), layers.Dense(1), layers.GlobalAveragePooling1D()]
    model = keras.Sequential(stack)
    model.compile(keras.optimizers.SGD(2**-10), "mse")
    rng = np.random.default_rng(0)
    return model, ((rng.normal(size=(64, n, 4)).astype("float32"), np.ones((64, 1), "float32")) for n in LENGTHS)


def fit_sequences(guarded):
    children.cap(room_for(FITTING))
    (model, batches), guard = sequences(), MemoryGuard()
    try:
        model.fit(batches, steps_per_epoch=5, callbacks=[guard] * guarded, **QUIET)
        return model.get_weights(), guard.report
    except Exception as error:
        return is_out_of_memory(error)


def test_one_long_batch_of_a_generator_is_split_alone():
    plain = Child(fit_sequences, False)
    weights, report = in_child(fit_sequences, True)
    assert [(event.kind, event.step) for event in report.events] == [("halve", 2)]
    model, batches = sequences()
    for length, (x, y) in zip(LENGTHS, batches, strict=True):
        size = report.batch_size if length == 1024 else 64
        model.optimizer.learning_rate = 2**-10 * size / 64
        for start in range(0, 64, size):
            model.train_on_batch(x[start : start + size], y[start : start + size])
    assert_close(weights, model.get_weights())
    assert plain.result() is True


def validate_and_predict(capped):
    if capped:
        children.cap(room_for(FITTING))
    (x, y), model, predictions = wide_data(2048), wide(), []
    peek = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: predictions.append(model.predict(x, 2048, verbose=0))
    )
    fit, evaluate, predict = (safe_fit, safe_evaluate, safe_predict) if capped else KERAS
    history = fit(
        model, x[:32], y[:32], 16, callbacks=[peek], validation_data=(x, y), validation_batch_size=2048, **QUIET
    )
    results = (
        history.history,
        predictions,
        evaluate(model, x, y, 2048, verbose=0),
        predict(model, x, 2048, verbose=0),
    )
    return results, getattr(history, "memguard", None)


KERAS = keras.Model.fit, keras.Model.evaluate, keras.Model.predict


def plain_predict_error():
    children.cap(room_for(FITTING))
    try:
        wide().predict(wide_data(2048)[0], 2048, verbose=0)
    except Exception as error:
        return is_out_of_memory(error) or "YNNPACK" in str(error)  # JAX's library gives no cause.


@pytest.mark.core
def test_validation_evaluation_and_prediction_split_and_training_does_not():
    plain = Child(plain_predict_error)
    results, report = in_child(validate_and_predict, True)
    assert_close(results, validate_and_predict(False)[0])
    assert (report.batch_size, report.learning_rate_scale) == (16, 1)
    assert [(event.kind, event.mode) for event in report.events] == [("split", "test")]
    assert plain.result()


def heavy_job():
    return wide(None, False, 2**15), *wide_data(256)


def heavy_state(options):
    """3.4 MiB of weights and Adam's slots, with no undo point of their own."""
    size = 512 if BACKEND == "tensorflow" else 1024
    children.cap(room_for(size * 3 // 8, heavy_job))
    failures = children.count_failures()
    # XLA aborts at a size whose own buffer fits and whose libraries' do not, so JAX must not feel its way down.
    children.blind(until=failures if BACKEND == "jax" else ())
    undo._STEP_SHARE = 0
    model = wide(None, False, 2**15, **options)
    history = safe_fit(model, *wide_data(size * 2), size, **QUIET)
    assert failures
    return model.get_weights(), history.memguard


@pytest.mark.parametrize("options", MODES[:2])
def test_a_snapshot_restores_what_was_too_dear_to_hold(options):
    weights, report = in_child(heavy_state, options)
    requested = report.requested_batch_size
    assert not any(event.lost for event in report.events)
    # A size that only just fitted the first batch may fail on the second.
    sizes = {event.step: event.new_batch_size for event in report.events if event.kind == "halve"}
    assert sizes[0] < requested
    assert_close(weights, in_child(heavy_by_hand, options, requested, sizes))


def heavy_by_hand(options, requested, sizes):
    """For a child, as JAX compiles with fewer optimizations here, and Adam magnifies the difference in rounding."""
    model, (x, y) = wide(None, False, 2**15, **options), wide_data(requested * 2)
    for step, rows in enumerate(np.split(np.arange(len(x)), 2)):
        size = sizes.get(step, sizes[0])
        model.optimizer.learning_rate = RATE * (size / requested) ** 0.5
        model.fit(x[rows], y[rows], size, **QUIET)
    return model.get_weights()


def give_up(**options):
    children.cap(room_for(FITTING))
    children.blind()
    model = wide(keras.optimizers.Adam(use_ema=True))
    before = model.get_weights()
    with pytest.raises(Exception, match="keras_memguard: ") as caught:
        safe_fit(model, *wide_data(1024), 1024, **QUIET, **options)
    assert is_out_of_memory(caught.value) and type(caught.value) is not MemoryError
    assert_close(model.get_weights(), before, 0)
    assert has_nothing_of_ours(model)
    assert np.isfinite(model.fit(*wide_data(16), **QUIET).history["loss"][0])
    return caught.value.__notes__[-1]


@pytest.mark.core
def test_giving_up_raises_the_back_ends_error_and_leaves_the_model_intact():
    told, bounded = Child(give_up, on_oom="raise"), Child(give_up, min_batch_size=1000)
    assert 'was not split: `on_oom="raise"` was given' in told.result()
    assert "`min_batch_size` allows none smaller" in bounded.result()
