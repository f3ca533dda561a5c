"""`MemoryLogger`, leak forecasts, the log file and the report."""

import csv
import gc
import json
import logging
import multiprocessing
import os
import signal
import time
from pathlib import Path

import children
import faults
import keras
import numpy as np
import pytest
import zoo
from children import MIB, Child, in_child
from keras import layers
from models import NOISY, mlp, table, wide, wide_data

from keras_memguard import MemoryLogger, Report, safe_fit
from keras_memguard.__main__ import main
from keras_memguard.api import logger
from keras_memguard.monitoring import logfile
from keras_memguard.monitoring.leaks import Usage, find_leak
from keras_memguard.reporting.report import Event

X, Y = table()
once = pytest.mark.once
Lambda = keras.callbacks.LambdaCallback


def spike():
    """In one step of the third epoch, after a higher peak before training."""
    np.ones(600 * MIB, "uint8")
    model, steps = mlp(), iter(range(99))
    spiking = Lambda(on_train_batch_begin=lambda *_, **__: next(steps) == 5 and np.ones(400 * MIB, "uint8").sum())
    history = safe_fit(model, X, Y, 25, 5, 0, [spiking, MemoryLogger()])
    return history.history, history.memguard.memory


def test_a_spike_shows_in_its_epoch_alone():
    history, rows = in_child(spike)
    for peaks in (history["host_peak_mb"], [row["host_peak_mb"] for row in rows]):
        above = np.subtract(peaks, history["host_mem_mb"])
        assert above[2] == pytest.approx(400, abs=20)
        assert np.delete(above, 2).max() < 50
    assert set(history) == {"loss", "host_mem_mb", "host_peak_mb"}


def hold(ready, done):
    block = np.ones(200 * MIB, "uint8")
    ready.set()
    done.wait(30)
    del block


def with_worker():
    context = multiprocessing.get_context("fork")
    start, ready, done = context.Event(), context.Event(), context.Event()
    worker = context.Process(target=lambda: (start.wait(), hold(ready, done)))
    worker.start()

    def load(epoch, logs):
        if epoch == 1:
            start.set(), ready.wait(), time.sleep(1)

    history = mlp().fit(X, Y, epochs=2, verbose=0, callbacks=[MemoryLogger(), Lambda(on_epoch_begin=load)]).history
    done.set()
    return history


@once
def test_worker_processes_count():
    history = in_child(with_worker)
    assert np.diff(history["host_mem_mb"])[0] == pytest.approx(200, abs=30)
    assert history["host_peak_mb"][1] >= history["host_mem_mb"][1]


@once
def test_the_keys_reach_csv_tensorboard_and_the_progress_bar_in_any_order(tmp_path, capsys):
    callbacks = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path),
        MemoryLogger(),
    ]
    history = safe_fit(mlp(), X, Y, epochs=2, callbacks=callbacks).history
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [float(row["host_peak_mb"]) for row in rows] == history["host_peak_mb"]
    assert "host_mem_mb" in capsys.readouterr().out
    assert any(b"epoch_host_peak_mb" in path.read_bytes() for path in tmp_path.glob("train/events*"))
    assert list(safe_fit(mlp(), X, Y, verbose=0).history) == ["loss"]


def leak(fit, cyclic=False):
    children.warm_up()
    kept, warned, epochs, model = [], [], [], mlp()
    logging.getLogger("keras_memguard").addFilter(
        lambda record: warned.append((len(epochs) + 1, record.getMessage()))
    )

    def grow(epoch, logs):
        block = [np.ones(60 * MIB, "uint8")]
        block.append(block) if cyclic else kept.append(block)

    fit(model, X, Y, verbose=0)
    children.limit_data(630)
    gc.disable()
    callbacks = [MemoryLogger(), Lambda(on_epoch_begin=grow, on_epoch_end=lambda epoch, _: epochs.append(epoch))]
    try:
        fit(model, X, Y, epochs=20, verbose=0, callbacks=callbacks)
    except MemoryError as error:
        kept.clear()
        assert np.isfinite(model.evaluate(X, Y, verbose=0))
        return warned, len(epochs) + 1, str(error)
    return warned, None, None


@pytest.mark.capped
def test_a_leak_is_warned_of_early():
    plain, safe, garbage = Child(leak, keras.Model.fit), Child(leak, safe_fit), Child(leak, safe_fit, cyclic=True)
    for child in (plain, safe):
        ((warned_at, message),), died_at, error = child.result()
        assert error.startswith("Unable to allocate")
        assert warned_at <= died_at - 3
        assert float(message.split("growing by ")[1].split()[0]) == pytest.approx(60, abs=3)
        assert abs(int(message.split("at epoch ")[1].split(".")[0]) - died_at) <= 1
    assert garbage.result() == ([], None, None)


def healthy():
    def stack(shape, *hidden, optimizer="adam"):
        model = zoo.compiled(
            lambda: keras.Sequential([keras.Input(shape), *hidden, layers.Flatten(), layers.Dense(1)]),
            optimizer,
            "mse",
        )
        return model, np.ones((50, *shape), "float32"), Y

    runs = [
        (mlp(), X, Y),
        (mlp("adam", hidden=NOISY, run_eagerly=True), X, Y),
        (wide(), *wide_data(200)),
        (zoo.vae(), X, None),
        (zoo.two_heads(), {"a": X, "b": X[:, :2]}, [Y, Y > 0]),
        stack((32, 32, 3), layers.Conv2D(16, 3), layers.MaxPooling2D()),
        stack((8, 4), layers.LSTM(8)),
        stack((8,), layers.Embedding(20_000, 64)),
        stack((512,), layers.Dense(2048), optimizer="sgd"),
        stack((64, 8), layers.Conv1D(32, 3), layers.LayerNormalization(), optimizer="rmsprop"),
    ]
    return [
        safe_fit(model, x, y, epochs=15, verbose=0, validation_split=0.2).memguard.events for model, x, y in runs
    ]


