"""Losses and metrics that tie the rows of a batch together."""

import importlib

import children
import couplings
import faults
import keras
import numpy as np
import pytest
import zoo
from couplings import BY_ORDER, BY_SIZE, ROWS, X, Y, compiled, in_a_layer, in_compute_loss, in_train_step
from keras import layers, ops
from models import BACKEND, assert_close, assert_same_history, assert_same_model
from strategies.test_accumulation import HUNGER, Hungry, room_for_hungry

from keras_memguard import backends, safe_evaluate, safe_fit
from keras_memguard.core import coupling

QUIET = {"shuffle": False, "verbose": 0}
ELSEWHERE = [in_compute_loss, in_a_layer, in_train_step]


def inexact(history):
    return " ".join(event.message for event in history.memguard.events if event.kind == "inexact")


def assert_refused(make, most, reason, **options):
    """Not even the whole batch's outputs fit."""
    model, untrained = make(), make()
    model(X[:2]), untrained(X[:2])
    with faults.above(most), pytest.raises(RuntimeError, match=f"(?s)OOM.*was not split: .*{reason}"):
        safe_fit(model, X, Y, ROWS, min_batch_size=most, **QUIET, **options)
    assert_same_model(model, untrained, 0)


def assert_kept_whole(make, most, reason, **options):
    with faults.unless_in_pieces(most):
        history = safe_fit(model := make(), X, Y, ROWS, **QUIET, **options)
    (event,) = history.memguard.events
    assert event.kind == "accumulate" and reason in event.message
    assert_same_history(history, (plain := make()).fit(X, Y, ROWS, **QUIET))
    assert_same_model(model, plain)


@pytest.mark.parametrize(
    ("place", "loss"),
    [
        *((compiled, loss) for loss in BY_ORDER),
        (in_compute_loss, couplings.triplets),
        (in_a_layer, couplings.survival),
        (in_train_step, couplings.first_half_labelled),
        (in_train_step, couplings.two_views),
    ],
)
def test_a_loss_that_depends_on_the_order_is_never_halved(place, loss):
    assert_kept_whole(lambda: place(loss), 24, "depends on the order")


@pytest.mark.parametrize("place", [compiled, in_train_step])
def test_the_order_shows_through_batch_norm_and_dropout(place):
    assert_refused(lambda: place(couplings.two_views, noisy=True), 24, "depends on the order")


@pytest.mark.core
def test_the_order_is_tested_even_where_one_row_fits():
    assert_kept_whole(lambda: compiled(couplings.survival), 1, "depends on the order")


def test_the_order_shows_through_noise_that_the_step_draws_itself():
    def noisy_views(y, z):
        return couplings.two_views(y, z + 0.05 * keras.random.normal(ops.shape(z), seed=model.seeds))

    model = in_compute_loss(noisy_views)
    vars(model).update(seeds=keras.random.SeedGenerator(0))
    model._seed_generators.append(model.seeds)
    with faults.above(24), pytest.raises(RuntimeError, match="depends on the order"):
        safe_fit(model, X, Y, ROWS, min_batch_size=24, **QUIET)


@pytest.mark.parametrize("place", [compiled, *ELSEWHERE])
def test_a_loss_that_halving_would_move_keeps_its_batch(place):
    assert_kept_whole(lambda: place(couplings.in_batch_negatives), 12, "changes with the batch size")


@pytest.mark.parametrize("place", [compiled, in_compute_loss])
def test_a_loss_that_halving_hardly_moves_is_halved(place):
    with faults.unless_in_pieces(24):
        events = safe_fit(place(couplings.dice), X, Y, ROWS, **QUIET).memguard.events
    assert [event.kind for event in events] == ["halve", "inexact"]


@pytest.mark.parametrize(
    ("place", "loss"),
    [*((compiled, loss) for loss in [*BY_SIZE, "dice"]), *zip(ELSEWHERE, BY_SIZE, strict=True)],
)
def test_where_its_outputs_do_not_fit_a_loss_that_does_not_add_up_is_halved_with_a_notice(place, loss):
    model = place(loss, noisy=True)
    with faults.above(12):
        history = safe_fit(model, X, Y, ROWS, 2, min_batch_size=12, **QUIET)
    expected = place(loss, 0.01, noisy=True)
    expected.fit(X, Y, 12, 2, **QUIET)
    assert_same_model(model, expected)
    assert "changes with the batch size" in inexact(history)


