"""Several devices, and several processes on 127.0.0.1."""

import contextlib
import functools
import os
import socket

import children
import couplings
import deep
import faults
import keras
import numpy as np
import pytest
import zoo
from children import BACKEND, Child, fresh_python, in_child
from keras import layers
from keras.optimizers import SGD, Adam, AdamW
from models import assert_close, mlp, table, values, wide, wide_data
from needs import room_for
from step.test_recovery import FITTING
from strategies.test_accumulation import tagger

from keras_memguard import MemoryLogger, is_out_of_memory, safe_evaluate, safe_fit, safe_predict

pytestmark = [pytest.mark.capped, pytest.mark.slow]
only = pytest.mark.only
QUIET = {"shuffle": False, "verbose": 0}


def two_devices():
    """The scope to make models in."""
    if BACKEND == "jax":
        import jax

        jax.config.update("jax_num_cpu_devices", 2)
        return keras.distribution.DataParallel().scope
    import tensorflow as tf

    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope


def oracle(*call):
    """Plain Keras on two devices. On a busy machine TensorFlow now and then crashes in freeing its iterator."""
    try:
        return in_child(*call)
    except ChildProcessError:
        return in_child(*call)


def dice(y_true, y_pred):
    return 2 * keras.ops.sum(y_true * y_pred) / (keras.ops.sum(y_true + y_pred) + 1)


def volumes(side, width=128, depth=0):
    """Dense layers stand in for large convolutions, whose scratch memory on a CPU would dwarf all else."""

    def make():
        inputs = keras.Input((side, side, side, 1))
        hidden = layers.Dense(width, "relu")(inputs)
        for _ in range(depth):
            hidden = layers.BatchNormalization()(layers.Dense(width, "tanh")(hidden))
        skip = layers.Dense(4, "tanh")(hidden)
        deep = layers.UpSampling3D()(layers.Conv3D(1, 2, 2)(skip))
        return keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Concatenate()([skip, deep])))

    x = np.random.default_rng(0).random((2, side, side, side, 1), keras.config.floatx())
    return zoo.compiled(make, SGD(0.02), "binary_crossentropy", metrics=[dice]), x, x.round()


def volumes_job():
    return volumes(24)


def deep_volumes():
    """In float32, so many BatchNorm layers on one channel blow up any change in the order of sums."""
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    return volumes(32, 16, depth=10)


def segment(job, fit, folder, mirrored=True, cap=lambda: room_for(4, volumes_job)):
    """The usual cap is half of one volume with a side of 48."""
    children.cap(cap())
    with two_devices()() if mirrored else contextlib.nullcontext():
        model, x, y = job()
    callbacks = [
        keras.callbacks.CSVLogger(folder / "log.csv"),
        keras.callbacks.ModelCheckpoint(folder / "model.keras"),
    ]
    try:
        history = fit(model, x, y, 1, 2, validation_data=(x, y), callbacks=callbacks, **QUIET)
    except Exception as error:
        return is_out_of_memory(error), getattr(error, "__notes__", [""])[-1]
    assert fit is not safe_fit or history.memguard.streamed
    return (
        model.get_weights(),
        history.history,
        (safe_predict if fit is safe_fit else keras.Model.predict)(model, x, 1),
    )


@only("tensorflow")
def test_volumes_one_at_a_time_under_mirrored_strategy(tmp_path):
    """Against one device: Keras itself would hand the second replica an empty batch, and fail."""
    (tmp_path / "plain").mkdir()
    too_large, plain = (
        Child(segment, functools.partial(volumes, 48), safe_fit, tmp_path),
        Child(segment, small := functools.partial(volumes, 8), keras.Model.fit, tmp_path / "plain", False),
    )
    assert_close(in_child(segment, small, safe_fit, tmp_path), plain.result())
    is_oom, note = too_large.result()
    assert is_oom and "Even a batch of 1 does not fit" in note
    assert "Nor would more GPUs" in note and "One sample is too large" in note


