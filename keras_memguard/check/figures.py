"""The cases that read figures: what runs here, whether the logger is right, and the speed."""

import functools
import importlib
import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import psutil

from keras_memguard import backends
from keras_memguard.api import MemoryLogger, safe_fit
from keras_memguard.check.recovery import expect
from keras_memguard.check.workloads import QUIET, ballast, cnn, mlp, wide, wide_data
from keras_memguard.core import MIB, format_bytes
from keras_memguard.memory import nvml

_HELD_MB, _BRIEF_MB, _SLACK_MB = 64, 256, 24
_ROUNDS = 3


def about() -> str:
    name, devices = keras.backend.backend(), backends.active().devices(wide())
    cards = [f"{card.name} ({format_bytes(card.total or 0)})" for card in nvml.cards(devices.cards()).values()]
    where = ["CPU"]
    if devices.has_accelerator():
        where = cards or [*devices.cards().values()] or [device.name for device in devices.in_use()]
    versions = {
        "keras_memguard": next((x.version for x in importlib.metadata.distributions(name="keras-memguard")), None),
        "Keras": keras.__version__,
        name: importlib.import_module(name).__version__,
        "Python": platform.python_version(),
        "NVIDIA driver": nvml.driver(),
    }
    known = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    return f"{', '.join(where)} on {platform.system()} {platform.machine()}. {known}."


def logger() -> str:
    """A tensor is kept from the third epoch on, and a larger one comes and goes in the fourth."""
    model, held, counted = wide(), list[Any](), list[float]()
    devices = backends.active().devices(model)
    on_card = devices.has_accelerator()

    def begin(epoch: int, logs: Any) -> None:
        if epoch == 2:
            held.append(ballast(_HELD_MB * MIB))
        elif epoch == 3:
            ballast(_BRIEF_MB * MIB)
        time.sleep(0.2)  # JAX frees on a thread of its own.

    def count(epoch: int, logs: Any) -> None:
        counted.append((devices.in_use()[0].used if on_card else psutil.Process().memory_info().rss) / MIB)

    callbacks = [MemoryLogger(), keras.callbacks.LambdaCallback(on_epoch_begin=begin, on_epoch_end=count)]
    history = safe_fit(model, *wide_data(32), 8, 4, callbacks=callbacks, **QUIET)
    used, peak = (history.history[f"{'gpu' if on_card else 'host'}_{key}_mb"] for key in ("mem", "peak"))
    seen = f"logs {used[3]:.0f} MiB, {'the allocator' if on_card else 'the system'} {counted[3]:.0f} MiB"
    expect(np.allclose(used, counted, 0, _SLACK_MB), f"It {seen}.")
    expect(abs(used[2] - used[1] - _HELD_MB) < _SLACK_MB, f"It misses a tensor of {_HELD_MB} MiB: {used}")
    expect(peak[3] - used[2] > _BRIEF_MB - _SLACK_MB, f"It misses a peak of {_BRIEF_MB} MiB: {peak}")
    for card in history.memguard.memory[-1].get("nvml", ()) if on_card else ():
        if taken := card["reserved_mb"] or (card["total_mb"] and card["total_mb"] - card["free_mb"]):
            seen += f", NVML {taken:.0f} MiB reserved"
            expect(used[3] <= taken <= card["total_mb"], f"It {seen}.")
    return seen


def _speed(make: Callable[[], Any], rows: int, size: int) -> str:
    """The median of paired calls, after one each that compiles."""
    rng, plain, guarded = np.random.default_rng(0), make(), make()
    data = rng.random((rows, *plain.input_shape[1:]), "float32"), rng.random(rows, "float32")

    def seconds(fit: Any, model: Any) -> float:
        start = time.perf_counter()
        fit(model, *data, size, verbose=0)
        return time.perf_counter() - start

    ratios = [seconds(keras.Model.fit, plain) / seconds(safe_fit, guarded) for _ in range(1 + _ROUNDS)]
    return f"{statistics.median(ratios[1:]):.2f}x"


def light_speed() -> str:
    return _speed(functools.partial(mlp, 20), 12_800, 32)


def heavy_speed() -> str:
    side, filters, rows = (64, 128, 16_384) if backends.active().devices().has_accelerator() else (32, 16, 1024)
    return _speed(functools.partial(cnn, side, filters), rows, 64)
