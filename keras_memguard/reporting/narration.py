"""Say what recovery has done: a line in the log, an event in the report, a diagnosis on the error."""

import logging
from typing import Any

from keras_memguard import backends
from keras_memguard.core import Kind, Mode
from keras_memguard.core.segments import FEW_FOR_BATCH_NORM
from keras_memguard.keras_internals import anatomy
from keras_memguard.reporting import diagnosis
from keras_memguard.reporting.report import Event, Report
from keras_memguard.step import events
from keras_memguard.step.job import Job
from keras_memguard.strategies import Plan, Whole

logger = logging.getLogger("keras_memguard")


def tell(report: Report, event: Event, aloud: bool = True) -> None:
    report.events.append(event)
    if aloud and backends.active().processes.rank() == 0:
        logger.warning(event.message)


class Narrator:
    """Listens to the steps. Each thing is said once for each mode, however often it happens."""

    def __init__(self, report: Report, job: Job) -> None:
        self.report, self.job = report, job
        self._said: set[tuple[Mode, tuple[object, ...]]] = set()
        self._mode: Mode = "train"
        self._epoch: int | None = None
        self._step = 0
        self._aloud = True
        self.earlier_steps = 0  # Where each is a call of its own.

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __call__(self, event: events.Event, mode: Mode, step: int) -> None:
        self._mode, self._step = mode, step + self.earlier_steps
        self._aloud = not (isinstance(event, events.Ran) and event.was_told and not event.failure)
        match event:
            case events.Ran():
                self._ran(event)
            case events.Abandoned():
                self._abandoned(event)
            case events.Unguarded():
                message = (
                    f"The model has a `make_{mode}_function` of its own, or uses NNX, so its steps are not guarded."
                )
                tell(self.report, Event("unguarded", message, mode))

    def _ran(self, event: events.Ran) -> None:
        _, plan, failure, lost, grown_from, _ = event
        processes = backends.active().processes.count()
        if self._mode == "train" and not self.report.streamed:
            self.report.requested_batch_size = max(self.report.requested_batch_size or 0, plan.full * processes)
        is_split, share = plan.size < plan.full and not isinstance(plan.strategy, Whole), plan.forecast.recomputed
        piece = plan.forecast.piece
        if grown_from:
            self._tell_growth(plan, grown_from)
        splits = (is_split or piece) and self._is_news(plan.full, plan.size, piece)
        recomputes = share and self._is_news(share)
        if splits:
            self._tell_split(plan, processes, self._trouble(failure), lost)
        if recomputes:
            self.report.recomputed = max(self.report.recomputed, share)
            part, cost = ("the", "up to") if share == 1 else (f"{share:.0%} of the", "a part of")
            price = f"The result is the same, and a step costs {cost} one more forward pass."
            text = f"{part} activations are now recomputed. {price}"
            if splits:
                self._tell("recompute", f"At that size, {text}")
            else:
                self._tell("recompute", f"{self._trouble(failure)}: {text} {_cost(lost)}", lost=lost)
        elif failure and not splits:
            self._tell("retry", f"{self._trouble(failure)}: the step was repeated. {_cost(lost)}", lost=lost)
        elif lost and not splits:
            self._tell("lost", _cost(lost), lost=lost)
        found = plan.strategy.caveats(plan.coupling) if is_split else []
        found += [change for changes in plan.strategy.engine.pieces.cut.values() for change in changes if piece]
        if (caveats := "; ".join(dict.fromkeys(found))) and self._is_news(caveats):
            self._tell("inexact", f"The result in pieces is not exactly the whole batch's: {caveats}.")

    def _tell_growth(self, plan: Plan, before: int) -> None:
        """It stands for the line on the new size. Any smaller one is news again."""
        piece, share, factor = plan.forecast.piece, plan.forecast.recomputed, plan.strategy.rate_factor(plan)
        size, training = piece or plan.size, self._mode == "train"
        self._said = {
            (mode, topic) for mode, topic in self._said if mode != self._mode or isinstance(topic[0], str)
        }
        self._said |= {(self._mode, (plan.full, plan.size, piece)), (self._mode, (share,))}
        change = (
            f"{before} -> {size} rows at a time"
            if size > before
            else f"{share:.0%} of the activations are recomputed"
        )
        rate = f", learning rate {'as given' if factor == 1 else f'x{factor:.3g}'}" * training
        details = {"old_batch_size": before, "new_batch_size": size, "learning_rate_scale": factor}
        self._tell("grow", f"The memory is back at {self._moment()}: {change}{rate}.", **details)
        if training:
            self.report.grow(size, factor)

    def _tell_split(self, plan: Plan, processes: int, trouble: str, lost: int) -> None:
        strategy, training = plan.strategy, self._mode == "train"
        rows, kind = plan.forecast.piece or plan.size, strategy.kind
        full, size = plan.full * processes, rows * processes
        factor, change = strategy.rate_factor(plan), strategy.describe(plan, processes)
        if plan.forecast.piece:
            kind = "accumulate" if training else "split"
            pieces = f"now go through the model in pieces of {size}"
            change = f"batches of {full} {pieces} and stay whole for the loss, as {plan.reason}"
        name = "prediction" if self._mode == "predict" else "evaluation" if self._epoch is None else "validation"
        text = f"{change}. {_cost(lost)}" if training else f"{name} {change}."
        details = {"old_batch_size": full, "new_batch_size": size, "learning_rate_scale": factor}
        self._tell(kind, f"{trouble}: {text}", lost=lost, **details)
        if training:
            self.report.shrink(size, factor)
            self._warn_of_batch_norm(strategy.engine.model, rows // strategy.engine.replicas)

    def _abandoned(self, event: events.Abandoned) -> None:
        if event.lost:
            self._tell("lost", _cost(event.lost), lost=event.lost)
        if event.stuck:
            diagnosis.explain_step(event, event.stuck, self.job)
        elif event.failure and isinstance(event.error, Exception):
            # The error stays as it was, so this is the only sign that a smaller batch may have caused it.
            other = f"Another error came while this batch of {event.batch.rows} was tried in pieces, or recomputed."
            logger.warning(f"{self._trouble(event.failure)}. {other}")

    def _is_news(self, *topic: object) -> bool:
        is_news = (self._mode, topic) not in self._said
        self._said.add((self._mode, topic))
        return is_news

    def _tell(self, kind: str, message: str, **details: Any) -> None:
        tell(self.report, Event(kind, message, self._mode, self._epoch, self._step, **details), self._aloud)

    def _trouble(self, failure: Kind | None) -> str:
        place = "GPU" if self.job.devices.has_accelerator() and failure != "host" else "host"
        what = {
            None: f"Not enough {place} memory",
            "size_limit": "A tensor is too large to index",
            "maybe": "A compute library failed, perhaps for want of memory,",
        }.get(failure, f"Out of {place} memory")
        return f"{what} at {self._moment()}"

    def _moment(self) -> str:
        if self.job.is_lone:
            return f"call {self._step + 1} of `{self._mode}_on_batch`"
        return f"{'' if self._epoch is None else f'epoch {self._epoch + 1}, '}step {self._step + 1}"

    def _warn_of_batch_norm(self, model: Any, rows: int) -> None:
        if rows < FEW_FOR_BATCH_NORM and anatomy.batch_norms(model) and self._is_news("batch_norm"):
            self._tell(
                "batch_norm",
                f"BatchNorm now sees fewer than {FEW_FOR_BATCH_NORM} samples at a time, which can hurt accuracy. "
                "GroupNormalization does not depend on the batch size.",
            )


def _cost(lost: int) -> str:
    if not lost:
        return "No progress was lost."
    return f"The weights went back to the latest snapshot: {lost} batch{'es' * (lost > 1)} lost."
