"""`MemoryGuard`: recovery as a callback."""

import copy
from typing import Any

from keras_memguard import backends
from keras_memguard.core import Mode
from keras_memguard.core.options import check_options
from keras_memguard.keras_internals.callback import Watcher
from keras_memguard.keras_internals.feed import loaders_among
from keras_memguard.keras_internals.keras_call import arguments, callbacks
from keras_memguard.monitoring import release
from keras_memguard.monitoring.monitor import Monitor
from keras_memguard.monitoring.tracing import Tracer
from keras_memguard.reporting.narration import Narrator, tell
from keras_memguard.reporting.report import Event, Report
from keras_memguard.step.job import Job
from keras_memguard.step.session import Session


class MemoryGuard(Watcher):
    """Gives a plain `model.fit` the step recovery of `safe_fit`.

    Use it where someone else calls `fit`. It cannot stream arrays, as Keras has copied them by the
    time a callback runs; pass an `ArraySequence` for that.

    Args:
        on_oom: `"halve"` for smaller batches at a rescaled learning rate, `"accumulate"` for one
            update per batch, computed in pieces, `"recompute"` to recompute activations before the batch
            is halved, or `"raise"` to only undo and diagnose.
        lr_scaling: `"linear"`, `"sqrt"` or `"none"`. `"auto"` is linear for SGD (none if its loss
            is a sum), and the square root for adaptive optimizers.
        min_batch_size: Give up below this. Defaults to 1, or 2 where BatchNorm would see one value.
        memory_limit: A budget on the device that computes, as bytes or a size such as `"6GB"`.
            On a CPU it bounds the process's resident memory.

    Attributes:
        report: The `Report` of the latest `fit`.
        reports: Those of all, oldest first. Copies of the guard share them, as a tuner makes one for each trial.

    Example:

    ```python
    guard = MemoryGuard()
    model.fit(dataset, epochs=10, callbacks=[guard])
    print(guard.report)
    ```
    """

    _UNPICKLED = ("given", "_session", "_narrator", "_monitor", "_tracer")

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
        self.reports: list[Report] = []
        self.given: tuple[Job, Report] | None = None  # By `safe_fit`, which knows more than a callback is told.
        self._session: Session | None = None
        self._narrator: Narrator | None = None
        self._monitor: Monitor | None = None
        self._tracer: Tracer | None = None
        self._leaking = False

    @property
    def report(self) -> Report:
        return self.reports[-1] if self.reports else Report()

    def __deepcopy__(self, memo: dict[int, Any]) -> MemoryGuard:
        return copy.copy(self)

    def _begin(self, mode: Mode) -> None:
        if self._session is None or mode == "train" or not self._session.call.is_running():
            self.close()
            job, report = self.given or (
                Job(self.options, backends.active().devices(self.watched), loaders_among(arguments())),
                Report(),
            )
            release.tidy(self.watched, job.devices)
            self._narrator = Narrator(report, job)
            session = self._session = Session(self.watched, job, mode, self.epochs, self._narrator)
            session.open()
            if mode == "train":
                self.reports.append(report)
                self._tracer, self._leaking = Tracer(*self.suspects()), False
                trials = (getattr(getattr(x, "trial", None), "trial_id", None) for x in callbacks())
                report.trial = next((str(trial) for trial in trials if trial is not None), None)
            # Without `safe_fit`, nobody closes the session of a call that raises, so the monitor lets go of it.
            if mode == "train" or not self.given:
                self._monitor = Monitor(
                    job.devices, session.call, session.let_go_if_ended, False, self.options.memory_limit
                )
        self._session.begin_pass(mode)

    def _end(self, mode: Mode) -> None:
        if self._session:
            self._session.end_pass(mode)
            if self._session.mode == mode:
                self.close()

    def close(self) -> None:
        """Take everything off the model. After a `fit` that has raised, the next Keras call does so."""
        if self._session:
            self._session.close()
        if self._monitor:
            self._monitor.stop()
        self._session = self._narrator = self._monitor = self._tracer = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin("train")
        if self._narrator and getattr(self.watched, "history", None) is not None:
            self.watched.history.memguard = self._narrator.report

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._session and self._narrator:
            self._session.begin_pass("train")
            self._narrator.begin_epoch(epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        monitor, session, epochs = self._monitor, self._session, self.epochs
        if not (monitor and session and self._narrator):
            return
        session.end_epoch()
        report = self._narrator.report
        report.memory.append(monitor.row(epoch, finished=True) | report.running_at())
        self._leaking = self._leaking or monitor.leak(epoch, epochs) is not None
        if self._leaking:  # It may only be garbage, slack, or steps for shapes that do not come again.
            session.forget_unused()
            session.job.devices.collect()
            monitor.reread()
        if self._tracer and (
            leak := monitor.traced_leak(epoch, epochs, self._tracer, list(session.job.compiled_for))
        ):
            self._tracer = None
            tell(report, Event("leak", str(leak), "train", epoch))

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
