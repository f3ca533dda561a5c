"""Make the `Plan` for each shape of batch, and another when that one fails."""

import functools
import math
from dataclasses import replace
from typing import Any

from keras_memguard import backends, strategies
from keras_memguard.backends import Batch, Engine
from keras_memguard.core import MIB, Cuts, Options, classify, even_cuts
from keras_memguard.core.cuts import cuts_at
from keras_memguard.core.errors import bytes_asked
from keras_memguard.core.segments import SHARES, Way
from keras_memguard.keras_internals import anatomy
from keras_memguard.memory.tracebacks import let_go
from keras_memguard.planning import foresight, inquest
from keras_memguard.planning.depth import Depth, NothingSaved
from keras_memguard.planning.foresight import Foresight
from keras_memguard.planning.ladder import Ladder
from keras_memguard.planning.pressure import Pressure
from keras_memguard.planning.search import Experience, Sample
from keras_memguard.planning.splitting import ASKED_TO_RAISE, Splitting
from keras_memguard.planning.stuck import Shortfall, Stuck
from keras_memguard.planning.watch import Watch
from keras_memguard.planning.whole_batch import WholeBatch
from keras_memguard.state.undo import Undo
from keras_memguard.strategies import Forecast, Plan, Whole

_NOT_UNDONE = (
    "the failed step could not be undone, as neither RAM nor the temporary folder (TMPDIR) had room for a copy of "
    "the weights. They are now unusable: load a checkpoint"
)
_NOT_UNDONE_ALONE = (
    "the failed step could not be undone, as there was no room for a copy of the weights at each call. "
    "They are now unusable: load a checkpoint"
)
_NEGLIGIBLE_BYTES = 16 * MIB  # Where no limit is known.


