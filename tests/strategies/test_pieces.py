"""The model's calls in pieces, and the loss on the whole batch, against plain Keras. The failures are injected."""

import random
import types

import coupled
import couplings
import deep
import faults
import keras
import numpy as np
import pytest
import zoo
from deep import TOKENS, X, Y
from keras import layers, ops
from keras.optimizers import SGD
from models import BACKEND, assert_close, assert_same_history, assert_same_model, values

from keras_memguard import safe_evaluate, safe_fit

only = pytest.mark.only
QUIET = {"shuffle": False, "verbose": 0}


def kinds(history):
    return [event.kind for event in history.memguard.events]


def rooted(y, z):
    return ops.sqrt(ops.mean((y - z) ** 2))


def assert_exact(make, x=X, y=Y, rows=10, most=3, tolerance=1e-5, **options):
    """Pieces of 3 do not divide the batch."""
    data = {"x": x, "y": y, "batch_size": rows, "epochs": 2, **QUIET}
    keras.backend.clear_session(free_memory=False)
    expected = (plain := make()).fit(**data)
    keras.backend.clear_session(free_memory=False)
    with faults.unless_in_pieces(most):
        history = safe_fit(model := make(), **data, **{"on_oom": "accumulate"} | options)
    assert kinds(history) == ["accumulate"] and "stay whole for the loss" in history.memguard.events[0].message
    assert (history.memguard.batch_size, history.memguard.learning_rate_scale) == (most, 1)
    assert_close(values(model.weights), values(plain.weights), tolerance)
    assert_same_history(history, expected, tolerance)
    assert faults.has_nothing_of_ours(model)
    return model


@pytest.mark.parametrize(
    "job", [pytest.param(coupled.gan, marks=pytest.mark.core), coupled.vae, coupled.contrastive]
)
def test_own_steps_and_coupled_losses_with_a_short_last_batch(job):
    _, x, y = job(17, 8)
    assert_exact(lambda: job(17, 8)[0], x, y)


class Block(layers.Layer):
    """Notes the rows that its first layer is given."""

    def __init__(self, then=lambda block, x: x):
        super().__init__()
        self.first = keras.Sequential([layers.Dense(8, "gelu"), layers.Dense(8)])
        self.last, self.then, self.calls = layers.Dense(8, "tanh"), then, 0
        self.seeds = keras.random.SeedGenerator(3)
        self.average = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        return self.last(self.then(self, self.first(x)))


def blocks(then, cls=zoo.Chain, **options):
    def make():
        model = zoo.compiled(lambda: cls(Block(then), Block(), layers.Dense(1)), SGD(0.05), rooted, **options)
        model(X[:2])
        return model

    return make


def adding_losses(block, x):
    block.add_loss(0.01 * ops.sum(x**2))
    block.add_loss(ops.std(x))
    return x


def averaging(block, x):
    block.average.assign(0.9 * block.average + ops.mean(x))
    return x


def seldom_random(block, x):
    return x * ops.cast(keras.random.uniform((ops.shape(x)[0], 1), seed=block.seeds) > 0.1, x.dtype)


def putting_aside(block, x):
    block.aside = ops.tanh(x)
    return x


class Reading(zoo.Chain):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return rooted(y, y_pred) + ops.std(self.steps[0].aside)


FEATURES = types.SimpleNamespace()


def hooked(block, x):
    FEATURES.latest = x
    return x


class Hooking(zoo.Chain):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return rooted(y, y_pred) + ops.std(FEATURES.latest)


def counting(block, x):
    block.calls += 1
    return x * (1 + block.calls % 3)


def drawing_in_python(block, x):
    return x * (1 + (random.random() < 0.3))


def with_the_frameworks_noise(block, x):
    """It hardly shows on two rows. `tf.random` cannot be drawn again, so there it is 0."""
    if BACKEND == "torch":
        return x * (__import__("torch").rand_like(x) > 0.01)
    return x + __import__("tensorflow").random.uniform([], 0, 1e-30)


def writing_to_its_input():
    class Shift(Block):
        def call(self, x):
            x += 1
            return super().call(x)

    class Skipping(zoo.Chain):
        def call(self, x):
            return self.steps[2](self.steps[1](hidden := self.steps[0](x)) + hidden * ops.mean(hidden))

    return zoo.compiled(lambda: Skipping(layers.Dense(8), Shift(), layers.Dense(1)), SGD(0.05), rooted)


def hidden_by_zeros():
    """Its rows mix behind a layer that starts at 0, so that nothing of it shows in the first outputs."""
    stack = [*deep.stack(), layers.Lambda(lambda x: x - ops.mean(x, axis=0)), *deep.stack(depth=1)]
    return keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1, kernel_initializer="zeros")])


