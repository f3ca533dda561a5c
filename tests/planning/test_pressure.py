"""Memory that is taken for a while, and calls that go on from an earlier one."""

import contextlib
import json
import resource
import threading
import time
from unittest import mock

import children
import faults
import keras
import large
import numpy as np
import pytest
from children import MIB, Child, in_child
from keras.optimizers import SGD, Adam
from models import BACKEND, assert_close, assert_same_model, mlp, table, wide, wide_data
from needs import need, room_for

from keras_memguard import MemoryLogger, backends, safe_fit
from keras_memguard.__main__ import main
from keras_memguard.planning import foresight, meters, pressure
from keras_memguard.planning.budget import Budget, budget

QUIET = {"shuffle": False, "verbose": 0}
X, Y = table(32)
ROWS = 1024


def at_each_epoch(action):
    return keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: action(epoch))


def after_each_epoch(action):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: action(epoch))


def changes(report):
    return [(event.kind, event.epoch, event.new_batch_size) for event in report.events]


def by_hand(model, data, rate, report, epochs, power):
    """At the sizes that the report gives."""
    size = piece = report.requested_batch_size
    sizes = {(event.epoch, event.step): event.new_batch_size for event in report.events if event.new_batch_size}
    for epoch, step in np.ndindex(epochs, len(data[0]) // size):
        piece = sizes.get((epoch, step), piece)
        model.optimizer.learning_rate = rate * (piece / size) ** power
        for start in range(step * size, (step + 1) * size, piece):
            model.train_on_batch(*(array[start : start + piece] for array in data))
    return model


def crowded_for_an_epoch(guarded):
    children.cap(room_for(ROWS * 2))
    model, held = wide(noisy=False), []
    devices = backends.active().devices(model)

    def crowd(epoch):
        while epoch == 1 and budget(devices, None).free > need(ROWS * 2 // 3) * MIB:
            held.append(children.ballast(8))

    callbacks = [at_each_epoch(crowd), after_each_epoch(lambda epoch: held.clear() or time.sleep(0.3))]
    history = (safe_fit if guarded else keras.Model.fit)(
        model, *wide_data(ROWS * 2), ROWS, 4, callbacks=callbacks, **QUIET
    )
    return model.get_weights(), getattr(history, "memguard", None)


@pytest.mark.capped
@pytest.mark.slow
def test_the_batch_goes_back_up_when_the_memory_does():
    weights, report = in_child(crowded_for_an_epoch, True)
    plain = Child(crowded_for_an_epoch, False)
    assert changes(report)[0][:2] == ("halve", 1) and changes(report)[-1] == ("grow", 2, ROWS)
    assert [row["batch_size"] for row in report.memory] == [ROWS, report.batch_size, ROWS, ROWS]
    assert_close(
        weights, by_hand(wide(noisy=False), wide_data(ROWS * 2), 2**-8, report, 4, 0.5).get_weights(), 1e-4
    )
    assert large.fails(plain)


def squeezed_for_a_moment(guarded):
    """From outside, as by another program: what this process may use falls, and what it uses does not."""
    children.warm_up()
    children.limit_data(room_for(ROWS * 4))
    model, usual = wide(noisy=False), resource.getrlimit(resource.RLIMIT_DATA)

    def squeeze(epoch):
        if epoch == 1:
            time.sleep(0.3)
            threading.Timer(4, resource.setrlimit, (resource.RLIMIT_DATA, usual)).start()
            children.limit_data(need(ROWS // 3))
            time.sleep(1)  # The guard may look as seldom as this.

    fit = safe_fit if guarded else keras.Model.fit
    history = fit(model, *wide_data(ROWS * 2), ROWS, 3, callbacks=[at_each_epoch(squeeze)], **QUIET)
    return model.get_weights(), getattr(history, "memguard", None)


def measured_then_squeezed(guarded):
    need(1)  # It has to come before any use of the framework.
    return squeezed_for_a_moment(guarded)


@pytest.mark.capped
@pytest.mark.slow
def test_pressure_that_passes_in_a_moment_changes_nothing():
    weights, report = in_child(measured_then_squeezed, True)
    assert report.batch_size == ROWS and {event.kind for event in report.events} <= {"retry"}
    (expected := wide(noisy=False)).fit(*wide_data(ROWS * 2), ROWS, 3, **QUIET)
    assert_close(weights, expected.get_weights(), 1e-4)
    assert large.fails(Child(measured_then_squeezed, False))


@contextlib.contextmanager
def a_card_that_is_shared(is_crowded):
    """Steps on over 8 rows fail while another program holds most of it."""

    def stated(*_):
        return Budget("on GPU:0", (2**9 if is_crowded() else 2**12) * MIB, 2**12 * MIB, hard=False)

    with (
        faults.failing(lambda mode, batch: batch.rows > 8 and is_crowded()) as failed,
        mock.patch.object(foresight, "budget", stated),
        mock.patch.object(pressure, "PATIENCE_SECONDS", 0.1),
    ):
        yield failed


def shared(crowded_epochs, epochs, model, callbacks=(), **options):
    """The memory is always back at an epoch's end."""
    now = [None]
    told = [at_each_epoch(lambda epoch: now.append(epoch)), after_each_epoch(lambda epoch: now.append(None))]
    with a_card_that_is_shared(lambda: now[-1] in crowded_epochs):
        return safe_fit(model, X, Y, 16, epochs, callbacks=[*told, *callbacks], **QUIET, **options).memguard


@pytest.mark.core
def test_the_result_and_the_log_are_those_of_the_sizes_that_it_ran_at(tmp_path, capsys):
    log = tmp_path / "memory.jsonl"
    report = shared({1}, 4, model := mlp(Adam(0.02)), [MemoryLogger(log)])
    assert changes(report) == [("halve", 1, 8), ("grow", 2, 16)]
    assert_same_model(model, by_hand(mlp(Adam(0.02)), (X, Y), 0.02, report, 4, 0.5))
    rows = [row for row in map(json.loads, log.read_text().splitlines()) if row["finished"]]
    assert [(row["batch_size"], row["learning_rate_scale"]) for row in rows] == [
        (16, 1),
        (8, 0.5**0.5),
        (16, 1),
        (16, 1),
    ]
    assert main(["show", str(log)]) == 0
    assert [line.split()[:3] for line in capsys.readouterr().out.splitlines()[1:4]] == [
        ["epoch", "batch", "rate"],
        ["1", "16", "x1"],
        ["2", "8", "x0.707"],
    ]


@pytest.mark.once
def test_a_size_that_keeps_failing_is_tried_ever_less_often():
    report = shared({1, 3, 6, 11}, 14, model := mlp(SGD(0.04)))
    assert [epoch for kind, epoch, _ in changes(report) if kind == "grow"] == [2, 5, 10]
    assert [epoch for kind, epoch, _ in changes(report) if kind == "halve"] == [1, 3, 6, 11]
    assert_same_model(model, by_hand(mlp(SGD(0.04)), (X, Y), 0.04, report, 14, 1))


@pytest.mark.parametrize("on_oom", ["halve", "accumulate"])
def test_a_second_call_neither_fails_measures_compiles_nor_warns(on_oom, caplog):
    calls = []

    class Noting(keras.layers.Layer):
        def call(self, x):
            calls.append(x.shape[0])
            return x

    model, expected = mlp(SGD(0.04), hidden=[Noting]), mlp(SGD(0.02 if on_oom == "halve" else 0.04))
    with a_card_that_is_shared(lambda: True) as failed:
        first = safe_fit(model, X, Y, 16, on_oom=on_oom, **QUIET).memguard
        calls.clear(), failed.clear(), caplog.clear()
        with mock.patch.object(meters.Meter, "measure", side_effect=AssertionError):
            second = safe_fit(model, X, Y, 16, on_oom=on_oom, **QUIET).memguard
    assert (failed, caplog.messages) == ([], [])
    assert set(calls) == ({8} if BACKEND == "torch" else set())  # A compiled step runs no Python.
    assert changes(second) == changes(first) == [(on_oom, 0, 8)]
    expected.fit(X, Y, 8 if on_oom == "halve" else 16, 2, **QUIET)
    assert_same_model(model, expected)


@pytest.mark.once
@pytest.mark.parametrize(("size", "is_crowded"), [(16, False), (12, True)])
def test_a_later_call_gets_its_try_with_more_memory_or_another_batch_size(size, is_crowded):
    model = mlp()
    with a_card_that_is_shared(lambda: True):
        safe_fit(model, X, Y, 16, **QUIET)
    with a_card_that_is_shared(lambda: is_crowded) as failed:
        report = safe_fit(model, X, Y, size, **QUIET).memguard
    assert (failed, report.batch_size) == (([("train", 12)], 6) if is_crowded else ([], 16))
