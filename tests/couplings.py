"""Losses that tie the rows of a batch together, and the places where users put a loss."""

import keras
import numpy as np
import zoo
from keras import layers, ops
from models import BACKEND

ROWS = 48
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 4)).astype("float32")
Y = (RNG.random((ROWS, 3)) < np.linspace(0.2, 0.9, ROWS)[:, None]).astype("float32")
Y[:, 0] = 1


def count(z):
    return ops.shape(z)[0]


def two_views(y, z):
    """NT-Xent: row i pairs with row i + n/2."""
    z, n = ops.normalize(z), count(z)
    logits = ops.matmul(z, ops.transpose(z)) * 5 - ops.eye(n) * 1e4
    return ops.sparse_categorical_crossentropy((ops.arange(n) + n // 2) % n, logits, from_logits=True)


def triplets(y, z):
    anchor, positive, negative = z[0::3], z[1::3], z[2::3]
    return ops.mean(ops.softplus(ops.sum((anchor - positive) ** 2 - (anchor - negative) ** 2, axis=1)))


def survival(y, z):
    """Cox's partial likelihood, for rows sorted by time."""
    return -ops.mean(y[:, 1] * (z[:, 0] - ops.log(ops.cumsum(ops.exp(z[:, 0])))))


def first_half_labelled(y, z):
    half = count(z) // 2
    return ops.mean((y[:half] - z[:half]) ** 2) + ops.mean(z[half:] ** 2)


def dice(y, z):
    p = ops.sigmoid(z)
    return 1 - 2 * ops.sum(y * p) / (ops.sum(y) + ops.sum(p))


def per_token(y, z):
    return (z - 1) ** 2 * y / ops.mean(y)


def in_batch_negatives(y, z):
    logits = z[:, :1] * ops.transpose(z[:, 1:2])
    return ops.sparse_categorical_crossentropy(ops.arange(count(z)), logits, from_logits=True)


def mean(y, z):
    return ops.mean((y - z) ** 2)


def total(y, z):
    return ops.sum((y - z) ** 2) / 50


BY_ORDER = [two_views, triplets, survival, first_half_labelled]
BY_SIZE = [dice, per_token, in_batch_negatives]


def network(noisy):
    noise = [layers.BatchNormalization(), layers.Dropout(0.3, seed=1)] if noisy else []
    return [keras.Sequential([layers.Dense(6, "tanh"), *noise, layers.Dense(3)])]


def compiled(loss, rate=0.04, noisy=False, **options):
    def make():
        return keras.Sequential([keras.Input((4,)), *network(noisy)])

    return zoo.compiled(make, keras.optimizers.SGD(rate), loss, **options)


def in_compute_loss(loss, rate=0.04, noisy=False):
    class Own(zoo.Chain):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(loss(y, y_pred))

    return zoo.compiled(lambda: Own(*network(noisy)), keras.optimizers.SGD(rate))


def in_a_layer(loss, rate=0.04, noisy=False):
    class Penalty(layers.Layer):
        def call(self, z):
            self.penalize(z)
            return z

        def penalize(self, z):
            self.add_loss(ops.mean(loss(ops.stop_gradient(ops.sigmoid(8 * ops.flip(z, 1))) + 0.01, z)))

    return zoo.compiled(lambda: zoo.Chain(*network(noisy), Penalty()), keras.optimizers.SGD(rate), nothing)


def nothing(y, z):
    return ops.sum(z, axis=1) * 0


def in_train_step(loss, rate=0.04, noisy=False):
    class Own(zoo.Chain):
        def train_step(self, *args):
            *state, (x, y) = args
            if BACKEND != "jax":
                zoo.descend(
                    self.optimizer, self.trainable_weights, lambda: ops.mean(loss(y, self(x, training=True)))
                )
                return {}
            import jax

            weights, others, slots, metrics = state[0]

            def objective(weights):
                z, new = self.stateless_call(weights, others, x, training=True)
                return ops.mean(loss(y, z)), new

            gradients, others = jax.grad(objective, has_aux=True)(weights)
            weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
            return {}, (weights, others, slots, metrics)

    model = zoo.compiled(lambda: Own(*network(noisy)), keras.optimizers.SGD(rate))
    model(X[:2])
    return model
