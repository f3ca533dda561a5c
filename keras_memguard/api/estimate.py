"""`estimate_memory`: will it fit, and at what batch size?"""

import inspect
import math
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_memguard import backends
from keras_memguard.core import MIB, check_count, halvings, interrupts, tolerating_faults
from keras_memguard.core.errors import is_out_of_memory
from keras_memguard.core.options import check_options
from keras_memguard.core.segments import Way
from keras_memguard.data.sequence import ArraySequence
from keras_memguard.data.streaming import count_rows
from keras_memguard.keras_internals import anatomy, feed, trainers
from keras_memguard.keras_internals.hooks import patched
from keras_memguard.memory import heap
from keras_memguard.monitoring import release
from keras_memguard.planning.budget import Budget, budget, given_budget
from keras_memguard.planning.meters import Meter, meter_for
from keras_memguard.planning.obstacles import plain_obstacle
from keras_memguard.planning.search import largest_fit
from keras_memguard.reporting.estimate import Estimate
from keras_memguard.state.undo import Undo

_CLEAR_GROWTH = 32 * MIB  # Well above the noise of a measurement.
_TRIALS = 3
_GROWTH = 4  # From one trial's rows to the next's.
_MOST_ROWS = 2**16


@interrupts.held()
def estimate_memory(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    *,
    sample_weight: Any = None,
    memory_limit: int | str | None = None,
) -> Estimate:
    """Measure what training needs, on a few trial steps that leave no trace in the model.

    Args:
        model: A compiled Keras 3 model.
        x, y, sample_weight: Arrays or a dataset, as for `fit`; a few samples are enough. They can
            be left out if the model's inputs and outputs have known shapes.
        batch_size: Defaults to a dataset's own, else 32.
        memory_limit: The budget to answer for, as for `safe_fit`. It may be more than this machine has.

    Returns:
        An `Estimate`, which prints as a table.

    Example:

    ```python
    estimate = estimate_memory(model, x, y, batch_size=256)
    model.fit(x, y, batch_size=min(256, estimate.max_batch_size))
    ```
    """
    anatomy.check_model(model)
    limit = check_options(memory_limit=memory_limit).memory_limit
    if not model.compiled:
        raise ValueError("You must call `compile()` before calling `estimate_memory()`.")
    samples, usual_size = _samples(model, x, y, sample_weight)
    size = anatomy.fixed_batch_size(model) or usual_size if batch_size is None else batch_size
    size = check_count("batch_size", size)
    release.forget_last_failure()
    (devices := backends.active().devices(model)).collect()
    # What one trial leaves in the heap would hide a part of what the next takes.
    tight = None if devices.has_accelerator() else heap.Tight()
    try:
        estimate = _estimate(model, samples, size, limit, recomputed=0.0)
        with tolerating_faults():  # Recomputing does not work for every model.
            return replace(estimate, peak_recomputed=_estimate(model, samples, size, limit, recomputed=1.0).peak)
        return estimate
    finally:
        del tight


def _estimate(model: Any, samples: ArraySequence, size: int, limit: int | None, recomputed: float) -> Estimate:
    unbuilt = anatomy.Unbuilt(anatomy.optimizers(model))
    try:
        with patched(model, train_function=None), backends.active().keeping_scopes():
            return _measure(model, samples, size, limit, recomputed)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    finally:
        unbuilt.restore()
    return _unmeasured(model, size, limit)


def _samples(model: Any, x: Any, y: Any, sample_weight: Any) -> tuple[ArraySequence, int]:
    """A few samples, and the batch size that `fit` would use for this data."""
    if inspect.isgenerator(x):
        raise ValueError("`estimate_memory` would use up batches of a generator. Pass the arrays of one batch.")
    if x is None:
        x, y = _made_up(model)
    elif not count_rows((x, y, sample_weight)):
        samples = ArraySequence(*keras.utils.unpack_x_y_sample_weight(feed.first_batch(x)))
        return samples, len(samples.rows)
    return ArraySequence(x, y, sample_weight), 32


def _made_up(model: Any) -> tuple[Any, Any]:
    inputs, outputs = anatomy.signature(model)
    if inputs is None or any(None in tensor.shape[1:] for tensor in keras.tree.flatten((inputs, outputs))):
        raise ValueError(
            "The model's input and output shapes are not all known. Pass a few samples as `x` and `y`."
        )
    losses = [getattr(loss, "fn", loss) for loss in anatomy.losses(model)]
    labels = [loss is keras.losses.sparse_categorical_crossentropy for loss in losses]
    targets = keras.tree.flatten(outputs)
    labels = labels if len(labels) == len(targets) else [any(labels)] * len(targets)
    y = [
        np.zeros((2, *t.shape[1 : -1 if label else None]), "float32")
        for t, label in zip(targets, labels, strict=True)
    ]
    x = keras.tree.map_structure(lambda tensor: np.ones((2, *tensor.shape[1:]), tensor.dtype), inputs)
    return x, keras.tree.pack_sequence_as(outputs, y) if losses else None