@only("tensorflow")
def test_a_volume_that_is_too_large_is_recomputed_under_mirrored_strategy(tmp_path):
    (tmp_path / "plain").mkdir()
    most, ample = (functools.partial(room_for, volumes, deep_volumes) for volumes in (0.95, 8))
    plain = Child(segment, deep_volumes, keras.Model.fit, tmp_path / "plain", False, most)
    expected = in_child(segment, deep_volumes, keras.Model.fit, tmp_path, False, ample)
    assert_close(in_child(segment, deep_volumes, safe_fit, tmp_path, True, most), expected)
    assert plain.result()[0] is True


def halve_on_two_devices(size):
    """With `size`, by hand. Otherwise under a cap."""
    room = room_for(352)  # Replicas that happen to take turns need only three quarters of their 512 rows at once.
    if BACKEND == "tensorflow" and not size:
        children.cap(room)
    scope, (x, y) = two_devices(), wide_data(1024 + 64)
    asked = 512 if BACKEND == "tensorflow" else 1024
    with scope():
        if BACKEND == "jax" and not size:
            children.cap(room)
        model = wide(Adam(2**-8 * ((size or asked) / asked) ** 0.5))
        if BACKEND == "tensorflow":  # On JAX, the device that has not failed would wait for the other.
            children.blind()
        history = model.fit(x, y, size, **QUIET) if size else safe_fit(model, x, y, asked, **QUIET)
    return values(model.weights), history.history, size or history.memguard.batch_size


@only("tensorflow", "jax")
def test_halving_on_two_devices_equals_the_run_made_by_hand():
    *results, size = in_child(halve_on_two_devices, None)
    assert size < 512 + (BACKEND == "jax")
    assert_close(results, oracle(halve_on_two_devices, size)[:2])


def accumulate_on_two_devices(safe):
    fit, evaluate, predict = keras.Model.fit, keras.Model.evaluate, keras.Model.predict
    if safe:
        fit, evaluate, predict = functools.partial(safe_fit, on_oom="accumulate"), safe_evaluate, safe_predict
    with two_devices()(), faults.above(30):
        keras.utils.set_random_seed(0)
        model, data = tagger(layers.Identity())
        history = fit(model, **data, batch_size=100, **QUIET).history
        scores = evaluate(model, **data, batch_size=100, verbose=0)
        return model.get_weights(), history["loss"], scores[0], predict(model, data["x"], 100, verbose=0)


@only("tensorflow", "jax")
def test_accumulating_evaluating_and_predicting_on_two_devices():
    assert_close(in_child(accumulate_on_two_devices, True), oracle(accumulate_on_two_devices, False))


def accumulate_under_a_cap(capped):
    room = room_for(FITTING)
    if BACKEND == "tensorflow" and capped:
        children.cap(room)
    with two_devices()():
        if BACKEND == "jax" and capped:
            children.cap(room)
        model, fit = (
            wide(noisy=False),
            functools.partial(safe_fit, on_oom="accumulate") if capped else keras.Model.fit,
        )
        history = fit(model, *wide_data(1024 + 64), 1024, 2, **QUIET)
    assert not capped or history.memguard.batch_size < 1024
    return model.get_weights(), history.history


@only("tensorflow", "jax")
def test_accumulating_on_two_devices_under_a_real_cap():
    assert_close(in_child(accumulate_under_a_cap, True), oracle(accumulate_under_a_cap, False))


def coupled_on_two_devices():
    def outcome(place, loss):
        try:
            history = safe_fit(place(loss), couplings.X, couplings.Y, couplings.ROWS, min_batch_size=24, **QUIET)
        except RuntimeError as error:
            return "refused" if "depends on the order" in error.__notes__[-1] else error.__notes__
        return " ".join(event.kind for event in history.memguard.events)

    with two_devices()(), faults.above(24):
        places, losses = (
            (couplings.compiled, couplings.in_compute_loss),
            (couplings.mean, couplings.dice, couplings.survival),
        )
        model = couplings.compiled(couplings.dice, metrics=[couplings.dice])
        scores = [
            call(model, couplings.X, couplings.Y, 48, verbose=0) for call in (safe_evaluate, keras.Model.evaluate)
        ]
        return [outcome(place, loss) for place in places for loss in losses], scores


