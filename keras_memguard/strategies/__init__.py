"""The ways to run a batch. Each is one file; those that `on_oom` can name are listed here."""

from keras_memguard.backends import Engine
from keras_memguard.core import Options
from keras_memguard.strategies.accumulate import Accumulate
from keras_memguard.strategies.evaluate import Evaluate
from keras_memguard.strategies.halve import Halve
from keras_memguard.strategies.plan import Forecast, Plan, Strategy, Whole
from keras_memguard.strategies.predict import Predict

# Recomputing goes with any strategy, and "recompute" only puts it first.
# Under "raise" no batch is split, but an optimizer may have been halved in an earlier call.
BY_OPTION: dict[str, type[Strategy]] = {
    "halve": Halve,
    "accumulate": Accumulate,
    "recompute": Halve,
    "raise": Halve,
}


def for_pieces(engine: Engine, options: Options) -> Strategy:
    """The strategy for batches that do not fit."""
    by_mode: dict[str, type[Strategy]] = {"train": BY_OPTION[options.on_oom], "test": Evaluate, "predict": Predict}
    return by_mode[engine.mode](engine, options)