def _fixed_costs(model: Any, size: int, limit: Budget | None) -> Estimate:
    weights, state = anatomy.nbytes(model.weights), anatomy.optimizer_bytes(model)
    held = weights + state * any(optimizer.built for optimizer in anatomy.updaters(model))
    return Estimate(
        size, weights, state, anatomy.nbytes(model.trainable_weights), available=limit and limit.free + held
    )


def _here(model: Any, memory_limit: int | None) -> Budget | None:
    return budget(backends.active().devices(model), memory_limit)


def _asked(model: Any, memory_limit: int | None) -> Budget | None:
    """The budget that the verdict is for. Trials also have to stay within this machine's."""
    return given_budget(backends.active().devices(model), memory_limit) if memory_limit else _here(model, None)


def _room(limit: Budget | None) -> float:
    return min(limit.room, limit.usable) if limit else math.inf


def _unmeasured(model: Any, size: int, memory_limit: int | None) -> Estimate:
    """Not even one sample fits here. That says nothing of a larger limit, unless the fixed costs pass it too."""
    fixed, here = _fixed_costs(model, size, _asked(model, memory_limit)), _here(model, memory_limit)
    larger = memory_limit and here and here.total != memory_limit
    if larger and fixed.weights + fixed.optimizer_state + fixed.gradients <= (fixed.available or 0):
        return replace(fixed, max_batch_size=None)
    return fixed


def _measure(
    model: Any, samples: ArraySequence, size: int, memory_limit: int | None, recomputed: float
) -> Estimate:
    backend = backends.active()
    fixed = _fixed_costs(model, size, _here(model, memory_limit))
    if fixed.available is not None and fixed.weights + fixed.optimizer_state > fixed.available:
        return _unmeasured(model, size, memory_limit)

    def data(rows: int) -> Any:
        return samples.read(np.arange(rows) % len(samples.rows))

    trainers.build(model, data(min(size, 2)))
    model.make_train_function()
    engine = backend.engine(model, "train", model.train_function)
    meter = meter_for(engine, Undo(engine), lambda rows: engine.batch(data(rows)))
    resizable = not plain_obstacle(engine, engine.batch(data(2)))
    sizes = halvings(size, unit=engine.replicas) if resizable else [size]
    if recomputed and not engine.recomputer.is_possible:
        return fixed
    with engine.standalone(), engine.recomputer.at(Way(recomputed), size):
        # A compiler tries its kernels on the card, so it may itself run out of memory at the larger sizes.
        first = sizes if engine.has_analysis else sizes[-1:]
        largest = next((rows for rows in first if meter.measure(rows) is not None), None)
        if largest is None or (recomputed and not engine.recomputer.has_segments):
            return _unmeasured(model, size, memory_limit)
        if engine.has_analysis and meter.failures:
            meter.measure(max(largest // 2, sizes[-1]))  # A second size gives the cost of a sample.
        limit, here = _asked(model, memory_limit), _room(_here(model, memory_limit))
        if largest_fit(meter, sizes, lambda: here) == size:
            for _ in range(_TRIALS):
                meter.confirm(size)
        needs_slope = resizable and not (recomputed and size in meter.needs)
        while needs_slope and meter.needs and _needs_more_rows(meter, math.inf if engine.has_analysis else here):
            meter.measure(max(meter.needs) * _GROWTH)
    if not meter.needs:
        return _unmeasured(model, size, memory_limit)
    fixed, room = _fixed_costs(model, size, limit), _room(limit)
    known, slope = max(meter.needs), (meter.line() or (0, 0))[1]
    most: int | None = None
    if slope and limit:
        most = max(int(known + (room - meter.needs[known]) / slope), 0)
    elif limit and (known >= size or room <= here or meter.at_most(size) <= room):
        most = max(known, size * (meter.at_most(size) <= room)) if meter.needs[known] <= room else 0
    if most and room <= here:  # What has failed here does not fit, whatever the figures say.
        most = min([most, *(rows - 1 for rows in meter.failures)])
    return replace(
        fixed,
        activations_per_sample=round(slope) if meter.line() else None,
        peak=fixed.weights + fixed.optimizer_state + round(meter.likely(size)),
        max_batch_size=most,
    )


def _needs_more_rows(meter: Meter, room: float) -> bool:
    """Whether the cost of a sample is still lost among the fixed costs, and a larger trial is safe."""
    rows = max(meter.needs)
    grown = meter.needs[rows] - meter.needs[min(meter.needs)]
    return (
        grown < _CLEAR_GROWTH and rows < _MOST_ROWS and not meter.failures and meter.at_most(rows * _GROWTH) <= room
    )