@only("tensorflow", "jax")
def test_coupled_losses_on_two_devices():
    outcomes, scores = in_child(coupled_on_two_devices)
    assert outcomes == ["halve", "halve inexact", "refused"] * 2
    assert_close(*scores)


def in_pieces_on_two_devices(guarded):
    with two_devices()(), faults.unless_in_pieces(12):
        models = couplings.in_compute_loss(couplings.survival), couplings.compiled(couplings.survival, noisy=True)
        fit = functools.partial(safe_fit, on_oom="accumulate") if guarded else keras.Model.fit
        losses = [fit(model, couplings.X, couplings.Y, 48, 2, **QUIET).history["loss"] for model in models]
    assert np.isfinite(losses).all() and models[1].get_weights()[4].any()  # BatchNorm's mean has moved.
    return losses[0], models[0].get_weights()


@only("tensorflow", "jax")
def test_calls_in_pieces_on_two_devices():
    assert_close(in_child(in_pieces_on_two_devices, True), oracle(in_pieces_on_two_devices, False))


def piece_sizes():
    import tensorflow as tf

    (x, y), seen = table(33), []
    with two_devices()():
        model = mlp()
        with faults.failing(lambda mode, batch: batch.rows > 8 or seen.append(batch.rows)):
            safe_fit(model, tf.data.Dataset.from_tensor_slices((x, y)).batch(24), **QUIET)
    return seen


@only("tensorflow")
def test_no_replica_gets_an_empty_piece():
    assert in_child(piece_sizes) == [6, 6, 6, 6, 6, 3]


def one_row_left_over():
    """Against one device. Keras would give that row half its gradient, and the other replica nothing."""
    x, y = table(17)
    expected = mlp(AdamW(0.01 * 0.5**0.5, weight_decay=0.5 * 0.5**0.5), metrics=["mae"])
    return expected.fit(x, y, 4, 2, **QUIET).history, expected.get_weights()


def one_row_left_over_on_two_devices():
    with two_devices()(), faults.above(4):
        model = mlp(AdamW(0.01, weight_decay=0.5), metrics=["mae"])
        return safe_fit(model, *table(17), 8, 2, **QUIET).history, model.get_weights()


@only("tensorflow", "jax")
def test_halving_with_decay_and_one_row_left_over():
    assert_close(in_child(one_row_left_over_on_two_devices), one_row_left_over())


@only("jax")
def test_model_parallel_is_refused():
    mesh = keras.distribution.DeviceMesh((1, 1), ["batch", "model"], keras.distribution.list_devices())
    sharded = keras.distribution.ModelParallel(layout_map=keras.distribution.LayoutMap(mesh))
    with sharded.scope(), pytest.raises(ValueError, match="ModelParallel"):
        safe_fit(mlp(), *table())


def process(rank, port, fitting, folder, late=False, **options):
    """Only the second is capped: from the start, or after an epoch."""
    megabytes = room_for(fitting)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    keras.utils.set_random_seed(0)
    keras.distribution.initialize(f"127.0.0.1:{port}", 2, rank)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    children.return_freed_memory()
    safe_fit(wide(), *wide_data(8), 4, verbose=0)
    model, (x, y) = wide(SGD(0.04), noisy=False), wide_data(2048 + 65)
    callbacks = [MemoryLogger(f"{folder}/memory.jsonl")]
    if rank and late:
        callbacks.append(keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: children.limit_data(megabytes)))
    elif rank:
        children.limit_data(megabytes)
    history = safe_fit(model, x, y, 2048, 1 + late, callbacks=callbacks, **QUIET, **options)
    return model.get_weights(), history.memguard.batch_size, safe_predict(model, x[:5]), history.history["loss"]


