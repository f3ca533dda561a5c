"""Only the devices that the model is on count, in every thread. Stand-ins take the place of cards."""

import builtins
import importlib
import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import children
import faults
import keras
import numpy as np
import psutil
import pytest
from children import MIB, in_child
from models import assert_same_model, mlp, table, wide, wide_data
from needs import need

import keras_memguard
from backends.test_distribution import two_devices
from keras_memguard import ArraySequence, MemoryLogger, backends, estimate_memory, release_memory, safe_fit

only, capped = pytest.mark.only, pytest.mark.capped
QUIET = {"shuffle": False, "verbose": 0}


def beside_a_busy_device(library):
    import tensorflow as tf

    children.use_small_device(library, "200,128")
    with tf.device("/SMALL:0"):
        busy = [tf.identity(np.ones(8 * MIB, "uint8")) for _ in range(20)]
    with tf.device("/SMALL:1"):
        model = mlp(jit_compile=False)
        assert (busy[0].device[-7:], model.weights[0].value.device[-7:]) == ("SMALL:0", "SMALL:1")
        report = safe_fit(model, *table(256), 128, memory_limit="100MiB", **QUIET).memguard
    # Outside the scope, the weights tell.
    return report, safe_fit(model, *table(256), 128, **QUIET).memguard, estimate_memory(model).available


@capped
@only("tensorflow")
def test_a_busy_device_that_the_model_is_not_on_does_not_count(small_device):
    limited, outside, available = in_child(beside_a_busy_device, small_device)
    assert (limited.batch_size, limited.events) == (128, [])
    assert list(limited.memory[0]["devices"]) == list(outside.memory[0]["devices"]) == ["SMALL:1"]
    assert outside.memory[0]["gpu_limit_mb"] == pytest.approx(128, abs=1)
    assert available / MIB == pytest.approx(128, abs=1)


def limit_of_a_device(library):
    children.use_small_device(library, 96)
    return safe_fit(mlp(jit_compile=False), *table(), **QUIET).memguard.memory[0]["gpu_limit_mb"]


@capped
@only("tensorflow")
def test_the_limit_is_the_allocators_own(small_device):
    assert in_child(limit_of_a_device, small_device) == pytest.approx(96, abs=1)


def kept_on_the_cpu(library):
    children.use_small_device(library, 8)
    with keras.device("/CPU:0"):
        return safe_fit(mlp(), *table(), **QUIET).memguard.memory[0]


@capped
@only("tensorflow")
def test_a_model_that_is_kept_on_the_cpu_has_the_hosts_budget(small_device):
    assert "gpu_limit_mb" not in in_child(kept_on_the_cpu, small_device)


def undo_copies():
    with two_devices()():
        model = mlp("adam")
    model.fit(*table(), verbose=0)
    variables = backends.active().engine(model, "train", model.train_function).variables
    slots = variables.state().small
    return [slot.device for slot in slots], [copy.backing_device for copy in variables.holder(slots)()]


@only("tensorflow")
def test_undo_copies_stay_on_their_replica():
    owners, places = in_child(undo_copies)
    assert len(set(owners)) == 2
    assert places == owners


def mirrored_near_the_limit():
    children.cap(need(1024) * 2 // 3)
    with two_devices()():
        model = wide()
    failures = children.count_failures()
    return safe_fit(model, *wide_data(1024), 1024, **QUIET).memguard.batch_size, len(failures)


@capped
@pytest.mark.slow
@only("tensorflow")
def test_replicas_are_not_left_to_fail_in_a_collective():
    size, failures = in_child(mirrored_near_the_limit)
    assert size < 1024 and not failures


def in_a_second_scope():
    two_devices()
    model, plain, seen, read = mlp(), mlp(), {}, ArraySequence.read

    def place(tensor):
        return str(tensor.device).lower()[-5:]

    def noting(*args):
        seen[threading.current_thread().name.split("_")[0]] = place(keras.ops.ones(2) + 1)
        return read(*args)

    x, y = table(2**17)  # Enough to be read in several blocks.
    for name in ("cpu:0", "cpu:1"):
        with keras.device(name), mock.patch.object(ArraySequence, "read", noting):
            safe_fit(model, x, y, 2**15, **QUIET)
            plain.fit(x, y, 2**15, **QUIET)
    assert_same_model(model, plain)
    return seen, place(model.weights[0].value), place(plain.weights[0].value)


@only("tensorflow", "jax")
def test_the_scope_holds_in_a_later_call_and_in_the_thread_that_reads():
    seen, ours, keras_own = in_child(in_a_second_scope)
    assert seen == {"MainThread": "cpu:1", "keras": "cpu:1"}
    assert ours == keras_own


@only("torch")
def test_another_thread_reads_the_users_card(monkeypatch):
    import torch

    def stats(device):
        return {"allocated_bytes": {"all": {"current": 100 + device.index}}}

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", stats)
    with keras.device("gpu:1"):
        devices = backends.active().devices(None)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(devices.in_use).result() == [("GPU:1", 101, 0)]


@pytest.fixture
def mps(monkeypatch):
    """The guard takes the CPU for Apple's GPU. Returns that one's generator."""
    import torch

    from keras_memguard.backends.torch import variables

    generator = torch.Generator()
    for module in (sys.modules[type(backends.active().devices()).__module__], variables):
        monkeypatch.setattr(module, "current_device", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 100 * MIB)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1000 * MIB)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    return generator


