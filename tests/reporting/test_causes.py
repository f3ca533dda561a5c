"""For each cause of a real shortage: the diagnosis names it and no other, and its advice makes the job run."""

import children
import faults
import keras
import numpy as np
import pytest
import zoo
from children import BACKEND, MIB, in_child
from keras import layers
from models import assert_close, mlp, table

from keras_memguard import is_out_of_memory, safe_fit, safe_predict

pytestmark = pytest.mark.capped
QUIET = {"shuffle": False, "verbose": 0}
WORDS = {
    "model": "The model takes",
    "sample": "One sample is too large",
    "metric": "without the metric",
    "loader": "Lower the batch size where the loader is made",
    "outputs": "`out=`",
    "shuffle": "A shuffle buffer of",
    "growth": "has grown by",
    "untold": "do not tell",
}
# TensorFlow's cap is on its allocator alone, which NumPy does not use.
caps_numpy = pytest.mark.only("jax", "torch")


def diagnosed(cause, job):
    with pytest.raises(Exception, match="keras_memguard: ") as caught:
        job()
    assert is_out_of_memory(caught.value) or "YNNPACK" in str(caught.value)
    note = caught.value.__notes__[-1]
    assert [name for name, words in WORDS.items() if words in note] == [cause], note
    assert " free of the " in note and "RLIMIT" not in note, note
    return note


def stack(shape, *hidden, optimizer="adam", loss="mse", **options):
    return zoo.compiled(lambda: keras.Sequential([keras.Input(shape), *hidden]), optimizer, loss, **options)


def ran(history):
    return np.isfinite(history.history["loss"][-1]) and history.memguard.events == []


def heavy_model():
    children.cap(250 if BACKEND == "tensorflow" else 1000)
    model = stack(
        (4096,), layers.Dense(4096, name="huge"), layers.Dense(1), optimizer=keras.optimizers.Adam(amsgrad=True)
    )
    x, y = np.ones((2, 4096), "float32"), np.ones(2)
    model.predict(x, verbose=0)  # JAX is still making the weights.
    if BACKEND != "tensorflow":
        children.limit_data(180)
    assert "plain SGD would save about 192 MiB" in diagnosed("model", lambda: safe_fit(model, x, y, **QUIET))
    model.compile(keras.optimizers.SGD(1e-6), "mse")
    return ran(safe_fit(model, x, y, **QUIET))


def test_the_model():
    assert in_child(heavy_model)


def large_sample(hidden):
    children.cap(200)

    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = keras.Sequential([layers.Dense(256, "tanh"), layers.Dense(1)])

        def call(self, x):
            return self.inner(x)

    def job(length):
        x = np.ones((2, length, 1), "float32")
        if hidden:  # The shapes of its layers are not known.
            model = zoo.compiled(Own, "adam", "mse")
        else:  # torch runs this layer to build the model.
            model = stack((length // 2, 1), layers.UpSampling1D(), layers.Dense(256, "tanh"), layers.Dense(1))
        return safe_fit(model, x if hidden else x[:, ::2], x, 2, **QUIET)

    assert "smaller batch cannot help" in diagnosed("sample", lambda: job(2**18))
    return ran(job(2**12))


@pytest.mark.parametrize("hidden", [False, True], ids=["functional", "subclassed"])
def test_one_sample(hidden):
    assert in_child(large_sample, hidden)


class Pairwise(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        return super().update_state(keras.ops.sort(y_pred - keras.ops.swapaxes(y_true, 1, 2))[..., 9])


def costly_metric():
    children.cap(200)
    x = np.ones((2, 2**13, 1), "float32")

    def job(*metrics):
        return safe_fit(stack((2**13, 1), layers.Dense(1), metrics=["mae", *metrics]), x, x, 2, **QUIET)

    note = diagnosed("metric", lambda: job(Pairwise(name="ranking")))
    assert "'ranking'" in note and "mae" not in note
    return ran(job())


def test_a_metric():
    assert in_child(costly_metric)


def large_batches():
    children.cap(250)
    model = stack((2**15,), layers.Dense(1))

    def batches(rows):
        while True:
            yield np.ones((rows, 2**15), "float32"), np.ones(rows, "float32")

    def job(rows):
        return safe_fit(model, batches(rows), steps_per_epoch=2, **QUIET)

    assert "cannot help" not in diagnosed("loader", lambda: job(4000))
    return ran(job(32))


@caps_numpy
def test_the_loaders_batch():
    assert in_child(large_batches)


def many_outputs(path, given):
    children.warm_up()
    model, x = stack((4,), layers.Dense(2**14)), table(6000)[0]  # 375 MiB of predictions.
    expected = model.predict(x[-64:], verbose=0)
    limit = children.reset_high_water() + 200 * MIB if given else children.limit_data(200)
    note = diagnosed("outputs", lambda: safe_predict(model, x, 64, verbose=0, memory_limit=limit))
    assert "375 MiB" in note and "optimizer" not in note
    out = np.lib.format.open_memmap(path, "w+", "float32", (len(x), 2**14))
    safe_predict(model, x, 64, verbose=0, out=out, memory_limit=limit)
    assert not given or children.high_water() < limit
    assert_close(out[-64:], expected)


@pytest.mark.parametrize(
    "given", [pytest.param(False, marks=caps_numpy, id="rlimit"), pytest.param(True, id="given")]
)
def test_the_outputs(tmp_path, given):
    in_child(many_outputs, tmp_path / "out.npy", given)


def shuffled():
    import tensorflow as tf

    children.cap(200)
    model = stack((2**16,), layers.Dense(1))

    def job(buffer):
        rows = tf.data.Dataset.range(2000).map(lambda i: (tf.fill([2**16], tf.cast(i % 2, "float32")), 1.0))
        return safe_fit(model, rows.shuffle(buffer).batch(8), steps_per_epoch=3, **QUIET)

    assert "of 2,000 elements holds up to 500 MiB" in diagnosed("shuffle", lambda: job(10_000))
    return ran(job(100))


@pytest.mark.only("tensorflow")
def test_a_shuffle_buffer():
    assert in_child(shuffled)


def growing(given):
    children.warm_up()
    model, kept = mlp(), []
    safe_fit(model, *table(8), **QUIET)
    limit = children.reset_high_water() + 200 * MIB if given else children.limit_data(200)

    def grow(keep):
        kept[:] = [*kept[: len(kept) * keep], np.ones(5 * MIB, "uint8")]
        return table(8)

    def job(keep):
        if given:
            callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: grow(keep))]
            return safe_fit(model, *table(800), 8, callbacks=callbacks, memory_limit=limit, **QUIET)
        return safe_fit(model, (grow(keep) for _ in range(110)), steps_per_epoch=100, **QUIET)

    note = diagnosed("growth", lambda: job(keep=True))
    # Keras loads some batches before the first step.
    assert 2.5 * len(kept) < float(note.split("grown by ")[1].split()[0]) < 5 * len(kept) + 20, note
    # The pages of libraries come and go, and those that come during a run do not count.
    assert not given or min((children.high_water() - limit) / MIB, 5 * len(kept) - 200) < 30
    kept.clear()
    return ran(job(keep=False))


@pytest.mark.parametrize(
    "given", [pytest.param(False, marks=caps_numpy, id="rlimit"), pytest.param(True, id="given")]
)
def test_growth(given):
    assert in_child(growing, given)


def test_a_failure_that_nothing_explains():
    with faults.above(0):
        assert "cannot help" not in diagnosed("untold", lambda: safe_fit(mlp(), *table(), **QUIET))
