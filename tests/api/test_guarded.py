"""`guarded` and `run`: calls that somebody else makes."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import children
import faults
import keras
import large
import numpy as np
import pytest
import zoo
from keras.optimizers import SGD, Adam
from models import BACKEND, NOISY, assert_close, assert_same_history, assert_same_model, mlp, table, wide, wide_data
from needs import room_for

from keras_memguard import MemoryGuard, guarded, safe_fit
from keras_memguard.planning import foresight

QUIET = {"shuffle": False, "verbose": 0}
X, Y = table(32)


def program(model, size):
    history = model.fit(X, Y, size, 2, validation_data=(X, Y), **QUIET)
    steps = [model.train_on_batch(X[i : i + size], Y[i : i + size]) for i in range(0, 32, size)]
    results = (
        model.evaluate(X, Y, verbose=0),
        model.predict(X, verbose=0),
        model.test_on_batch(X, Y),
        model.predict_on_batch(X),
    )
    return history, steps, results


@pytest.mark.core
def test_while_memory_suffices_every_call_is_keras_own_and_nothing_is_left():
    before, model, plain = dict(vars(keras.Model)), mlp("adam", metrics=["mae"]), mlp("adam", metrics=["mae"])
    with guarded() as summary:
        history, *results = program(model, 16)
    expected, *plain_results = program(plain, 16)
    assert_same_history(history, expected)
    assert_close(results, plain_results)
    assert_same_model(model, plain)
    assert summary.calls == {"train_on_batch": 2} | dict.fromkeys(
        ["fit", "evaluate", "predict", "test_on_batch", "predict_on_batch"], 1
    )
    assert "Nothing had to be changed" in str(summary)
    assert vars(keras.Model) == before and faults.has_nothing_of_ours(model)


def test_every_call_recovers(caplog):
    model, by_hand = mlp(Adam(0.02), hidden=NOISY), mlp(Adam(0.02 * 0.5**0.5), hidden=NOISY)
    keras.utils.set_random_seed(1)
    with faults.above(8), guarded() as summary:
        results = program(model, 16)[2]
    keras.utils.set_random_seed(1)
    assert_close(results, program(by_hand, 8)[2])
    assert_same_model(model, by_hand)
    assert [report.batch_size for report in summary.reports[:2]] == [8, 8]
    assert "call 1 of `train_on_batch`" in str(summary) and len(caplog.messages) == len(set(caplog.messages))


def test_a_later_failure_undoes_only_its_own_call():
    """The weights are clipped between two calls, as a critic's are, so no earlier copy of them would do."""

    def loop(model, sizes):
        for size, rate in sizes:
            model.optimizer.learning_rate = rate
            for start in range(0, 32, size):
                model.train_on_batch(X[start : start + size].astype("float64"), Y[start : start + size])
            model.set_weights([np.clip(weight, -0.01, 0.01) for weight in model.get_weights()])
        return model

    def large_model():
        return mlp(SGD(0.04), hidden=[lambda: keras.layers.Dense(2**15)])

    with faults.nth(2), guarded():
        model = loop(large_model(), [(32, 0.04)] * 4)
    assert_same_model(model, loop(large_model(), [(32, 0.04)] * 2 + [(16, 0.02)] * 2))


def test_with_no_room_for_a_copy_a_later_failure_says_so(monkeypatch):
    foresee = foresight.Foresight.foresee

    def without_room(*args):
        fit, forecast = foresee(*args)
        return fit, forecast._replace(copies_fit=False)

    monkeypatch.setattr(foresight.Foresight, "foresee", without_room)
    model = mlp(hidden=[lambda: keras.layers.Dense(2**15)])
    with faults.nth(1), guarded():
        model.train_on_batch(X, Y)
        with pytest.raises(RuntimeError, match="could not be undone"):
            model.train_on_batch(X, Y)


