"""If some batch size trains in plain Keras, `safe_fit` trains, at that size, and to the end."""

import resource
import signal
import threading
from unittest import mock

import children
import faults
import keras
import numpy as np
import pytest
import scipy.sparse
import zoo
from children import BACKEND, MIB, Child, finish, fresh_python, in_child
from keras import layers
from models import assert_close, assert_same_model, mlp, table, wide, wide_data
from needs import need

from keras_memguard import safe_evaluate, safe_fit, safe_predict
from keras_memguard.data import streaming
from keras_memguard.memory import heap, host
from keras_memguard.state import snapshot

capped, only = pytest.mark.capped, pytest.mark.only
QUIET = {"shuffle": False, "verbose": 0}
COLUMNS = 2**15


def linear(rate):
    return zoo.compiled(
        lambda: keras.Sequential([keras.Input((COLUMNS,)), layers.Dense(1)]), keras.optimizers.SGD(rate), "mse"
    )


def one_batch(kind, size=None):
    """500 MiB, once it has been cast or made dense. Given a `size`, plain Keras runs with no cap."""
    rng = np.random.default_rng(0)
    x = scipy.sparse.random_array((4096, COLUMNS), density=1e-4, format="csr", dtype="float32", rng=rng)
    x, y = scipy.sparse.csr_matrix(x), rng.random(4096, "float32")
    x = x if kind == "sparse" else x.toarray().astype("float16")
    if not size:
        children.cap(200)
    model = linear(2**-3 * (size or 4096) / 4096)
    fit, evaluate, predict = (keras.Model.fit, keras.Model.evaluate, keras.Model.predict) if size else SAFE
    history = fit(model, x, y, size or 4096, **QUIET)
    results = (
        model.get_weights(),
        evaluate(model, x, y, size or 4096, verbose=0),
        predict(model, x, size or 4096, verbose=0),
    )
    return size or history.memguard.batch_size, results


SAFE = safe_fit, safe_evaluate, safe_predict


@capped
@pytest.mark.parametrize("kind", ["float16", pytest.param("sparse", marks=only("torch"))])
def test_a_batch_too_large_to_read_whole(kind):
    size, results = in_child(one_batch, kind)
    assert 256 <= size <= 1024
    assert_close(results, in_child(one_batch, kind, size)[1])


@pytest.mark.parametrize("on_oom", ["halve", "accumulate"])
def test_batches_that_are_read_in_pieces_train_as_those_read_whole(on_oom):
    (x, y), models = table(), [mlp(loss=lambda a, b: (a - b) ** 4) for _ in range(2)]
    for model, reading in zip(models, (streaming._if_memory_allows, lambda *_: None), strict=True):
        keras.utils.set_random_seed(0)
        with faults.above(6), mock.patch.object(streaming, "_if_memory_allows", reading):
            safe_fit(model, x, y, 24, 2, 0, validation_split=0.2, sample_weight=np.abs(y[:, 0]), on_oom=on_oom)
    assert_same_model(*models, 0)


def with_a_fifth_to_spare():
    room = need(4096) * 5 // 4  # So large that what compiling and threads take, which varies, is small beside it.
    children.cap(room)
    return safe_fit(wide(), *wide_data(3 * 4096), 4096, **QUIET).memguard.events


@capped
@only("jax", "torch")  # On TensorFlow, the peak of a plain step itself varies by more.
def test_a_job_with_a_fifth_to_spare_is_not_split():
    assert in_child(with_a_fifth_to_spare) == []


def on_the_default_heap():
    """The first epoch leaves holes in the heap, if nothing is done about it."""
    room = need(800)
    wide().fit(*wide_data(8), verbose=0)
    children.limit_data(room)
    report = safe_fit(wide(), *wide_data(2048), 2048, 3, **QUIET).memguard
    assert not heap.Tight.is_on()
    return [event.new_batch_size for event in report.events]


@capped
@only("jax", "torch")
def test_one_script_under_one_cap_ends_at_one_size():
    assert [child.result() for child in [Child(on_the_default_heap) for _ in range(2)]] == [[512]] * 2


def told_to_raise():
    extra = need(256)
    children.warm_up()
    model, (x, y) = wide(), wide_data(2048)
    limit = children.reset_high_water() + (extra + 100) * MIB
    if BACKEND == "jax":  # Where an rlimit makes XLA abort.
        limit = children.limit_data(extra + 100)
    with pytest.raises(
        MemoryError, match=r"A batch of 2048 does not fit .* free of the .*`on_oom=.*\n.* needs about"
    ):
        safe_fit(model, x, y, 2048, on_oom="raise", memory_limit=limit, **QUIET)


