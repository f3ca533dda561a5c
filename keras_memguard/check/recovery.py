"""Real allocation failures, against runs made by hand. Each case returns what it has seen, or raises."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_memguard import backends
from keras_memguard.api import estimate_memory, safe_fit, safe_predict
from keras_memguard.check import capping
from keras_memguard.check.workloads import CAP, QUIET, RATE, TOO_MANY, ballast, mlp, vast_data, wide, wide_data
from keras_memguard.core import MIB, format_bytes
from keras_memguard.core.errors import is_out_of_memory
from keras_memguard.memory import host
from keras_memguard.planning.budget import HOST, budget, peaks_on

_TOLERANCE = {False: 1e-4, True: 1e-3}  # A card multiplies in fewer bits, and adds in any order.
_BLOCK = 8 * MIB


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def _cap() -> None:
    capping.apply(CAP, lambda: wide().fit(*wide_data(8), **QUIET))


def _compare(actual: list[Any], expected: list[Any]) -> str:
    error = np.max([np.abs(a - b).max() for a, b in zip(actual, expected, strict=True)])
    expect(error <= _TOLERANCE[backends.active().devices().has_accelerator()], f"It is off by {error:.1e}.")
    return f"off by {error:.0e}"


def _failure(model: Any, data: tuple[Any, Any], size: int) -> str | None:
    try:
        model.fit(*data, size, **QUIET)
        model.get_weights()  # JAX reports a failure only now.
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return type(error).__name__
    return None


def _halved(report: Any) -> str:
    how = "foreseen" if report.events[-1].message.startswith("Not enough") else "after a failed step"
    return f"{report.requested_batch_size} -> {report.batch_size}, {how}"


def plain_fit() -> str:
    _cap()
    failure = _failure(wide(), wide_data(TOO_MANY), TOO_MANY)
    expect(failure, "It has not run out of memory, so the cap has not been applied.")
    return f"fails with {failure}"


def _against_a_run_by_hand(model: Any, report: Any, data: tuple[Any, Any], epochs: int) -> str:
    """That run changes its size where the report does, which may be more than once."""
    size = piece = report.requested_batch_size
    changes = {(event.epoch, event.step): event.new_batch_size for event in report.events if event.new_batch_size}
    expect(changes, "The batch has not been halved.")
    capping.lift()
    by_hand = wide()
    for epoch, step in np.ndindex(epochs, len(data[0]) // size):
        piece = changes.get((epoch, step), piece)
        by_hand.optimizer.learning_rate = RATE * (piece / size) ** 0.5
        for start in range(step * size, (step + 1) * size, piece):
            by_hand.train_on_batch(*(array[start : start + piece] for array in data))
    return f"{_halved(report)}, {_compare(model.get_weights(), by_hand.get_weights())}"


def halve() -> str:
    _cap()
    model, data = wide(), wide_data(TOO_MANY * 3)
    return _against_a_run_by_hand(model, safe_fit(model, *data, TOO_MANY, **QUIET).memguard, data, 1)


def _crowd_out(model: Any, leaving: int, held: list[Any]) -> None:
    devices = backends.active().devices(model)
    while (limit := budget(devices, None)) and limit.free - _BLOCK > leaving:
        held.append(ballast(_BLOCK))


def halve_later() -> str:
    """Something else takes the memory after the first epoch."""
    _cap()
    size, held = 2048, list[Any]()
    model, data = wide(), wide_data(size * 4)
    tensor = size * 64 * 256 * 4  # The largest.

    def on_epoch_begin(epoch: int, logs: Any) -> None:
        if epoch:
            _crowd_out(model, tensor, held)

    crowding = keras.callbacks.LambdaCallback(on_epoch_begin=on_epoch_begin)
    report = safe_fit(model, *data, size, 2, callbacks=[crowding], **QUIET).memguard
    held.clear()
    expect(all(event.epoch for event in report.events), f"Expected it to halve in the second epoch only.\n{report}")
    return _against_a_run_by_hand(model, report, data, 2)


def accumulate() -> str:
    _cap()
    x, y = wide_data(64)
    model, whole = (wide(keras.optimizers.SGD(0.1), noisy=False) for _ in range(2))
    copies = np.arange(TOO_MANY) * 64 // TOO_MANY  # Together they have the mean gradient of the 64.
    report = safe_fit(model, x[copies], y[copies], TOO_MANY, 3, on_oom="accumulate", **QUIET).memguard
    expect(report.batch_size < TOO_MANY, "The batch has not been split.")
    whole.fit(x, y, 64, 3, **QUIET)
    return f"pieces of {report.batch_size}, {_compare(model.get_weights(), whole.get_weights())}"


def _on_the_host(run: Callable[[], object]) -> int:
    """The most memory that `run` adds there."""
    peaks, before = peaks_on(backends.active().devices(), reset=True), host.resident()
    run()
    return peaks.take()[HOST] - before


def plain_copy() -> str:
    _cap()
    failures: list[str | None] = []
    added = _on_the_host(lambda: failures.append(_failure(mlp(), vast_data(), 256)))
    return f"fails with {failures[0]}" if failures[0] else f"takes {format_bytes(added)} on the host"


def stream() -> str:
    _cap()
    (x, y), size, by_hand, model = vast_data(), 256, mlp(), mlp()
    for start in range(0, len(x), size):
        by_hand.train_on_batch(x[start : start + size].astype("float32"), y[start : start + size])
    added = _on_the_host(lambda: safe_fit(model, x, y, size, **QUIET))
    expect(not model.history.memguard.events, str(model.history.memguard))
    expect(added < CAP / 2, f"It has taken {format_bytes(added)} on the host.")
    return f"takes {format_bytes(added)} on the host, {_compare(model.get_weights(), by_hand.get_weights())}"


def predict() -> str:
    _cap()
    model, (x, _) = wide(), wide_data(TOO_MANY * 2)
    predictions = safe_predict(model, x, TOO_MANY, verbose=0)
    capping.lift()
    return _compare([predictions], [model.predict(x, 1024, verbose=0)])


def estimate() -> str:
    _cap()
    model = wide()
    most = estimate_memory(model, batch_size=TOO_MANY).max_batch_size or 0
    expect(1 < most < TOO_MANY, f"It gives {most} as the largest batch size.")
    events = safe_fit(model, *wide_data(most // 2), most // 2, **QUIET).memguard.events
    expect(not events, f"Half of its largest batch size, {most}, does not fit.")
    return f"at most {most} rows, and half of that runs"