def regularized():
    return deep.sequential(lambda: layers.Dense(8), lambda: layers.Dense(8, activity_regularizer="l2"), loss=rooted)


def with_loss(make, **options):
    def remade():
        model = make()
        model.compile(model.optimizer, rooted, **options)
        return model

    return remade


def told_to_infer():
    """In Keras, an explicit `training` also holds for the layers after it."""

    def make():
        inputs = keras.Input((4,))
        x = keras.Sequential(deep.stack(depth=2))(layers.Dense(4)(inputs), training=False)
        return keras.Model(inputs, layers.Dense(1)(Leaning()(x)))

    class Leaning(layers.Layer):
        def call(self, x, training=False):
            return x - ops.mean(x, axis=0) * (2 if training else 0.5)

    return zoo.compiled(make, SGD(0.05), rooted)


CASES = {
    "adding losses": blocks(adding_losses),
    "averaging": blocks(averaging),
    "mixing rows": blocks(lambda block, x: x - ops.mean(x, axis=0)),
    "seldom random": blocks(seldom_random),
    "putting aside": blocks(putting_aside, Reading),
    "hidden by zeros": lambda: zoo.compiled(hidden_by_zeros, SGD(0.5), rooted),
    "regularized": regularized,
    "told to infer": told_to_infer,
    "unused head": with_loss(deep.with_an_unused_head),
    "spectral": lambda: deep.sequential(
        lambda: layers.Dense(8), lambda: layers.SpectralNormalization(layers.Dense(8)), loss=rooted
    ),
    "fine-tuned": with_loss(deep.fine_tuned),
    "penalized": deep.penalized,
}
ONLY_ON = {
    "eager": (blocks(adding_losses, run_eagerly=True), "tensorflow", "jax"),
    "xla": (blocks(adding_losses, jit_compile=True), "tensorflow"),
    "hooked": (blocks(hooked, Hooking), "tensorflow", "torch"),
    "counting": (blocks(counting), "torch"),
    "drawing in Python": (blocks(drawing_in_python), "torch"),
    "the framework's noise": (blocks(with_the_frameworks_noise), "tensorflow", "torch"),
    "writing to its input": (writing_to_its_input, "torch"),
}


@pytest.mark.parametrize(
    "make",
    [
        *(pytest.param(make, id=name) for name, make in CASES.items()),
        *(pytest.param(make, id=name, marks=only(*on)) for name, (make, *on) in ONLY_ON.items()),
    ],
)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_what_does_not_work_by_rows_runs_on_the_whole_batch(make):
    assert_exact(make)


def tagger(**options):
    """Masks, two outputs, and sparse gradients, which TensorFlow clips by a norm of their own."""

    def make():
        tokens = keras.Input((4,), dtype="int32")
        x = layers.Embedding(10, 8, mask_zero=True)(tokens)
        x = layers.Add()([x, layers.MultiHeadAttention(2, 4)(x, x)])
        return keras.Model(tokens, [layers.Dense(1)(x), layers.Dense(1)(layers.GRU(8)(x))])

    return zoo.compiled(make, SGD(0.5, clipnorm=0.05), ["mse", rooted], **options)


@pytest.mark.parametrize("jit_compile", ["auto", pytest.param(True, marks=only("tensorflow"))])
def test_masks_several_outputs_and_sparse_gradients(jit_compile):
    assert_exact(lambda: tagger(jit_compile=jit_compile), TOKENS, [X[..., None], Y])


def test_mixed_precision():
    def make():
        keras.config.set_dtype_policy("mixed_float16")
        try:
            return deep.sequential(optimizer=keras.optimizers.LossScaleOptimizer(SGD(0.05), 64.0), loss=rooted)
        finally:
            keras.config.set_dtype_policy("float32")

    assert_exact(make, tolerance=1e-3)  # Float16 adds up each piece's gradients by themselves.


@only("tensorflow")
def test_a_cross_entropy_still_finds_the_logits():
    assert_exact(deep.saturated)


def noisy_modules():
    return with_loss(deep.with_torch_modules)()


@pytest.mark.parametrize(
    "make", [lambda: deep.noisy(loss=rooted), pytest.param(noisy_modules, marks=only("torch"))]
)
def test_batch_norm_and_dropout_are_reported_once(make, caplog):
    with faults.unless_in_pieces(8):
        history = safe_fit(make(), np.tile(X, (2, 1)), np.tile(Y, (2, 1)), 16, 2, on_oom="accumulate", **QUIET)
    assert kinds(history) == ["accumulate", "inexact"]
    assert all(word in history.memguard.events[1].message for word in ("BatchNorm", "Dropout"))
    assert len(caplog.messages) == 2


