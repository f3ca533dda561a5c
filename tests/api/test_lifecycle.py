"""Nothing of ours stays behind, however a call ends and whoever makes it."""

import contextlib
import copy
import gc
import pickle
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import faults
import keras
import pytest
from children import BACKEND, finish, fresh_python, in_child
from faults import our_threads
from keras.optimizers import SGD
from models import assert_close, assert_same_model, at_epoch, mlp, table, wide, wide_data

from keras_memguard import MemoryGuard, MemoryLogger, safe_fit, safe_predict
from keras_memguard.monitoring import monitor
from keras_memguard.state import snapshot, undo

X, Y = table()
QUIET = {"shuffle": False, "verbose": 0}


def test_a_guard_is_inert_after_its_fit_has_raised():
    model, expected = mlp(SGD(0.04)), mlp(SGD(0.01))
    boom = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with faults.above(4), pytest.raises(ZeroDivisionError):
        model.fit(X, Y, 16, 2, callbacks=[MemoryGuard(), MemoryLogger(), boom], **QUIET)
    model.fit(X, Y, 16, **QUIET)
    expected.fit(X, Y, 4, **QUIET)
    expected.optimizer.learning_rate = 0.04
    expected.fit(X, Y, 16, **QUIET)
    assert_same_model(model, expected)
    assert faults.has_nothing_of_ours(model)
    for thread in our_threads():
        thread.join(10)
    assert not our_threads()


def test_a_guard_is_inert_after_a_fit_with_its_own_loop_has_raised():
    def fit(model, guard):
        guard.set_model(model)
        guard.on_train_begin()
        model.train_on_batch(X[:16], Y[:16])
        raise ZeroDivisionError

    model, expected = mlp(SGD(0.04)), mlp(SGD(0.01))
    with faults.above(4), pytest.raises(ZeroDivisionError):
        fit(model, MemoryGuard())
    model.fit(X, Y, 16, **QUIET)
    expected.fit(X[:16], Y[:16], 4, **QUIET)
    expected.optimizer.learning_rate = 0.04
    expected.fit(X, Y, 16, **QUIET)
    assert_same_model(model, expected)
    assert faults.has_nothing_of_ours(model)


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_a_guard_lets_go_of_the_data_of_a_call_that_has_raised(method):
    model, guard, x = mlp(), MemoryGuard(on_oom="raise"), X.copy()
    reference = weakref.ref(x)
    with faults.above(0), contextlib.suppress(RuntimeError):
        getattr(model, method)(*(x, Y)[: 1 + (method != "predict")], verbose=0, callbacks=[guard])
    del x
    for thread in our_threads():
        thread.join(10)
    gc.collect()
    assert reference() is None


def test_a_guard_outlasts_a_prediction_from_another_thread():
    model, expected = mlp(SGD(0.04)), mlp(SGD(0.01))

    def predict():
        with ThreadPoolExecutor() as pool:
            pool.submit(model.predict, X[:4], verbose=0).result()

    with faults.above(4):
        model.fit(X, Y, 16, 2, callbacks=[MemoryGuard(), at_epoch(1, predict)], **QUIET)
    expected.fit(X, Y, 4, 2, **QUIET)
    assert_same_model(model, expected)


class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(1e-3)  # The training thread runs on, in the middle of whatever set off the collection.


def churn_while_watched():
    def dive(depth):
        if depth:
            return dive(depth - 1)
        for _ in range(3):
            time.sleep(1e-4)
            Garbage()

    def churn():
        gc.freeze()
        gc.set_threshold(50, 1, 1)
        for _ in range(1000):
            dive(600)

    monitor._SAMPLE_SECONDS = 1e-4
    return mlp().fit(X, Y, callbacks=[MemoryLogger(), at_epoch(0, churn)], **QUIET).epoch


def loop_that_never_says_it_has_ended():
    for callback in (MemoryGuard(), MemoryLogger()):
        callback.set_model(mlp())
        callback.on_train_begin()
        vars(sys).setdefault("kept", []).append(callback)
    print(len(our_threads()))


@pytest.mark.once
def test_no_thread_holds_up_the_exit():
    assert finish(fresh_python("import api.test_lifecycle as t; t.loop_that_never_says_it_has_ended()")) == "2\n"


@pytest.mark.once
def test_the_sampling_thread_is_safe_beside_a_stack_that_keeps_changing():
    """Garbage is collected, and frames end, while that thread asks whether `fit` is still running."""
    assert in_child(churn_while_watched) == [0]


