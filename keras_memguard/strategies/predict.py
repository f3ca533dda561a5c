"""Prediction in pieces, whose outputs are joined on the host."""

from typing import Any

from keras_memguard.backends import Batch
from keras_memguard.strategies.plan import Plan, Strategy


class Predict(Strategy):
    def run(self, batch: Batch, plan: Plan) -> Any:
        gathered = self.engine.tensors.gathered
        return gathered([gathered([self.engine.run(batch.cut(*cut))]) for cut in plan.cuts])
