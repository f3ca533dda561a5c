"""The host waits for the device, and copies to and from it, no more often than in plain Keras."""

import contextlib
import threading
import time
from collections import Counter
from unittest import mock

import children
import faults
import keras
import numpy as np
import pytest
from children import BACKEND, in_child
from models import NOISY, assert_same_model, mlp, table, wide, wide_data

from keras_memguard import backends, safe_fit
from keras_memguard.state import undo
from keras_memguard.state.snapshot import Snapshot

only = pytest.mark.only
QUIET = {"shuffle": False, "verbose": 0}


class Loader(keras.utils.PyDataset):
    def __init__(self, data, size):
        super().__init__()
        self.data, self.size = data, size

    def __len__(self):
        return len(self.data[0]) // self.size

    def __getitem__(self, i):
        return tuple(array[i * self.size : (i + 1) * self.size] for array in self.data)


def spying(owner, name, note):
    """`note` gets the arguments of each call on this thread. Keras's callbacks have another."""
    function, thread = getattr(owner, name), threading.current_thread()

    def spy(*args, **kwargs):
        result = function(*args, **kwargs)
        if threading.current_thread() is thread:
            note(args, result)
        return result

    return mock.patch.object(owner, name, spy)


@contextlib.contextmanager
def counting_on_jax(counts):
    import jax

    latest = []

    def look(args, _):
        arrays = [x for x in jax.tree.leaves(args) if isinstance(x, jax.Array)]
        is_behind = not any(x is y for x in arrays for y in latest)
        counts["looks behind" if is_behind else "waits"] += bool(arrays)

    def read(args, _):
        counts["to the host"] += sum(isinstance(x, jax.Array) for x in jax.tree.leaves(args[:1]))

    def send(args, _):
        counts["to the device"] += sum(not isinstance(x, jax.Array) for x in jax.tree.leaves(args))

    def dispatch(args, result):
        send(args[1:], result)
        latest[:] = jax.tree.leaves(result)

    array = type(jax.numpy.ones(1))
    with contextlib.ExitStack() as stack:
        # Keras and the guard both take the CPU for a card.
        stack.enter_context(mock.patch.object(jax, "default_backend", lambda: "gpu"))
        for module in ("devices", "tensors"):
            stack.enter_context(mock.patch(f"keras_memguard.backends.jax.{module}.is_host", lambda _: False))
        stack.enter_context(spying(jax, "block_until_ready", look))
        stack.enter_context(spying(jax.stages.Compiled, "__call__", dispatch))
        for owner, names in ((np, "array asarray stack"), (array, "__float__ __int__ __bool__")):
            for name in names.split():
                stack.enter_context(spying(owner, name, read))
        stack.enter_context(spying(jax, "device_put", lambda args, result: send(args[:1], result)))
        yield


@contextlib.contextmanager
def counting_on_torch(counts):
    import torch

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name = getattr(function, "__name__", "")
            counts["to the host"] += name in ("item", "numpy", "cpu", "tolist", "__float__", "__int__", "__bool__")
            counts["to the device"] += name in ("as_tensor", "tensor") and not torch.is_tensor(args[0])
            return function(*args, **(kwargs or {}))

    with Counting(), spying(torch, "from_numpy", lambda *_: counts.update(["to the device"])):
        yield


def per_step(fit, size, loaded):
    """For each 8 rows, by how much the counts grow from a run to one that is twice as long."""
    model, runs = mlp("adam", hidden=NOISY), []
    for rows in (320, 320, 640):
        data = table(rows)
        arguments = (Loader(data, size),) if loaded else (*data, size)
        runs.append(Counter())
        with (counting_on_jax if BACKEND == "jax" else counting_on_torch)(runs[-1]):
            fit(model, *arguments, **QUIET)
    return Counter({key: (runs[2][key] - runs[1][key]) / 40 for key in runs[2]})


@only("jax", "torch")
@pytest.mark.parametrize("loaded", [False, True], ids=["arrays", "PyDataset"])
@pytest.mark.parametrize(("size", "on_oom"), [(8, "halve"), (32, "halve"), (32, "accumulate")])
def test_waits_and_transfers_for_each_step(size, on_oom, loaded):
    plain = per_step(keras.Model.fit, 8, loaded)
    with faults.only_fitting(8):
        ours = per_step(lambda *args, **kwargs: safe_fit(*args, on_oom=on_oom, **kwargs), size, loaded)
    assert plain["to the device"] >= 2  # The counting works.
    assert ours.pop("looks behind", 0) <= 8 / size
    assert ours <= plain


