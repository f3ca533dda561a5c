"""Hand Keras's batches to the loop, or past it where they have a proven plan and nobody could tell.

The host then keeps one dispatch ahead of the device, so it only ever waits for a step that has another behind it.
"""

import functools
from collections import deque
from typing import Any

from keras_memguard.backends import Batch, Engine
from keras_memguard.core import interrupts
from keras_memguard.keras_internals.keras_call import asks_for_more
from keras_memguard.planning.planner import Planner
from keras_memguard.planning.search import Experience
from keras_memguard.state.undo import Undo
from keras_memguard.step.dispatch import Dispatch, Finish
from keras_memguard.step.events import Abandoned, Event, Listener, Ran
from keras_memguard.step.intake import Intake
from keras_memguard.step.job import Job
from keras_memguard.step.loop import Loop
from keras_memguard.strategies import Plan


class Runner:
    """Stands in for the model's train, test or predict function."""

    def __init__(
        self, engine: Engine, job: Job, experience: Experience, listen: Listener, epochs: int, step: int
    ) -> None:
        self.engine, self._listen, self._job = engine, listen, job
        self.step = step  # The batches that have run in this pass.
        self._undo = Undo(engine, job.is_lone)
        self._planner = Planner(engine, self._undo, job.options, experience, job.watch)
        self._loop = Loop(engine, self._undo, self._planner)
        self._intake = Intake(engine, epochs)
        self._execution = engine.model.steps_per_execution
        self._source: Any = None  # The iterator that the queue has come from.
        self._queue: deque[Dispatch] = deque()
        self._results: deque[Any] = deque()  # Of steps that have run before Keras asked, or an error.

    def begin_pass(self) -> None:
        self.step = 0
        self._planner.begin_pass()

    def end_pass(self) -> None:
        self._undo.make_room()
        if self.engine.compiles_each_size or self.engine.has_analysis:
            self._job.compiled_for |= dict.fromkeys(self._planner.shapes)

    def forget_unused(self) -> None:
        self._planner.forget_unused()

    def settle(self) -> None:
        """Leave no step unfinished, as somebody is about to look at the model."""
        if self._queue:
            (last := self._queue[0]).end()
            if last.failure and (lost := self._undo.take_lost()):  # Keras may never ask for that step.
                self._relay(Abandoned(last.batches[0], self.engine, last.failure, None, None, lost))

    def close(self) -> None:
        self.settle()
        self._planner.close()

    def __call__(self, *args: Any) -> list[Any]:
        """The outputs of the batches in one of Keras's steps."""
        self.engine.adopt(args)
        if self._queue and args[-1] is not self._source:
            self._queue.clear()
        is_done = bool(self._results)
        while not is_done:
            is_done = self._advance(args).ends_load or self._execution == 1
        results = [self._results.popleft() for _ in range(len(self._results) if self._execution > 1 else 1)]
        if isinstance(results[-1], Exception):
            raise results.pop()
        return results

    def _advance(self, args: tuple[Any, ...]) -> Dispatch:
        """End the next dispatch, and put what comes of it among the results."""
        if not self._queue:
            self._load(args, 0)
        self._start()
        now = self._queue.popleft()
        try:
            is_last = now.error or interrupts.is_held()
            if now.is_running and not is_last and self._may_overlap(now.batches[0]):
                taken = len(now.batches) if self._execution == 1 else self._execution
                if not self._queue and asks_for_more(taken):
                    self._load(args, taken)
                self._start(beside_another=True)
        finally:
            now.end()
            if now.failure and self._queue:
                self._queue[0].forget()
        if now.outputs is None and len(now.batches) > 1:  # Whatever the fault, single steps meet it again.
            self._intake.stop_sharing()
            self._queue.extendleft(reversed(now.singly()))
            del now
            return self._advance(args)
        if now.outputs is None:
            now.outputs = [self._loop.run(batch, self._relay, now.failure) for batch in now.batches]
        self.step += len(now.batches)
        self._results.extend([*now.outputs, *filter(None, [now.error])])
        return now

    def _load(self, args: tuple[Any, ...], taken: int) -> None:
        loaded = Dispatch(*self._intake.take(args, taken))
        self._source = args[-1]
        plan = self._proven(loaded.batches[0]) if len(loaded.batches) > 1 else None
        is_one = len(loaded.batches) < 2 or (plan and self._intake.can_share(loaded.batches, plan))
        self._queue.extend([loaded] if is_one else loaded.singly())

    def _proven(self, batch: Batch) -> Plan | None:
        plan = self._planner.known(batch)
        return plan if plan and not plan.risky else None

    def _may_overlap(self, batch: Batch) -> bool:
        return self.engine.is_async and (plan := self._proven(batch)) is not None and plan.forecast.may_overlap

    def _start(self, beside_another: bool = False) -> None:
        """Start the first in the queue, unless it has to go through the loop, or to wait for the one before."""
        if not (self._queue and (dispatch := self._queue[0]).is_new and dispatch.batches):
            return
        first, count = dispatch.batches[0], len(dispatch.batches)
        plan = self._proven(first)
        if plan is None or not (self._may_overlap(first) or (count > 1 and not beside_another)):
            return
        if beside_another and not self._undo.can_overlap(plan.forecast.copies_fit, count):
            return
        if count > 1 or self._planner.still_holds(plan):
            transaction = self._undo.transaction(plan.forecast.copies_fit, risky=False, batches=count)
            dispatch.start(transaction, functools.partial(self._launch, dispatch.batches, plan))

    def _launch(self, batches: list[Batch], plan: Plan) -> Finish:
        engine = self.engine
        if len(batches) > 1:
            return engine.start(lambda: engine.run_many(batches, self._intake.steps_in_run))
        batches[0] = engine.own(batches[0])
        return engine.start(lambda: [plan.run(batches[0])])

    def _relay(self, event: Event) -> None:
        self._listen(event, self.engine.mode, self.step)
        if isinstance(event, Ran):
            self._intake.choose_group(event.batch, event.plan)
