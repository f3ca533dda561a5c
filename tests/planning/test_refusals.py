"""What cannot be split is refused with the reason, other errors pass through, and bad options fail early."""

import faults
import keras
import numpy as np
import pytest
import zoo
from keras import layers, ops
from models import assert_close, assert_same_model, mlp, table, unless_keras_3_15

from keras_memguard import MemoryGuard, safe_fit, safe_predict

X, Y = table(48)
QUIET = {"shuffle": False, "verbose": 0}


def around(function):
    return lambda: zoo.compiled(lambda: zoo.Chain(layers.Dense(4), function, layers.Dense(1)), "sgd", "mse")


def functional(function):
    def make():
        inputs = keras.Input((4,))
        return keras.Model(inputs, layers.Dense(1)(function(layers.Dense(4)(inputs))))

    return lambda: zoo.compiled(make, "sgd", "mse")


NEIGHBOURS = np.roll(np.arange(16), 1)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (zoo.stateful, "layer 'memory' is stateful"),
        (
            lambda: zoo.compiled(
                lambda: keras.Sequential([keras.Input(batch_shape=(16, 4)), layers.Dense(1)]), "sgd", "mse"
            ),
            "fixed batch size of 16",
        ),
        (around(lambda x: x + ops.ones((16, 1))), "hard-coded batch size"),
        (around(lambda x: x + ops.roll(x, 1, axis=0)), "affect each other"),
        (functional(lambda x: x - ops.mean(x, axis=0)), "affect each other"),
        (functional(lambda x: layers.Softmax(axis=0)(x)), "affect each other"),
        pytest.param(
            functional(lambda x: layers.BatchNormalization()(x, training=True)),
            "affect each other",
            marks=unless_keras_3_15("its predictions overrule `training=True`, so no rows mix"),
        ),
    ],
)
def test_models_that_cannot_be_split(make, reason):
    model, untrained = make(), make()
    model(X[:16]), untrained(X[:16])
    with faults.above(8), pytest.raises(RuntimeError, match=f"(?s)OOM.*was not split: .*{reason}"):
        safe_fit(model, X, Y, 16, **QUIET)
    assert_close([w.numpy() for w in model.trainable_weights], [w.numpy() for w in untrained.trainable_weights], 0)
    assert faults.has_nothing_of_ours(model)


def test_inputs_of_unequal_length():
    model = zoo.compiled(lambda: zoo.Chain(lambda x: x[0] + ops.mean(x[1]), layers.Dense(1)), "sgd", "mse")
    batches = (((X[:16], X[:5]), Y[:16]) for _ in range(4))
    with faults.above(8), pytest.raises(RuntimeError, match="unequal length"):
        safe_fit(model, batches, steps_per_epoch=2, **QUIET)


def test_predict_neither_splits_nor_widens_a_model_whose_rows_mix():
    model = functional(lambda x: x - ops.mean(x, axis=0))()
    assert_close(safe_predict(model, X, verbose=0), model.predict(X, verbose=0))
    with faults.above(8), pytest.raises(RuntimeError, match="affect each other"):
        safe_predict(model, X, verbose=0)


@pytest.mark.only("torch")
def test_a_torch_optimizer_is_not_left_unscaled():
    import torch

    model = mlp()
    model.inner = torch.optim.SGD(model.parameters(), lr=0.1)
    with faults.above(8), pytest.raises(RuntimeError, match=r"torch\.optim\.SGD"):
        safe_fit(model, X, Y, 16, **QUIET)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), ValueError("Incompatible shapes")])
def test_other_errors_pass_through_at_once(error):
    with faults.above(0, error=lambda: error) as failed, pytest.raises(type(error)) as caught:
        safe_fit(mlp(), X, Y, 16, **QUIET)
    assert caught.value is error
    assert len(failed) == 1
    assert not hasattr(error, "__notes__")


