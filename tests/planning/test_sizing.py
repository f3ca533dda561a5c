"""Foreseeing a failure: sizing, host limits and `estimate_memory`."""

import children
import keras
import numpy as np
import pytest
import zoo
from children import BACKEND, MIB, Child, finish, fresh_python, in_child
from faults import OUT_OF_MEMORY, has_nothing_of_ours
from keras import layers
from models import assert_close, assert_same_model, mlp, table, values, wide, wide_data
from needs import need, room_for

from keras_memguard import estimate_memory, is_out_of_memory, safe_evaluate, safe_fit, safe_predict
from keras_memguard.core.errors import classify
from keras_memguard.memory import cgroup
from keras_memguard.planning import meters

capped = pytest.mark.capped
QUIET = {"shuffle": False, "verbose": 0}


def hungry():
    stack = [layers.Dense(1024, "relu"), layers.Dense(4, "tanh"), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    return zoo.compiled(lambda: keras.Sequential([keras.Input((256, 4)), *stack]), "adam", "mse")


def long_rows_job():
    return hungry(), np.ones((32, 256, 4), "float32"), np.ones(32)


def from_512(fit, size=512):
    # Room for 32 rows and not for 64. On JAX a room is twice the need, so it has to stay near the former.
    children.cap(room_for(34 if BACKEND == "jax" else 56, long_rows_job))
    failures, model = children.count_failures(), hungry()
    try:
        history = fit(model, np.ones((512, 256, 4), "float32"), np.ones(512), size, **QUIET)
        values(model.weights)
    except Exception as error:
        # Under an rlimit, JAX's library and a thread's stack run out of memory without saying so.
        unnamed = BACKEND == "jax" and any(text in str(error) for text in ("YNNPACK", "can't start new thread"))
        return "failed" if is_out_of_memory(error) or unnamed else repr(error)
    return history.memguard.batch_size, len(failures)


@capped
def test_goes_straight_to_the_largest_size_that_fits():
    size, failures = in_child(from_512, safe_fit)
    assert failures <= 1
    assert size <= 64
    assert in_child(from_512, keras.Model.fit, size * 2) == "failed"  # So halving in a loop would end no higher.


def test_a_job_far_from_the_limit_is_not_measured(monkeypatch):
    monkeypatch.delattr(meters.Meter, "measure")
    model, (x, y) = wide(), wide_data(64)
    assert safe_fit(model, x, y, 32, validation_split=0.5, **QUIET).memguard.events == []
    assert safe_predict(model, x, verbose=0).shape == (64, 1)


DEFAULTS = """
import sys, children, keras, needs, numpy as np, zoo
from keras import layers
from keras_memguard import *
from models import assert_close
convolutions = lambda: [layers.Conv2D(32, 3, activation="relu"), layers.Conv2D(4, 3)]
stack = lambda: [keras.Input((64, 64, 3)), *convolutions(), layers.GlobalMaxPooling2D(), layers.Dense(1)]
make = lambda: zoo.compiled(lambda: keras.Sequential(stack()), "adam", "mse")
x, y = np.ones((512, 64, 64, 3), "float32"), np.ones(512)
def convolutions_job():
    return make(), x[:64], y[:64]
room = needs.need(384, convolutions_job)
make().fit(x[:2], y[:2], verbose=0)
children.limit_data(room)
if sys.argv[1] == "plain":
    make().fit(x, y, 512, verbose=0).model.get_weights()
else:
    model = make()
    size = safe_fit(model, x, y, 512, verbose=0).memguard.batch_size
    expected = make()
    expected.optimizer.learning_rate = 0.001 * (size / 512) ** 0.5
    for _ in range(512 // size):  # All rows are alike, so a few have the gradient of a piece.
        expected.train_on_batch(x[:2], y[:2])
    assert_close(model.get_weights(), expected.get_weights(), 1e-4)
    print(size)
    loss, predictions = safe_evaluate(model, x, y, 512, verbose=0), safe_predict(model, x, 512, verbose=0)
    assert abs(loss - np.mean((predictions - 1) ** 2)) < 1e-4
"""


@capped
def test_the_frameworks_own_cpu_settings_under_an_rlimit():
    """oneDNN, which is on by default on most CPUs, dies with no exception when it gets no memory."""
    plain, safe = (fresh_python(DEFAULTS, how, TF_ENABLE_ONEDNN_OPTS="1") for how in ("plain", "safe"))
    assert int(finish(safe)) < 512
    error = children.ending(plain).err
    assert plain.returncode < 0 or (plain.returncode and classify(RuntimeError(error))), error


def within_limit(rows):
    extra = need(rows)
    children.warm_up()
    model, (x, y) = wide(noisy=False), wide_data(2048)
    limit = children.reset_high_water() + extra * MIB
    peaks, meters.peak_of = (
        [],
        lambda *args, measure=meters.peak_of: (measure(*args), peaks.append(children.high_water()))[0],
    )
    try:
        report = safe_fit(model, x, y, 2048, memory_limit=limit, **QUIET).memguard
    except MemoryError as error:
        return error.__notes__[-1]
    safe_evaluate(model, x, y, 2048, verbose=0, memory_limit=limit)
    return report.batch_size, max([children.high_water(), *peaks]) - limit


@capped
def test_memory_limit_bounds_resident_memory():
    impossible = Child(within_limit, -1024)
    size, beyond = in_child(within_limit, 1024)
    assert 128 <= size < 2048
    assert beyond < 0
    assert "of memory_limit" in impossible.result()


def recurrent_job():
    stack = [keras.Input((300, 4)), layers.LSTM(64), layers.Dense(1)]
    model = zoo.compiled(lambda: keras.Sequential(stack), "sgd", "mse")
    return model, np.ones((512, 300, 4), "float32"), np.ones(512)


def recurrent_within_limit():
    extra = need(384, recurrent_job)
    model, x, y = recurrent_job()
    model.fit(x[:2], y[:2], verbose=0)
    limit = children.reset_high_water() + extra * MIB
    report = safe_fit(model, x, y, 512, memory_limit=limit, **QUIET).memguard
    assert report.batch_size < 512
    assert report.memory[0]["host_peak_mb"] * MIB < limit


@capped
@pytest.mark.only("tensorflow")
def test_tensors_too_small_for_onednns_allocator_count_too():
    finish(fresh_python("import planning.test_sizing as t; t.recurrent_within_limit()", TF_ENABLE_ONEDNN_OPTS="1"))


def group(root, folder, files):
    (path := root / "sys/fs/cgroup" / folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (path / f"memory.{name}").write_text(f"{text}\n")


V1 = {
    "limit_in_bytes": 1000,
    "usage_in_bytes": 700,
    "stat": "inactive_file 1\ntotal_inactive_file 200\ntotal_active_file 50",
}
V2 = {"max": 1000, "current": 700, "stat": "anon 450\ninactive_file 200\nactive_file 50"}


@pytest.mark.once
@pytest.mark.parametrize(
    ("listing", "folders", "expected"),
    [
        pytest.param("0::/", {"": V2}, [(550, 1000)], id="Docker, v2"),
        pytest.param(
            "0::/a/job/step", {"a/job/step": V2 | {"max": "max"}, "a/job": V2}, [(550, 1000)], id="Slurm, v2"
        ),
        pytest.param("5:cpu:/x\n4:memory:/docker/f00\n0::/", {"memory": V1}, [(550, 1000)], id="Docker, v1"),
        pytest.param(
            "4:blkio,memory:/a", {"memory/a": V1 | {"limit_in_bytes": 2**63 - 4096}}, [], id="no limit, v1"
        ),
        pytest.param(None, {}, [], id="not Linux"),
    ],
)
def test_cgroups(tmp_path, listing, folders, expected):
    if listing:
        (tmp_path / "proc/self").mkdir(parents=True)
        (tmp_path / "proc/self/cgroup").write_text(listing + "\n")
    for folder, files in folders.items():
        group(tmp_path, folder, files)
    assert [found.read() for found in cgroup.groups(tmp_path)] == expected


def estimate_then_fit():
    children.warm_up()
    model, (x, y) = wide(), wide_data(1024)
    estimate = estimate_memory(model, batch_size=1024, memory_limit=children.reset_high_water() + 600 * MIB)
    model.fit(x, y, 1024, **QUIET)
    before = children.reset_high_water()
    model.fit(x, y, 1024, 2, **QUIET)
    return estimate, children.high_water() - before


@capped
def test_the_estimate_is_close_to_the_kernels_peak():
    estimate, peak = in_child(estimate_then_fit)
    assert estimate.peak == pytest.approx(peak, rel=0.15)
    assert estimate.activations_per_sample == pytest.approx(peak / 1024, rel=0.25)
    assert estimate.fits
    assert 0.6 * 600 * MIB < estimate.max_batch_size * peak / 1024 < 600 * MIB
    assert "Largest batch size" in str(estimate)


def estimate_for_a_larger_machine():
    room, model = room_for(64, long_rows_job), hungry()
    model.fit(np.ones((2, 256, 4), "float32"), np.ones(2), verbose=0)
    roomy = estimate_memory(model, batch_size=64)
    children.limit_data(room)
    return roomy, [estimate_memory(model, batch_size=2048, memory_limit=limit) for limit in ("64GB", "2GB", None)]


@capped
def test_an_estimate_answers_for_the_limit_that_it_was_given():
    roomy, (large, small, here) = in_child(estimate_for_a_larger_machine)
    assert (large.fits, small.fits, here.fits) == (True, False, False)
    assert 60 * 1024 * MIB < large.available < 64 * 1024 * MIB
    assert large.max_batch_size == pytest.approx(0.9 * large.available / roomy.activations_per_sample, rel=0.3)


@pytest.mark.only("jax")
def test_an_estimate_goes_on_where_compiling_runs_out_of_memory(monkeypatch):
    """As it does on a card, where the compiler tries its kernels at full size."""
    from keras_memguard.backends.jax.engine import JaxEngine

    def prepare(engine, batch, prepare=JaxEngine.prepare):
        if batch.rows > 256:
            raise RuntimeError(OUT_OF_MEMORY)
        prepare(engine, batch)

    monkeypatch.setattr(JaxEngine, "prepare", prepare)
    estimate = estimate_memory(wide(), batch_size=1024)
    assert estimate.fits is False
    assert 256 <= estimate.max_batch_size < 512
    assert estimate.activations_per_sample >= 64 * 1024


def test_an_estimate_leaves_no_trace():
    hidden = (layers.BatchNormalization, lambda: layers.Dropout(0.3, seed=1))
    (x, y), model = table(), mlp("adam", hidden=hidden)
    estimate = estimate_memory(model, x, y)
    assert has_nothing_of_ours(model)
    assert not model.optimizer.built
    history = model.fit(x, y, **QUIET).history
    plain = mlp("adam", hidden=hidden)
    assert_close(history, plain.fit(x, y, **QUIET).history, 0)
    assert_same_model(model, plain, 0)
    sizes = [sum(value.nbytes for value in values(group)) for group in (plain.weights, plain.trainable_weights)]
    assert [estimate.weights, estimate.gradients] == sizes
    assert estimate.optimizer_state == sum(value.nbytes for value in values(plain.optimizer.variables))
