"""Foreseeing a failure: sizing, host limits and `estimate_memory`."""

import children
import keras
import numpy as np
import pytest
import zoo
from children import BACKEND, MIB, Child, finish, fresh_python, in_child
from faults import has_nothing_of_ours
from keras import layers
from models import assert_close, assert_same_model, mlp, table, values, wide, wide_data

from keras_memguard import estimate_memory, is_out_of_memory, safe_evaluate, safe_fit, safe_predict, sizing
from keras_memguard.memory import cgroup

capped = pytest.mark.capped
QUIET = {"shuffle": False, "verbose": 0}


def hungry():
    stack = [layers.Dense(1024, "relu"), layers.Dense(4, "tanh"), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    return zoo.compiled(lambda: keras.Sequential([keras.Input((256, 4)), *stack]), "adam", "mse")


def from_512(fit, size=512):
    children.cap({"tensorflow": 100, "jax": 185, "torch": 160}[BACKEND])
    failures, model = children.count_failures(), hungry()
    try:
        history = fit(model, np.ones((512, 256, 4), "float32"), np.ones(512), size, **QUIET)
        values(model.weights)
    except Exception as error:
        return "failed" if is_out_of_memory(error) else repr(error)
    return history.memguard.batch_size, len(failures)


@capped
def test_goes_straight_to_the_largest_size_that_fits():
    size, failures = in_child(from_512, safe_fit)
    assert failures <= 1
    assert size <= 64
    assert in_child(from_512, keras.Model.fit, size * 2) == "failed"  # So halving in a loop would end no higher.


def test_a_job_far_from_the_limit_is_not_measured(monkeypatch):
    monkeypatch.delattr(sizing.Meter, "measure")
    model, (x, y) = wide(), wide_data(64)
    assert safe_fit(model, x, y, 32, validation_split=0.5, **QUIET).memguard.events == []
    assert safe_predict(model, x, verbose=0).shape == (64, 1)


DEFAULTS = """
import sys, children, keras, numpy as np, zoo
from keras import layers
from keras_memguard import *
convolutions = lambda: [layers.Conv2D(32, 3, activation="relu"), layers.Conv2D(4, 3)]
stack = lambda: [keras.Input((64, 64, 3)), *convolutions(), layers.GlobalMaxPooling2D(), layers.Dense(1)]
make = lambda: zoo.compiled(lambda: keras.Sequential(stack()), "adam", "mse")
x, y = np.ones((512, 64, 64, 3), "float32"), np.ones(512)
make().fit(x[:2], y[:2], verbose=0)
children.limit_data(300)
if sys.argv[1] == "plain":
    make().fit(x, y, 512, verbose=0).model.get_weights()
else:
    model = make()
    print(safe_fit(model, x, y, 512, verbose=0).memguard.batch_size)
    loss, predictions = safe_evaluate(model, x, y, 512, verbose=0), safe_predict(model, x, 512, verbose=0)
    assert abs(loss - np.mean((predictions - 1) ** 2)) < 1e-4
"""


@capped
def test_the_frameworks_own_cpu_settings_under_an_rlimit():
    """oneDNN, which is on by default on most CPUs, dies with no exception when it gets no memory."""
    plain, safe = (fresh_python(DEFAULTS, how, TF_ENABLE_ONEDNN_OPTS="1") for how in ("plain", "safe"))
    assert int(finish(safe)) < 512
    error = children.ending(plain).err
    assert plain.returncode < 0 or "allocat" in error or "YNNPACK" in error


def within_limit(extra):
    children.warm_up()
    model, (x, y) = wide(noisy=False), wide_data(2048)
    limit = children.reset_high_water() + extra * MIB
    peaks, sizing.peak_of = (
        [],
        lambda run, measure=sizing.peak_of: (measure(run), peaks.append(children.high_water()))[0],
    )
    try:
        report = safe_fit(model, x, y, 2048, memory_limit=limit, **QUIET).memguard
    except MemoryError as error:
        return error.__notes__[-1]
    safe_evaluate(model, x, y, 2048, verbose=0, memory_limit=limit)
    return report.batch_size, max([children.high_water(), *peaks]) - limit


@capped
def test_memory_limit_bounds_resident_memory():
    impossible = Child(within_limit, -200)
    size, beyond = in_child(within_limit, 180)
    assert 128 <= size < 2048
    assert beyond < 0
    assert "of memory_limit" in impossible.result()


def recurrent_within_limit():
    stack = [keras.Input((300, 4)), layers.LSTM(64), layers.Dense(1)]
    model, x = zoo.compiled(lambda: keras.Sequential(stack), "sgd", "mse"), np.ones((512, 300, 4), "float32")
    model.fit(x[:2], x[:2, 0, 0], verbose=0)
    limit = children.reset_high_water() + 220 * MIB
    report = safe_fit(model, x, x[:, 0, 0], 512, memory_limit=limit, **QUIET).memguard
    assert report.batch_size < 512
    assert report.memory[0]["host_peak_mb"] * MIB < limit


@capped
@pytest.mark.only("tensorflow")
def test_tensors_too_small_for_onednns_allocator_count_too():
    finish(fresh_python("import test_sizing as t; t.recurrent_within_limit()", TF_ENABLE_ONEDNN_OPTS="1"))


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
