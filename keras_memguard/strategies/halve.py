"""on_oom="halve": each piece is an update of its own, at a rescaled rate."""

import functools
from contextlib import ExitStack
from typing import Any

import keras

from keras_memguard.backends import Batch, Body, Engine, Lasting
from keras_memguard.core import Options, scaling
from keras_memguard.core.coupling import Coupling
from keras_memguard.keras_internals import anatomy, updates
from keras_memguard.state.tallies import TALLIES, Tally, counting_updates
from keras_memguard.strategies.plan import Plan, Strategy
from keras_memguard.strategies.shares import as_part

_HARMLESS_SHIFT = 0.03  # Of the loss.


class Halve(Strategy):
    kind = "halve"

    def __init__(self, engine: Engine, options: Options) -> None:
        super().__init__(engine, options)
        self._bodies: dict[tuple[float, Coupling], Body] = {}

    @functools.cached_property
    def _optimizers(self) -> list[Any]:
        return anatomy.optimizers(self.engine.model)

    def is_needed(self, plan: Plan) -> bool:
        was_halved = bool(TALLIES) and any(map(TALLIES.__contains__, anatomy.optimizers(self.engine.model)))
        return len(plan.cuts) > 1 or plan.ratio != 1 or was_halved

    def harm(self, coupling: Coupling) -> str | None:
        return super().harm(coupling) or (str(coupling) if coupling.shift > _HARMLESS_SHIFT else None)

    def describe(self, plan: Plan, processes: int) -> str:
        rate = "unchanged" if (factor := self.rate_factor(plan)) == 1 else f"x{factor:.3g}"
        return f"{super().describe(plan, processes)}, learning rate {rate}"

    def rate_factor(self, plan: Plan) -> float:
        in_use = anatomy.updaters(self.engine.model)
        return self._factor(in_use[0], plan.ratio, plan.coupling) if in_use else 1.0

    def _factor(self, optimizer: Any, ratio: float, coupling: Coupling) -> float:
        losses = anatomy.losses(self.engine.model)
        declared = [anatomy.is_summed(loss) or i in coupling.summed for i, loss in enumerate(losses)]
        summed = (bool(declared) and all(declared)) or coupling.is_own_sum
        sgd = isinstance(optimizer, keras.optimizers.SGD)
        return scaling.rate_factor(self.options.lr_scaling, ratio, sgd=sgd, summed_loss=summed)

    def _body(self, ratio: float, coupling: Coupling) -> Body:
        updaters = set(map(id, anatomy.updaters(self.engine.model)))

        def body(data: Any, args: dict[str, Any]) -> tuple[Any, list[Any]]:
            new: list[Tally] = []
            with as_part(self.engine, data, args, own_update=True), ExitStack() as stack:
                for optimizer, tally in zip(self._optimizers, args["tallies"], strict=True):
                    count = stack.enter_context(counting_updates(optimizer, tally, args["last"], new))
                    if id(optimizer) in updaters:
                        factor = self._factor(optimizer, ratio, coupling)
                        stack.enter_context(updates.rescaled(optimizer, factor, ratio, count))
                logs = self.engine.step(data)
            return logs, new[::-1]

        return body

    def run(self, batch: Batch, plan: Plan) -> Any:
        engine, key = self.engine, (plan.ratio, plan.coupling)
        body = self._bodies.get(key) or self._bodies.setdefault(
            key, Lasting((type(self), self.options.lr_scaling, *key), self._body(*key))
        )
        tallies = [TALLIES.get(optimizer) or self._first_tally(optimizer) for optimizer in self._optimizers]
        for cut in plan.cuts:
            last = engine.constant(cut == plan.cuts[-1], "bool")
            args = {"whole": engine.rows_in_step(batch), "last": last, "tallies": tallies}
            logs, tallies = engine.run(batch.cut(*cut), body, args)
        TALLIES.update(zip(self._optimizers, tallies, strict=True))
        return logs

    def _first_tally(self, optimizer: Any) -> Tally:
        return Tally(*[self.engine.constant(0, anatomy.counter(optimizer).dtype)] * 3)