def coupled_process(rank, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    keras.distribution.initialize(f"127.0.0.1:{port}", 2, rank)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    # No process may retry alone, so the second is made to foresee a shortage.
    faults.only_fitting(12 if rank else 10**9).start()
    found = []
    for place in (couplings.compiled, couplings.in_compute_loss):
        history = safe_fit(place(couplings.dice), couplings.X, couplings.Y, 48, **QUIET)
        found.append([event.kind for event in history.memguard.events])
    with pytest.raises(MemoryError, match="depends on the order"):
        safe_fit(couplings.in_compute_loss(couplings.survival), couplings.X, couplings.Y, 48, **QUIET)
    return found


@only("jax", "torch")
def test_two_processes_test_a_loss_together():
    port = free_port()
    pair = [Child(coupled_process, rank, port) for rank in range(2)]
    assert [child.result() for child in pair] == [[["halve", "inexact"]] * 2] * 2


def recomputing_process(rank, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    keras.distribution.initialize(f"127.0.0.1:{port}", 2, rank)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    safe_fit(plain := deep.sequential(), deep.X, deep.Y, 10, **QUIET)
    with faults.only_recomputed() if rank else contextlib.nullcontext():
        history = safe_fit(model := deep.sequential(), deep.X, deep.Y, 10, on_oom="recompute", **QUIET)
    assert_close(model.get_weights(), plain.get_weights())
    return history.memguard.recomputed


@only("jax", "torch")
def test_two_processes_recompute_if_one_has_to():
    port = free_port()
    first, second = (child.result() for child in [Child(recomputing_process, rank, port) for rank in range(2)])
    assert first == second > 0


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@only("jax", "torch")
@pytest.mark.parametrize("on_oom", [pytest.param("halve", marks=pytest.mark.core), "accumulate"])
def test_two_processes_agree_on_a_size(on_oom, tmp_path):
    port = free_port()
    pair = [Child(process, rank, port, FITTING, tmp_path, on_oom=on_oom) for rank in range(2)]
    first, second = (child.result() for child in pair)
    assert_close(first, second, 0)
    size = first[1]
    assert size < 2048
    assert sorted(path.name for path in tmp_path.iterdir()) == ["memory.1.jsonl", "memory.jsonl"]
    x, y = wide_data(2048 + 65)
    step = size if on_oom == "halve" else 2048
    model = wide(SGD(0.04 * step / 2048), noisy=False)
    model.fit(x[:2048], y[:2048], step, **QUIET)
    # JAX deals out 64 of the last 65 rows, then computes the odd one everywhere. torch deals 33 and 32.
    halves = np.where(np.arange(65) % 2, 65 / 64, 65 / 66)
    model.fit(
        x[2048:],
        y[2048:],
        **QUIET,
        **({"batch_size": 64} if BACKEND == "jax" else {"batch_size": 65, "sample_weight": halves}),
    )
    assert_close(first[0], model.get_weights())
    assert_close(first[2], model.predict(x[:5], verbose=0))


@only("jax", "torch")
@pytest.mark.parametrize("options", [{"min_batch_size": 2048}, {"late": True}], ids=["foreseen", "in a collective"])
def test_when_one_process_cannot_go_on_both_end(options, tmp_path):
    """As whole programs, as JAX also waits for the others when it exits."""
    port, folder = free_port(), repr(str(tmp_path))
    calls = [f"process({rank}, {port}, {FITTING // 3}, {folder}, **{options})" for rank in range(2)]
    pair = [fresh_python(f"from backends.test_distribution import process; {call}") for call in calls]
    first, second = (children.ending(program, timeout=90) for program in pair)  # JAX would wait for 300 s.
    assert [program.returncode for program in pair] == [1, 1]
    assert "keras_memguard: Another process cannot go on" in first.err
    assert "keras_memguard: A batch of 2048 does not fit" in second.err
