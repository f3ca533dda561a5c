"""Once a batch is given up, take the measurements that tell its causes apart."""

import contextlib
import functools
import math
from typing import Any

from keras_memguard import backends
from keras_memguard.backends import Batch, Engine
from keras_memguard.core import Options, classify
from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.hooks import patched
from keras_memguard.memory.tracebacks import let_go
from keras_memguard.planning import foresight
from keras_memguard.planning.meters import footprint, meter_for
from keras_memguard.planning.obstacles import TO_COMPILE
from keras_memguard.planning.stuck import Stuck
from keras_memguard.state.undo import Undo

_CLEARLY_MORE = 2


def examine(stuck: Stuck, engine: Engine, undo: Undo, batch: Batch, options: Options) -> None:
    """Fill in the `bound` and the `metrics`, where that cannot end the process."""
    limit = foresight.budget(engine.devices, options.memory_limit)
    if not limit or not stuck.rows or undo.spoiled or backends.active().processes.count() > 1:
        return
    has_room = limit.free > TO_COMPILE and (engine.has_analysis or stuck.rows in stuck.measured.survived)
    if limit.hard and not has_room:
        return
    try:
        stuck.bound = footprint(engine, batch.cut(0, stuck.rows))
        stuck.metrics = _costly_metrics(engine, undo, batch, stuck.rows, limit.room)
    except Exception as error:  # Nothing may hide the error that is being explained.
        stuck.bound = stuck.bound or (math.inf if classify(error) else 0)
        let_go(error)


def _costly_metrics(engine: Engine, undo: Undo, batch: Batch, rows: int, room: float) -> list[str]:
    metrics = anatomy.compiled_metrics(engine.model) if engine.mode != "predict" else []

    def need(*kept: Any) -> float:
        body = functools.partial(_step_without, engine, [x for x in metrics if not any(x is y for y in kept)])
        found = meter_for(engine, undo, functools.partial(batch.cut, 0), body).measure(rows)
        return math.inf if found is None else found

    if not metrics or (bare := need()) > room:
        return []
    return [metric.name for metric in metrics if need(metric) > max(bare * _CLEARLY_MORE, (room - bare) / 4)]


def _step_without(engine: Engine, metrics: list[Any], data: Any, args: Any) -> tuple[Any, list[Any]]:
    with contextlib.ExitStack() as stack:
        for metric in metrics:
            stack.enter_context(patched(metric, update_state=lambda *_, **__: None))
        return engine.step(data), []
