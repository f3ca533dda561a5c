"""`MemoryGuard`: recovery as a callback."""

from typing import Any

import keras

from keras_memguard import diagnosis, release
from keras_memguard.backends import anatomy
from keras_memguard.backends.engine import Mode
from keras_memguard.budget import HOST
from keras_memguard.job import Job
from keras_memguard.leaks import Leak
from keras_memguard.memory import host
from keras_memguard.monitor import Monitor
from keras_memguard.narration import tell
from keras_memguard.options import check_options
from keras_memguard.report import Event, Report
from keras_memguard.session import Session


class MemoryGuard(keras.callbacks.Callback):
    """Gives a plain `model.fit` the step recovery of `safe_fit`.

    Use it where someone else calls `fit`. It cannot stream arrays, as Keras has copied them by the
    time a callback runs; pass an `ArraySequence` for that.

    Args:
        on_oom: `"halve"` for smaller batches at a rescaled learning rate, `"accumulate"` for one
            update per batch, computed in pieces, or `"raise"` to only undo and diagnose.
        lr_scaling: `"linear"`, `"sqrt"` or `"none"`. `"auto"` is linear for SGD (none if its loss
            is a sum), and the square root for adaptive optimizers.
        min_batch_size: Give up below this. Defaults to 1, or 2 where BatchNorm would see one value.
        memory_limit: A budget on the device that computes, as bytes or a size such as `"6GB"`.
            On a CPU it bounds the process's resident memory.

    Attributes:
        report: The `Report` of the latest `fit`.

    Example:

    ```python
    guard = MemoryGuard()
    model.fit(dataset, epochs=10, callbacks=[guard])
    print(guard.report)
    ```
    """

    def __init__(
        self,
        *,
        on_oom: str = "halve",
        lr_scaling: str = "auto",
        min_batch_size: int | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        super().__init__()
        self.options = check_options(on_oom, lr_scaling, min_batch_size, memory_limit)
        self.report = Report()
        self.job: Job | None = None  # Set by `safe_fit`, which knows more than a callback is told.
        self._session: Session | None = None
        self._monitor: Monitor | None = None
        self._leaking = False
        self._fatal: Leak | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_model": None, "job": None, "_session": None, "_monitor": None}

    def set_model(self, model: Any) -> None:
        anatomy.check_model(model)
        super().set_model(model)

    def _begin(self, mode: Mode) -> Session:
        session = self._session
        if session is None or mode == "train" or not session.call.is_running():
            self.close()
            job = self.job or Job(self.options)
            job.epochs = (self.params or {}).get("epochs") or 1
            session = self._session = Session(self._model, job, mode)
            session.open()
            if self.job is None:
                session.watch()
        session.begin(mode)
        if feed := session.job.feeds.get(mode):
            feed.running = True
        return session

    def _end(self, mode: Mode) -> None:
        if self._session and (feed := self._session.job.feeds.get(mode)):
            feed.running = False
        if self._session and self._session.mode == mode:
            self.close()

    def close(self) -> None:
        """Take everything off the model. After a `fit` that has raised, the next Keras call does so."""
        if self._session:
            self._session.close()
        if self._monitor:
            self._monitor.stop()
        self._session = self._monitor = self._fatal = None

    def on_train_begin(self, logs: Any = None) -> None:
        self.report = self._begin("train").job.report
        self._leaking = False
        self._monitor = Monitor(reset=False, memory_limit=self.options.memory_limit)
        if getattr(self._model, "history", None) is not None:
            self._model.history.memguard = self.report

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._fatal:  # Only now, so that the last epoch's checkpoints have been written.
            error = MemoryError(f"Stopped before epoch {epoch + 1}, which would not fit. {self._fatal}")
            diagnosis.explain_leak(error, self._model)
            self.close()
            raise error
        if self._session:
            self._session.begin("train", epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        monitor, epochs = self._monitor, (self.params or {}).get("epochs") or 1
        if monitor is None:
            return
        self.report.memory.append(monitor.row(epoch, finished=True))
        self._leaking = self._leaking or monitor.leak(epoch, epochs) is not None
        if self._leaking:  # It may only be garbage that Python has not got round to.
            release.collect()
            monitor.reread()
        if self._leaking and (leak := monitor.leak(epoch, epochs)):
            if not any(event.kind == "leak" for event in self.report.events):
                tell(self.report, Event("leak", str(leak), "train", epoch))
            if leak.place == HOST and leak.next_fails and not host.can_swap(leak.rate):
                self._fatal = leak

    def on_train_end(self, logs: Any = None) -> None:
        self._end("train")

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin("test")

    def on_test_end(self, logs: Any = None) -> None:
        self._end("test")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin("predict")

    def on_predict_end(self, logs: Any = None) -> None:
        self._end("predict")