@pytest.mark.slow
def test_ten_healthy_runs_give_no_warning():
    assert in_child(healthy) == [[]] * 10


@once
def test_warm_up_noise_and_single_steps_are_not_leaks():
    def found(used, epochs=100, free=500):
        history = [Usage(int(x * MIB), int(x * MIB), free * MIB) for x in used]
        return [n for n in range(len(used)) if find_leak("Host", history[: n + 1], n + 1, epochs)]

    rng = np.random.default_rng(0)
    assert not found(1000 - 400 * 0.5 ** np.arange(30))
    assert not found([500] * 5 + [900] * 20)
    assert not any(found(1000 + rng.normal(0, 6, 100)) for _ in range(20))
    assert found(1000 + 60 * np.arange(9) + rng.normal(0, 4, 9))[0] == 3
    slow = 1000 + 4 * np.arange(20) + rng.normal(0, 1, 20)
    assert found(slow, epochs=500) and not found(slow, epochs=50)


def killed(path):
    logger._PROGRESS_SECONDS = 0.1

    def die(epoch, logs):
        if epoch == 3:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)

    mlp().fit(X, Y, epochs=9, verbose=0, callbacks=[MemoryLogger(path), Lambda(on_epoch_begin=die)])


@once
def test_the_log_survives_a_kill(tmp_path, capsys):
    path = tmp_path / "new folder" / "memory.jsonl"
    with pytest.raises(ChildProcessError, match="-9"):
        in_child(killed, path)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert [row["epoch"] for row in rows if row["finished"]] == [0, 1, 2]
    path.write_bytes(path.read_bytes()[:-20])
    assert main(["show", str(path), "--plot", str(tmp_path / "plot.png")]) == 0
    out = capsys.readouterr().out
    assert "The log ends during epoch 4 of 9." in out and "% of the" in out and "Skipped 1 torn line." in out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    mlp().fit(X, Y, verbose=0, callbacks=[MemoryLogger(path)])
    log = logfile.read(path)
    assert ([len(logfile.by_epoch(run)) for run in log.runs], log.torn) == ([4, 1], 1)


@once
def test_a_stored_log_of_version_1_opens(capsys):
    assert main(["show", str(Path(__file__).with_name("log_version_1.jsonl"))]) == 0
    out = capsys.readouterr().out
    assert "Host memory peaked at 1.4 GiB in epoch 5: 94% of the 1.5 GiB limit." in out
    assert "Host memory is growing by 100 MiB per epoch, and at that rate will run out at epoch 6." in out
    assert "GPU 0 (T4): 13.7 GiB reserved by this process, 15.0 GiB in all." in out


@once
@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "No such file"), ("a,b\n", "no rows"), ('{"version": 2}', "newer"), ("[]", "no rows")],
)
def test_show_names_what_is_wrong(tmp_path, capsys, text, cause):
    if text:
        (tmp_path / "log").write_text(text)
    assert main(["show", str(tmp_path / "log")]) == 1
    assert cause in capsys.readouterr().err


@once
def test_one_bad_line_costs_that_line(tmp_path, capsys):
    *good, last = Path(__file__).with_name("log_version_1.jsonl").read_bytes().splitlines()
    path, row, rng = tmp_path / "log", json.loads(last), np.random.default_rng(0)
    odd = [None, "x", [], [1], {}, -1, 1e300, float("nan"), True, 7, "\ud800"]
    lines = [json.dumps(row | {key: value}).encode() for key in row for value in odd]
    lines += [last[:at] + rng.bytes(1) + last[at + 1 :] for at in range(len(last))]

    def shown(*more):
        path.write_bytes(b"\n".join([*good, *more]))
        assert main(["show", str(path)]) == 0, more
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    expected = shown()[2 : 2 + len(good)]
    for line in lines:
        # A line that is whole, but has the number of an earlier epoch, replaces that one.
        table = shown(line)
        assert sum(each not in table for each in expected) <= (b'"epoch": 4' not in line), line


@once
def test_a_full_disk_does_not_end_the_training(caplog):
    history = mlp().fit(X, Y, epochs=2, verbose=0, callbacks=[MemoryLogger("/dev/full")])
    assert len(history.history["host_mem_mb"]) == 2
    assert caplog.text.count("cannot be written") == 1


@once
def test_the_report_as_text_data_table_and_plot():
    with faults.nth(4):
        report = safe_fit(mlp(), X, Y, 16, 3, 0).memguard
    message = "Out of host memory at epoch 2, step 1: batch size 16 -> 8, learning rate x0.5. No progress was lost."
    assert "8 (requested 16)" in str(report) and message in str(report)
    data = json.loads(json.dumps(report.to_dict()))
    assert (data["batch_size"], data["events"][0]["epoch"], len(data["memory"])) == (8, 1, 3)
    (axes,) = report.plot().axes
    assert list(axes.lines[0].get_ydata()) == [row["host_peak_mb"] for row in report.memory]
    assert [(text.get_text(), text.xy[0]) for text in axes.texts] == [("batch 16 → 8", 2)]
    page = Report(events=[Event("inexact", "the loss '<script>'", "train")])._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page
