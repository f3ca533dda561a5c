"""Small models that are deep enough to be recomputed, each with something that a second run could get wrong."""

import keras
import numpy as np
import zoo
from keras import layers, ops
from keras.optimizers import SGD, AdamW
from models import BACKEND, table

X, Y = table(20)


def stack(*middle, depth=3):
    """Dense layers, with these after each."""
    return [layer for _ in range(depth) for layer in (layers.Dense(8, "gelu"), *(make() for make in middle))]


def sequential(*middle, optimizer=None, loss="mse", **options):
    def make():
        return keras.Sequential([keras.Input((4,)), *stack(*middle), layers.Dense(1)])

    return zoo.compiled(make, optimizer or SGD(0.05, 0.9), loss, **options)


def noisy(**options):
    dropouts = (lambda: layers.Dropout(0.2), lambda: layers.GaussianNoise(0.1, seed=1))
    return sequential(layers.BatchNormalization, *dropouts, **options)


def nested():
    """Skips, a shared sub-model, and one that is told to infer."""

    def make():
        shared, fixed = (
            keras.Sequential([keras.Input((8,)), *stack(layers.BatchNormalization, depth=2)]) for _ in "ab"
        )
        inputs = keras.Input((4,))
        skip = layers.Dense(8)(inputs)
        x = fixed(shared(shared(skip) + skip), training=False)
        return keras.Model(inputs, layers.Dense(1)(layers.Concatenate()([x, skip])))

    return zoo.compiled(make, SGD(0.05), "mse")


class Block(layers.Layer):
    """Has no `training` argument, which its Dropout gets all the same."""

    def __init__(self, then=lambda block, x: x):
        super().__init__()
        self.first, self.dropout, self.last = layers.Dense(8, "gelu"), layers.Dropout(0.2), layers.Dense(8, "tanh")
        self.then, self.calls = then, 0
        self.mean = keras.metrics.Mean(name=f"{self.name}_mean")

    def call(self, x):
        return self.last(self.then(self, self.dropout(self.first(x))))


def subclassed(then=lambda block, x: x, cls=zoo.Chain, **options):
    return zoo.compiled(lambda: cls(*(Block(then) for _ in range(3)), layers.Dense(1)), SGD(0.05), "mse", **options)


def with_losses():
    def penalize(block, x):
        block.add_loss(0.1 * ops.mean(x**2))
        block.add_loss(0.3 * ops.mean(x))
        return x

    def regularized():
        return layers.Dense(8, activity_regularizer="l2", kernel_regularizer="l2")

    return sequential(lambda: Block(penalize), regularized)


class Entangled(zoo.Chain):
    """Its blocks put tensors aside for it, and read one that it has put aside for them."""

    def call(self, x):
        for block in self.steps[:-1]:
            block.gate = ops.sigmoid(ops.mean(x, axis=1, keepdims=True))
            x = block(x)
        return self.steps[-1](x + sum(block.aside for block in self.steps[:-1]))


def entangled():
    def gated(block, x):
        block.aside = ops.tanh(x)
        return x * getattr(block, "gate", 1.0)

    return subclassed(gated, Entangled)


def with_python_state():
    def counted(block, x):
        block.calls += 1
        if BACKEND != "jax":  # There, Keras has no place for the metric of a layer.
            block.mean.update_state(ops.mean(x))
        return x * (1 + block.calls % 3 if BACKEND == "torch" else 1)

    model = subclassed(counted)
    model(X[:2])
    return model


def with_the_frameworks_noise():
    """`tf.random` cannot be drawn again, but noise that is 0 can be compared with a plain run."""

    def noise(block, x):
        if BACKEND == "torch":
            return x * __import__("torch").rand_like(x) + keras.random.normal(x.shape)
        return x + __import__("tensorflow").random.uniform([], 0, 1e-30)

    return sequential(lambda: Block(noise), *[lambda: layers.Dense(8, "gelu")] * 3)


def masked(**options):
    def make():
        tokens = keras.Input((4,), dtype="int32")
        x = layers.Embedding(10, 8, mask_zero=True)(tokens)
        for _ in range(2):
            x = layers.Add()([x, layers.MultiHeadAttention(2, 4, dropout=0.2)(x, x)])
        both = [layers.GRU(8, dropout=0.2)(x), layers.GlobalAveragePooling1D()(x)]
        return keras.Model(tokens, layers.Dense(1)(layers.Add()(both)))

    return zoo.compiled(make, SGD(0.05), "mse", **options)


TOKENS = (np.random.default_rng(0).integers(1, 10, (20, 4)) * (np.arange(4) <= np.arange(20)[:, None] % 4)).astype(
    "int32"
)


