"""`estimate_memory`: will it fit, and at what batch size?"""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from keras_memguard import backends, interrupts, release, tables
from keras_memguard.backends import anatomy, feed
from keras_memguard.backends.hooks import patched
from keras_memguard.budget import Budget, budget
from keras_memguard.errors import is_out_of_memory
from keras_memguard.options import check_count, check_options
from keras_memguard.sequence import ArraySequence
from keras_memguard.sizing import Meter, largest_fit
from keras_memguard.splittable import plain_obstacle
from keras_memguard.splitting import halvings
from keras_memguard.streaming import count_rows
from keras_memguard.undo import Undo
from keras_memguard.units import MIB, format_bytes

_CLEAR_GROWTH = 32 * MIB  # Well above the noise of a measurement.
_TRIALS = 3
_MOST_ROWS = 2**16


@dataclass(frozen=True, repr=False)
class Estimate:
    """The memory that training needs, in bytes. What could not be measured is None.

    Attributes:
        batch_size: The size that `peak` and `fits` are for.
        weights, optimizer_state, gradients: The model's fixed costs.
        activations_per_sample: What each further sample in a batch adds.
        peak: The weights, the optimizer's state and the most that one step adds to them.
        available: What `peak` may come to, on the device that computes.
        max_batch_size: The largest batch that fits; 0 if none does.
    """

    batch_size: int
    weights: int
    optimizer_state: int
    gradients: int
    activations_per_sample: int | None = None
    peak: int | None = None
    available: int | None = None
    max_batch_size: int | None = 0

    @property
    def fits(self) -> bool | None:
        return None if self.max_batch_size is None else self.batch_size <= self.max_batch_size

    def _table(self) -> tables.Table:
        sizes = {
            "Weights": self.weights,
            "Optimizer state": self.optimizer_state,
            "Gradients": self.gradients,
            "Activations per sample": self.activations_per_sample,
            f"Peak at batch size {self.batch_size}": self.peak,
            "Available": self.available,
        }
        verdict = {True: "fits", False: "does not fit", None: "limit unknown"}[self.fits]
        return [
            (f"Batch size {self.batch_size}", verdict),
            *((name, "unknown" if size is None else format_bytes(size)) for name, size in sizes.items()),
            ("Largest batch size", "unknown" if self.max_batch_size is None else f"{self.max_batch_size:,}"),
        ]

    def __repr__(self) -> str:
        return tables.as_text(self._table())

    def _repr_html_(self) -> str:
        return tables.as_html(self._table())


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
        memory_limit: A budget, as for `safe_fit`.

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
    release.collect()
    unbuilt = anatomy.Unbuilt(anatomy.optimizers(model))
    try:
        with patched(model, train_function=None), backends.active().keeping_scopes():
            return _measure(model, samples, size, limit)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    finally:
        unbuilt.restore()
    return _fixed_costs(model, size, budget(limit))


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


def _measure(model: Any, samples: ArraySequence, size: int, memory_limit: int | None) -> Estimate:
    backend = backends.active()
    fixed = _fixed_costs(model, size, budget(memory_limit))
    if fixed.available is not None and fixed.weights + fixed.optimizer_state > fixed.available:
        return fixed

    def data(rows: int) -> Any:
        return samples.read(np.arange(rows) % len(samples.rows))

    backend.build(model, data(min(size, 2)))
    model.make_train_function()
    engine = backend.engine(model, "train", model.train_function)
    meter = Meter(engine, Undo(engine), lambda rows: engine.batch(data(rows)))
    resizable = not plain_obstacle(engine, engine.batch(data(2)))
    sizes = halvings(size, unit=engine.replicas) if resizable else [size]
    with engine.standalone():
        meter.measure(sizes[0] if engine.has_analysis else sizes[-1])
        if not meter.needs:
            return _fixed_costs(model, size, budget(memory_limit))
        limit = budget(memory_limit)
        room = limit.free * (0.9 if limit.hard else 1.0) if limit else float("inf")
        if largest_fit(meter, sizes, lambda: room) == size:
            for _ in range(_TRIALS):
                meter.confirm(size)
        while resizable and meter.needs and _needs_more_rows(meter, room):
            meter.measure(max(meter.needs) * 4)
    fixed = _fixed_costs(model, size, limit)
    if not meter.needs:
        return fixed
    known, slope = max(meter.needs), (meter.line() or (0, 0))[1]
    most = max(int(known + (room - meter.needs[known]) / slope), 0) if slope and limit else known
    return replace(
        fixed,
        activations_per_sample=round(slope) if meter.line() else None,
        peak=fixed.weights + fixed.optimizer_state + round(meter.likely(size)),
        max_batch_size=limit and (most if slope or meter.needs[known] <= room else 0),
    )


def _needs_more_rows(meter: Meter, room: float) -> bool:
    """Whether the cost of a sample is still lost among the fixed costs, and a larger trial is safe."""
    rows = max(meter.needs)
    grown = meter.needs[rows] - meter.needs[min(meter.needs)]
    safe = meter.exact or meter.at_most(rows * 4) <= room
    return grown < _CLEAR_GROWTH and rows < _MOST_ROWS and meter.failure is None and safe
