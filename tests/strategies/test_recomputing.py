"""Recomputing gives the plain step's result, and comes in where it should. The failures here are injected."""

import os
import weakref

import deep
import faults
import keras
import numpy as np
import pytest
import zoo
from deep import TOKENS, X, Y
from keras.optimizers import SGD
from models import assert_close, assert_same_history, assert_same_model, unless_keras_3_15, values

from keras_memguard import release_memory, safe_evaluate, safe_fit
from keras_memguard.backends import Recomputer

only = pytest.mark.only
QUIET = {"shuffle": False, "verbose": 0}


def kinds(history):
    return [event.kind for event in history.memguard.events]


@pytest.fixture
def recomputers(monkeypatch):
    made, make = [], Recomputer.__init__
    monkeypatch.setattr(Recomputer, "__init__", lambda self, engine: (make(self, engine), made.append(self))[0])
    return made


@pytest.fixture
def no_fusing():
    """TensorFlow would fuse other operations than in the plain step, and those round float16 in their own way."""
    import tensorflow as tf

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def xla():
    return deep.masked(jit_compile=True)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(deep.noisy, marks=pytest.mark.core),
        deep.nested,
        deep.subclassed,
        deep.with_losses,
        deep.entangled,
        deep.with_python_state,
        deep.masked,
        pytest.param(deep.stateful, marks=unless_keras_3_15("Plain Keras fails on it.", on="torch")),
        deep.with_an_unused_head,
        deep.spectral,
        deep.fine_tuned,
        deep.penalized,
        pytest.param(xla, marks=only("tensorflow")),
        pytest.param(deep.two_updates, marks=only("tensorflow", "torch")),
        pytest.param(deep.with_the_frameworks_noise, marks=only("tensorflow", "torch")),
        pytest.param(deep.with_torch_modules, marks=only("torch")),
        pytest.param(deep.writing_to_inputs, marks=only("torch")),
    ],
)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_the_result_is_the_plain_steps(make, recomputers):
    data = {"x": TOKENS if make in (deep.masked, xla) else X, "y": Y, "batch_size": 10, "epochs": 2, **QUIET}
    keras.backend.clear_session(free_memory=False)
    expected = (plain := make()).fit(**data)
    keras.backend.clear_session(free_memory=False)
    with faults.unless_recomputed():
        history = safe_fit(model := make(), **data, on_oom="recompute")
    assert kinds(history) == ["recompute"] and history.memguard.recomputed == 1
    assert_close(values(model.variables), values(plain.variables))
    assert_same_history(history, expected)
    assert faults.has_nothing_of_ours(model)
    cannot = make is deep.writing_to_inputs or (make is deep.with_the_frameworks_noise and deep.BACKEND != "torch")
    assert bool(recomputers[0].refused) == cannot


def test_mixed_precision(no_fusing, recomputers):
    test_the_result_is_the_plain_steps(deep.mixed, recomputers)


@only("tensorflow")
def test_a_cross_entropy_still_finds_the_logits(recomputers):
    test_the_result_is_the_plain_steps(deep.saturated, recomputers)


def trained(make, rows, fit=keras.Model.fit, **options):
    model = make()
    return model, fit(model, np.tile(X, (2, 1))[:32], np.tile(Y, (2, 1))[:32], rows, **QUIET, **options)


def normed(rate=0.04):
    return deep.sequential(keras.layers.BatchNormalization, optimizer=SGD(rate))


def unnormed(rate=0.04):
    return deep.sequential(optimizer=SGD(rate))


@pytest.mark.parametrize(
    ("make", "options", "fitting", "size", "told"),
    [
        (unnormed, {}, (2, 32), 2, ["halve"]),
        (unnormed, {}, (0, 32), 1, ["halve", "recompute"]),
        (unnormed, {"min_batch_size": 16}, (2, 32), 16, ["halve", "recompute"]),
        (normed, {}, (8, 32), 8, ["halve"]),
        (normed, {}, (2, 32), 8, ["halve", "recompute"]),
        (normed, {}, (4, 4), 4, ["halve", "batch_norm"]),
        (normed, {"on_oom": "recompute"}, (2, 16), 16, ["halve", "recompute"]),
    ],
)
def test_where_it_comes_in(make, options, fitting, size, told):
    with faults.unless_recomputed(*fitting):
        model, history = trained(make, 32, safe_fit, **options)
    assert (history.memguard.batch_size, kinds(history)) == (size, told)
    assert_same_model(model, trained(lambda: make(0.04 * size / 32), size)[0])


