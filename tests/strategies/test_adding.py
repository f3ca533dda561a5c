"""A new strategy is one class and a name."""

import faults
from models import assert_same_model, mlp, table

from keras_memguard import safe_fit, strategies
from keras_memguard.core import options

QUIET = {"shuffle": False, "verbose": 0}


class SameRate(strategies.Strategy):
    def run(self, batch, plan):
        return [self.engine.run(batch.cut(*cut)) for cut in plan.cuts][-1]


def test_a_new_strategy_is_planned_undone_and_reported(monkeypatch):
    monkeypatch.setitem(strategies.BY_OPTION, "same rate", SameRate)
    monkeypatch.setattr(options, "ON_OOM", (*options.ON_OOM, "same rate"))
    model, expected = mlp("adam"), mlp("adam")
    with faults.above(8):
        (event,) = safe_fit(model, *table(64), 32, on_oom="same rate", **QUIET).memguard.events
    expected.fit(*table(64), 8, **QUIET)
    assert_same_model(model, expected)
    assert "batch size 32 -> 8." in event.message
