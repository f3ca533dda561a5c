"""Choose the size that each batch runs at, before a failure and after one."""

import math
from typing import NamedTuple

from keras_memguard import backends, release, splittable
from keras_memguard.backends.engine import Batch, Engine
from keras_memguard.budget import Budget, budget
from keras_memguard.errors import Kind, classify
from keras_memguard.memory import host
from keras_memguard.options import Options
from keras_memguard.pieces import Cuts, Method
from keras_memguard.sizing import Meter, Room, largest_fit
from keras_memguard.splitting import Sizes, cuts, even_cuts, halvings
from keras_memguard.undo import Undo
from keras_memguard.units import MIB

_MUCH_SMALLER = 8


class Plan(NamedTuple):
    """How batches of one shape are run. Sizes are this process's."""

    size: int
    nominal: int  # The rows of a full batch.
    cuts: Cuts
    risky: bool  # No piece this large has run yet.

    @property
    def ratio(self) -> float:
        return 1 / math.ceil(self.nominal / self.size)


class Stuck(Exception):
    """No size is left to try."""

    def __init__(
        self, rows: int, obstacle: str | None = None, meter: Meter | None = None, elsewhere: bool = False
    ) -> None:
        self.rows, self.obstacle, self.elsewhere = rows, obstacle, elsewhere
        self.failure = meter.failure if meter else None
        self.line = meter.line() if meter else None


