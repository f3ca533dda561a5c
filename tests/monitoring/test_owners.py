"""Real leaks are traced to what grows and who holds it, and loops of fits do not leak."""

import ctypes

import children
import keras
import loops
import numpy as np
import pytest
import zoo
from children import MIB, in_child
from keras import ops
from models import mlp, table

from keras_memguard import MemoryLogger, backends, safe_fit
from keras_memguard.monitoring.tracing import Tracer
from keras_memguard.reporting.narration import logger

pytestmark = [pytest.mark.capped, pytest.mark.slow]
X, Y = table(16)
EACH = 48 * MIB
KEPT = []


class Keeper(keras.callbacks.Callback):
    def __init__(self, make):
        super().__init__()
        self.make, self.kept = make, []

    def on_epoch_end(self, epoch, logs=None):
        self.kept.append(self.make())


class Caching(keras.utils.PyDataset):
    cache = {}  # noqa: RUF012

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return X, Y

    def on_epoch_end(self):
        self.cache[len(self.cache)] = np.ones(EACH // 8)


def tensor():
    return ops.convert_to_numpy(ops.max(made := ops.ones(EACH // 4) * 2)) and made


def native():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    ctypes.memset(libc.malloc(EACH), 1, EACH)


def leak(name, guarded=True):
    children.return_freed_memory()
    innocent = Keeper(lambda: np.ones(10))
    data, callbacks = {
        "arrays": ((X, Y), [innocent, Keeper(lambda: np.ones(EACH // 8))]),
        "tensors": ((X, Y), [Keeper(tensor)]),
        "objects": ((X, Y), [keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: KEPT.append(b"x" * EACH))]),
        "dataset": ((Caching(),), [innocent]),
        "native": ((X, Y), [Keeper(native)]),
    }[name]
    said = []
    logger.warning = said.append
    fit = safe_fit if guarded else keras.Model.fit
    fit(mlp(), *data, epochs=6, verbose=0, callbacks=[*callbacks, MemoryLogger()])
    return said


@pytest.mark.parametrize(
    ("name", "guarded", "cause"),
    [
        pytest.param(
            "arrays",
            False,
            "NumPy arrays pile up in the callback Keeper (number 2 of them).",
            marks=pytest.mark.once,
        ),
        ("tensors", True, "Tensors pile up in the callback Keeper."),
        pytest.param(
            "objects", True, "Python objects pile up in the callback LambdaCallback.", marks=pytest.mark.once
        ),
        pytest.param("dataset", True, "NumPy arrays pile up in the dataset Caching.", marks=pytest.mark.once),
        pytest.param("native", True, "in a native library or a worker process.", marks=pytest.mark.once),
    ],
)
def test_a_leak_is_traced(name, guarded, cause):
    (said,) = in_child(leak, name, guarded)
    assert "per epoch" in said and said.endswith(cause)


def cause_of(action, rate):
    """For growth that is too slow or too uneven to be sure of a warning within a test."""
    tracer = Tracer(mlp(), [], [])
    tracer.prepare(0, [])
    _held = action()
    return tracer.cause("Host", rate, 1, [])


def holes():
    blocks = [bytearray(b"x") * size for _ in range(4 * EACH // 60_000) for size in (60_000, 1000)]
    return blocks[1::2]


def traces():
    return [(model := mlp(), model.predict(X, verbose=0)) for _ in range(2)]


@pytest.mark.only("tensorflow", "jax")
def test_slack_and_traces_are_told_apart():
    assert "allocator's own slack" in in_child(cause_of, holes, EACH)
    assert "makes a model or compiles a function" in in_child(cause_of, traces, EACH)


def ever_new_shapes():
    def batches():
        for length in range(1, 999):
            yield np.ones((4, length, 4), "float32"), np.ones((4, length, 1), "float32")

    model = zoo.compiled(lambda: keras.Sequential([keras.Input((None, 4)), keras.layers.Dense(1)]), "sgd", "mse")
    larger = [Keeper(native)]  # As a large model's programs are.
    events = safe_fit(model, batches(), None, None, 6, 0, larger, shuffle=False, steps_per_epoch=2).memguard.events
    (programs,) = (
        x["step"] for x in backends.COMPILED[model.train_function].values() if isinstance(x, dict) and "step" in x
    )
    return [event.message for event in events], len(programs)


@pytest.mark.only("jax")
def test_steps_for_shapes_that_do_not_come_again_are_let_go():
    (said,), kept = in_child(ever_new_shapes)
    assert kept == 2 and "compiled for each shape of batch, such as (4, " in said


@pytest.mark.parametrize("loop", [loops.folds, pytest.param(loops.search, marks=pytest.mark.only("torch"))])
def test_a_loop_of_fits_stays_flat(loop):
    held = in_child(loop, 9, True)
    assert max(held[2:]) < held[2] * 1.1
    assert loop is loops.search or max(plain := in_child(loop, 9, False)) > plain[2] * 1.1
