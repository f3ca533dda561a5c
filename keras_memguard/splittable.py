"""Whether a batch can be split without changing what the model computes, and how far."""

import contextlib
from typing import Any

import keras
import numpy as np

from keras_memguard import backends
from keras_memguard.backends import anatomy
from keras_memguard.backends.engine import Batch, Engine
from keras_memguard.backends.row_wise import is_row_wise
from keras_memguard.errors import classify

_ROWS = 8
_COUPLED = "the samples of a batch affect each other's predictions"


def default_floor(engine: Engine) -> int:
    """The smallest batch on one replica that training means anything at."""
    training = engine.mode == "train"
    return 2 if training and any(map(anatomy.sees_one_value, anatomy.batch_norms(engine.model))) else 1


def plain_obstacle(engine: Engine, batch: Batch) -> str | None:
    """Why the batch cannot be split, as far as can be seen without running the model."""
    model = engine.model
    if stateful := next((x for x in anatomy.layers(model) if getattr(x, "stateful", False)), None):
        return f"layer {stateful.name!r} is stateful, and each row carries its state into the next batch"
    if size := anatomy.fixed_batch_size(model):
        return f"the model's input has a fixed batch size of {size}"
    if any(shape[:1] != (batch.rows,) for shape in batch.shapes):
        return f"the arrays of a batch are of unequal length, with shapes {list(batch.shapes)}"
    if engine.mode == "train" and (name := engine.foreign_optimizer()):
        return f"the rate of {name}, which is not a Keras optimizer, cannot be rescaled"
    return None


def needs_its_size(error: BaseException) -> str:
    lines = [line for line in str(error).replace("\x1b[1m", "").splitlines() if line.strip()]
    return f"the model fails on fewer rows, as with a hard-coded batch size ({' '.join(lines[:2])[:200]})"


def hidden_obstacle(engine: Engine, batch: Batch) -> str | None:
    """Why the batch cannot be split, from predicting a few samples whole and in pieces."""
    if is_row_wise(engine.model):
        return None
    for rows in dict.fromkeys((min(batch.rows // 2 * 2, _ROWS), 2)):
        try:
            with engine.alone():
                return _compare(engine, engine.cut(batch, 0, rows))
        except Exception as error:
            if classify(error):
                continue
            return needs_its_size(error) if _can_predict(engine, batch) else None
    return None


def _can_predict(engine: Engine, batch: Batch) -> bool:
    """A model with a step of its own may have no forward pass for its data at any size, like a GAN."""
    if not anatomy.overrides(engine.model, f"{engine.mode}_step") or engine.mode == "predict":
        return True
    with contextlib.suppress(Exception):
        x = keras.utils.unpack_x_y_sample_weight(batch.data)[0]
        spec = keras.tree.map_structure(lambda a: keras.KerasTensor(engine.shape(a), a.dtype), x)
        engine.model.compute_output_spec(spec)
        return True
    return False


def _compare(engine: Engine, few: Batch) -> str | None:
    def predict(batch: Batch) -> tuple[list[Any], bool]:
        outputs, drew = engine.forward(batch)
        return [engine.dense(output) for output in keras.tree.flatten(outputs) if output is not None], drew

    half = few.rows // 2
    first, second = engine.cut(few, 0, half), engine.cut(few, half, few.rows)
    (whole, drew), (start, _), (end, _) = predict(few), predict(first), predict(second)
    if any(output.shape[:1] != (half,) for output in start):
        own_loss = engine.mode != "predict" and all(output.ndim == 0 or len(output) == half for output in start)
        if not own_loss:  # A scalar, such as a VAE's KL term, is fine to train on.
            return "the model's outputs do not have one row for each sample"
    rows = [i for i, output in enumerate(start) if output.ndim]
    tolerance = _tolerance(engine)

    def alike(a: list[Any], at: slice, b: list[Any]) -> bool:
        return all(_close(a[i][at], b[i][:half], tolerance) for i in rows)

    if alike(whole, slice(half), start) and alike(whole, slice(half, None), end):
        return None
    if not alike(whole, slice(half), predict(few)[0]) and alike(whole, slice(half), whole):
        return None  # It draws random numbers that cannot be drawn again, so nothing can be told.
    # Random numbers differ with the shape. So keep the shape, and change only the other samples.
    if drew and alike(whole, slice(half), predict(engine.doubled(first))[0]):
        return None
    return _COUPLED


def _tolerance(engine: Engine) -> float:
    halved = any("16" in (layer.compute_dtype or "") for layer in anatomy.layers(engine.model))
    # Accelerators multiply float32 in fewer bits, and choose their kernels by the batch size.
    return 3e-2 if halved else 5e-3 if backends.active().has_accelerator() else 1e-4


def _close(a: Any, b: Any, tolerance: float) -> bool:
    # Ragged outputs are padded to their longest row.
    common = tuple(slice(min(sizes)) for sizes in zip(a.shape, b.shape, strict=False))
    if a.ndim != b.ndim or len(a) != len(b):
        return False
    a, b = a[common], b[common]
    if a.dtype.kind in "OSUbiu":
        return bool(np.array_equal(a, b))
    a, b = a.astype("float64"), b.astype("float64")
    finite = np.abs(a[np.isfinite(a)])
    # JAX answers an index into other rows with NaN, so NaN everywhere proves nothing.
    return (bool(finite.size) or not a.size) and np.allclose(a, b, 0, tolerance * finite.max(initial=0), True)