@pytest.mark.parametrize(
    ("place", "loss", "most"),
    [
        *((compiled, loss, most) for loss, most in zip(BY_SIZE, (1, 6, 24), strict=True)),
        (in_compute_loss, couplings.per_token, 12),
        (in_compute_loss, couplings.total, 12),
        (in_a_layer, couplings.dice, 12),
    ],
)
def test_where_its_outputs_do_not_fit_a_loss_that_does_not_add_up_is_not_accumulated(place, loss, most):
    assert_refused(lambda: place(loss), most, "cannot be accumulated", on_oom="accumulate")


@pytest.mark.parametrize("place", [compiled, in_train_step])
def test_a_loss_is_not_halved_to_a_size_at_which_it_has_no_gradient(place):
    assert_kept_whole(lambda: place(couplings.in_batch_negatives), 1, "the samples of a batch")
    assert_refused(lambda: place(couplings.in_batch_negatives), 1, "no usable gradient")


@pytest.mark.parametrize("place", [compiled, *ELSEWHERE])
def test_batch_norm_and_dropout_are_not_coupling(place):
    model = place(couplings.mean, noisy=True)
    with faults.above(12):
        history = safe_fit(model, X, Y, ROWS, **QUIET)
    expected = place(couplings.mean, 0.01, noisy=True)
    expected.fit(X, Y, 12, **QUIET)
    assert_same_model(model, expected)
    assert not inexact(history)


@pytest.mark.parametrize("make", [zoo.vae, pytest.param(zoo.gan, marks=pytest.mark.only("tensorflow", "torch"))])
def test_sampling_is_not_coupling(make):
    with faults.above(12):
        history = safe_fit(make(), X, batch_size=ROWS, **QUIET)
    assert [event.kind for event in history.memguard.events] == ["halve"]


@pytest.mark.only("tensorflow", "torch")
@pytest.mark.parametrize("source", ["framework", "numpy"])
def test_noise_from_outside_keras_is_not_coupling(source):
    def noisy(x):
        if source == "numpy":
            return x + ops.convert_to_tensor(np.random.normal(size=x.shape), "float32")
        framework = importlib.import_module(BACKEND)
        return x + (framework.randn_like(x) if BACKEND == "torch" else framework.random.normal(x.shape))

    model = zoo.compiled(lambda: zoo.Chain(layers.Dense(3), noisy), "sgd", couplings.mean, run_eagerly=True)
    with faults.above(12):
        assert [event.kind for event in safe_fit(model, X, Y, ROWS, **QUIET).memguard.events] == ["halve"]


def test_half_precision_does_not_hide_a_loss_that_nearly_adds_up():
    def make():
        return zoo.compiled(lambda: zoo.Chain(layers.Dense(3, dtype="mixed_bfloat16")), "sgd", couplings.dice)

    assert_refused(make, 24, "cannot be accumulated", on_oom="accumulate")


def test_the_allowance_for_a_cards_rounding_does_not_hide_a_loss_that_nearly_adds_up(monkeypatch):
    monkeypatch.setattr(backends.active().devices, "has_accelerator", lambda _: True)

    def loss(y, z):  # Its pieces' gradients are about 0.4% off.
        return couplings.mean(y, z) + 0.025 * couplings.per_token(y, z)

    assert_refused(lambda: in_compute_loss(loss), 12, "cannot be accumulated", on_oom="accumulate")


@pytest.mark.parametrize(("place", "loss"), [(compiled, couplings.total), (in_a_layer, couplings.mean)])
def test_where_its_outputs_do_not_fit_a_loss_that_adds_up_is_accumulated_exactly(place, loss):
    model, plain = place(loss), place(loss)
    with faults.above(7):
        history = safe_fit(model, X, Y, 28, 2, on_oom="accumulate", min_batch_size=7, **QUIET)
    assert_same_history(history, plain.fit(X, Y, 28, 2, **QUIET))
    assert_same_model(model, plain)


@pytest.mark.parametrize("place", [compiled, in_train_step])
def test_sgd_keeps_its_rate_on_a_sum_that_does_not_say_so(place):
    model, expected = place(couplings.total), place(couplings.total)
    with faults.above(12):
        safe_fit(model, X, Y, ROWS, **QUIET)
    expected.fit(X, Y, 12, **QUIET)
    assert_same_model(model, expected)


def rmse(y, z):
    return ops.sqrt(ops.mean((y - z) ** 2))


class WorstBatch(keras.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y, z, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.std(y - z)))

    def result(self):
        return self.worst + 0