def mixed():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        return noisy(optimizer=keras.optimizers.LossScaleOptimizer(SGD(0.05), initial_scale=64.0))
    finally:
        keras.config.set_dtype_policy("float32")


def stateful(rows=10, length=2, width=2, units=8, depth=3):
    def make():
        rnns = [layers.LSTM(units, stateful=True, return_sequences=True) for _ in range(depth)]
        start = [keras.Input(batch_shape=(rows, length * width)), layers.Reshape((length, width))]
        return keras.Sequential([*start, *rnns, layers.GlobalAveragePooling1D(), layers.Dense(1)])

    return zoo.compiled(make, SGD(0.05), "mse")


def with_an_unused_head():
    """Its weights get no gradient, so they do not decay either."""

    class Forked(zoo.Chain):
        def call(self, x):
            for fork in self.steps[:-1]:
                x, _ = fork(x)
            return self.steps[-1](x)

    def fork():
        inputs = keras.Input((4,))
        hidden = layers.Dense(32, "gelu")(inputs)
        return keras.Model(inputs, [layers.Dense(4)(hidden), layers.Dense(4)(hidden)])

    return zoo.compiled(lambda: Forked(fork(), fork(), fork(), layers.Dense(1)), AdamW(0.01, weight_decay=1), "mse")


def spectral():
    return sequential(lambda: layers.SpectralNormalization(layers.Dense(8)), lambda: layers.Dense(8, "gelu"))


def fine_tuned():
    """A frozen layer, an int8 one and a low-rank one."""
    model = sequential(lambda: layers.Dense(8, "gelu"))
    model.layers[0].trainable = False
    model.layers[2].quantize("int8")
    model.layers[3].enable_lora(2)
    model.compile(SGD(0.05), "mse")
    return model


def slope(function, x):
    """Of the sum of `function(x)`, and itself differentiable."""
    if BACKEND == "jax":
        return __import__("jax").grad(lambda x: function(x).sum())(x)
    if BACKEND == "torch":
        torch = __import__("torch")
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]
    with __import__("tensorflow").GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


class Penalized(keras.Model):
    """Its loss has a gradient in it, of a sub-model that the loss calls itself."""

    def __init__(self):
        super().__init__()
        self.critic = keras.Sequential([keras.Input((4,)), *stack(), layers.Dense(1)])

    def call(self, x):
        return self.critic(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean((y - y_pred) ** 2) + ops.mean((slope(self.critic, x) - 1) ** 2)


def penalized():
    return zoo.compiled(Penalized, SGD(0.05))


class TwoUpdates(keras.Model):
    """Sub-models in a `train_step` that unfreezes a layer, and updates weights, before a backward pass."""

    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((4,)), *stack(layers.BatchNormalization)])
        self.head = keras.Sequential([keras.Input((8,)), *stack(lambda: layers.Dropout(0.2)), layers.Dense(1)])
        self.built = True

    def call(self, x):
        raise NotImplementedError

    def train_step(self, data):
        x, y = data

        def objective():
            return ops.mean((self.head(self.encoder(x, training=True), training=True) - y) ** 2)

        if BACKEND == "torch":  # It would not allow that.
            return {"error": zoo.descend(self.optimizer, self.trainable_weights, objective)}
        self.encoder.layers[1].trainable = False
        with __import__("tensorflow").GradientTape(persistent=True) as tape:
            loss = objective()
        self.encoder.layers[1].trainable = True
        for part in (self.head, self.encoder):
            for weight, gradient in zip(
                part.trainable_weights, tape.gradient(loss, part.trainable_weights), strict=True
            ):
                weight.assign_sub(0.05 * gradient)
        return {"error": loss}


def two_updates():
    return zoo.compiled(TwoUpdates, SGD(0.05))


def with_torch_modules():
    nn = __import__("torch").nn

    def module():
        return layers.TorchModuleWrapper(
            nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.GELU())
        )

    return zoo.compiled(
        lambda: zoo.Chain(layers.Dense(8), module(), module(), module(), layers.Dense(1)), SGD(0.05), "mse"
    )


def writing_to_inputs():
    class Shift(Block):
        def call(self, x):
            x += 1
            return super().call(x)

    return zoo.compiled(
        lambda: zoo.Chain(layers.Dense(8), Shift(), Block(), Block(), layers.Dense(1)), SGD(0.05), "mse"
    )


def saturated():
    """Without its logits, TensorFlow's cross-entropy is clipped, and this output learns nothing."""

    def make():
        head = layers.Dense(1, "sigmoid", bias_initializer=keras.initializers.Constant(25))
        return zoo.Chain(*(keras.Sequential([*stack(), last]) for last in (layers.Dense(4), layers.Dense(4), head)))

    return zoo.compiled(make, SGD(0.05), lambda y, z: keras.losses.binary_crossentropy(y * 0, z))
