"""`on_oom="accumulate"` against an uncapped `model.fit` at the requested batch size."""

import children
import faults
import keras
import numpy as np
import pytest
import zoo
from children import BACKEND, in_child
from keras import layers, losses, ops, regularizers
from keras.optimizers import SGD, AdamW, schedules
from models import NOISY, assert_close, assert_same_model, at_epoch, mlp, table, unless_keras_3_15, values
from needs import room_for

from keras_memguard import safe_evaluate, safe_fit
from keras_memguard.state import snapshot, undo

QUIET = {"shuffle": False, "verbose": 0}
ROWS, SIZE = 170, 100  # Pieces of 25 or 13, and a short last batch.
RNG = np.random.default_rng(0)
TOKENS = RNG.integers(1, 9, (ROWS, 8)) * (np.arange(8) < np.linspace(1, 8, ROWS)[:, None])
X, Y = table(ROWS)
WEIGHTS = np.linspace(0.1, 3, ROWS, dtype="float32")
LABELS = (X[:, 0] > 0).astype("int32") + (X[:, 1] > 0)


class Hungry(layers.Layer):
    """Makes `size` floats for each sample, to keep until the backward pass."""

    def __init__(self, size):
        super().__init__()
        self.supports_masking, self.size = True, size

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        width = self.size // 512 // int(np.prod(x.shape[1:-1]))
        up = ops.convert_to_tensor(np.linspace(-1, 1, 4 * 512, dtype="float32").reshape(4, 512))
        spread = ops.relu(ops.matmul(ops.repeat(x[..., None, :], width, -2), up))
        return x + ops.mean(ops.matmul(spread, ops.transpose(up)), axis=-2) * 2**-21


HUNGER = 2**18


def hungry_job():
    model = zoo.compiled(lambda: zoo.Chain(layers.Dense(4), Hungry(HUNGER), layers.Dense(1)), "sgd", "mse")
    return model, *table(32)


def room_for_hungry():
    return room_for(40, hungry_job)


def tagger(hungry):
    """Masks, `ignore_class`, three reductions, several outputs, sparse gradients, clipping and weights."""
    tokens = keras.Input((8,), dtype="int32")
    masked = hungry(layers.Embedding(9, 4, mask_zero=True)(tokens))
    unmasked = layers.Dense(4)(layers.Embedding(9, 2)(tokens))
    outputs = [
        layers.Dense(9, name="a")(masked),
        layers.Dense(9, name="b")(unmasked),
        layers.Dense(9, name="c")(masked),
    ]
    model = keras.Model(tokens, [*outputs, layers.Dense(9, name="d")(unmasked)])
    loss = losses.SparseCategoricalCrossentropy
    options = [{}, {"ignore_class": 0}, {"reduction": "mean_with_sample_weight"}, {"reduction": "sum"}]
    model.compile(
        SGD(0.1, 0.9, global_clipnorm=0.5),
        [loss(from_logits=True, **given) for given in options],
        loss_weights=[1.0, 0.5, 2.0, 0.001],
        weighted_metrics=[["accuracy"], [], [], []],
    )
    return model, {"x": TOKENS, "y": [TOKENS] * 4, "sample_weight": [np.outer(WEIGHTS, np.ones(8))] * 4}


def classifier(hungry):
    """Class weights, both kinds of regulariser, a weight with no gradient, decay, EMA, a schedule, loss scaling."""
    penalties = {"kernel_regularizer": regularizers.L2(0.05), "activity_regularizer": regularizers.L1(0.002)}
    hidden = layers.Dense(4, "tanh", **penalties)
    inputs = keras.Input((4,))
    model = keras.Model(inputs, layers.Dense(3, "softmax")(hungry(hidden(inputs))))
    unused = layers.Layer()
    unused.add_weight(shape=(2,))
    unused.built, model.unused = True, unused
    adam = AdamW(schedules.CosineDecay(0.02, 6), weight_decay=0.3, clipvalue=0.1, use_ema=True, ema_momentum=0.5)
    model.compile(
        keras.optimizers.LossScaleOptimizer(adam), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model, {"x": X, "y": LABELS, "class_weight": {0: 3.0, 2: 0.3}}


def unreduced(hungry):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.Lambda(hungry, (4,)), layers.Dense(1)])
    model.compile(SGD(0.001), losses.MeanSquaredError(reduction=None))
    return model, {"x": X, "y": Y}


def train(make, capped):
    if capped:
        children.cap(room_for_hungry())
    keras.utils.set_random_seed(0)
    model, data = make(Hungry(HUNGER if capped else 4096))
    count = len(model.variables)
    fit = (lambda **kwargs: safe_fit(model, on_oom="accumulate", **kwargs)) if capped else model.fit
    history = fit(**data, batch_size=SIZE, epochs=3, **QUIET)
    assert len(model.variables) == count
    return values(model.weights + model.optimizer.variables), history.history, getattr(history, "memguard", None)


