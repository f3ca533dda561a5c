"""Light steps share a dispatch, but only where nobody could tell."""

import functools

import keras
import pytest
from models import NOISY, assert_close, assert_same_history, assert_same_model, mlp, table

from keras_memguard import MemoryGuard, backends, safe_evaluate, safe_fit, safe_predict

pytestmark = [pytest.mark.only("tensorflow", "jax"), pytest.mark.slow]
QUIET = {"shuffle": False, "verbose": 0}
X, Y = table(1605)


@pytest.fixture
def engine():
    return type(backends.active().engine(mlp(), "predict", lambda: None))


@pytest.fixture
def shared(engine, monkeypatch):
    """The modes of the shared dispatches that have succeeded."""
    modes = []

    def run_and_note(self, *args, run=engine.run_many):
        outputs = run(self, *args)
        modes.append(self.mode)
        return outputs

    monkeypatch.setattr(engine, "run_many", run_and_note)
    return modes


def guarded_fit(model, callbacks=(), **kwargs):
    return model.fit(callbacks=[MemoryGuard(), *callbacks], **kwargs)


def dataset(size=4):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(size)


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    ("fit", "arguments"),
    [
        pytest.param(safe_fit, lambda: {"x": X, "y": Y, "batch_size": 8, "epochs": 11}, id="arrays"),
        pytest.param(guarded_fit, lambda: {"x": X, "y": Y, "batch_size": 4, "validation_split": 0.5}, id="guard"),
        pytest.param(safe_fit, lambda: {"x": dataset(), "steps_per_epoch": 150, "epochs": 4}, id="tf.data"),
    ],
)
def test_training_equals_keras(fit, arguments, shared):
    plain, model = mlp("adam", hidden=NOISY), mlp("adam", hidden=NOISY)
    arguments = {"epochs": 2, **QUIET, **arguments()}
    assert_same_history(fit(model, **arguments), plain.fit(**arguments), 1e-4)
    assert_same_model(model, plain, 1e-4)
    assert int(model.optimizer.iterations) == int(plain.optimizer.iterations)
    assert set(shared) == {"train", *(["test"] if "validation_split" in arguments else [])}


def test_evaluation_and_prediction_equal_keras(shared):
    model = mlp("adam", hidden=NOISY)
    assert_close(safe_evaluate(model, X, Y, 2, verbose=0), model.evaluate(X, Y, 2, verbose=0))
    assert_close(safe_predict(model, X, 2, verbose=0), model.predict(X, 2, verbose=0))
    assert set(shared) == {"test", "predict"}
    assert_close(safe_predict(model, dataset(), verbose=0), model.predict(X, 2, verbose=0))
    assert_close(model.predict(X, 2, verbose=0, callbacks=[MemoryGuard()]), model.predict(X, 2, verbose=0))


def reads_a_variable():
    import tensorflow as tf

    scale = tf.Variable(1.0)
    return {"x": dataset().map(lambda x, y: (x * scale, y)).prefetch(1)}


def generated():
    import tensorflow as tf

    batches = dataset().as_numpy_iterator
    return {"x": tf.data.Dataset.from_generator(batches, output_signature=dataset().element_spec)}


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(lambda: {"x": dataset(), "callbacks": [keras.callbacks.TerminateOnNaN()]}, id="batch hook"),
        pytest.param(lambda: {"x": (batch for batch in dataset().as_numpy_iterator())}, id="generator"),
        reads_a_variable,
        generated,
    ],
)
def test_what_could_depend_on_a_step_gets_one_at_a_time(arguments, shared):
    model = mlp()
    guarded_fit(model, **arguments(), steps_per_epoch=400, **QUIET)
    assert (shared, int(model.optimizer.iterations)) == ([], 400)


def test_a_slow_pipeline_is_soon_left_to_work_beside_single_steps(shared):
    from tensorflow.python.data.experimental.ops import testing

    plain, model = mlp("adam", hidden=NOISY), mlp("adam", hidden=NOISY)
    slow = dataset().apply(testing.sleep(2000)).prefetch(2)
    assert_same_history(safe_fit(model, slow, **QUIET), plain.fit(dataset(), **QUIET), 1e-4)
    assert_same_model(model, plain, 1e-4)
    assert shared == ["train"] * 2


def test_steps_that_fail_in_a_shared_dispatch_are_undone(engine, monkeypatch):
    plain, model, failed = mlp("adam", hidden=NOISY), mlp("adam", hidden=NOISY), []

    def run_then_fail(*args, run=engine.run_many):
        failed.append(len(list(run(*args))))
        raise MemoryError

    monkeypatch.setattr(engine, "run_many", run_then_fail)
    assert_same_history(safe_fit(model, X, Y, 4, **QUIET), plain.fit(X, Y, 4, **QUIET), 1e-4)
    assert_same_model(model, plain, 1e-4)
    assert len(failed) == 1 and failed[0] > 1


@pytest.mark.parametrize("mode", ["train", "test", "predict"])
def test_a_stop_before_the_first_step_of_a_pass(mode, shared):
    flag = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}[mode]

    def run(fit, evaluate, predict):
        model, stop = mlp(), keras.callbacks.Callback()
        if mode == "predict":
            stop.on_predict_begin = lambda *_: setattr(model, flag, True)
            return predict(model, X, 2, 0, callbacks=[stop])
        stop.on_epoch_begin = lambda epoch, _: setattr(model, flag, epoch == 1)
        stop.on_test_begin = lambda *_: setattr(model, flag, int(model.optimizer.iterations) > 500)
        history = fit(
            model, X, Y, 4, 3, callbacks=[stop], validation_data=(X, Y) if mode == "test" else None, **QUIET
        )
        return history.history, model.get_weights()

    expected = run(keras.Model.fit, keras.Model.evaluate, keras.Model.predict)
    assert_close(run(safe_fit, safe_evaluate, safe_predict), expected, 1e-4)
    assert mode == "predict" or mode in shared


def test_a_batch_hook_that_is_dressed_as_the_default(shared):
    class Stop(keras.callbacks.Callback):
        @functools.wraps(keras.callbacks.Callback.on_train_batch_begin)
        def on_train_batch_begin(self, batch, logs=None):
            self.model.stop_training = batch == 9

    model = mlp()
    safe_fit(model, X, Y, 4, callbacks=[Stop()], **QUIET)
    assert (shared, int(model.optimizer.iterations)) == ([], 10)


def test_an_error_in_a_dataset_comes_after_the_steps_before_it(shared):
    import tensorflow as tf

    def fails_at_100(i, batch):
        return batch[0], tf.gather(batch[1], tf.range(4, dtype="int64") + tf.cast(i == 100, "int64"))

    plain, model, data = mlp(), mlp(), dataset().take(400).enumerate().map(fails_at_100)
    with pytest.raises(tf.errors.InvalidArgumentError):
        safe_fit(model, data, **QUIET)
    plain.fit(dataset().take(100), **QUIET)
    assert_same_model(model, plain, 1e-4)
    assert "train" in shared
