"""Before a batch is split, find out how its loss ties the rows together."""

import math

from keras_memguard.backends import Batch, Engine
from keras_memguard.core import MIB, Cuts, Options, classify, tolerating_faults
from keras_memguard.core.coupling import Coupling, Tie
from keras_memguard.keras_internals import anatomy, losses
from keras_memguard.memory.tracebacks import let_go
from keras_memguard.planning.budget import budget
from keras_memguard.planning.output_probe import OutputProbe
from keras_memguard.planning.step_probe import StepProbe
from keras_memguard.state.undo import Undo

_TOLERANCE, _HALF_TOLERANCES = 1e-3, {"float16": 1e-2, "bfloat16": 5e-2}
_MOST_OUTPUT_BYTES = 32 * MIB
_COPIES = 32  # Of its outputs, that a test may come to hold.


class LossCheck:
    def __init__(
        self, engine: Engine, undo: Undo, options: Options, found: dict[tuple[int, bool], Coupling]
    ) -> None:
        self._engine, self._undo, self._options = engine, undo, options
        self._found = found

    def coupling(self, batch: Batch, cuts: Cuts, gathered: bool) -> Coupling:
        """`gathered` says that the compiled losses will get the whole batch's outputs anyway."""
        size = cuts[0][1]
        for (tested, alike), found in list(self._found.items()):
            # Only a loss that mixes rows can lose its gradient at another size.
            if alike == gathered and (tested == size or found.tie in (Tie.MEAN, Tie.SUM, Tie.ORDER)):
                return found
        found = self._found[size, gathered] = self._test(batch, cuts, gathered)
        return found

    def _test(self, batch: Batch, cuts: Cuts, gathered: bool) -> Coupling:
        engine, found = self._engine, Coupling()
        model = engine.model
        own = losses.has_own_loss(model) or anatomy.overrides(model, f"{engine.mode}_step")
        if not own and not gathered and not losses.are_per_row(model, batch.target_shapes):
            found = self._test_outputs(batch, cuts[0][1])
        if found.tie < Tie.NO_GRADIENT and (own or found.tie == Tie.UNTESTED or losses.adds_losses(model)):
            tie, shift = self._test_step(batch, cuts, found.summed)
            tie = Tie.SIZE if tie == Tie.SUM and found.summed else tie  # Those sums had been allowed for.
            if tie > found.tie or found.tie == Tie.UNTESTED:
                return Coupling(tie, "the model's own loss" if own else "the model's loss", found.summed, shift)
        return found

    def _test_outputs(self, batch: Batch, size: int) -> Coupling:
        limit = budget(self._engine.devices, self._options.memory_limit)
        probe = OutputProbe(self._engine, _TOLERANCE)
        outputs = None
        try:
            outputs = probe.read(
                batch, size, min(_MOST_OUTPUT_BYTES, limit.usable / _COPIES if limit else math.inf)
            )
            return probe.test(outputs, size)
        except Exception as error:
            if classify(error) and outputs is None:  # Not even a prediction fits at this size.
                raise
            let_go(error)
        return Coupling(Tie.UNTESTED)

    def _test_step(self, batch: Batch, cuts: Cuts, summed: frozenset[int]) -> tuple[Tie, float]:
        # A step rounds as its coarsest layer does.
        tolerance = max(
            _HALF_TOLERANCES.get(x.compute_dtype, _TOLERANCE) for x in anatomy.layers(self._engine.model)
        )
        with tolerating_faults(), self._undo.trial():
            tie = (probe := StepProbe(self._engine, tolerance, summed)).test(batch, cuts)
            return tie, probe.shift(batch, cuts) if tie == Tie.SIZE and self._engine.mode == "train" else 0.0
        return Tie.UNTESTED, 0.0