@pytest.mark.capped
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    "make", [tagger, classifier, pytest.param(unreduced, marks=pytest.mark.only("tensorflow"))]
)
def test_equals_the_whole_batch_under_a_real_cap(make):
    state, history, report = in_child(train, make, True)
    assert report.batch_size < SIZE
    assert report.learning_rate_scale == 1
    assert {event.kind for event in report.events} == {"accumulate"}
    assert_close((state, history), train(make, False)[:2])


def all_weights():
    """64 MiB of them."""
    children.return_freed_memory()
    stack = [keras.Input((1024,)), *(layers.Dense(1024) for _ in range(16))]
    return zoo.compiled(lambda: keras.Sequential(stack), "sgd", "mse")


def added_by_steps(accumulate):
    undo._STEP_SHARE, snapshot._RUN_SHARE = 0, 1e-9  # One snapshot, before the count starts.
    model, x, marks = all_weights(), np.ones((32, 1024), "float32"), []
    start = at_epoch(1, lambda: marks.append(children.reset_high_water()))
    with faults.above(8):
        if accumulate:
            safe_fit(model, x, x, 32, 3, 0, [start], on_oom="accumulate")
        else:
            model.fit(x, x, 8, 3, 0, [start])
    return (children.high_water() - marks[0]) / children.MIB


@pytest.mark.slow
def test_it_takes_one_extra_copy_of_the_gradients():
    """A TensorFlow piece holds all its gradients, where a plain step there updates one layer after another."""
    plain, accumulated = (in_child(added_by_steps, accumulate) for accumulate in (False, True))
    assert accumulated < (plain if BACKEND == "jax" else max(plain, 64)) + 64 * 1.4


def without_room_for_both_copies(rows):
    model, x = all_weights(), np.ones((rows, 1024), "float32")
    model.fit(x[:2], x[:2], verbose=0)
    limit = children.reset_high_water() + 140 * children.MIB
    try:
        return safe_fit(model, x, x, rows, verbose=0, on_oom="accumulate", memory_limit=limit).memguard.batch_size
    except MemoryError as error:
        return error.__notes__[-1]


@pytest.mark.slow
@pytest.mark.only("tensorflow", "jax")
def test_pieces_that_would_pass_the_limit_with_their_gradients_are_not_started():
    assert in_child(without_room_for_both_copies, 64) == 64  # A batch that fits whole needs no second copy.
    note = in_child(without_room_for_both_copies, 2048)
    assert 'on_oom="halve"` would save about 64.' in note
    assert "One sample is too large" not in note


@pytest.mark.core
@unless_keras_3_15("its masked losses change the weights in place, so metrics depend on the batch", on="torch")
def test_switches_on_mid_run_with_uneven_pieces():
    keras.utils.set_random_seed(0)
    model, data = tagger(layers.Identity())
    keras.utils.set_random_seed(0)
    plain = tagger(layers.Identity())[0]
    with faults.nth(2, 4, 7):
        history = safe_fit(model, **data, batch_size=SIZE, epochs=3, on_oom="accumulate", **QUIET)
    assert [(event.epoch, event.new_batch_size) for event in history.memguard.events] == [(1, 13)]
    assert_close(history.history, plain.fit(**data, batch_size=SIZE, epochs=3, **QUIET).history)
    assert_same_model(model, plain)
    with faults.above(30):
        actual = safe_evaluate(model, **data, batch_size=SIZE, verbose=0)
    assert_close(actual, plain.evaluate(**data, batch_size=SIZE, verbose=0))


def test_what_cannot_be_exact_is_said_once_and_batch_norm_keeps_its_pace(caplog):
    def own(y_true, y_pred):
        return ops.mean((y_true - y_pred) ** 2)

    model, plain = (mlp(SGD(0.0), own, hidden=NOISY) for _ in range(2))
    with faults.above(25):
        report = safe_fit(model, X, Y, SIZE, 3, on_oom="accumulate", **QUIET).memguard
    plain.fit(X, Y, SIZE, 3, **QUIET)
    (message,) = [event.message for event in report.events if event.kind == "inexact"]
    assert all(word in message for word in ("BatchNorm", "Dropout", "'own'"))
    assert caplog.messages.count(message) == 1
    # Updating at each piece would have moved the variance by 0.15 more.
    assert_close(model.layers[1].moving_variance.numpy(), plain.layers[1].moving_variance.numpy(), 2e-3)


def test_float8_is_refused_before_training():
    model = mlp()
    model.quantize("float8")
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r'float8.*on_oom="halve"'):
        safe_fit(model, X, Y, on_oom="accumulate")
    assert int(model.optimizer.iterations) == 0


@pytest.mark.parametrize(
    ("make", "reason"), [(zoo.vae, "`train_step` of its own"), (lambda: mlp(loss=losses.Tversky()), "tversky")]
)
def test_what_does_not_add_up_is_refused_where_its_outputs_do_not_fit(make, reason):
    model = make()
    with faults.above(50), pytest.raises(RuntimeError, match=f'{reason}.*on_oom="halve"'):
        safe_fit(model, X, None if make is zoo.vae else Y, SIZE, on_oom="accumulate", min_batch_size=50, **QUIET)
    assert int(model.optimizer.iterations) == 0