@only("torch")
def test_mps_has_a_budget(mps):
    assert safe_fit(mlp(), *table(), **QUIET).memguard.memory[0]["gpu_limit_mb"] == 1000
    assert estimate_memory(mlp()).available / MIB == pytest.approx(900, abs=1)


@only("torch")
def test_a_failed_step_leaves_the_generator_of_mps_as_it_was(mps):
    import torch

    class Noise(keras.Layer):
        def call(self, x, training=False):
            return x + torch.rand(x.shape, generator=torch.mps._get_default_mps_generator()) * training

        def compute_output_shape(self, shape):
            return shape

    model, by_hand = mlp(hidden=[Noise]), mlp(hidden=[Noise])
    for each in (model, by_hand):
        mps.manual_seed(0)
        each.fit(*table(8), **QUIET)
    mps.manual_seed(0)
    with faults.above(8):
        safe_fit(model, *table(32), 16, lr_scaling="none", **QUIET)
    mps.manual_seed(0)
    by_hand.fit(*table(32), 8, **QUIET)
    assert_same_model(model, by_hand)


def as_on(system, folder):
    """The package sees another system. The frameworks and psutil, which have builds for it, still see this one."""
    home = str(Path(keras_memguard.__file__).parent)

    def is_ours():
        frame = sys._getframe(2)
        while "pathlib" in frame.f_code.co_filename:
            frame = frame.f_back
        return frame.f_code.co_filename.startswith(home)

    def without_proc(function):
        def call(path, *args, **kwargs):
            if str(path).startswith(("/proc", "/sys")) and is_ours():
                raise FileNotFoundError(path)
            return function(path, *args, **kwargs)

        return call

    builtins.open = io.open = without_proc(io.open)
    Path.exists = lambda path, exists=Path.exists: not str(path).startswith(("/proc", "/sys")) and exists(path)
    del psutil.RLIMIT_DATA, psutil.RLIMIT_AS, psutil.Process.rlimit
    info = psutil.Process.memory_info
    psutil.Process.memory_info = lambda self: mock.Mock(["rss"], rss=info(self).rss)
    by_hand, x, y = mlp(), *table(64)
    by_hand.fit(x, y, 8, **QUIET)
    importlib.import_module("pynvml")
    for name in [name for name in sys.modules if name.startswith("keras_memguard")]:
        del sys.modules[name]
    sys.modules["resource"], sys.platform = None, system
    from keras_memguard import estimate_memory, safe_fit
    from keras_memguard.planning import foresight

    model, foresee = mlp(), foresight.Foresight.foresee
    assert estimate_memory(model).fits
    foresight.Foresight.foresee = lambda self, batch, sizes, *args: foresee(self, batch, [min(sizes[0], 8)], *args)
    history = safe_fit(model, x, y, 16, lr_scaling="none", callbacks=[MemoryLogger(folder / "log")], **QUIET)
    assert_same_model(model, by_hand)
    assert release_memory().host >= 0
    return history.history


@pytest.mark.once
@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_with_no_resource_proc_or_cgroup(system, tmp_path):
    history = in_child(as_on, system, tmp_path)
    assert 0 < history["host_mem_mb"][0] <= history["host_peak_mb"][0]
