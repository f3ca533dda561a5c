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
        running: list[Any] = []
        for cut in plan.cuts:
            running.append(self.engine.run(batch.cut(*cut)))
            if len(running) > plan.forecast.may_overlap:  # Fetching waits, so the next piece is started first.
                collector.add(self.engine.tensors, [running.pop(0)])
        if running:
            collector.add(self.engine.tensors, running)
        return collector.result()