class Planner:
    def __init__(self, engine: Engine, undo: Undo, method: Method, options: Options, sizes: Sizes) -> None:
        self._engine, self._undo, self._method, self._options, self._sizes = engine, undo, method, options, sizes
        self._backend = backends.active()
        self._processes = self._backend.processes()[1]
        self._plans: dict[object, Plan] = {}
        self._checked = False
        self._obstacle: str | None = None
        self._must_measure = False
        self._copies_failed_at = math.inf
        self._meter: Meter | None = None
        self.footprint = math.inf
        self.has_room_to_load = False  # The next batch and a copy of this one, beside a step.
        sizes.doubt()

    def plan(self, batch: Batch) -> Plan:
        """May raise `Stuck`, or run out of memory in tracing."""
        known = self.known(batch)
        if self._processes == 1 or (known and self._backend.needs_even_shards):
            return known or self._remember(batch, self._make(batch))
        return self._agree(batch, known)

    def known(self, batch: Batch) -> Plan | None:
        return self._plans.get((batch.shapes, batch.shared))

    def _remember(self, batch: Batch, plan: Plan) -> Plan:
        self._plans[batch.shapes, batch.shared] = plan
        return plan

    def succeeded(self, batch: Batch, plan: Plan) -> None:
        self._sizes.prove(batch.sample, min(plan.size, batch.rows))
        self._remember(batch, plan._replace(risky=False))

    def _agree(self, batch: Batch, known: Plan | None) -> Plan:
        """Every piece has its collectives, so all processes must run as many."""
        failure = None
        try:
            size = (known or self._make(batch)).size
        except Exception as error:
            size, failure = 0, error
        nominal = self._sizes.nominal(batch.sample, batch.rows)
        size, fewest, most, nominal = map(abs, self._backend.agree([size, batch.rows, -batch.rows, -nominal]))
        if failure:
            raise failure
        if not size or math.ceil(most / size) > fewest:
            raise Stuck(batch.rows, elsewhere=True)
        if size < nominal:
            self._sizes.cap(batch.sample, size)
        unit = self._engine.replicas
        pieces = (
            cuts(most, size, nominal, unit) if fewest == most else even_cuts(batch.rows, math.ceil(most / size))
        )
        return self._remember(batch, Plan(size, nominal, pieces, known is None or known.risky))

    def _offer(self, batch: Batch) -> list[int]:
        """The sizes that are still in question, largest first."""
        unit = self._engine.replicas
        given = self._options.min_batch_size
        floor = math.ceil(given / self._processes) if given else splittable.default_floor(self._engine) * unit
        nominal = self._sizes.nominal(batch.sample, batch.rows)
        return self._sizes.allowed(batch.sample, halvings(nominal, floor, unit))

    def _make(self, batch: Batch) -> Plan:
        sizes, engine = self._sizes, self._engine
        if batch.rows > sizes.nominal(batch.sample, 0):
            self._plans.clear()  # They took a short batch for a full one.
        rows = min(self._offer(batch)[0], batch.rows)
        risky = not sizes.is_proven(batch.sample, rows)
        if risky and (fit := self._foresee(batch, rows)) < rows:
            self._cap(batch, fit)
        size = self._offer(batch)[0]
        if size < batch.rows and (obstacle := self._find_obstacle(batch)):
            raise Stuck(batch.rows, obstacle, self._meter)
        nominal = sizes.nominal(batch.sample, batch.rows)
        return Plan(size, nominal, cuts(batch.rows, size, nominal, engine.replicas), risky)

    def _cap(self, batch: Batch, rows: int) -> None:
        self._sizes.cap(batch.sample, rows)
        self._plans.clear()

    def _find_obstacle(self, batch: Batch) -> str | None:
        if self._options.on_oom == "raise":
            return '`on_oom="raise"` was given'
        if obstacle := splittable.plain_obstacle(self._engine, batch):
            return obstacle
        if not self._checked:
            self._obstacle = self._obstacle or splittable.hidden_obstacle(self._engine, batch)
            self._checked = True
        return self._obstacle

    def _foresee(self, batch: Batch, rows: int) -> int:
        """The most of `rows` that a step can take. Also decides what else fits beside it."""
        engine, undo = self._engine, self._undo
        failed, self._must_measure = self._must_measure, False
        need: float = math.inf
        before = host.private() - engine.state().large_bytes  # Tracing may make variables, too.
        if not failed:
            piece = engine.cut(batch, 0, rows)
            engine.prepare(piece)
            undo.refresh()
            need = self.footprint = engine.footprint(piece)
        limit = budget(self._options.memory_limit)
        fit = rows
        if limit and need + undo.state.large_bytes > limit.room * 0.6:
            release.collect()
            limit = budget(self._options.memory_limit) or limit
            # Where failing is harmless, measure first only if that is quicker than a failure.
            wanted = limit.hard or (self._options.on_oom != "raise" and (failed or not engine.compiles_each_size))
            if wanted and not self._obstacle and not splittable.plain_obstacle(engine, batch):
                fit, need = self._measure(batch, rows, limit, before)
        if failed:
            engine.prepare(engine.cut(batch, 0, fit))
            undo.refresh()
        copies = undo.state.large_bytes
        roomy = not limit or copies <= limit.free * 0.01 or need + copies <= limit.free * 0.8
        self.has_room_to_load = not limit or need + copies + 16 * batch.elements <= limit.free * 0.8
        undo.copies_fit = roomy and fit < self._copies_failed_at
        return fit

    def _measure(self, batch: Batch, rows: int, limit: Budget, before: int) -> tuple[int, float]:
        """The size and what it needs. Its variables aside, the process held `before` bytes until it traced."""
        engine, undo = self._engine, self._undo
        undo.drop()
        undo.copies_fit = False
        sizes = [rows, *(size for size in self._offer(batch) if size < rows)]
        meter = self._meter = Meter(engine, undo, lambda count: engine.cut(batch, 0, count))
        if len(sizes) == 1 and not limit.hard:
            return rows, math.inf
        untraced = before + undo.state.large_bytes
        room = Room(meter, limit, self._options.memory_limit, self._method.extra_bytes(), untraced)
        try:
            fit = largest_fit(meter, sizes, room.for_step)
            if fit and fit < batch.rows and room.reserved:
                fit = largest_fit(meter, sizes[sizes.index(fit) :], room.for_piece)
        except Exception as error:
            if classify(error):
                raise
            # Either the model needs its batch size, or it has a fault that the real step will raise.
            self._obstacle = splittable.needs_its_size(error)
            return rows, math.inf
        if fit is None and (room.limit.hard or meter.failure):
            raise Stuck(sizes[-1], meter=meter)
        fit = fit or sizes[-1]
        if fit < rows and not room.limit.hard and self._find_obstacle(batch):
            return rows, math.inf  # It may fit after all. If not, the error is the back end's own.
        return fit, meter.likely(fit) + (room.reserved if fit < batch.rows else 0)

    def failed(self, batch: Batch, plan: Plan | None, kind: Kind) -> None:
        """Learn from a failure, or raise `Stuck` if it leaves nothing to try."""
        rows = min(plan.size if plan else self._offer(batch)[0], batch.rows)
        undo = self._undo
        if self._processes > 1:
            raise Stuck(rows, "a step has failed in this process alone, and the others cannot repeat it")
        self._sizes.doubt()
        self._plans.clear()
        self._must_measure = kind not in ("size_limit", "maybe")
        limit = budget(self._options.memory_limit)
        weighty = undo.state.large_bytes > (limit.total * 0.01 if limit else 16 * MIB)
        if self._must_measure and weighty and undo.copies_fit and rows < self._copies_failed_at:
            self._copies_failed_at = rows  # Our copies go before the batch shrinks.
            undo.drop()
            return
        smaller = [size for size in self._offer(batch) if size < rows]
        if not smaller:
            raise Stuck(rows, meter=self._meter)
        known = self._options.on_oom == "raise" or self._obstacle or splittable.plain_obstacle(self._engine, batch)
        if known:
            raise Stuck(rows, self._find_obstacle(batch), self._meter)
        self._cap(batch, max(rows // _MUCH_SMALLER, smaller[-1]) if kind == "maybe" else rows - 1)
