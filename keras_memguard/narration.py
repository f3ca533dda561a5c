"""Say what recovery has done: a line in the log, and an event in the report."""

import logging
from typing import Any

from keras_memguard import backends
from keras_memguard.backends import anatomy
from keras_memguard.backends.engine import Mode
from keras_memguard.errors import Kind
from keras_memguard.job import Job
from keras_memguard.pieces import Method
from keras_memguard.planning import Plan
from keras_memguard.report import Event, Report
from keras_memguard.undo import Undo

logger = logging.getLogger("keras_memguard")
_FEW_FOR_BATCH_NORM = 8


def tell(report: Report, event: Event) -> None:
    report.events.append(event)
    if backends.active().processes()[0] == 0:
        logger.warning(event.message)


class Narrator:
    """For one mode. Each thing is said once, however often it happens."""

    def __init__(self, job: Job, mode: Mode) -> None:
        self._job, self._mode = job, mode
        self._processes = backends.active().processes()[1]
        self._said: set[object] = set()
        self.epoch: int | None = None
        self.step = 0

    def knows(self, plan: Plan) -> bool:
        return (plan.nominal, plan.size) in self._said

    def _tell(self, kind: str, message: str, **details: Any) -> None:
        tell(self._job.report, Event(kind, message, self._mode, self.epoch, self.step, **details))

    def _once(self, kind: str, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._tell(kind, message)

    def ran(self, plan: Plan, method: Method, undo: Undo, failure: Kind | None) -> None:
        report, training = self._job.report, self._mode == "train"
        nominal, size = plan.nominal * self._processes, plan.size * self._processes
        if training and not report.streamed:
            report.requested_batch_size = max(report.requested_batch_size or 0, nominal)
        if size < nominal and not self.knows(plan):
            factor = method.rate_factor(plan.ratio)
            self._change(nominal, size, factor, undo, failure)
            if training:
                report.shrink(size, factor)
                self._warn_of_batch_norm(method, plan.size // method.engine.replicas)
            if caveats := method.caveats():
                self._once(
                    "inexact", f"The result in pieces is not exactly the whole batch's: {'; '.join(caveats)}."
                )
        elif failure:
            self._tell("retry", f"{self._trouble(failure)}: the step was repeated. {_loss(undo)}", lost=undo.lost)
            undo.lost = 0
        self._said.add((plan.nominal, plan.size))
        self.lost(undo)

    def _trouble(self, failure: Kind | None) -> str:
        place = "GPU" if backends.active().has_accelerator() and failure != "host" else "host"
        what = {
            None: f"Not enough {place} memory",
            "size_limit": "A tensor is too large to index",
            "maybe": "A compute library failed, perhaps for want of memory,",
        }.get(failure, f"Out of {place} memory")
        return f"{what} at {'' if self.epoch is None else f'epoch {self.epoch + 1}, '}step {self.step + 1}"

    def _change(self, nominal: int, size: int, factor: float, undo: Undo, failure: Kind | None) -> None:
        change = f"batch size {nominal} -> {size}"
        if self._mode != "train":
            name = "prediction" if self._mode == "predict" else "evaluation" if self.epoch is None else "validation"
            kind, text = "split", f"{name} {change}."
        elif self._job.options.on_oom == "accumulate":
            kind, text = "accumulate", f"batches of {nominal} are now computed in pieces of {size}. {_loss(undo)}"
        else:
            rate = "unchanged" if factor == 1 else f"x{factor:.3g}"
            kind, text = "halve", f"{change}, learning rate {rate}. {_loss(undo)}"
        details = {"old_batch_size": nominal, "new_batch_size": size, "learning_rate_scale": factor}
        self._tell(kind, f"{self._trouble(failure)}: {text}", lost=undo.lost, **details)
        undo.lost = 0

    def _warn_of_batch_norm(self, method: Method, rows: int) -> None:
        if rows < _FEW_FOR_BATCH_NORM and anatomy.batch_norms(method.engine.model):
            self._once(
                "batch_norm",
                f"BatchNorm now sees fewer than {_FEW_FOR_BATCH_NORM} samples at a time, which can hurt accuracy. "
                "GroupNormalization does not depend on the batch size.",
            )

    def lost(self, undo: Undo) -> None:
        if undo.lost:
            self._tell("lost", _loss(undo), lost=undo.lost)
            undo.lost = 0


def _loss(undo: Undo) -> str:
    if not undo.lost:
        return "No progress was lost."
    return f"The weights went back to the latest snapshot: {undo.lost} batch{'es' * (undo.lost > 1)} lost."