def crowded_out(step):
    """From some step on, a real allocation fails while the next step has already been started."""
    import jax

    from keras_memguard.step.dispatch import Dispatch

    children.warm_up()
    type(backends.active().devices()).has_accelerator = lambda _: True
    children.blind()
    forgotten, data = [], wide_data(4096 * 8)

    class Crowding(Loader):
        def __getitem__(self, i):
            if i == step:
                jax.block_until_ready(jax.live_arrays())
                time.sleep(0.5)  # JAX gives back the last step's memory late.
                children.limit_data(250)  # Less than one tensor of the step.
            return super().__getitem__(i)

    model = wide()
    with spying(Dispatch, "forget", lambda *_: forgotten.append(None)):
        history = safe_fit(model, Crowding(data, 4096), **QUIET)
    children.limit_data(2**14)
    events = [event for event in history.memguard.events if event.kind == "halve"]
    assert forgotten and events[0].step == step and not any(event.lost for event in events), (forgotten, events)
    by_hand, size, sizes = wide(), 4096, {event.step: event.new_batch_size for event in events}
    for i, batch in zip(range(8), Loader(data, 4096), strict=False):
        size = sizes.get(i, size)
        by_hand.optimizer.learning_rate = 2**-8 * (size / 4096) ** 0.5
        by_hand.fit(*batch, size, **QUIET)
    assert_same_model(model, by_hand)
    assert int(model.optimizer.iterations) == 8


@only("jax")
@pytest.mark.capped
def test_a_real_failure_that_is_learnt_late_is_undone():
    in_child(crowded_out, 4)


@only("jax")
@pytest.mark.parametrize("large", [False, True], ids=["small", "donated"])
def test_late_failures_take_back_both_steps_and_their_counts(large, monkeypatch):
    monkeypatch.setattr(undo, "_STEP_SHARE", np.inf)  # Every step has an undo point.
    monkeypatch.setattr(backends.active().devices, "has_accelerator", lambda _: True)
    data, (model, by_hand) = wide_data(32 * 8), (wide(ballast_units=2**15 * large) for _ in range(2))
    with faults.late(1, 3):
        report = safe_fit(model, Loader(data, 32), **QUIET).memguard
    assert [(event.step, event.new_batch_size) for event in report.events[:2]] == [(2, 16), (4, 8)]
    for start, stop, size in ((0, 2, 32), (2, 4, 16), (4, 8, 8)):
        by_hand.optimizer.learning_rate = 2**-8 * (size / 32) ** 0.5
        by_hand.fit(*(array[start * 32 : stop * 32] for array in data), size, **QUIET)
    assert_same_model(model, by_hand, 1e-4)
    assert int(model.optimizer.iterations) == 8


@only("jax")
@pytest.mark.parametrize("large", [False, True], ids=["undo points", "snapshot"])
def test_a_stop_from_another_thread_leaves_no_failed_step_in_the_model(large, monkeypatch):
    monkeypatch.setattr(undo, "_STEP_SHARE", 0)
    monkeypatch.setattr(Snapshot, "is_due", lambda _: False)
    data, (model, plain) = wide_data(64), (wide(ballast_units=2**15 * large) for _ in range(2))

    class Stopping(Loader):
        def __getitem__(self, i):
            model.stop_training = i == 4  # Step 3 is running, and step 4 is about to be started.
            return super().__getitem__(i)

    with faults.late(3):
        events = safe_fit(model, Stopping(data, 8), **QUIET).memguard.events
    assert [(event.kind, event.lost) for event in events] == [("lost", 4)] * large
    if not large:
        plain.fit(*(array[:32] for array in data), 8, **QUIET)
    assert_same_model(model, plain)


@only("jax")
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_no_step_is_started_that_keras_will_not_ask_for():
    def growing():
        import tensorflow as tf

        lengths, (x, y) = iter([3, 3, 3] + [9] * 9), table(8)
        signature = tuple(tf.TensorSpec(array.shape) for array in (x, y))
        return tf.data.Dataset.from_generator(lambda: [(x, y)] * next(lengths), output_signature=signature)

    model, plain = mlp(), mlp()
    safe_fit(model, growing(), steps_per_epoch=6, epochs=6, **QUIET)
    plain.fit(growing(), steps_per_epoch=6, epochs=6, **QUIET)
    assert int(model.optimizer.iterations) == int(plain.optimizer.iterations)
    assert_same_model(model, plain)


def with_nothing_left():
    children.warm_up()

    def take_all(epoch, logs):
        if epoch:
            time.sleep(0.5)  # JAX gives back the last step's memory late.
            children.limit_data(16)

    model, taking = wide(), keras.callbacks.LambdaCallback(on_epoch_begin=take_all)
    with pytest.raises(Exception, match="too little memory is left to compile"):
        safe_fit(model, *wide_data(1024), 1024, 2, callbacks=[taking], **QUIET)
    children.limit_data(2**14)
    return int(model.optimizer.iterations)


@only("jax")
@pytest.mark.capped
def test_a_failure_that_leaves_no_room_to_compile_does_not_abort_the_process():
    assert in_child(with_nothing_left) == 1
