"""Whether a batch can be split without changing what the model computes, and how far."""

from typing import Any

import keras
import numpy as np

from keras_memguard.backends import Batch, Engine
from keras_memguard.core import MIB, classify
from keras_memguard.keras_internals import anatomy, losses
from keras_memguard.keras_internals.row_wise import is_row_wise
from keras_memguard.memory import host

TO_COMPILE = 32 * MIB  # With less, the compiler itself may end the process.
_ROWS = 8
_COUPLED = "the samples of a batch affect each other's predictions"
_NOT_BY_ROW = "the model's outputs do not have one row for each sample"


def default_floor(engine: Engine) -> int:
    """The smallest batch on one replica that training means anything at."""
    training = engine.mode == "train"
    return 2 if training and any(map(anatomy.sees_one_value, anatomy.batch_norms(engine.model))) else 1


def plain_obstacle(engine: Engine, batch: Batch) -> str | None:
    """Why the batch cannot be split, as far as can be seen without running the model."""
    if found := fixed_rows(engine, batch):
        return found
    if engine.mode == "train" and (name := engine.foreign_optimizer()):
        return f"the rate of {name}, which is not a Keras optimizer, cannot be rescaled"
    return None


def fixed_rows(engine: Engine, batch: Batch) -> str | None:
    """Why the model cannot even be called on fewer rows."""
    model = engine.model
    if stateful := next((x for x in anatomy.layers(model) if getattr(x, "stateful", False)), None):
        return f"layer {stateful.name!r} is stateful, and each row carries its state into the next batch"
    if size := anatomy.fixed_batch_size(model):
        return f"the model's input has a fixed batch size of {size}"
    if any(shape[:1] != (batch.rows,) for shape in batch.shapes):
        return f"the arrays of a batch are of unequal length, with shapes {list(batch.shapes)}"
    return None


def no_room_to_compile(engine: Engine) -> str | None:
    if engine.has_analysis and any(limit.free < TO_COMPILE for limit in host.rlimits()):
        return "too little memory is left to compile a smaller step"
    return None


def hidden_obstacle(engine: Engine, batch: Batch, size: int) -> tuple[str | None, bool]:
    """Why the batch cannot be split, from predicting a few samples; and whether that is the last word."""
    for rows in dict.fromkeys((_few(engine, batch, size), 2)):
        try:
            compare = _swap_others if is_row_wise(engine.model) else _compare
            return compare(engine, batch.cut(0, rows)), True
        except Exception as error:
            if classify(error):
                continue
            if _shape_error(engine, batch, batch.rows):
                return None, True  # It has no forward pass for its data at any size, like a GAN, or a fault.
            if reason := needs_its_size(engine, batch, rows // 2, rows):
                return reason, True
            if size == 1:  # Larger pieces raise this error themselves. One row might broadcast instead.
                raise
            return None, False
    return None, True


def _few(engine: Engine, batch: Batch, size: int) -> int:
    most = size * 2 if engine.mode == "train" else max(size, 2)  # A prediction needs less than a training step.
    return min(batch.rows, most, _ROWS) // 2 * 2


def needs_its_size(engine: Engine, batch: Batch, *sizes: int) -> str | None:
    """The reason, if it is shapes and not values that make the model fail at one of these sizes alone."""
    error = next(filter(None, (_shape_error(engine, batch, rows) for rows in sizes)), None)
    if error is None or _shape_error(engine, batch, batch.rows):
        return None
    lines = [line for line in str(error).replace("\x1b[1m", "").splitlines() if line.strip()]
    return f"the model fails on fewer rows, as with a hard-coded batch size ({' '.join(lines[:2])[:200]})"


def _shape_error(engine: Engine, batch: Batch, rows: int) -> Exception | None:
    """What the model raises on so many rows, whatever their values."""
    try:
        x = keras.utils.unpack_x_y_sample_weight(batch.layout)[0]
        dtype = keras.backend.standardize_dtype
        spec = losses.map_tensors(
            lambda a: keras.KerasTensor((rows, *engine.tensors.shape(a)[1:]), dtype(a.dtype)), x
        )
        engine.probes.trace(spec)
    except Exception as error:
        return None if classify(error) else error
    return None


def _doubled(few: Batch) -> Batch:
    """The first half of the rows, twice."""
    return few.select(np.arange(few.rows) % (few.rows // 2))


def _swap_others(engine: Engine, few: Batch) -> str | None:
    """For Keras's own layers, which treat all places alike. At one shape, kernels round alike too."""
    half = few.rows // 2
    whole, again, swapped = (engine.probes.predictions(each) for each in (few, few, _doubled(few)))
    if any(output.shape[:1] != (few.rows,) for output in whole):
        return _NOT_BY_ROW

    def same(other: list[Any]) -> bool:
        return all(identical(a[:half], b[:half]) for a, b in zip(whole, other, strict=True))

    return _COUPLED if same(again) and not same(swapped) else None


def identical(a: Any, b: Any) -> bool:
    return a.shape == b.shape and bool(np.all((a == b) | (a != a) & (b != b)))


def _compare(engine: Engine, few: Batch) -> str | None:
    predict = engine.probes.predictions
    half = few.rows // 2
    first, second = few.cut(0, half), few.cut(half, few.rows)
    whole, start, end = predict(few), predict(first), predict(second)
    if any(output.shape[:1] != (half,) for output in start):
        own_loss = engine.mode != "predict" and all(output.ndim == 0 or len(output) == half for output in start)
        if not own_loss:  # A scalar, such as a VAE's KL term, is fine to train on.
            return _NOT_BY_ROW
    rows = [i for i, output in enumerate(start) if output.ndim]

    def alike(a: list[Any], at: slice, b: list[Any]) -> bool:
        return all(engine.probes.is_close(a[i][at], b[i][:half]) for i in rows)

    if alike(whole, slice(half), start) and alike(whole, slice(half, None), end):
        return None
    if not alike(whole, slice(half), predict(few)) and alike(whole, slice(half), whole):
        return None  # It draws random numbers that cannot be drawn again, so nothing can be told.
    # Random numbers differ with the shape. So keep the shape, and change only the other samples.
    once, twice = engine.probes.aside(lambda data: [engine.predict(data), engine.predict(data)], few)
    is_random = not all(map(identical, engine.tensors.arrays(once), engine.tensors.arrays(twice), strict=True))
    if is_random and alike(whole, slice(half), predict(_doubled(few))):
        return None
    return _COUPLED
