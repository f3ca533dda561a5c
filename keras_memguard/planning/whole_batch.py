"""Keep a batch whole for its loss, while the model's calls run in pieces: how many it takes."""

import functools
import math

from keras_memguard import backends
from keras_memguard.backends import Batch, Engine
from keras_memguard.core import Options, classify, halvings
from keras_memguard.core.segments import Way
from keras_memguard.keras_internals import anatomy
from keras_memguard.memory.tracebacks import let_go
from keras_memguard.planning import obstacles
from keras_memguard.planning.foresight import Foresight
from keras_memguard.planning.ladder import Ladder
from keras_memguard.planning.meters import meter_for
from keras_memguard.planning.search import Experience
from keras_memguard.planning.stuck import Stuck
from keras_memguard.state.undo import Undo
from keras_memguard.strategies import Forecast


class WholeBatch:
    """Its own experience counts the rows in a piece, which has less room than a small batch would."""

    def __init__(
        self, engine: Engine, undo: Undo, options: Options, foresight: Foresight, experience: Experience
    ) -> None:
        self._engine, self._undo, self._foresight, self._experience = engine, undo, foresight, experience.in_pieces
        self._of_batches, self._needs_share = experience, False
        self._ladder = Ladder(engine, options, self._experience)
        is_alone = backends.active().processes.count() == 1
        self._is_possible = is_alone and engine.mode != "predict" and options.on_oom != "raise"
        self.reason: str | None = None  # Why the batch is not split. It holds for the rest of the call.

    def is_open(self, batch: Batch) -> bool:
        """Whether some size of piece is still in question."""
        if (
            not self._is_possible
            or obstacles.fixed_rows(self._engine, batch)
            or obstacles.no_room_to_compile(self._engine)
        ):
            return False
        return bool(self._left(batch))

    def _left(self, batch: Batch) -> list[int]:
        """Recomputed pieces cost two more passes, so they wait until the whole batch has been recomputed."""
        ladder, full = self._ladder, self._experience.full(batch.sample, batch.rows)
        may_recompute = self._needs_share or self._of_batches.keeps_whole or anatomy.batch_norms(self._engine.model)
        return [
            size for size in ladder.left(batch) if size < full and (may_recompute or not ladder.share(batch, size))
        ]

    def forecast(self, batch: Batch, full: int, most: int, share: float) -> tuple[Forecast, bool] | None:
        """For the largest pieces that fit, if a step on `most` rows does with this `share` recomputed.

        It comes with whether they have yet to run.
        """
        experience = self._experience
        experience.full(batch.sample, full)
        experience.cap(batch.sample, most, 1.0)
        if share:
            self._needs_share = True
            experience.cap(batch.sample, most - 1, 0.0)
        while self.is_open(batch):
            size = self._left(batch)[0]
            way = Way(self._ladder.share(batch, size), math.ceil(batch.rows / size))
            proven = experience.proven(batch.sample, size)
            if forecast := proven or self._foresee(batch, size, way):
                return forecast._replace(recomputed=way.share, pieces=way.pieces, piece=size), not proven
        return None

    def succeeded(self, batch: Batch, forecast: Forecast) -> None:
        if batch.rows == self._experience.full(batch.sample):
            self._experience.prove(batch.sample, forecast.piece, forecast)

    def rule_out(self, batch: Batch, size: int, share: float) -> None:
        self._experience.cap(batch.sample, size - 1, share)

    def _foresee(self, batch: Batch, size: int, way: Way) -> Forecast | None:
        """None, if it has ruled this way out."""
        engine, fit = self._engine, 0
        try:
            self._build(batch, size)
            with engine.recomputer.at(way, size):
                # Smaller batches in as many pieces tell what this one needs, where trying it could end the process.
                sizes = halvings(batch.rows, way.pieces * engine.replicas, engine.replicas)
                fit, forecast = self._foresight.foresee(batch, sizes, None, lambda _: None)
                if fit == batch.rows and self._runs(batch):
                    return forecast
        except Stuck:
            pass
        except Exception as error:
            self._is_possible = bool(classify(error))  # If the fault is the model's own, it comes again.
            fit = batch.rows
            let_go(error)
        self.rule_out(batch, min(size * fit // batch.rows + 1, size), way.share)
        return None

    def _build(self, batch: Batch, size: int) -> None:
        """A layer cannot make its weights in a piece."""
        if self._engine.is_eager and not all(x.built for x in anatomy.layers_in_reach(self._engine.model)):
            with self._undo.trial():
                self._engine.run(batch.cut(0, size))

    def _runs(self, batch: Batch) -> bool:
        self._undo.drop()
        meter = meter_for(self._engine, self._undo, functools.partial(batch.cut, 0))
        meter.measure(batch.rows)
        self._is_possible = bool(self._engine.pieces.cut or (meter.failure and self._engine.is_eager))
        return self._is_possible and not meter.failure
