"""on_oom="accumulate": the pieces' gradients add up to one update, at the user's rate."""

from typing import Any

from keras_memguard.backends import anatomy, losses, updates
from keras_memguard.backends.engine import Batch, Engine
from keras_memguard.pieces import Cuts, Summing


def check_accumulation(model: Any) -> None:
    if anatomy.overrides(model, "train_step"):
        reason = "the model has a `train_step` of its own, which may use its gradients in any way"
    elif name := losses.coupling(model):
        reason = f"the loss '{name}' mixes the samples of a batch, so its pieces do not add up"
    elif any(variable.overwrite_with_gradient for variable in model.trainable_variables):
        reason = "float8 training keeps its scales in gradients, which do not add up"
    else:
        return
    raise ValueError(f'Cannot use `on_oom="accumulate"`: {reason}. Use `on_oom="halve"` instead.')


class Accumulating(Summing):
    def __init__(self, engine: Engine) -> None:
        check_accumulation(engine.model)
        super().__init__(engine)
        self._batch_norms: list[Any] = []

    def _body(self, data: Any, args: dict[str, Any]) -> tuple[Any, list[Any]]:
        share = losses.rows_of(data) / args["whole"]
        with (
            self.as_part(data, args),
            updates.slowed(self._batch_norms, share),
            updates.gradients_kept(self.engine.model.optimizer, share) as gradients,
        ):
            return self.engine.step(data), gradients

    def _apply(self, data: Any, gradients: list[Any]) -> tuple[Any, list[Any]]:
        self.engine.apply(gradients)
        return {}, []

    def run(self, batch: Batch, cuts: Cuts, ratio: float) -> Any:
        self._batch_norms = anatomy.batch_norms(self.engine.model)
        totals: list[Any] = []
        for piece, args in self.pieces(batch, cuts):
            logs, totals = self.engine.add_gradients(piece, self._body, args, totals)
        if totals:
            self.engine.run(None, self._apply, totals)
        return logs

    def extra_bytes(self) -> int:
        return anatomy.nbytes(self.engine.model.trainable_variables)

    def caveats(self) -> list[str]:
        found = super().caveats()
        if self._batch_norms:
            found.append("BatchNorm normalizes each piece by its own statistics")
        if anatomy.is_random(self.engine.model):
            found.append("Dropout and other random layers draw different masks")
        return found
