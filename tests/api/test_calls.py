"""Nothing leaks from one call into the next, or into another thread's."""

import sys
from concurrent.futures import ThreadPoolExecutor

import faults
import keras
import numpy as np
import pytest
from keras.optimizers import Adam
from models import BACKEND, NOISY, assert_close, assert_same_model, at_epoch, mlp, table

from keras_memguard import safe_evaluate, safe_fit, safe_predict

X, Y = table(48)
QUIET = {"shuffle": False, "verbose": 0}


def halved(model, **kwargs):
    with faults.above(4):
        safe_fit(model, X, Y, 16, **QUIET, **kwargs)


def test_a_call_that_fits_goes_on_from_the_true_count():
    model, expected = mlp(Adam(0.02)), mlp(Adam(0.01))
    halved(model)
    safe_fit(model, X, Y, 16, **QUIET)
    expected.fit(X, Y, 4, **QUIET)
    expected.optimizer.learning_rate = 0.02
    expected.fit(X, Y, 16, **QUIET)
    assert_same_model(model, expected)


@pytest.mark.parametrize("same_optimizer", [True, False])
def test_a_recompile(same_optimizer):
    models = []
    for rate, fit in ((0.02, halved), (0.01, lambda model: model.fit(X, Y, 4, **QUIET))):
        models.append(model := mlp(Adam(rate)))
        fit(model)
        model.compile(model.optimizer if same_optimizer else Adam(rate), "mae")
        fit(model)
    assert_same_model(*models)


def test_going_back_to_an_earlier_checkpoint(tmp_path):
    model, expected = mlp(Adam(0.02)), mlp(Adam(0.01))
    halved(model)
    model.save_weights(tmp_path / "first.weights.h5")
    halved(model)
    model.load_weights(tmp_path / "first.weights.h5")
    halved(model)
    expected.fit(X, Y, 4, 2, **QUIET)
    assert_same_model(model, expected)


def outcome(program):
    try:
        return program()
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("recompile", [False, True])
@pytest.mark.parametrize("layer", [0, 1, -1])
def test_a_change_of_trainable(layer, recompile):
    def program(fit, evaluate, predict):
        model, results = mlp("sgd", hidden=NOISY[:1]), []
        for trainable in (True, False, True):
            model.layers[layer].trainable = trainable
            if recompile:
                model.compile("sgd", "mse")
            results += [evaluate(model, X, Y, 16, verbose=0), predict(model, X, 16, verbose=0)]
            fit(model, X, Y, 16, **QUIET)
        return results, model.get_weights()

    expected = outcome(lambda: program(keras.Model.fit, keras.Model.evaluate, keras.Model.predict))
    actual = outcome(lambda: program(safe_fit, safe_evaluate, safe_predict))
    assert actual is expected if isinstance(expected, type) else assert_close(actual, expected) is None


@pytest.fixture
def restless_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.core
def test_threads_on_one_model(restless_threads):
    model, plain = mlp(), mlp()
    sets = [table(160 + 16 * i, seed=i) for i in range(12)]
    # On JAX, Keras's own `predict` empties the variables, so it cannot run beside anything.
    calls = [
        safe_predict,
        safe_evaluate,
        safe_predict if BACKEND == "jax" else lambda m, *a, **k: m.predict(*a, **k),
    ]

    def one(i):
        return calls[i % 3](model, *sets[i][: 1 + (i % 3 == 1)], batch_size=16, verbose=0)

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(one, range(len(sets))))
    expected = [
        plain.evaluate(x, y, 16, verbose=0) if i % 3 == 1 else plain.predict(x, 16, verbose=0)
        for i, (x, y) in enumerate(sets)
    ]
    assert_close(actual, expected)
    assert faults.has_nothing_of_ours(model)


def test_another_thread_predicts_while_a_fit_waits_for_it():
    model, found = mlp(), []

    def predict():
        with ThreadPoolExecutor() as pool:
            found.append(pool.submit(safe_predict, model, X, verbose=0).result(60))

    safe_fit(model, X, Y, 16, 2, callbacks=[at_epoch(0, predict)], **QUIET)
    assert_close(found, [mlp().predict(X, verbose=0)])


@pytest.mark.only("tensorflow", "torch")
@pytest.mark.parametrize("method", ["predict_on_batch", "predict"])
def test_a_prediction_within_a_prediction(method):
    model, found = mlp(), []
    peek = keras.callbacks.LambdaCallback()
    peek.on_predict_batch_begin = lambda *_, **__: found.append(getattr(model, method)(np.zeros((2, 4), "float32")))
    assert_close(safe_predict(model, X, 16, 0, callbacks=[peek]), mlp().predict(X, verbose=0))
    assert_close(found, [mlp().predict_on_batch(np.zeros((2, 4), "float32"))] * 3)
