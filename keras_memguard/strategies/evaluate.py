"""Evaluation in pieces. What does not add up over pieces gets the whole batch's outputs, while those fit."""

import contextlib
import functools
from typing import Any

from keras_memguard import backends
from keras_memguard.backends import Batch, Body, Engine, Lasting
from keras_memguard.core import MIB, Options, tolerating_faults
from keras_memguard.core.coupling import Coupling, Tie
from keras_memguard.keras_internals import anatomy, losses
from keras_memguard.keras_internals.gathering import Gatherer, batchwise_metrics
from keras_memguard.strategies.plan import Plan, Strategy
from keras_memguard.strategies.shares import Shares, as_part

_COPIES = 8  # Outputs and targets, in pieces and joined, and what a metric makes of them.
_ROWS_PREDICTED = 8  # To learn the size of the outputs.


class Evaluate(Strategy):
    def __init__(self, engine: Engine, options: Options) -> None:
        super().__init__(engine, options)
        self._shares, self._metrics = Shares(engine), batchwise_metrics(engine.model)
        self._outputs_fit, self._output_bytes = True, 0.0
        self._outputs_suspected = False  # Of the failure that has just ended a batch.
        self._failed_at_the_end = False

    @functools.cached_property
    def _may_gather_losses(self) -> bool:
        """Only where Keras's own step logs each loss as one number."""
        model = self.engine.model
        own = losses.has_own_loss(model) or anatomy.overrides(model, "test_step")
        scalar = all(getattr(loss, "reduction", "") not in ("none", None) for loss in anatomy.losses(model))
        return self.engine.mode == "test" and not own and scalar

    def doubt(self, batch: Batch) -> str | None:
        model, mode = self.engine.model, self.engine.mode
        if anatomy.overrides(model, f"{mode}_step"):
            return f"the model has a `{mode}_step` of its own"
        if losses.has_own_loss(model) or losses.adds_losses(model):
            return "the model computes a loss of its own"
        if not (self.gathers_losses(batch) or losses.are_per_row(model, batch.target_shapes)):
            return "the loss is not known to add up over pieces"
        return None

    def make_room(self, batch: Batch, size: int, spare: float) -> None:
        if self._outputs_fit and (self._metrics or self.gathers_losses(batch)):
            with tolerating_faults():
                few = batch.cut(0, min(size, _ROWS_PREDICTED))
                self._output_bytes = (
                    sum(x.nbytes for x in self.engine.probes.predictions(few)) * batch.rows / few.rows
                )
            self._outputs_fit = bool(backends.active().processes.agree([self._output_bytes * _COPIES <= spare])[0])

    def gathers_losses(self, batch: Batch) -> bool:
        may = self._outputs_fit and self._may_gather_losses
        return may and not losses.are_per_row(self.engine.model, batch.target_shapes)

    def _piece(self, data: Any, args: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The logs of a piece's step, and its gradients if they are to be kept."""
        return self.engine.step(data), []

    def _gathering_body(
        self, for_losses: bool, for_metrics: bool, summed: frozenset[int], data: Any, args: dict[str, Any]
    ) -> Any:
        model, gatherer = self.engine.model, Gatherer(args.get("earlier"))
        with contextlib.ExitStack() as stack:
            if for_losses:
                times = args["whole"] / losses.rows_of(data)
                stack.enter_context(losses.bent(model, gatherer.for_losses(times)))
                stack.enter_context(
                    losses.weighed(model, lambda: self.engine.output_loss_weight(args["whole"]) / times)
                )
            else:
                stack.enter_context(as_part(self.engine, data, args, summed))
            if for_metrics:
                stack.enter_context(gatherer.for_metrics(model))
            logs, gradients = self._piece(data, args)
        return logs, [gradients, gatherer.kept]

    def _run_piece(
        self, piece: Batch, body: Body, args: dict[str, Any], totals: list[Any]
    ) -> tuple[Any, list[Any]]:
        return self.engine.run(piece, body, args)

    def run_pieces(self, batch: Batch, plan: Plan) -> tuple[Any, list[Any]]:
        """The batch's logs, and the total of the pieces' gradients."""
        for_losses, for_metrics = self.gathers_losses(batch), self._outputs_fit and bool(self._metrics)
        key = (for_losses, for_metrics, plan.coupling.summed)
        body = Lasting((type(self), *key), functools.partial(self._gathering_body, *key))
        totals: list[Any] = []
        earlier: list[Any] = []
        rows = 0
        for piece, args in self._shares.pieces(batch, plan.cuts, by_rows=for_losses):
            rows += piece.rows
            if (for_losses or for_metrics) and rows >= batch.rows:
                args = {**args, "earlier": earlier}
                self._outputs_suspected |= self._failed_at_the_end
                self._failed_at_the_end = True
            logs, (totals, kept) = self._run_piece(piece, body, args, totals)
            earlier.append(kept)
            self._outputs_suspected = bool(kept) and self._output_bytes > MIB
        self._outputs_suspected = self._failed_at_the_end = False
        return logs, totals

    def run(self, batch: Batch, plan: Plan) -> Any:
        return self.run_pieces(batch, plan)[0]

    def lighten(self) -> bool:
        suspected, self._outputs_suspected = self._outputs_suspected, False
        self._outputs_fit &= not suspected
        return suspected

    def caveats(self, coupling: Coupling) -> list[str]:
        found = [str(coupling)] if coupling.tie >= Tie.UNTESTED or coupling.is_own_sum else []
        found += [
            f"the loss '{name}' reduces the batch itself, and was tested on one batch only"
            for name in sorted(self._shares.unknown)
        ]
        if not self._outputs_fit:
            found += [
                f"the metric '{name}' sees pieces, as the batch's outputs do not fit" for name in self._metrics
            ]
        return found