def test_it_goes_with_accumulating():
    with faults.unless_recomputed():
        model, history = trained(unnormed, 32, safe_fit, on_oom="accumulate", min_batch_size=8)
    assert kinds(history) == ["accumulate", "recompute"]
    assert_same_model(model, trained(unnormed, 32)[0])


def centered():
    return deep.sequential(lambda: keras.layers.Lambda(lambda x: x - keras.ops.mean(x, axis=0)))


def ranked():
    return deep.sequential(loss=lambda y, scores: keras.ops.mean(keras.ops.cumsum(scores - y, axis=0) ** 2) / 100)


@pytest.mark.parametrize("make", [centered, ranked])
def test_a_batch_that_may_not_be_split_is_recomputed_whole(make):
    with faults.unless_recomputed(plain=16):
        model, history = trained(make, 32, safe_fit)
    assert kinds(history) == ["recompute"]
    assert_same_model(model, trained(make, 32)[0])


def test_a_second_call_recomputes_again_and_what_is_saved_is_plain_keras(tmp_path):
    model, plain = normed(), normed()
    for _ in range(2):
        with faults.unless_recomputed():
            assert kinds(safe_fit(model, X, Y, 8, **QUIET)) == ["recompute"]
        plain.fit(X, Y, 8, **QUIET)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (loaded, plain):
        each.fit(X, Y, 8, **QUIET)
    assert_same_model(loaded, plain)
    gone = weakref.ref(model)
    del model
    release_memory()
    assert gone() is None


@only("torch")
def test_inference_holds_only_the_outputs_that_are_still_needed():
    """Else validation could fail where a recomputed training step fits."""
    made, alive = [], []

    def noted(x):
        alive.append(sum(earlier() is not None for earlier in made))
        made.append(weakref.ref(result := x + 1))
        return result

    model = deep.sequential(*[lambda: keras.layers.Lambda(noted, output_shape=(8,))] * 2)
    expected = model.evaluate(X, Y, verbose=0)
    assert max(alive) == 5
    alive.clear()
    assert safe_evaluate(model, X, Y, verbose=0) == pytest.approx(expected)
    assert max(alive) == 1


def test_raise_does_not_recompute():
    with faults.unless_recomputed(), pytest.raises(RuntimeError, match="OOM"):
        trained(unnormed, 1, safe_fit, on_oom="raise")


@only("tensorflow", "jax")
def test_the_diagnosis_says_that_an_eager_step_is_not_recomputed():
    with faults.unless_recomputed(), pytest.raises(RuntimeError, match="only in a compiled step"):
        trained(lambda: deep.sequential(run_eagerly=True), 1, safe_fit)


@only("tensorflow")
def test_the_diagnosis_names_what_cannot_be_run_twice():
    with faults.unless_recomputed(0, 0), pytest.raises(RuntimeError, match=r"might differ: 'block.*keras\.random"):
        trained(deep.with_the_frameworks_noise, 16, safe_fit, min_batch_size=16)


def unrepeatable(rate=0.04):
    """On torch, by noise that nothing can draw again; on JAX, by a derivative in forward mode."""

    def noise(block, x):
        return x * int.from_bytes(os.urandom(2)) / 2**16

    class Forward(zoo.Chain):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            inner = self.steps[1]
            return keras.ops.mean(y_pred**2 + __import__("jax").jvp(inner, (x,), (x,))[1] ** 2)

    if deep.BACKEND == "torch":
        steps, cls = [deep.Block(noise) for _ in range(6)], zoo.Chain
    else:
        steps, cls = [keras.Sequential([keras.Input((4,)), *deep.stack(), keras.layers.Dense(4)])], Forward
    return zoo.compiled(lambda: cls(keras.layers.BatchNormalization(), *steps), SGD(rate), "mse")


@only("jax", "torch")
def test_if_recomputing_goes_wrong_the_batch_is_halved_or_the_error_raised():
    with faults.unless_recomputed(plain=4):
        assert trained(unrepeatable, 8, safe_fit)[1].memguard.batch_size == 4
        with pytest.raises(RuntimeError, match=r"another result when it is run again|custom_lin"):
            trained(unrepeatable, 8, safe_fit, min_batch_size=8)
