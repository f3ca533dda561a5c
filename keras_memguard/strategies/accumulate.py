"""on_oom="accumulate": the pieces' gradients add up to one update, at the user's rate."""

import functools
from typing import Any

from keras_memguard.backends import Batch, Body, Engine, Lasting
from keras_memguard.core import Options
from keras_memguard.core.coupling import Coupling, Tie
from keras_memguard.keras_internals import anatomy, losses, updates
from keras_memguard.keras_internals.row_wise import changes_in_pieces
from keras_memguard.strategies.evaluate import Evaluate
from keras_memguard.strategies.plan import Plan


class Accumulate(Evaluate):
    kind = "accumulate"

    def __init__(self, engine: Engine, options: Options) -> None:
        self.check(engine.model)
        super().__init__(engine, options)

    @staticmethod
    def check(model: Any) -> None:
        if any(variable.overwrite_with_gradient for variable in model.trainable_variables):
            reason = "float8 training keeps its scales in gradients, which do not add up"
            raise ValueError(f'Cannot use `on_oom="accumulate"`: {reason}. Use `on_oom="halve"` instead.')

    def describe(self, plan: Plan, processes: int) -> str:
        return f"batches of {plan.full * processes} are now computed in pieces of {plan.size * processes}"

    @functools.cached_property
    def _batch_norms(self) -> list[Any]:
        return anatomy.batch_norms(self.engine.model)

    def _piece(self, data: Any, args: dict[str, Any]) -> tuple[Any, list[Any]]:
        share = losses.rows_of(data) / args["whole"]
        with (
            updates.slowed(self._batch_norms, share),
            updates.gradients_kept(self.engine.model.optimizer, share) as gradients,
        ):
            return self.engine.step(data), gradients

    def _apply(self, data: Any, gradients: list[Any]) -> tuple[Any, list[Any]]:
        self.engine.apply(gradients)
        return {}, []

    def _run_piece(
        self, piece: Batch, body: Body, args: dict[str, Any], totals: list[Any]
    ) -> tuple[Any, list[Any]]:
        return self.engine.add_gradients(piece, body, args, totals)

    def run(self, batch: Batch, plan: Plan) -> Any:
        logs, totals = self.run_pieces(batch, plan)
        if totals:
            self.engine.run(None, Lasting("apply", self._apply), totals)
        return logs

    def extra_bytes(self) -> int:
        return anatomy.nbytes(self.engine.model.trainable_variables)

    def refusal(self, coupling: Coupling) -> str | None:
        if found := super().refusal(coupling):
            return found
        if anatomy.overrides(self.engine.model, "train_step"):
            found = "the model has a `train_step` of its own, which may use its gradients in any way"
        elif coupling.tie >= Tie.UNTESTED or coupling.is_own_sum:
            found = str(coupling)
        return found and f'{found}. Its pieces cannot be accumulated, but `on_oom="halve"` can train on them'

    def caveats(self, coupling: Coupling) -> list[str]:
        return super().caveats(coupling) + changes_in_pieces(anatomy.layers(self.engine.model))