@pytest.mark.once
def test_own_options_win_and_any_thread_and_override_is_guarded():
    class Overriding(zoo.Chain):
        def fit(self, both, **kwargs):
            return super().fit(*both, batch_size=16, **kwargs)

    model, guard = zoo.compiled(lambda: Overriding(keras.layers.Dense(1)), "sgd", "mse"), MemoryGuard()
    with faults.above(8), guarded(on_oom="accumulate") as summary:
        own = safe_fit(mlp(), X, Y, 16, **QUIET).memguard
        mlp().fit(X, Y, 16, callbacks=[guard], **QUIET)
        (thread := threading.Thread(target=model.fit, args=[(X, Y)], kwargs=QUIET)).start()
        thread.join()
        with guarded(on_oom="raise"), pytest.raises(RuntimeError, match='on_oom="raise"'):
            mlp().train_on_batch(X, Y)
    kinds = [[event.kind for event in report.events] for report in (own, guard.report, summary.reports[-1])]
    assert kinds == [["halve"], ["halve"], ["accumulate"]] and summary.reports[-1].streamed


def test_the_block_keeps_no_model_alive():
    with guarded():
        (model := mlp()).train_on_batch(X, Y)
        gone = weakref.ref(model)
        del model
        gc.collect()
        assert gone() is None


@pytest.mark.once
def test_bad_options_change_nothing():
    with pytest.raises(ValueError, match="`on_oom`"), guarded(on_oom="retry"):
        pass
    assert "fit" not in vars(keras.Model)


def a_loop_under_a_cap(is_guarded):
    children.cap(room_for(1024))
    model, data = wide(noisy=False), wide_data(8192)
    if not is_guarded:
        return model.train_on_batch(*data), model.get_weights()
    with guarded(on_oom="halve") as summary:
        for _ in range(2):
            model.train_on_batch(*data)
    return model.get_weights(), summary.reports[0]


@pytest.mark.capped
def test_a_loop_of_train_on_batch_under_a_real_cap():
    weights, report = children.in_child(a_loop_under_a_cap, True)
    plain = children.Child(a_loop_under_a_cap, False)
    by_hand, (x, y) = wide(noisy=False), wide_data(8192)
    sizes, size = {event.step: event.new_batch_size for event in report.events if event.new_batch_size}, None
    for call in range(2):
        size = sizes.get(call, size)
        by_hand.optimizer.learning_rate = 2**-8 * (size / 8192) ** 0.5
        by_hand.fit(x, y, size, **QUIET)
    assert_close(weights, by_hand.get_weights(), 1e-4)
    assert large.fails(plain)


SCRIPT = """\
import os, sys
assert not {"keras", "numpy"} & sys.modules.keys()
os.environ["KERAS_BACKEND"] = sys.argv[1]
import children, keras, beside
from models import wide, wide_data
children.cap(int(sys.argv[2]))
model = wide(noisy=False)
model.fit(*wide_data(8192), 8192, verbose=0)
model.get_weights()
print(__name__, keras.backend.backend(), sys.argv[3:], beside.VALUE)
sys.exit(7)
"""


def python(*arguments):
    settings = {
        "KERAS_BACKEND": "none of them",
        "PYTHONPATH": f"{Path(__file__).parents[1]}:{os.environ.get('PYTHONPATH', '')}",
    }
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


@pytest.mark.capped
@pytest.mark.slow
def test_run_guards_a_program_that_fails_by_itself(tmp_path):
    (script := tmp_path / "my train.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("VALUE = 3")
    program = [script, BACKEND, children.in_child(room_for, 1024), "--on-oom", "--", "-h"]
    ended = python("-m", "keras_memguard", "run", "--on-oom", "accumulate", *program)
    assert (ended.returncode, ended.stdout) == (7, f"__main__ {BACKEND} ['--on-oom', '--', '-h'] 3\n"), ended.stderr
    assert "computed in pieces" in ended.stderr.split("keras_memguard: guarded these calls")[1]
    assert python(*program).returncode not in (0, 7)


@pytest.mark.once
def test_run_leaves_errors_to_the_program_and_tells_its_own_at_once(tmp_path):
    (script := tmp_path / "train.py").write_text("print('started')\nraise KeyError('its own')")
    ended = python("-m", "keras_memguard", "run", script)
    assert ended.returncode == 1 and ended.stderr.splitlines()[-2:] == [
        "KeyError: 'its own'",
        "keras_memguard: the program has not imported Keras 3.",
    ]
    for arguments, cause in ((["--memory-limit", "6", script], "memory_limit"), ([tmp_path / "no.py"], "no.py")):
        ended = python("-m", "keras_memguard", "run", *arguments)
        assert (
            (ended.returncode, ended.stdout) == (1, "")
            and cause in ended.stderr
            and "Traceback" not in ended.stderr
        )
