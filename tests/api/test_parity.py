"""When memory suffices, `safe_*` equals plain Keras: weights, history and callback calls."""

import faults
import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zoo
from keras import layers, ops
from models import (
    NOISY,
    Recorder,
    assert_close,
    assert_same_history,
    assert_same_model,
    mlp,
    table,
    unless_keras_3_15,
)

from keras_memguard import ArraySequence, MemoryGuard, safe_evaluate, safe_fit, safe_predict

X, Y = table()
LABELS = (X[:, 0] > 0).astype("int64") + (X[:, 1] > 0)
only = pytest.mark.only


def check_fit(make, arguments, fit=safe_fit, streamed=None, tolerance=1e-5):
    """`arguments` makes the arguments afresh, as a generator serves once.

    A callback that watches batches turns the fast paths off, so the guarded run is made without one too.
    """
    results = []
    for run, watched in ((lambda model, **kwargs: model.fit(**kwargs), True), (fit, True), (fit, False)):
        model, recorder = make(), Recorder()
        kwargs = {"epochs": 2, "verbose": 0, "shuffle": False, **arguments()}
        kwargs["callbacks"] = [recorder] * watched + kwargs.get("callbacks", [])
        with faults.sharing_at_once():
            results.append((model, run(model, **kwargs), recorder))
    (plain, expected, plain_calls), (model, history, calls), (unwatched, unwatched_history, _) = results
    assert_same_model(unwatched, plain, tolerance)
    assert_same_history(unwatched_history, expected, tolerance)
    assert_same_model(model, plain, tolerance)
    assert_same_history(history, expected, tolerance)
    assert calls.calls == plain_calls.calls
    assert_close(calls.logs, plain_calls.logs, tolerance)
    assert history.memguard.events == []
    assert streamed in (None, history.memguard.streamed)
    return model, plain


def check_all(make, x, y, **kwargs):
    model, plain = check_fit(make, lambda: {"x": x, "y": y, "batch_size": 16, **kwargs}, streamed=True)
    assert_close(safe_predict(model, x, verbose=0), plain.predict(x, 16, verbose=0))
    return model, plain


def memmap(folder):
    np.save(folder / "x.npy", X.astype("float16"))
    return np.load(folder / "x.npy", mmap_mode="r")


def hdf5(folder, **options):
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=X.astype("float64"), **options)
    return h5py.File(folder / "x.h5")["x"]


def frame():
    index = np.random.default_rng(0).permutation(50) * 3
    return pd.DataFrame(X.astype("float64"), index=index).assign(last=LABELS).iloc[:, 1:]


