"""A failure at a chosen point within a step, compiled or not, so that the step is left really half done."""

import types

import keras
import numpy as np
from keras import ops
from models import BACKEND

PLACES = ("forward", "backward", "update", "metrics")
MARK = 3.0  # As a row's first feature.
card = types.SimpleNamespace(most=np.inf, place=None, doomed=False, failures=0)


def arm(most=np.inf, place=None):
    """From now on a step fails at `place` if it has more than `most` rows, and a marked one among them."""
    vars(card).update(most=most, place=place, doomed=False, failures=0)


def _through(x, place):
    def check(values):
        if place == "forward":
            card.doomed = len(values) > card.most and bool((values[:, 0] == MARK).any())
        if card.doomed and place == card.place:
            card.doomed, card.failures = False, card.failures + 1
            raise MemoryError("Out of memory while trying to allocate 4096 bytes.")
        return np.float32(0)

    if BACKEND == "tensorflow":
        import tensorflow as tf

        return x + tf.reshape(tf.numpy_function(check, [tf.stop_gradient(x)], "float32"), ())
    if BACKEND == "jax":
        import jax

        return x + jax.pure_callback(check, jax.ShapeDtypeStruct((), "float32"), jax.lax.stop_gradient(x))
    return x if x.is_meta else x + float(check(x.numpy(force=True)))


class Forward(keras.Layer):
    def call(self, x, training=False):
        return _through(x, "forward") if training else x


class Backward(keras.Layer):
    def call(self, x):
        @ops.custom_gradient
        def identity(x):
            return x * 1, lambda *args, upstream=None: _through(
                args[0] if upstream is None else upstream, "backward"
            )

        return identity(x)

    def compute_output_shape(self, shape):
        return shape


class Update(keras.constraints.Constraint):
    """Keras applies constraints after the weights have moved, and before it counts the step."""

    def __call__(self, weight):
        return _through(ops.convert_to_tensor(weight), "update")


def error(y, z):
    return ops.mean(ops.abs(y - _through(z, "metrics")), axis=-1)