def measured():
    metrics = [rmse, "mae", WorstBatch(), keras.metrics.CosineSimilarity(axis=0), keras.losses.Dice()]
    return compiled("mse", metrics=metrics, weighted_metrics=[couplings.per_token])


@pytest.mark.core
def test_function_metrics_get_the_whole_batchs_outputs():
    weights = np.linspace(0.5, 2, ROWS)
    arguments = {"sample_weight": weights, "validation_data": (X, Y, weights), **QUIET}
    with faults.above(7):
        history = safe_fit(measured(), X, Y, 28, 2, on_oom="accumulate", **arguments)
    assert_same_history(history, measured().fit(X, Y, 28, 2, **arguments))
    assert not inexact(history)


@pytest.mark.parametrize("loss", [couplings.two_views, couplings.per_token, "dice"])
def test_evaluation_gives_a_coupled_loss_the_whole_batchs_outputs(loss):
    model = compiled(loss, metrics=[rmse])
    with faults.above(5):
        actual = safe_evaluate(model, X, Y, 28, verbose=0)
    assert_close(actual, model.evaluate(X, Y, 28, verbose=0))


def test_masks_and_several_outputs_reach_what_is_gathered():
    def squared(y, z):
        return ops.sum((y - z) ** 2, axis=-1)

    tokens = keras.Input((4,), dtype="int32")
    masked = layers.Dense(1, name="masked")(layers.Embedding(3, 2, mask_zero=True)(tokens))
    model = keras.Model(tokens, [masked, layers.Dense(3, name="plain")(ops.cast(tokens, "float32"))])
    model.compile("sgd", [squared, couplings.dice], metrics=[[squared], [rmse]])
    x, y = np.random.default_rng(0).integers(0, 3, (ROWS, 4)), [X[..., None], Y]
    with faults.above(7):
        actual = safe_evaluate(model, x, y, 28, verbose=0)
    assert_close(actual, model.evaluate(x, y, 28, verbose=0))


def test_outputs_that_do_not_fit_are_let_go_with_a_notice(caplog):
    class Greedy(keras.metrics.MeanAbsoluteError):
        def update_state(self, y, z, sample_weight=None):
            whole.append(z.shape[0])
            return super().update_state(y, z, sample_weight)

    whole = []
    model = compiled("mse", metrics=[Greedy()], run_eagerly=True)
    with faults.failing(lambda mode, batch: batch.rows > 12 or (whole and whole.pop() == ROWS)):
        actual = safe_evaluate(model, X, Y, ROWS, verbose=0)
    assert_close(actual, model.evaluate(X, Y, ROWS, verbose=0))
    assert "outputs do not fit" in caplog.text


@pytest.mark.parametrize(("loss", "refused"), [(couplings.survival, True), (couplings.dice, False)])
def test_evaluation_of_a_loss_of_the_models_own_whose_outputs_do_not_fit(loss, refused, caplog):
    with faults.above(12):
        if refused:
            with pytest.raises(RuntimeError, match="depends on the order"):
                safe_evaluate(in_compute_loss(loss), X, Y, ROWS, verbose=0)
        else:
            safe_evaluate(in_compute_loss(loss), X, Y, ROWS, verbose=0)
            assert "changes with the batch size" in caplog.text


def under_a_real_cap(loss, capped):
    if capped:
        children.cap(room_for_hungry())
    hungry = Hungry(HUNGER if capped else 4096)
    model = zoo.compiled(lambda: zoo.Chain(layers.Dense(4), hungry, layers.Dense(3)), "sgd", loss)
    history = safe_fit(model, np.tile(X, (3, 1)), np.tile(Y, (3, 1)), 3 * ROWS, **QUIET)
    return str(history.memguard), model.get_weights()


@pytest.mark.capped
def test_under_a_real_cap():
    ordered, sized = (
        children.Child(under_a_real_cap, loss, True) for loss in (couplings.two_views, couplings.dice)
    )
    said, weights = ordered.result()
    assert "stay whole for the loss, as the loss 'two_views' depends on the order" in said
    assert_close(weights, under_a_real_cap(couplings.two_views, False)[1])
    assert "changes with the batch size" in sized.result()[0]


@pytest.mark.once
def test_the_other_order_breaks_the_usual_pairings_at_every_size():
    for rows in range(4, 300, 2):
        order = coupling.shuffled(rows, rows)
        for shape in ((2, -1), (-1, 2)):
            before, after = (each.reshape(shape) for each in (np.arange(rows), order))
            pairs = [set(map(frozenset, each.T if shape[0] == 2 else each)) for each in (before, after)]
            assert pairs[0] != pairs[1], rows