CONTAINERS = {
    "memmap": lambda folder: (memmap(folder), Y.astype("float64")),
    "hdf5": lambda folder: (hdf5(folder), Y[:, 0]),
    "pandas": lambda folder: (frame(), pd.Series(Y[:, 0], index=frame().index)),
    "tensors": lambda folder: (ops.convert_to_tensor(X), ops.convert_to_tensor(Y)),
    "scipy": lambda folder: (scipy.sparse.csr_matrix(X * (X > 0)), Y),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers(kind, tmp_path):
    x, y = CONTAINERS[kind](tmp_path)
    model, plain = check_all(mlp, x, y, validation_split=0.36)
    assert_close(safe_evaluate(model, x, y, 25, verbose=0), plain.evaluate(x, y, 25, verbose=0))


@pytest.mark.core
def test_nested_inputs_and_outputs():
    x, y = {"a": X, "b": X[:, :2]}, [Y, LABELS]
    weights = np.linspace(0.5, 2, 50)
    model, plain = check_all(zoo.two_heads, x, y, sample_weight=weights, validation_data=(x, y))
    arguments = {"batch_size": 16, "verbose": 0, "return_dict": True}
    assert_close(safe_evaluate(model, x, y, **arguments), plain.evaluate(x, y, **arguments))


def test_an_input_that_is_none():
    class Optional(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, inputs):
            assert inputs[1] is None
            return self.dense(inputs[0])

    check_all(lambda: zoo.compiled(Optional, "sgd", "mse"), [X, None], Y)


@only("tensorflow")
@pytest.mark.parametrize("kind", ["objects", "ragged", "sparse"])
def test_tensorflow_types(kind):
    import tensorflow as tf

    words = np.array(["cat", "dog", "émeu"], object)[LABELS]
    x, first = {
        "objects": (words, lambda: layers.StringLookup(vocabulary=["cat", "émeu"], output_mode="one_hot")),
        "ragged": (
            tf.ragged.constant([row[: n + 1] for row, n in zip(X.tolist(), LABELS, strict=True)]),
            lambda: zoo.RaggedSum(),
        ),
        "sparse": (tf.sparse.from_dense(X * (X > 0)), lambda: layers.Dense(3)),
    }[kind]
    check_all(lambda: zoo.compiled(lambda: zoo.Chain(first(), layers.Dense(1)), "sgd", "mse"), x, Y)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        return X[i * 16 : i * 16 + 16], Y[i * 16 : i * 16 + 16]


def tf_data():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(16)


def data_loader():
    from torch.utils.data import DataLoader

    return DataLoader(list(zip(X, Y, strict=True)), batch_size=16)


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(lambda: {"x": tf_data(), "validation_data": tf_data()}, id="tf.data"),
        pytest.param(lambda: {"x": Batches(), "validation_data": (X, Y)}, id="PyDataset"),
        pytest.param(lambda: {"x": (Batches()[i % 4] for i in range(9)), "steps_per_epoch": 3}, id="generator"),
        pytest.param(lambda: {"x": (Batches()[i] for i in range(4)), "epochs": 1}, id="exhausted generator"),
        pytest.param(lambda: {"x": data_loader()}, id="DataLoader", marks=only("torch")),
        pytest.param(lambda: {"x": ArraySequence(X, Y, batch_size=16)}, id="ArraySequence"),
        pytest.param(lambda: {"x": X, "y": Y, "steps_per_epoch": 5}, id="steps choose the size"),
        pytest.param(lambda: {"x": X, "y": Y, "batch_size": 10, "steps_per_epoch": 2, "epochs": 4}, id="few steps"),
        pytest.param(
            lambda: {
                "x": X,
                "y": Y,
                "batch_size": 25,
                "validation_data": (X, Y, X[:, 0] ** 2),
                "validation_freq": 2,
                "validation_steps": 2,
                "validation_batch_size": 10,
                "initial_epoch": 1,
                "epochs": 4,
            },
            id="validation options",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_datasets_and_arguments(arguments):
    check_fit(mlp, arguments)


def test_class_weight():
    def make():
        model = zoo.compiled(
            lambda: keras.Sequential([layers.Dense(3, "softmax")]), "sgd", "categorical_crossentropy"
        )
        return model

    check_all(make, X, np.eye(3)[LABELS], class_weight={0: 3.0, 2: 0.5}, validation_split=0.36)


@pytest.mark.parametrize("x", [lambda: {"x": X, "y": Y, "batch_size": 6}, lambda: {"x": Batches()}])
@unless_keras_3_15("it has no such option", on="torch")
def test_steps_per_execution(x):
    model, plain = check_fit(lambda: mlp(steps_per_execution=3), x)
    assert_close(safe_predict(model, X, 10, verbose=0), plain.predict(X, 10, verbose=0))


def adam(**options):
    return keras.optimizers.AdamW(0.01, **options)


MODELS = {
    "BatchNorm, Dropout, AdamW, EMA": lambda: mlp(adam(use_ema=True), hidden=NOISY, metrics=["mae"]),
    "eager": lambda: mlp(adam(), hidden=NOISY, run_eagerly=True),
    "unbuilt": lambda: zoo.compiled(lambda: zoo.Chain(layers.Dense(4), layers.Dense(1)), "adam", "mse"),
    "accumulating, summed": lambda: mlp(adam(gradient_accumulation_steps=3), keras.losses.Huber(reduction="sum")),
    "mixed_float16": zoo.mixed,
    "reads its batch size": lambda: mlp(hidden=[zoo.ReadsBatchSize]),
    "stateful": zoo.stateful,
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    check_fit(MODELS[name], lambda: {"x": X[:48], "y": Y[:48], "batch_size": 16})


@only("tensorflow")
def test_xla():
    check_all(lambda: mlp(adam(), hidden=NOISY, jit_compile=True), X, Y)


@pytest.mark.core
def test_vae_without_targets():
    model, plain = check_fit(zoo.vae, lambda: {"x": X, "batch_size": 25}, streamed=True)
    assert_close(safe_predict(model, X, verbose=0), plain.predict(X, verbose=0))


@only("tensorflow", "torch")
def test_gan():
    models = iter([zoo.gan(oracle=True), zoo.gan(), zoo.gan()])
    check_fit(models.__next__, lambda: {"x": X, "batch_size": 25}, streamed=True)


def test_an_overridden_fit_gets_its_arguments_untouched():
    class Task(zoo.Chain):
        def fit(self, x=None, y=None, sample_weight=None, batch_size=None, **kwargs):
            assert x is X
            return super().fit(x * 2, y, batch_size, sample_weight=sample_weight, **kwargs)

    def make():
        return zoo.compiled(lambda: Task(layers.Dense(1)), "sgd", "mse")

    def fit(model, x, y, sample_weight, batch_size, **kwargs):
        return safe_fit(model, x, y, sample_weight, batch_size, **kwargs)

    check_fit(make, lambda: {"x": X, "y": Y, "sample_weight": X[:, 0] ** 2, "batch_size": 25}, fit, streamed=False)


def test_a_callback_that_unfreezes_and_recompiles():
    check_fit(zoo.frozen, lambda: {"x": X, "y": Y, "batch_size": 25, "epochs": 3, "callbacks": [zoo.Unfreeze()]})


@pytest.mark.core
def test_memory_guard_in_a_plain_fit():
    def fit(model, callbacks, **kwargs):
        return model.fit(callbacks=[*callbacks, MemoryGuard()], **kwargs)

    check_fit(lambda: mlp("adam"), lambda: {"x": X, "y": Y, "batch_size": 16, "validation_split": 0.36}, fit)


def test_a_widened_prediction_has_exactly_its_rows():
    model, x = zoo.two_heads(), table(10_001)[0]
    x, out = {"a": x, "b": pd.DataFrame(x[:, :2])}, [np.zeros((10_001, 1)), np.zeros((10_001, 3))]
    expected = model.predict(x, 1024, verbose=0)
    assert_close(safe_predict(model, x, verbose=0), expected)
    assert_close(safe_predict(model, x, verbose=0, out=out), expected)


def test_callbacks_of_evaluate_and_predict():
    model = zoo.two_heads()
    x, y = {"a": X, "b": X[:, :2]}, [Y, LABELS]
    for safe, plain, data in ((safe_evaluate, model.evaluate, (x, y)), (safe_predict, model.predict, (x,))):
        ours, theirs = Recorder(), Recorder()
        actual = safe(model, *data, 25, 0, callbacks=[ours])
        expected = plain(*data, 25, 0, callbacks=[theirs])
        assert type(actual) is type(expected)
        assert_close(actual, expected)
        assert ours.calls == theirs.calls
        assert_close(ours.logs, theirs.logs)


@pytest.mark.parametrize(
    "arguments",
    [
        {"x": X, "y": Y[:-1]},
        {"x": X.tolist(), "y": Y},
        {"x": X, "y": Y, "validation_split": 0.999},
        {"x": X, "y": Y, "sample_weight": Y, "class_weight": {0: 1}},
        {"x": Batches(), "y": Y},
        {"x": Batches(), "validation_split": 0.2},
        {"x": X, "y": Y, "validation_data": (X, Y[:-1])},
        {"x": X, "y": Y, "workers": 2},
    ],
)
def test_invalid_input_fails_as_in_keras_before_any_training(arguments):
    with pytest.raises((TypeError, ValueError)) as expected:
        mlp().fit(**arguments, verbose=0)
    model = mlp()
    with pytest.raises(expected.type) as actual:
        safe_fit(model, **arguments, verbose=0)
    assert str(actual.value)[-30:] == str(expected.value)[-30:]
    assert_same_model(model, mlp(), 0)