@pytest.mark.parametrize("error", [IndexError("index out of range"), ValueError("keypoint_max must be below 17")])
def test_another_error_in_a_retry_is_raised_as_it_was(error):
    errors, model = iter([RuntimeError(faults.OUT_OF_MEMORY), error]), mlp()
    with faults.nth(0, 2, error=errors.__next__), pytest.raises(type(error)) as caught:
        safe_fit(model, X, Y, 16, **QUIET)
    assert caught.value is error
    assert (getattr(error, "__notes__", None), error.__context__) == (None, None)
    assert_same_model(model, mlp(), 0)


@pytest.mark.only("tensorflow", "torch")
@pytest.mark.parametrize("most", [8, 1])
def test_a_bad_index_among_the_rows_that_are_probed_is_not_blamed_on_the_batch_size(most):
    model = zoo.compiled(lambda: zoo.Chain(layers.Embedding(10, 1), layers.Flatten()), "sgd", "mse")
    x = np.ones((16, 1), "int32")
    x[0] = 99
    with pytest.raises(Exception, match=r"out of range|not in") as plain:
        model.fit(x, Y[:16], most, **QUIET)
    with (
        faults.above(most, early=True) as failed,
        pytest.raises(plain.type, match=r"out of range|not in") as caught,
    ):
        safe_fit(model, x, Y[:16], 16, **QUIET)
    assert failed and not hasattr(caught.value, "__notes__")


def test_a_fault_in_the_model_is_keras_own_error():
    with pytest.raises(Exception, match="incompatible with the layer") as plain:
        mlp().fit(X[:, :3], Y, **QUIET)
    with pytest.raises(plain.type, match="incompatible with the layer"):
        safe_fit(mlp(), X[:, :3], Y, **QUIET)


def test_an_overflowing_element_count_is_halved():
    model, expected = mlp(keras.optimizers.SGD(0.02)), mlp(keras.optimizers.SGD(0.01))
    with faults.above(8, error=lambda: ValueError("BiasGrad requires tensor size <= int32 max")):
        report = safe_fit(model, X, Y, 16, **QUIET).memguard
    expected.fit(X, Y, 8, **QUIET)
    assert_same_model(model, expected)
    assert report.events[0].message.startswith("A tensor is too large to index")


def test_a_library_failure_is_halved_and_raised_as_it_was_if_that_does_not_help():
    errors = []

    def cudnn():
        errors.append(RuntimeError("No algorithm worked!"))
        return errors[-1]

    with faults.above(20, error=cudnn):
        assert safe_fit(mlp(), X, Y, 48, **QUIET).memguard.batch_size == 12
    errors.clear()
    model = mlp()
    with faults.above(0, error=cudnn) as failed, pytest.raises(RuntimeError) as caught:
        safe_fit(model, X, Y, 48, **QUIET)
    tried = [("train", rows) for rows in (48, 24, 12, 6, 3, 2, 1, 1)]  # The last is recomputed.
    assert (caught.value, failed) == (errors[0], tried)
    assert_same_model(model, mlp(), 0)


@pytest.mark.once
@pytest.mark.parametrize(
    "options",
    [
        {"on_oom": "retry"},
        {"lr_scaling": None},
        {"min_batch_size": 0},
        {"min_batch_size": 2.5},
        {"memory_limit": "six"},
        {"memory_limit": 6},
        {"memory_limit": float("nan")},
    ],
)
def test_bad_options(options):
    ((name, value),) = options.items()
    for call in (MemoryGuard, lambda **given: safe_fit(mlp(), X, Y, **given)):
        with pytest.raises(ValueError, match=f"Invalid value for argument `{name}`. Expected .*{name}={value!r}"):
            call(**options)


@pytest.mark.once
def test_a_keras_2_model():
    from tensorflow.python.keras.engine.training import Model

    with pytest.raises(TypeError, match="this is a Keras 2 model"):
        safe_fit(Model(), X, Y)
