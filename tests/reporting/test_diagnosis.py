"""When nothing helps, and when the memory is held by something else."""

import os
import sys
from unittest import mock

import children
import faults
import keras
import numpy as np
import pytest
import zoo
from children import BACKEND, MIB, Child, in_child
from keras import layers
from memory.test_nvml import use_cards
from models import assert_close, mlp, table, wide, wide_data
from needs import need

from keras_memguard import is_out_of_memory, release_memory, safe_fit

pytestmark = pytest.mark.capped
QUIET = {"shuffle": False, "verbose": 0}


def note_of(call):
    with pytest.raises(Exception, match="keras_memguard: ") as caught:
        call()
    return caught.value.__notes__[-1], is_out_of_memory(caught.value)


def huge_layer():
    children.cap(150 if BACKEND == "tensorflow" else 330)
    stack = [
        keras.Input((64, 64, 1)),
        layers.Flatten(),
        layers.Dense(2048 if BACKEND == "tensorflow" else 4096, name="huge"),
    ]
    model = zoo.compiled(lambda: keras.Sequential([*stack, layers.Dense(1)]), "adam", "mse")
    model.predict(np.ones((1, 64, 64, 1)), verbose=0)  # JAX is still making the weights.
    held = children.ballast(64) if BACKEND == "tensorflow" else children.limit_data(100)
    failures, x, y = children.count_failures(), np.ones((64, 64, 64, 1), "float32"), np.ones(64)
    note = note_of(lambda: safe_fit(model, x, y, 64, **QUIET))
    del held
    assert not model.optimizer.built and len(model.optimizer.variables) == 2
    return note, len(failures)


def test_a_layer_too_large_for_its_optimizer_state():
    (note, is_oom), failures = in_child(huge_layer)
    assert is_oom and failures <= 2
    assert "smaller batch cannot help" in note
    assert "Adam keeps two copies of every weight as optimizer state" in note
    assert "The largest layer is 'huge'" in note and "after a Flatten" in note
    assert "One sample is too large" not in note


@pytest.mark.once
def test_a_diagnosis_that_finds_no_memory_for_itself_keeps_the_error():
    with (
        faults.above(0),
        mock.patch("keras_memguard.reporting.holders.gc", **{"get_objects.side_effect": MemoryError}),
    ):
        with pytest.raises(RuntimeError, match="OOM when allocating") as caught:
            safe_fit(mlp(), *table(), **QUIET)
        assert "Even a batch of 1 does not fit" in caught.value.__notes__[-1]


def shared_card(library):
    use_cards(library, f"A100,GPU-a,1,16000,15500,{os.getppid()}:15000,{os.getpid()}:400")
    with faults.above(0, error=lambda: RuntimeError("CUDNN_STATUS_INTERNAL_ERROR")):
        return note_of(lambda: safe_fit(mlp(), *table(), **QUIET))[0], os.getppid()


@pytest.mark.once
def test_another_process_holds_the_card(fake_nvml):
    note, pid = in_child(shared_card, fake_nvml)
    assert f"(pid {pid}), holds 14.6 GiB of the 15.6 GiB on GPU 0" in note
    assert note.count("pid") == 1


def histograms(folder):
    children.cap(100)
    model = zoo.compiled(
        lambda: keras.Sequential([keras.Input((4,)), layers.Dense(2**17), layers.Dense(1)]), "sgd", "mse"
    )
    failures, board = children.count_failures(), keras.callbacks.TensorBoard(folder, histogram_freq=1)
    return note_of(lambda: safe_fit(model, *table(4), 2, callbacks=[board], **QUIET)), len(failures)


@pytest.mark.only("tensorflow")
def test_a_callback_that_runs_out_of_memory_is_named(tmp_path):
    (note, is_oom), failures = in_child(histograms, tmp_path)
    assert is_oom and failures == 0
    assert "in the callback TensorBoard.on_epoch_end" in note and "histogram_freq=0" in note


def held_by_a_dataset():
    import tensorflow as tf

    children.cap(56 + need(64))
    dataset = tf.data.Dataset.from_tensor_slices(tf.ones((56, 2**18)))
    note = note_of(lambda: safe_fit(wide(), *wide_data(256), 256, on_oom="raise", **QUIET))[0]
    del dataset
    return note


@pytest.mark.only("tensorflow")
def test_memory_held_by_from_tensor_slices_is_named():
    assert "`from_tensor_slices` hold 56.0 MiB" in in_child(held_by_a_dataset)


def eager_job():
    return wide(noisy=False, run_eagerly=True), *wide_data(256)


def notebook(cure):
    """A cell fails, and the notebook keeps its traceback."""
    size, too_many = 448, 896
    children.cap(need(size * 3 // 2, eager_job))
    model = eager_job()[0]
    x, y = wide_data(too_many)

    def cell(rows):
        try:
            return bool(model.fit(x[:rows], y[:rows], rows, **QUIET))
        except Exception as error:
            assert is_out_of_memory(error)
            sys.last_value = error
            return False

    assert cell(size) and not cell(too_many)
    if cure == "safe_fit":
        return safe_fit(model, x[:size], y[:size], size, **QUIET).memguard.events == []
    if cure == "release_memory":
        assert max(release_memory()) > 20 * MIB
    return cell(size)


@pytest.mark.only("tensorflow", "torch")
def test_a_traceback_that_holds_the_memory():
    runs = [Child(notebook, cure) for cure in (None, "safe_fit", "release_memory")]
    assert [run.result() for run in runs] == [False, True, True]


def folds():
    children.return_freed_memory()
    (x, y), keeper, used = table(8), mlp(), []
    before = keeper.predict(x, verbose=0)
    for _ in range(10):
        model = zoo.compiled(lambda: keras.Sequential([layers.Dense(2**19), layers.Dense(1)]), "adam", "mse")
        safe_fit(model, x, y, **QUIET)
        del model
        release_memory()
        used.append(children.reset_high_water())
    assert_close(keeper.predict(x, verbose=0), before, 0)
    return used


@pytest.mark.slow
def test_memory_is_flat_over_ten_folds():
    used = in_child(folds)
    assert used[-1] - used[1] < 36 * MIB  # What one model and its optimizer take.
