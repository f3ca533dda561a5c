"""The kinds of model that real programs have."""

import keras
from keras import layers, ops
from models import BACKEND, mlp


def compiled(make, *args, **kwargs):
    keras.utils.set_random_seed(0)
    model = make()
    model.compile(*args, **kwargs)
    return model


class Chain(keras.Model):
    """Subclassed, so it has no variables until its first call."""

    def __init__(self, *steps, **kwargs):
        super().__init__(**kwargs)
        self.steps = list(steps)

    def call(self, x, training=False):
        for step in self.steps:
            x = step(x)
        return x


class RaggedSum(layers.Layer):
    def call(self, x):
        return ops.expand_dims(ops.sum(x.to_tensor(), axis=1), 1)


class ReadsBatchSize(layers.Layer):
    def call(self, x):
        return x + ops.zeros((x.shape[0] + 0, 1))

    def compute_output_shape(self, shape):
        return shape


def two_heads(optimizer="sgd", losses=("mse", "sparse_categorical_crossentropy")):
    def make():
        inputs = {"a": keras.Input((4,), name="a"), "b": keras.Input((2,), name="b")}
        shared = layers.Dense(6, "tanh")(layers.Concatenate()([inputs["a"], inputs["b"]]))
        return keras.Model(
            inputs, [layers.Dense(1, name="size")(shared), layers.Dense(3, "softmax", name="kind")(shared)]
        )

    return compiled(make, optimizer, list(losses), loss_weights=[1.0, 0.3], metrics=[["mae"], ["accuracy"]])


def mixed(optimizer="sgd"):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        return mlp(keras.optimizers.LossScaleOptimizer(keras.optimizers.get(optimizer), initial_scale=64.0))
    finally:
        keras.config.set_dtype_policy("float32")


def stateful():
    stack = [keras.Input(batch_shape=(16, 4)), layers.Reshape((2, 2))]
    return compiled(
        lambda: keras.Sequential([*stack, layers.SimpleRNN(1, stateful=True, name="memory")]), "sgd", "mse"
    )


def frozen(rate=0.04):
    model = mlp()
    model.layers[0].trainable = False
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


class Unfreeze(keras.callbacks.Callback):
    def __init__(self, rate=0.02):
        super().__init__()
        self.rate = rate

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            model = self.model
            model.layers[0].trainable = True
            model.compile(keras.optimizers.SGD(self.rate), "mse")
            model.optimizer.build(model.trainable_variables)
            model.make_train_function(force=True)


class Vae(keras.Model):
    """Has a `train_step` of its own, no targets, and draws random numbers in inference too."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = layers.Dense(4), layers.Dense(4)
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
        self.add_loss(0.1 * ops.mean(ops.exp(log_variance) + mean**2 - log_variance))
        return self.decoder(
            mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)
        )

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean((x - y_pred) ** 2) + sum(self.losses)

    def train_step(self, *args):
        *state, x = args
        assert not isinstance(x, tuple)
        return super().train_step(*state, x)


def vae(optimizer="adam"):
    return compiled(Vae, optimizer)


class Gan(keras.Model):
    """Two optimizers as attributes, neither of which is `model.optimizer`, and no forward pass."""

    def __init__(self, sgd_rate, adam_rate):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((2,)), layers.Dense(4)])
        self.critic = keras.Sequential(
            [keras.Input((4,)), layers.Dense(4, "tanh"), layers.Dense(1, use_bias=False)]
        )
        self.optimizers = {"generator": keras.optimizers.SGD(sgd_rate), "critic": keras.optimizers.Adam(adam_rate)}
        self.seeds = keras.random.SeedGenerator(1)
        self.tracker = keras.metrics.Mean(name="critic_loss")
        self.built = True

    def call(self, x):
        raise NotImplementedError

    def train_step(self, real):
        noise = keras.random.normal((ops.shape(real)[0], 2), seed=self.seeds)

        def fooled():
            return ops.mean(self.critic(self.generator(noise)))

        self.tracker.update_state(self._descend("critic", lambda: fooled() - ops.mean(self.critic(real))))
        self._descend("generator", lambda: -fooled())
        return {"critic_loss": self.tracker.result()}

    def _descend(self, name, objective):
        return descend(self.optimizers[name], getattr(self, name).trainable_weights, objective)


def descend(optimizer, weights, objective):
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = objective()
        optimizer.apply(tape.gradient(loss, weights), weights)
    else:
        import torch

        loss = objective()
        gradients = torch.autograd.grad(loss, [weight.value for weight in weights])
        with torch.no_grad():
            optimizer.apply(list(gradients), weights)
    return loss


def gan(sgd_rate=0.04, adam_rate=0.02, oracle=False):
    """In Keras's own TensorFlow graph this model's result varies between runs, so an oracle runs eagerly."""
    return compiled(lambda: Gan(sgd_rate, adam_rate), run_eagerly=oracle)