def test_a_guard_can_be_reused_copied_and_pickled():
    guard = MemoryGuard(lr_scaling="none")
    with faults.above(8):
        mlp().fit(X, Y, 16, callbacks=[guard], **QUIET)
    first = guard.report
    for again in (copy.deepcopy(guard), pickle.loads(pickle.dumps(guard)), guard):
        safe_fit(mlp(), X, Y, 25, callbacks=[again], **QUIET)
        assert (again.report.batch_size, again.options.lr_scaling) == (25, "none")
    assert first.batch_size == 8


def test_a_callback_list():
    model = mlp()
    given = keras.callbacks.CallbackList([], add_history=True, model=model, epochs=1, steps=4, verbose=0)
    with faults.above(8):
        assert safe_fit(model, X, Y, 16, callbacks=given, **QUIET).memguard.batch_size == 8
    assert len(given.callbacks) == 1


def test_no_model_is_kept_alive():
    model = mlp("adam")
    with faults.above(8):
        safe_fit(model, X, Y, 16, validation_split=0.2, **QUIET)
        safe_predict(model, X, verbose=0)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_failure_after_a_snapshot_counts_the_lost_batches(monkeypatch, caplog):
    monkeypatch.setattr(undo, "_STEP_SHARE", 0)
    monkeypatch.setattr(snapshot, "_RUN_SHARE", 1e-9)
    x, y = wide_data(16)
    model, expected = (wide(SGD(rate, 0.9), False, 2**15) for rate in (0.02, 0.01))
    with faults.nth(2):
        report = safe_fit(model, x, y, 4, **QUIET).memguard
    expected.fit(x[8:], y[8:], 2, **QUIET)
    assert_same_model(model, expected)
    assert [event.lost for event in report.events] == [2]
    assert "2 batches lost" in caplog.text
    assert int(model.optimizer.iterations) == 4


@pytest.mark.only("tensorflow")
def test_a_variable_that_keras_does_not_track_is_undone():
    import tensorflow as tf

    steps = tf.Variable(0)

    class Counting(keras.Sequential):
        def train_step(self, data):
            steps.assign_add(tf.shape(data[1])[0])
            return super().train_step(data)

    model = Counting([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with faults.above(8):
        safe_fit(model, X, Y, 16, **QUIET)
    assert int(steps) == 50


@pytest.mark.once
def test_keras_tuner(tmp_path):
    import keras_tuner

    tuner = keras_tuner.GridSearch(
        lambda hp: mlp(SGD(hp.Choice("rate", [0.04, 0.08]))),
        "loss",
        directory=tmp_path,
        max_consecutive_failed_trials=1,
    )
    with faults.above(8) as failed:
        tuner.search(X, Y, batch_size=16, callbacks=[guard := MemoryGuard(), MemoryLogger()], **QUIET)
    assert len(failed) == 2
    assert {report.trial: report.batch_size for report in guard.reports} == dict.fromkeys(tuner.oracle.trials, 8)
    assert guard.report is guard.reports[-1]
    scores = [mlp(SGD(rate)).fit(X, Y, 8, **QUIET).history["loss"][0] for rate in (0.02, 0.04)]
    assert_close([trial.score for trial in tuner.oracle.trials.values()], scores)


def test_scikeras():
    from scikeras.wrappers import KerasRegressor

    guard = MemoryGuard()
    estimator = KerasRegressor(lambda: mlp(SGD(0.04)), batch_size=16, callbacks=[guard], **QUIET)
    with faults.above(8):
        predictions = estimator.fit(X, Y).predict(X)
    expected = mlp(SGD(0.02))
    expected.fit(X, Y, 8, **QUIET)
    assert_close(predictions, expected.predict(X, verbose=0))
    assert guard.report.batch_size == 8


IMPORT = """
import logging, sys, threading, warnings
if sys.argv[1] != "tensorflow":
    sys.modules["tensorflow"] = None
import keras, numpy as np
def settings():
    return dict(__import__("os").environ), warnings.filters[:], logging.root.handlers[:], threading.active_count()
before, modules = settings(), set(sys.modules)
from keras_memguard import *
assert settings() == before
assert not {"tensorflow", "jax", "torch", "pynvml", "matplotlib"} & (set(sys.modules) - modules)
if sys.argv[1] == "tensorflow":
    import tensorflow as tf
    tf.config.threading.set_inter_op_parallelism_threads(1)  # Raises once TensorFlow has started.
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
print(safe_fit(model, np.ones((9, 2)), np.ones(9), verbose=0).memguard.streamed)
"""


def test_importing_changes_nothing_and_other_back_ends_need_no_tensorflow():
    assert finish(fresh_python(IMPORT, BACKEND)) == "True\n"
