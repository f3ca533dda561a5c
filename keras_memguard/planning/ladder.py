"""The order in which ways to run a batch are tried: ever fewer rows, and from some size on, recomputing first."""

import math

from keras_memguard import backends
from keras_memguard.backends import Batch, Engine
from keras_memguard.core import Options, halvings
from keras_memguard.core.segments import FEW_FOR_BATCH_NORM
from keras_memguard.keras_internals import anatomy
from keras_memguard.planning import obstacles
from keras_memguard.planning.search import Experience


class Ladder:
    def __init__(self, engine: Engine, options: Options, experience: Experience) -> None:
        self._engine, self._options, self._experience = engine, options, experience
        self.is_asked_to_recompute = engine.mode == "train" and options.on_oom != "raise"
        self._recomputes = self.is_asked_to_recompute and engine.recomputer.is_possible
        experience.keeps_whole |= options.on_oom == "recompute"

    def keep_whole(self) -> bool:
        """From now on, recomputing comes before any smaller size. Returns whether that is news."""
        was, self._experience.keeps_whole = self._experience.keeps_whole, True
        return not was

    def stop_recomputing(self) -> None:
        self._recomputes = False

    def left(self, batch: Batch) -> list[int]:
        """The sizes that are still in question, largest first."""
        known = {size: self._experience.too_little(batch.sample, size) for size in self._sizes(batch)}
        turn = self._turn(batch, list(known)) if max(known.values()) >= 0 else 0
        return [size for size, share in known.items() if share < (1 if size <= turn else 0)]

    def offer(self, batch: Batch) -> list[int]:
        """The same; but a batch always gets a try at the smallest."""
        return self.left(batch) or self._sizes(batch)[-1:]

    def share(self, batch: Batch, rows: int) -> float:
        """What a search at so many rows recomputes: nothing, or all."""
        return float(self._recomputes and self._experience.too_little(batch.sample, rows) >= 0)

    def _sizes(self, batch: Batch) -> list[int]:
        unit, given = self._engine.replicas, self._options.min_batch_size
        processes = backends.active().processes.count()
        floor = math.ceil(given / processes) if given else obstacles.default_floor(self._engine) * unit
        return halvings(self._experience.full(batch.sample, batch.rows), floor, unit)

    def _turn(self, batch: Batch, sizes: list[int]) -> int:
        """The largest size that is recomputed before a smaller one is tried; 0 if none is."""
        engine = self._engine
        if not self._recomputes or obstacles.no_room_to_compile(engine):
            return 0
        if self._experience.keeps_whole or obstacles.fixed_rows(engine, batch):
            return sizes[0]
        fewest = FEW_FOR_BATCH_NORM * engine.replicas if anatomy.batch_norms(engine.model) else 0
        return min((size for size in sizes if size >= fewest), default=sizes[0])