@capped
def test_raise_mode_foresees():
    in_child(told_to_raise)


def heavy():
    return zoo.compiled(
        lambda: keras.Sequential([keras.Input((4,)), *map(layers.Dense, (1024, 1024, 1))]), "sgd", "mse"
    )


def with_no_room_for_files():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    (x, y), model, plain = table(16), heavy(), heavy()
    plain.optimizer.learning_rate = 0.005
    plain.fit(x, y, 4, **QUIET)
    # So little RAM that the file comes first.
    with mock.patch.object(host, "tightest", lambda: host.Limit("", 12 * MIB, 0, False)), faults.above(4):
        safe_fit(model, x, y, 8, **QUIET)
    assert_same_model(model, plain)


@capped
def test_a_full_temporary_folder():
    in_child(with_no_room_for_files)


def test_with_no_room_for_a_copy_it_trains_and_never_goes_on_from_half_a_step():
    (x, y), model, plain = table(16), heavy(), heavy()
    plain.fit(x, y, 8, **QUIET)
    with mock.patch.object(snapshot.Snapshot, "_write", lambda *_: False):
        safe_fit(model, x, y, 8, **QUIET)
        assert_same_model(model, plain)
        with faults.above(4), pytest.raises(RuntimeError, match="could not be undone"):
            safe_fit(model, x, y, 8, **QUIET)


def with_no_room_for_threads():
    children.warm_up()
    (x, y), model, plain = wide_data(2048), wide(noisy=False), wide(noisy=False)
    plain.fit(x, y, 64, **QUIET)
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
        assert safe_fit(model, x, y, 64, **QUIET).memguard.events == []
    assert_same_model(model, plain)


@pytest.mark.once
def test_the_guard_can_do_without_its_threads():
    in_child(with_no_room_for_threads)


IN_A_SCOPE = """
import tensorflow as tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
import faults
from keras_memguard import safe_fit
from models import *
x, y = table(64)
with tf.device("/CPU:1"):
    model, plain = (mlp(jit_compile=True) for _ in range(2))
    plain.fit(x, y, 8, shuffle=False, verbose=0)
    with faults.above(8):
        safe_fit(model, x, y, 16, shuffle=False, verbose=0, lr_scaling="none")
assert model.weights[0].value.device.endswith("CPU:1")
assert_same_model(model, plain)
"""


@only("tensorflow")
def test_the_users_device_scope_holds():
    finish(fresh_python(IN_A_SCOPE))


def with_a_cache(files):
    """The cache gains 10 MiB a step until it has all files. With 240 MiB more, the process is killed."""
    children.warm_up()
    model, cache = mlp(), []
    safe_fit(model, *table(8), **QUIET)
    total = children.reset_high_water() + 240 * MIB
    host.limits = lambda: [host.Limit("that this job may use", total - host.resident(), total, True)]

    def fill(batch, logs):
        cache.extend(np.ones(10 * MIB, "uint8") for _ in range(len(cache) < files))
        assert host.resident() < total, "Killed."

    try:
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=fill)]
        history = safe_fit(model, *table(32), 8, 8, callbacks=callbacks, **QUIET)
    except MemoryError as error:
        return total - host.resident(), error.__notes__[-1]
    return history.epoch, [event.kind for event in history.memguard.events]


@capped
def test_growth_ends_a_run_only_when_the_memory_is_about_to_be_gone():
    levelling, endless = Child(with_a_cache, 20), Child(with_a_cache, 100)
    assert levelling.result() == (list(range(8)), ["leak"])
    left, note = endless.result()
    assert 0 < left < 25 * MIB
    assert "has grown by" in note


def before_a_hungry_callback():
    """A step that takes long enough to have an undo point of its own, and weights of 64 MiB."""
    from keras_memguard.state import undo

    undo._STEP_SHARE = 1e9
    children.warm_up()
    used = []
    for fit in (keras.Model.fit, safe_fit):
        stack = [keras.Input((4,)), layers.Dense(2**12), layers.Dense(2**12), layers.Dense(1)]
        model = zoo.compiled(lambda stack=stack: keras.Sequential(stack), keras.optimizers.SGD(1e-6), "mse")
        look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: used.append(children.reset_high_water()))
        used.append(children.reset_high_water())
        with mock.patch.object(host, "tightest", lambda: host.Limit("", 400 * MIB, 0, False)):
            fit(model, *table(32), 8, callbacks=[look], **QUIET)
    return used[1] - used[0], used[3] - used[2]


@capped
@only("torch")
def test_callbacks_get_the_memory_of_our_copies():
    plain, safe = in_child(before_a_hungry_callback)
    assert safe < plain + 32 * MIB
