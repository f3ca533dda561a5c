"""Choosing a size where a failure is survivable, and a compilation or the first run of a shape is dear."""

import children
import keras
import numpy as np
import pytest
import zoo
from children import MIB, in_child
from keras import layers
from models import table, wide, wide_data
from needs import need

from keras_memguard import backends, is_out_of_memory, safe_fit
from keras_memguard.planning import foresight
from keras_memguard.planning.budget import Budget

only = pytest.mark.only
pytestmark = pytest.mark.capped
QUIET = {"shuffle": False, "verbose": 0}


def tell_budget(megabytes, hard=False):
    """Nothing enforces it, so whatever gets a try runs."""
    foresight.budget = lambda *_: Budget("on GPU:0", int(megabytes * MIB), int(megabytes * MIB), hard)


def size_with(times_the_budget, hard):
    tell_budget(need(2048) / times_the_budget, hard)
    children.warm_up()
    return safe_fit(wide(), *wide_data(2048), 2048, **QUIET).memguard.batch_size


@pytest.mark.parametrize(("times", "hard", "tried"), [(1.5, False, True), (4, False, False), (1.5, True, False)])
def test_the_users_size_gets_its_try_unless_it_is_hopeless_or_forbidden(times, hard, tried):
    assert (in_child(size_with, times, hard) == 2048) is tried


TUNED = set()


class Tuning(keras.Layer):
    """Takes 1 MiB of the device for a row. At each new size it first takes nearly all, as cuDNN does."""

    def call(self, x):
        import tensorflow as tf

        for megabytes in [190] * (len(x) not in TUNED) + [len(x)]:
            tf.identity(np.ones(megabytes * MIB, "uint8"))
        TUNED.add(len(x))
        return x

    def compute_output_shape(self, shape):
        return shape


def autotuned(library):
    children.use_small_device(library, 512)
    stack = [keras.Input((4,)), Tuning(), layers.Dense(1)]
    model = zoo.compiled(lambda: keras.Sequential(stack), "sgd", "mse", run_eagerly=True)
    return safe_fit(model, *table(64), 64, memory_limit="200MiB", **QUIET).memguard.batch_size, len(TUNED)


@only("tensorflow")
def test_autotuning_does_not_count_as_a_steps_need(small_device):
    size, sizes_run = in_child(autotuned, small_device)
    assert sizes_run > 2  # It has been measured.
    assert size == 64


def under_xla(size=None):
    """With `size`, plain Keras. XLA compiles each number of rows that it is given."""
    from keras_memguard.backends.tensorflow.graphs import Graph

    children.cap(need(768))
    sizes, call = set(), Graph.__call__
    Graph.__call__ = lambda graph, inputs: (sizes.update(x.shape[0] for x in inputs[:1]), call(graph, inputs))[1]
    model, data = wide(jit_compile=True), wide_data(4096)
    try:
        history = model.fit(*data, size, **QUIET) if size else safe_fit(model, *data, 4096, **QUIET)
    except Exception as error:
        return is_out_of_memory(error)
    return history.memguard.batch_size, sizes - {4096}


@only("tensorflow")
@pytest.mark.slow
def test_a_recovery_under_xla_compiles_two_new_sizes():
    size, compiled = in_child(under_xla)
    assert size in compiled and len(compiled) <= 2
    assert in_child(under_xla, size * 2) is True


def on_jax(most_compiled, ballast_units):
    """The sizes that the step is compiled for, and the largest that fits by XLA's figures."""
    import jax

    from keras_memguard.backends.jax import engine

    type(backends.active().devices()).has_accelerator = lambda _: True
    tell_budget(100)
    needs, compile_ = {}, engine._compile

    def compiling(function, *args):
        rows = len(jax.tree.leaves(args[2])[0])
        needs[rows] = np.inf
        if rows > most_compiled:
            raise RuntimeError("Autotuning failed for HLO: %dot with error: No valid config found!")
        program = compile_(function, *args)
        needs[rows] = program.scratch + program.outputs
        return program

    engine._compile = compiling
    model, data = wide(ballast_units=ballast_units), wide_data(2**14)
    size = safe_fit(model, *data, 2**14, **QUIET).memguard.batch_size
    compiled = set(needs) - {2**14}
    tell_budget(2**20)
    safe_fit(model, *wide_data(size * 2), size * 2, **QUIET)
    return size, compiled, needs[size] <= 100 * MIB < needs[size * 2] * 1.1


@only("jax")
@pytest.mark.parametrize("most_compiled", [np.inf, 2048], ids=["measured", "too large to compile"])
def test_a_recovery_on_jax_compiles_two_new_sizes(most_compiled):
    size, compiled, is_the_largest = in_child(on_jax, most_compiled, 0)
    assert size in compiled and len(compiled) <= 2
    assert is_the_largest
