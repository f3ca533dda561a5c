"""Jobs whose batch cannot be split into gradients that add up. Each function gives a compiled model and a batch."""

import keras
import numpy as np
import zoo
from deep import slope
from keras import layers, ops
from keras.optimizers import SGD
from models import BACKEND

RNG = np.random.default_rng
TOKENS, FEATURES = 64, 4


def sequences(rows, seed=0):
    rng = RNG(seed)
    return (rng.normal(size=(rows, 1, FEATURES)) + rng.normal(size=(rows, TOKENS, FEATURES))).astype("float32")


def body(width):
    """Little to compute and much to keep."""
    return [
        layers.Dense(width, "tanh"),
        layers.Dense(FEATURES),
        layers.Dense(width, "tanh"),
        layers.Dense(FEATURES),
    ]


def encoder(width, outputs):
    start = keras.Input((TOKENS, FEATURES))
    return keras.Sequential([start, *body(width), layers.GlobalAveragePooling1D(), layers.Dense(outputs)])


def decoder(width):
    start = [keras.Input((2,)), layers.Dense(TOKENS * FEATURES), layers.Reshape((TOKENS, FEATURES))]
    return keras.Sequential([*start, *body(width)])


class Stepping(keras.Model):
    """Has a `train_step` of its own, which is `update` on any back end."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)
        self.seeds, self.tracker, self.built = (
            keras.random.SeedGenerator(1),
            keras.metrics.Mean(name="own_loss"),
            True,
        )

    def call(self, x):
        raise NotImplementedError

    def train_step(self, *args):
        if BACKEND != "jax":
            return self._logged(*args)
        state, data = args
        groups = (
            self.trainable_variables,
            self.non_trainable_variables,
            self.optimizer.variables,
            self.metrics_variables,
        )
        pairs = [
            pair
            for variables, values in zip(groups, state, strict=True)
            for pair in zip(variables, values, strict=True)
        ]
        with keras.StatelessScope(pairs) as scope:
            logs = self._logged(data)
        return logs, tuple(list(map(scope.get_current_value, variables)) for variables in groups)

    def _logged(self, data):
        self.tracker.update_state(self.update(*keras.utils.unpack_x_y_sample_weight(data)[:2]))
        return {"own_loss": self.tracker.result()}

    def descend(self, weights, objective):
        if BACKEND != "jax":
            return zoo.descend(self.optimizer, weights, objective)
        others = [variable for variable in self.variables if not any(variable is weight for weight in weights)]

        def pure(values):
            with keras.StatelessScope([*zip(weights, values, strict=True), *((x, x.value) for x in others)]):
                return objective(), [x.value for x in others]

        (loss, new), gradients = __import__("jax").value_and_grad(pure, has_aux=True)([x.value for x in weights])
        for variable, value in zip(others, new, strict=True):
            variable.assign(value)
        self.optimizer.apply(gradients, weights)
        return loss


def stepping(make, rate=0.05):
    model = zoo.compiled(make, SGD(rate))
    model.optimizer.build(model.trainable_variables)
    return model


class Contrastive(keras.Model):
    """Calls one encoder on both views, and puts out how each row's first view matches every row's second."""

    def __init__(self, width):
        super().__init__()
        self.encoder = encoder(width, 8)

    def call(self, views):
        first, second = (ops.normalize(self.encoder(view)) for view in views)
        return ops.matmul(first, ops.transpose(second)) * 5


def in_batch(_, logits):
    return ops.sparse_categorical_crossentropy(ops.arange(ops.shape(logits)[0]), logits, from_logits=True)


def contrastive(rows, width):
    x = sequences(rows)
    model = zoo.compiled(lambda: Contrastive(width), SGD(0.05), in_batch)
    model((x[:2], x[:2]))
    return model, (x, x + 0.3 * sequences(rows, 1)), np.zeros(rows, "float32")


def dice_unet(rows, width):
    def block(x):
        return layers.Conv2D(4, 3, padding="same")(layers.Conv2D(width, 1, activation="tanh")(x))

    def make():
        image = keras.Input((8, 8, FEATURES))
        below = block(layers.MaxPooling2D()(skip := block(image)))
        joined = layers.Concatenate()([layers.Conv2DTranspose(4, 2, 2)(below), skip])
        return keras.Model(image, layers.Conv2D(1, 1, activation="sigmoid")(block(joined)))

    x = sequences(rows).reshape(rows, 8, 8, FEATURES)
    return zoo.compiled(make, SGD(0.5), "dice"), x, (x[..., :1] > 1).astype("float32")


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(2)

    def call(self, mean, log_variance):
        return mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)


class Vae(Stepping):
    """As in Keras's guide: the encoder samples, and the step computes the loss."""

    def update(self, x, _):
        def objective():
            mean, log_variance, z = self.encoder(x)
            divergence = ops.mean(ops.exp(log_variance) + mean**2 - log_variance)
            return ops.mean((self.decoder(z) - x) ** 2) + 0.1 * divergence

        return self.descend(self.trainable_weights, objective)


def vae(rows, width):
    def make():
        x = inputs = keras.Input((TOKENS, FEATURES))
        for layer in [*body(width), layers.GlobalAveragePooling1D()]:
            x = layer(x)
        moments = layers.Dense(2)(x), layers.Dense(2)(x)
        return Vae(encoder=keras.Model(inputs, [*moments, Sampling()(*moments)]), decoder=decoder(width))

    return stepping(make), sequences(rows), None


class Gan(Stepping):
    """A Wasserstein GAN with a gradient penalty. Its critic is also called on twice the rows."""

    def update(self, real, _):
        noise = keras.random.normal((ops.shape(real)[0], 2), seed=self.seeds)
        fake = ops.stop_gradient(self.generator(noise))

        def critics():
            on_fake, on_real = ops.split(self.critic(ops.concatenate([fake, real])), 2)
            steepness = ops.sum(slope(self.critic, (fake + real) / 2) ** 2, axis=(1, 2))
            return ops.mean(on_fake - on_real) + ops.mean((steepness - 1) ** 2)

        loss = self.descend(self.critic.trainable_weights, critics)
        self.descend(self.generator.trainable_weights, lambda: -ops.mean(self.critic(self.generator(noise))))
        return loss


def gan(rows, width):
    return stepping(lambda: Gan(generator=decoder(width), critic=encoder(width, 1))), sequences(rows), None


class Distiller(Stepping):
    def update(self, x, y):
        taught = ops.stop_gradient(ops.softmax(self.teacher(x, training=False) / 2))

        def objective():
            logits = self.student(x, training=True)
            hard = ops.sparse_categorical_crossentropy(y, logits, from_logits=True)
            return ops.mean(0.1 * hard + keras.losses.kl_divergence(taught, ops.softmax(logits / 2)))

        return self.descend(self.student.trainable_weights, objective)


def distiller(rows, width):
    x = sequences(rows)
    model = stepping(lambda: Distiller(teacher=encoder(2 * width, FEATURES), student=encoder(width, FEATURES)))
    return model, x, x.mean(1).argmax(1).astype("int32")


JOBS = [contrastive, dice_unet, vae, gan, distiller]