def test_batch_norm_keeps_the_whole_batchs_pace():
    model, plain = (deep.sequential(layers.BatchNormalization, optimizer=SGD(0.0), loss=rooted) for _ in "ab")
    x, y = np.tile(X, (4, 1)), np.tile(Y, (4, 1))
    with faults.unless_in_pieces(20):
        safe_fit(model, np.repeat(X, 4, 0), y, 80, 5, on_oom="accumulate", **QUIET)
    plain.fit(x, y, 80, 5, **QUIET)
    assert_same_model(model, plain, 1e-4)


@pytest.mark.parametrize("seed", [None, 1])
def test_the_backward_pass_has_the_dropout_masks_of_the_forward_pass(seed):
    """The loss is linear in one weight. So that weight's gradient is the loss, if both have had the same masks."""

    def make():
        scale = layers.Dense(1, use_bias=False, kernel_initializer="ones")
        return keras.Sequential([keras.Input((50, 1)), scale, layers.Dropout(0.5, seed=seed)])

    model = zoo.compiled(make, SGD(1.0), lambda y, z: ops.mean(y * z))
    y = np.random.default_rng(0).normal(size=(12, 50, 1)).astype("float32")
    seen = []
    with faults.unless_in_pieces(3):
        for _ in range(2):
            before = model.get_weights()[0].item()
            loss = safe_fit(model, y * 0 + 1, y, 12, on_oom="accumulate", **QUIET).history["loss"][0]
            seen.append(before - model.get_weights()[0].item())
            assert seen[-1] == pytest.approx(loss / before, abs=1e-6)
    assert seen[0] != pytest.approx(seen[1])


@only("tensorflow", "torch")
def test_a_trained_tensor_that_a_layer_finds_by_itself_is_never_left_without_its_gradient():
    elsewhere = types.SimpleNamespace()

    class Scaled(coupled.Stepping):
        def update(self, x, y):
            def objective():
                elsewhere.scale = ops.exp(self.gain.kernel[0, 0])
                return rooted(y, self.body(x))

            return self.descend(self.trainable_weights, objective)

    def make():
        body, gain = Block(lambda block, x: x * elsewhere.scale), layers.Dense(1, use_bias=False)
        elsewhere.scale = 1.0
        body(X[:2]), gain(X[:2])
        return Scaled(body=body, gain=gain)

    if BACKEND == "tensorflow":
        return assert_exact(lambda: coupled.stepping(make)) and None
    with faults.unless_in_pieces(3), pytest.raises(RuntimeError, match="cannot be accumulated"):
        safe_fit(coupled.stepping(make), X, Y, 10, on_oom="accumulate", **QUIET)


def test_pieces_are_cut_into_segments_where_one_row_does_not_fit_otherwise():
    def cured(engine, batch):
        return engine.recomputer.way.share == 1 and batch.rows <= engine.recomputer.way.pieces

    model, plain = (deep.sequential(loss=rooted) for _ in "ab")
    with faults.above(0, cured=cured):
        history = safe_fit(model, X, Y, 4, on_oom="accumulate", **QUIET)
    plain.fit(X, Y, 4, **QUIET)
    assert kinds(history) == ["accumulate", "recompute"]
    assert_same_model(model, plain)


@only("torch")
def test_a_torch_optimizer_keeps_its_batch_and_its_rate():
    from torch import optim

    class Own(zoo.Chain):
        def train_step(self, data):
            self.inner.zero_grad()
            (loss := ops.mean((self(data[0]) - data[1]) ** 2)).backward()
            self.inner.step()
            self.schedule.step()
            return {"loss": loss}

    def make():
        model = zoo.compiled(lambda: Own(*deep.stack(), layers.Dense(1)))
        model(X[:2])
        model.inner = optim.Adam(model.parameters(), 0.01)
        model.schedule = optim.lr_scheduler.StepLR(model.inner, 2, 0.5)
        return model

    assert_exact(make, on_oom="halve")


@pytest.mark.parametrize("place", [couplings.in_compute_loss, couplings.in_a_layer])
def test_validation_gives_a_loss_of_the_models_own_the_whole_batch(place):
    def make():
        return place(couplings.survival)

    x, y = couplings.X, couplings.Y
    with faults.unless_in_pieces(6):
        history = safe_fit(model := make(), x, y, 24, 2, validation_data=(x, y), **QUIET)
        score = safe_evaluate(model, x, y, 48, verbose=0)
    assert kinds(history) == ["accumulate", "split"]
    assert_same_history(history, (plain := make()).fit(x, y, 24, 2, validation_data=(x, y), **QUIET))
    assert_close(score, plain.evaluate(x, y, 48, verbose=0))
