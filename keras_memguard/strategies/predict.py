"""Prediction in pieces, whose outputs are joined on the host."""

import math
from typing import Any

from keras_memguard.backends import Batch
from keras_memguard.data.collector import Collector
from keras_memguard.strategies.plan import Plan, Strategy


class Predict(Strategy):
    def run(self, batch: Batch, plan: Plan) -> Any:
        on_host = math.inf if self.engine.devices.has_accelerator() else plan.forecast.spare
        collector = Collector(None, batch.rows, padded=False, room=lambda: on_host)
        for cut in plan.cuts:
            collector.add(self.engine.tensors, [self.engine.run(batch.cut(*cut))])
        return collector.result()