class Planner:
    def __init__(self, engine: Engine, undo: Undo, options: Options, experience: Experience, watch: Watch) -> None:
        self._watch = watch
        self._engine, self._undo, self._options, self._experience = engine, undo, options, experience
        self._whole, self._in_pieces = Whole(engine, options), strategies.for_pieces(engine, options)
        self._foresight = Foresight(engine, undo, options, self._in_pieces.extra_bytes)
        self._depth = Depth(engine, undo, self._foresight)
        self._ladder = Ladder(engine, options, experience)
        self._whole_batch = WholeBatch(engine, undo, options, self._foresight, experience)
        self._splitting = Splitting(engine, undo, options, self._in_pieces)
        self._processes = backends.active().processes
        self._is_alone = self._processes.count() == 1
        self._plans: dict[tuple[Any, bool], Plan] = {}
        self._agreed_size = 0  # The latest at which all processes have tested the loss.
        self._shortfall: Shortfall | None = None  # Until the next search.
        self._copies_failed_at = math.inf
        self._pressure = Pressure(engine.devices, self._foresight.budget, experience.marks)
        self._came_down_to: dict[Sample, tuple[int, float]] = {}  # The latest rows at a time, and share kept.
        self._may_grow: dict[Sample, tuple[int, float]] = {}  # The same, from when the memory came back.
        self.shapes: dict[Any, bool] = {}  # Whether this pass has had each.
        self._first_shapes: Any = None
        self.is_resumed = False  # Whether all that it knows is from an earlier call.

    def begin_pass(self) -> None:
        self.shapes = dict.fromkeys(self.shapes, False)
        if self._is_alone and self._pressure.has_eased():
            self._experience.forget_all()
            self._start_over()
            self._may_grow, self._copies_failed_at = dict(self._came_down_to), math.inf

    def forget_unused(self) -> None:
        """Free the steps that were compiled for shapes that this pass has not had."""
        for shapes in [shapes for shapes, is_used in self.shapes.items() if self._is_alone and not is_used]:
            self._engine.forget(shapes)
            self._plans.pop((shapes, False), None)
            del self.shapes[shapes]

    def _setting(self) -> object:
        """A model that is not built yet has another after its first step."""
        trainable = [variable.trainable for variable in self._engine.model.variables]
        return self._first_shapes, self._options, trainable, self._engine.devices.has_accelerator()

    def _resume(self, batch: Batch) -> None:
        """Go on from the last call, if that began with such a batch too."""
        self._first_shapes = batch.shapes
        before, earlier = self._engine.compiled.get("experience", (None, None))
        if self._experience.is_new and before == self._setting():
            self._engine.compiled["experience"] = before, self._experience
            self._experience.take_over(earlier)
            self._undo.refresh(has_run=True)
            self.is_resumed = True
            if self._pressure.has_less():
                self._experience.doubt()
            self.begin_pass()

    def plan_for(self, batch: Batch) -> Plan:
        """May raise `Stuck`, or run out of memory in tracing."""
        if self._is_alone and self._first_shapes is None:
            self._resume(batch)
        plan = self.known(batch)
        if plan and not self.still_holds(plan):
            if self._watch.is_fatal:
                raise Stuck(0)
            if not (self._pressure.has_less() and self._pressure.passes()):
                self._start_over()
                plan = None
        if plan is None or not (self._is_alone or self._processes.needs_even_shards):
            plan = self._plans[batch.shapes, batch.shared] = (
                self._make(batch) if self._is_alone else self._agree(batch, plan)
            )
        return plan

    def still_holds(self, plan: Plan) -> bool:
        """Whether there is still the memory that it needs."""
        return not self._is_alone or self._watch.still_has(plan.forecast.least_free)

    def known(self, batch: Batch) -> Plan | None:
        self.shapes[batch.shapes] = True
        return self._plans.get((batch.shapes, batch.shared))

    def succeeded(self, batch: Batch, plan: Plan) -> int | None:
        """Returns the size that such batches had come down to, if this plan has gone back up from there."""
        if piece := plan.forecast.piece:
            self._whole_batch.succeeded(batch, plan.forecast)
        plain = plan.forecast._replace(pieces=1, piece=0)
        self._experience.prove(batch.sample, piece or min(plan.size, batch.rows), plain)
        self._plans[batch.shapes, batch.shared] = replace(plan, risky=False)
        if plan.risky:
            self._pressure.note_run()
            self._engine.compiled["experience"] = self._setting(), self._experience
        now = self._came_down_to[batch.sample] = piece or plan.size, -plan.forecast.recomputed
        before = self._may_grow.pop(batch.sample, now)
        return before[0] if now > before else None

    def rule_out(self, batch: Batch, plan: Plan | None, failure: Exception) -> None:
        """Learn from a failure, or raise `Stuck` if it leaves nothing to try."""
        self._engine.devices.collect()
        rows = min(plan.size if plan else self._ladder.offer(batch)[0], batch.rows)
        if not self._is_alone:
            raise Stuck(rows, "a step has failed in this process alone, and the others cannot repeat it")
        if self._undo.spoiled:
            raise Stuck(rows, _NOT_UNDONE_ALONE if self._undo.is_lone else _NOT_UNDONE)
        is_shortage, had_fitted = classify(failure) != "size_limit", plan and not plan.risky
        if is_shortage and had_fitted and self._pressure.passes():
            return
        self._start_over()
        self._shortfall = Shortfall(rows, bytes_asked(failure), plan is not None) if is_shortage else None
        if is_shortage and (self._drop_copies(rows) or (had_fitted and self._foresight.stop_fragmenting())):
            return
        if plan and plan.forecast.piece:
            self._pressure.note_shrinking()
            return self._whole_batch.rule_out(batch, plan.forecast.piece, plan.forecast.recomputed)
        if self._in_pieces.lighten():
            return
        share = plan.forecast.recomputed if plan else self._ladder.share(batch, rows)
        self._cap(batch, rows - 1, share if is_shortage else 1.0)
        if stuck := self._dead_end(batch, rows):
            raise stuck

    def _dead_end(self, batch: Batch, rows: int) -> Stuck | None:
        """If the latest way to run so many rows was the last way."""
        if not (left := self._ladder.left(batch)):
            return Stuck(rows, measured=self._foresight.measured)
        obstacle = left[0] < rows and (ASKED_TO_RAISE if self._options.on_oom == "raise" else self._barrier(batch))
        if obstacle and self._ladder.keep_whole():
            return self._dead_end(batch, rows)
        return Stuck(rows, obstacle, self._foresight.measured) if obstacle else None

    def examine(self, batch: Batch, stuck: Stuck) -> None:
        if self._ladder.is_asked_to_recompute:
            stuck.recomputed = self._depth.findings(stuck.rows)
        inquest.examine(stuck, self._engine, self._undo, batch, self._options)

    def close(self) -> None:
        self._foresight.close()

    def _start_over(self) -> None:
        self._experience.doubt()
        self.is_resumed = False
        self._plans.clear()

    def _drop_copies(self, rows: int) -> bool:
        """Our own copies go before the batch shrinks. Returns whether that may help."""
        undo, limit = self._undo, self._foresight.budget()
        weighty = undo.state.large_bytes > (limit.total * foresight.NEGLIGIBLE if limit else _NEGLIGIBLE_BYTES)
        if helps := weighty and undo.copies_fit and rows < self._copies_failed_at:
            self._copies_failed_at = rows
            undo.drop()
        return helps

    def _cap(self, batch: Batch, rows: int, recomputed: float) -> None:
        if self._experience.cap(batch.sample, rows, recomputed):
            self._plans.clear()
            self._pressure.note_shrinking()
            self.is_resumed = False

    def _make(self, batch: Batch) -> Plan:
        ladder = self._ladder
        if batch.rows > self._experience.full(batch.sample):
            self._plans.clear()  # They took a short batch for a full one.
        forecast = proven = self._experience.proven(batch.sample, min(ladder.offer(batch)[0], batch.rows))
        while forecast is None:
            forecast = self._search(batch)
        size, full = ladder.offer(batch)[0], self._experience.full(batch.sample)
        if forecast.is_tight:
            self._foresight.tighten()
        cuts = self._cuts(batch, size)
        obstacle = functools.cache(lambda: size < batch.rows and self._splitting.obstacle(batch, cuts, forecast))
        if size < full and (reason := self._reason_to_stay_whole(batch, cuts, forecast)):
            # BatchNorm would see the pieces, so a batch that may not be split is first recomputed whole.
            if anatomy.batch_norms(self._engine.model) and obstacle() and ladder.keep_whole():
                return self._make(batch)
            if plan := self._in_calls(batch, size, forecast, reason, not proven):
                return plan
            if obstacle():
                self._experience.forget(batch.sample)  # The whole batch has not had its last try.
                ladder.keep_whole()
                return self._make(batch)
        if refusal := obstacle():
            if ladder.keep_whole() and ladder.offer(batch)[0] >= batch.rows:
                return self._make(batch)
            raise Stuck(batch.rows, refusal, self._foresight.measured)
        return self._plan(size, full, cuts, forecast, not proven)

    def _reason_to_stay_whole(self, batch: Batch, cuts: Cuts, forecast: Forecast) -> str | None:
        if not self._whole_batch.is_open(batch):
            return None
        return self._whole_batch.reason or (self._splitting.harm(batch, cuts, forecast) if cuts[1:] else None)

    def _in_calls(self, batch: Batch, size: int, fitting: Forecast, reason: str, risky: bool) -> Plan | None:
        """The plan that cuts the model's calls in place of the batch, if that fits."""
        full, whole_batch = self._experience.full(batch.sample), self._whole_batch
        found = (
            whole_batch.forecast(batch, full, size, fitting.recomputed) if size < batch.rows else (fitting, risky)
        )
        if not found:
            return None
        whole_batch.reason = reason
        return replace(self._plan(full, full, [(0, batch.rows)], *found), reason=reason)

    def _search(self, batch: Batch) -> Forecast | None:
        """The forecast for the first way on offer; or None, if the search has ruled something out."""
        offer = self._ladder.offer(batch)
        rows = min(offer[0], batch.rows)
        share = self._ladder.share(batch, rows)
        try:
            return self._foresee(batch, [rows, *(size for size in offer if size < rows)], share)
        except Stuck as too_large:
            rows = too_large.rows
            self._cap(batch, rows - 1, share)
        except NothingSaved:
            self._ladder.stop_recomputing()
        except Exception as error:
            if not share or classify(error):
                raise
            self._ladder.stop_recomputing()  # If the fault is the model's own, it comes again.
            if self._dead_end(batch, rows):
                raise
            let_go(error)
        if stuck := self._dead_end(batch, rows):
            raise stuck
        return None

    def _foresee(self, batch: Batch, sizes: list[int], share: float) -> Forecast | None:
        if share:
            self._depth.check_room()
        failed, self._shortfall = self._shortfall, None
        with self._engine.recomputer.at(Way(share), sizes[0]):
            fit, forecast = self._foresight.foresee(batch, sizes, failed, functools.partial(self._barrier, batch))
        if fit < sizes[0]:
            self._cap(batch, fit, share)
            if self._ladder.offer(batch)[0] > fit or self._ladder.share(batch, fit) != share:
                return None
        if share:
            kept = 2 * self._in_pieces.extra_bytes() if fit < batch.rows else 0  # The totals, and a piece's own.
            in_part = self._experience.too_little(batch.sample, fit) == 0
            forecast = self._depth.choose(batch, fit, forecast, kept, in_part)
        return forecast._replace(copies_fit=False) if fit >= self._copies_failed_at else forecast

    def _plan(self, size: int, full: int, cuts: Cuts, forecast: Forecast, risky: bool) -> Plan:
        plan = Plan(self._in_pieces, size, full, cuts, self._splitting.coupling, forecast, risky)
        return plan if self._in_pieces.is_needed(plan) else replace(plan, strategy=self._whole)

    def _agree(self, batch: Batch, known: Plan | None) -> Plan:
        """Every piece has its collectives, so all processes must run as many."""
        try:
            own = known or self._make(batch)
        except Exception:
            self._processes.agree([0] * 5)
            raise
        full = self._experience.full(batch.sample, batch.rows)
        votes = [own.size, batch.rows, -batch.rows, -full, -round(own.forecast.recomputed * SHARES)]
        size, fewest, most, full, shares = map(abs, self._processes.agree(votes))
        forecast = own.forecast._replace(recomputed=shares / SHARES)
        if not size or math.ceil(most / size) > fewest:
            raise Stuck(batch.rows, elsewhere=True)
        if size < full:
            self._cap(batch, size, 1.0)
        alike = fewest == most
        cuts = (
            cuts_at(most, size, full, self._engine.replicas)
            if alike
            else even_cuts(batch.rows, math.ceil(most / size))
        )
        if len(cuts) > 1 and size != self._agreed_size:  # A test may run collectives, so it waits for one size.
            self._agreed_size = size
            refusal = self._splitting.loss_obstacle(batch, cuts, forecast)
            if not self._processes.agree([refusal is None])[0]:
                raise Stuck(batch.rows, refusal, self._foresight.measured, elsewhere=refusal is None)
        elif known and (size, full, cuts, forecast) == (known.size, known.full, known.cuts, known.forecast):
            return known
        return self._plan(size, full, cuts, forecast, known is None or known.risky)

    def _barrier(self, batch: Batch, size: int | None = None) -> str | None:
        """Why fewer rows are of no use. Given their number, this runs tests."""
        if self._whole_batch.is_open(batch):
            return None
        if not size:
            return self._splitting.known_obstacle(batch)
        forecast = Forecast(recomputed=self._engine.recomputer.way.share)
        return self._splitting.obstacle(batch, self._cuts(batch, size), forecast)

    def _cuts(self, batch: Batch, size: int) -> Cuts:
        return cuts_at(batch.rows, size, self._experience.full(batch.sample), self._engine.replicas)
