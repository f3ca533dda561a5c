"""`MemoryLogger`: memory figures in each epoch's logs, and in a file that survives a kill."""

import datetime
import os
import time
from pathlib import Path
from typing import Any

from keras_memguard import backends
from keras_memguard.keras_internals.callback import Watcher
from keras_memguard.keras_internals.feed import are_arrays
from keras_memguard.keras_internals.hooks import Hook
from keras_memguard.keras_internals.keras_call import KerasCall, arguments
from keras_memguard.monitoring import logfile
from keras_memguard.monitoring.monitor import Monitor, Row
from keras_memguard.monitoring.tracing import Tracer
from keras_memguard.reporting.narration import logger
from keras_memguard.reporting.report import Report

_KEYS = ("host_mem_mb", "host_peak_mb", "gpu_mem_mb", "gpu_peak_mb")
_PROGRESS_SECONDS = 5.0
_KERAS_BATCH_SIZE = 32


class MemoryLogger(Watcher):
    """Adds memory figures, in MiB, to each epoch's logs, and warns of steady growth.

    The keys are `host_mem_mb` and `host_peak_mb`, and with an accelerator `gpu_mem_mb` and
    `gpu_peak_mb`. In a plain `model.fit`, list this callback before those that should see them.

    Args:
        path: A file to append JSON Lines to: one for each epoch, and one every few seconds within
            a long epoch. Read it with `python -m keras_memguard show`. With several processes, the
            second writes `memory.1.jsonl` for `memory.jsonl`, and so on.

    Example:

    ```python
    history = safe_fit(model, x, y, epochs=10, callbacks=[MemoryLogger("memory.jsonl")])
    print(history.history["host_peak_mb"])
    ```
    """

    _UNPICKLED = ("_monitor", "_tracer")

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.path = None if path is None else Path(path).expanduser()
        self._file: Path | None = None
        self._monitor: Monitor | None = None
        self._tracer: Tracer | None = None
        self._requested: int | None = None
        self._run = ""
        self._epoch: int | None = None
        self._due = 0.0
        self._warned: set[str] = set()

    def close(self) -> None:
        if self._monitor:
            self._monitor.stop()
        self._monitor = self._tracer = None

    def on_train_begin(self, logs: Any = None) -> None:
        self.close()
        self._warned, self._epoch = set(), None
        self._run = datetime.datetime.now().astimezone().isoformat(timespec="milliseconds")
        if self.path is not None:
            number = backends.active().processes.rank()
            self._file = (self.path.with_suffix(f".{number}{self.path.suffix}") if number else self.path).absolute()
            logfile.start(self._file)
        self._tracer, given = Tracer(*self.suspects()), arguments()
        self._requested = given.get("batch_size") or (_KERAS_BATCH_SIZE if are_arrays(given.get("x")) else None)
        self._monitor = Monitor(
            backends.active().devices(self.watched), KerasCall(), self._write_progress, reset=True
        )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._due = time.monotonic() + _PROGRESS_SECONDS
        self._epoch = epoch

    def _write_progress(self) -> None:
        epoch, monitor = self._epoch, self._monitor
        if self._file and monitor and epoch is not None and time.monotonic() >= self._due:
            self._due = time.monotonic() + _PROGRESS_SECONDS
            self._write(monitor.row(epoch, finished=False), finished=False)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch = None
        if self._monitor is None:
            return
        row = self._monitor.row(epoch, finished=True)
        if logs is not None:
            logs.update({key: row[key] for key in _KEYS if key in row})
        self._write(row, finished=True)
        tracer = None if self._report() else self._tracer  # A guard warns by itself.
        if tracer and (leak := self._monitor.traced_leak(epoch, self.epochs, tracer)):
            self._tracer = None
            self._warn("leak", str(leak))

    def _report(self) -> Report | None:
        is_guarded = isinstance(vars(self.watched).get("make_train_function"), Hook)
        return getattr(getattr(self.watched, "history", None), "memguard", None) if is_guarded else None

    def on_train_end(self, logs: Any = None) -> None:
        self.close()

    def _write(self, row: Row, finished: bool) -> None:
        if self._file:
            epochs = (self.params or {}).get("epochs")
            row = row | (self._report() or Report(self._requested and int(self._requested))).running_at()
            try:
                logfile.append(
                    self._file, {**row, "finished": finished, "epochs": epochs and int(epochs), "run": self._run}
                )
            except OSError as error:  # A full disk is no reason to end the training.
                self._warn("file", f"The memory log cannot be written: {error}")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning(message)
