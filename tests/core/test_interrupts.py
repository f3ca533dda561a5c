"""Ctrl-C leaves a usable model, wherever it lands."""

import signal
import sys
import time
from collections import Counter

import faults
import numpy as np
import pytest
from faults import our_threads
from keras.optimizers import Adam
from models import NOISY, assert_close, assert_same_model, at_epoch, mlp, table, values

from keras_memguard import MemoryLogger, estimate_memory, safe_evaluate, safe_fit, safe_predict

X, Y = table()
QUIET = {"shuffle": False, "verbose": 0}


@pytest.fixture(autouse=True)
def default_handler():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def unheld_ctrl_c():
    raise KeyboardInterrupt


def run_until(point, call, press=ctrl_c):
    """Press as the call at `point` starts. Returns the points so far: (function, caller, line, nth time)."""
    points, counts = [], Counter()

    def watch(frame, event, _):
        if event == "call":
            site = (frame.f_code.co_name, frame.f_back.f_code.co_filename, frame.f_back.f_lineno)
            counts[site] += 1
            points.append((*site, counts[site]))
            if points[-1] == point:
                sys.setprofile(None)
                press()

    sys.setprofile(watch)
    try:
        call()
    except KeyboardInterrupt:
        assert points[-1] == point
    else:
        assert point not in points, "The interrupt was lost."
    finally:
        sys.setprofile(None)
    return points


def some(points, count):
    return [points[i] for i in np.random.default_rng(0).permutation(len(points))[:count]]


def assert_usable(model):
    assert faults.has_nothing_of_ours(model)
    assert not our_threads()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    everything = model.variables + model.optimizer.variables + model.metrics_variables
    assert all(np.isfinite(value).all() for value in values(everything))
    assert_close(*values([model(X), model(X, training=False)]))


def assert_learns(model):
    # After any finished fit with EMA, Keras on JAX shares each weight with its average, and cannot donate both.
    model.set_weights(before := model.get_weights())
    assert np.isfinite(model.fit(X, Y, 16, **QUIET).history["loss"][0])
    assert not np.array_equal(before[0], model.get_weights()[0])


@pytest.mark.core
def test_ctrl_c_at_any_point():
    model = mlp(Adam(2**-8, use_ema=True), hidden=NOISY)

    def fit():
        safe_fit(model, X[:32], Y[:32], 16, 2, 0, [MemoryLogger()], validation_data=(X[:16], Y[:16]))

    fit()
    points = run_until(None, fit)
    cleaning = [point for point in points if point[0] in ("__exit__", "close", "remove") and point[-1] == 1]
    for point in some(points, 30) + some(cleaning, 20):
        run_until(point, fit)
        assert_usable(model)
        assert float(model.optimizer.learning_rate) == 2**-8
    assert_learns(model)


def test_ctrl_c_lets_the_step_finish_and_starts_no_other():
    model = mlp(Adam(), hidden=NOISY)
    steps = iter(range(9))

    def press_in_the_second(mode, batch):
        if next(steps) == 1:
            ctrl_c()
            ctrl_c()

    with faults.failing(press_in_the_second), pytest.raises(KeyboardInterrupt):
        safe_fit(model, X, Y, 8, **QUIET)
    assert int(model.optimizer.iterations) == 2
    expected = mlp(Adam(), hidden=NOISY)
    expected.fit(X[:16], Y[:16], 8, **QUIET)
    assert_same_model(model, expected)


def test_an_interrupt_that_is_not_held_leaves_no_scope_open():
    model = mlp(hidden=NOISY, run_eagerly=True)

    def fit():
        safe_fit(model, X[:8], Y[:8], **QUIET)

    fit()
    points = run_until(None, fit)
    calls = [point for point in points if point[0] == "_maybe_reset_call_context"]
    no_grad = [point for point in points if point[0] == "__exit__" and "keras/src/backend/torch" in point[1]]
    for point in calls[-1:] + no_grad[-1:]:
        run_until(point, fit, unheld_ctrl_c)
        assert_usable(model)
        assert_learns(model)
    assert calls


@pytest.mark.parametrize("safe", [safe_fit, safe_evaluate, safe_predict])
def test_ctrl_c_within_a_step(safe):
    model = mlp(Adam(use_ema=True))
    x, y = table(2**17)  # More than one block, so that a thread is reading.
    with faults.above(0, error=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        safe(model, *(x, y)[: 1 + (safe is not safe_predict)], verbose=0)
    assert_same_model(model, mlp(), 0)
    assert faults.has_nothing_of_ours(model)
    assert not our_threads()


class SlowToLeave:
    def __init__(self, seconds):
        self.seconds, self.left = seconds, False

    def __enter__(self):
        pass

    def __exit__(self, *_):
        ctrl_c()
        time.sleep(self.seconds)
        self.left = True


@pytest.mark.once
@pytest.mark.parametrize(("seconds", "left"), [(1.2, True), (60, False)])
def test_one_ctrl_c_ends_a_callback_that_hangs(seconds, left):
    model, scope, woke = mlp(), SlowToLeave(seconds), []

    def hang():
        with scope:
            pass
        woke.append(time.sleep(60))

    with pytest.raises(KeyboardInterrupt):
        safe_fit(model, X, Y, callbacks=[at_epoch(0, hang)], **QUIET)
    assert (scope.left, woke) == (left, [])
    assert_usable(model)


@pytest.mark.once
@pytest.mark.parametrize("in_callback", [False, True])
def test_a_program_that_handles_ctrl_c_keeps_its_handler(in_callback):
    model = mlp()

    def stop(*_):
        model.stop_training = True

    def install():
        signal.signal(signal.SIGINT, stop)

    callbacks = [at_epoch(0, install) if in_callback else install(), at_epoch(1, ctrl_c)]
    assert safe_fit(model, X, Y, epochs=5, callbacks=list(filter(None, callbacks)), **QUIET).epoch == [0, 1]
    assert signal.getsignal(signal.SIGINT) is stop


def test_ctrl_c_while_a_trial_is_being_undone_leaves_no_trace():
    model = mlp(Adam(), hidden=NOISY)

    def estimate():
        estimate_memory(model, X, Y, 16)

    writes = [point for point in run_until(None, estimate) if point[0] == "write"]
    assert run_until(writes[0], estimate)[-1] == writes[0]
    assert_same_model(model, mlp(hidden=NOISY), 0)
    assert_usable(model)
