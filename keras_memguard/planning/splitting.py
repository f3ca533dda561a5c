"""What speaks against splitting a batch, from the tests of its rows and of its loss."""

from dataclasses import dataclass, field

from keras_memguard import backends
from keras_memguard.backends import Batch, Engine
from keras_memguard.core import Cuts, Options
from keras_memguard.core.coupling import Coupling
from keras_memguard.planning import obstacles
from keras_memguard.planning.loss_check import LossCheck
from keras_memguard.state.undo import Undo
from keras_memguard.strategies import Forecast, Strategy

ASKED_TO_RAISE = '`on_oom="raise"` was given'


@dataclass
class _Findings:
    hidden_obstacle: str | None = None
    rows_tested: bool = False
    couplings: dict[tuple[int, bool], Coupling] = field(default_factory=dict)


class Splitting:
    """Tests take memory, so they wait for the `cuts` that are in question, and the forecast for one piece."""

    def __init__(self, engine: Engine, undo: Undo, options: Options, strategy: Strategy) -> None:
        self._engine, self._options, self._strategy = engine, options, strategy
        # They hold for later calls too. But a test may run collectives, so every process has to make it.
        is_alone = backends.active().processes.count() == 1
        self._known = engine.compiled.setdefault("findings", _Findings()) if is_alone else _Findings()
        self._loss_check = LossCheck(engine, undo, options, self._known.couplings)
        self.coupling = Coupling()  # As of the latest test.

    def known_obstacle(self, batch: Batch) -> str | None:
        return self._found(batch) or obstacles.no_room_to_compile(self._engine)

    def _found(self, batch: Batch) -> str | None:
        return obstacles.plain_obstacle(self._engine, batch) or self._known.hidden_obstacle

    def obstacle(self, batch: Batch, cuts: Cuts, forecast: Forecast) -> str | None:
        """Why the batch cannot be split. Several processes test their loss later, once they agree on a size."""
        if self._options.on_oom == "raise":
            return ASKED_TO_RAISE
        if not (self._known.rows_tested or self._found(batch)):
            self._known.hidden_obstacle, self._known.rows_tested = obstacles.hidden_obstacle(
                self._engine, batch, cuts[0][1]
            )
        if (found := self._found(batch)) or backends.active().processes.count() > 1:
            return found
        return self.loss_obstacle(batch, cuts, forecast)

    def loss_obstacle(self, batch: Batch, cuts: Cuts, forecast: Forecast) -> str | None:
        strategy, size = self._strategy, cuts[0][1]
        if self._engine.mode != "predict":
            with self._engine.recomputer.at(forecast.way, size):
                strategy.make_room(batch, size, forecast.spare)
                self.coupling = self._loss_check.coupling(batch, cuts, strategy.gathers_losses(batch))
        return strategy.refusal(self.coupling)

    def harm(self, batch: Batch, cuts: Cuts, forecast: Forecast) -> str | None:
        """Why the loss should keep the whole batch, if it can."""
        strategy = self._strategy
        return strategy.doubt(batch) or self.obstacle(batch, cuts, forecast) or strategy.harm(self.coupling)
