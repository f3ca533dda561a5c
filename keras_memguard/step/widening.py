"""Choose a batch size for predictions where the user has left it open."""

import math
from typing import Any

import keras
import numpy as np

from keras_memguard import backends
from keras_memguard.backends import COMPILED
from keras_memguard.core import MIB, Options
from keras_memguard.data.sequence import ArraySequence
from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.hooks import Hook
from keras_memguard.keras_internals.row_wise import is_row_wise
from keras_memguard.planning.budget import budget
from keras_memguard.planning.obstacles import identical

_WIDEST = 4096
_UNKNOWN_GROWTH = 64  # Taken for the outputs of layers of unknown size, against the inputs.
_FREE_SHARE = 1 / 16
_WORKING_SET = {False: 8 * MIB, True: 256 * MIB}  # On a CPU, about what stays in its cache; on a card.


def widest_batch(model: Any, sequence: ArraySequence, options: Options) -> int:
    """Keras's 32, or more for a light model whose predictions are shown not to depend on the batch."""
    wide = _light_batch(model, sequence, options)
    return wide if wide > sequence.batch_size and _is_harmless(model, sequence, wide) else sequence.batch_size


def _light_batch(model: Any, sequence: ArraySequence, options: Options) -> int:
    backend = backends.active()
    size, rows = sequence.batch_size, len(sequence.rows)
    if rows <= size or options.on_oom == "raise" or backend.processes.count() > 1 or not is_row_wise(model):
        return size
    outputs = list(map(anatomy.output_bytes, anatomy.layers(model)[1:]))
    if not all(outputs):  # Of unknown size.
        outputs.append(int(_UNKNOWN_GROWTH * min(sequence.row_bytes, MIB)))
    per_sample = sum(outputs)
    devices = backend.devices(model)
    limit = budget(devices, options.memory_limit)
    room = min(_WORKING_SET[devices.has_accelerator()], limit.free * _FREE_SHARE if limit else _WORKING_SET[False])
    while size < min(_WIDEST, rows) and size * 2 * per_sample <= room:
        size *= 2
    return max(math.ceil(rows / math.ceil(rows / size)), sequence.batch_size)  # So the last is nearly full.


def _is_harmless(model: Any, sequence: ArraySequence, size: int) -> bool:
    with Hook.lock:
        anatomy.unhooked(model, "make_predict_function")()
    function = anatomy.unhooked(model, "predict_function")
    known = COMPILED.setdefault(function, {})
    known["rows are apart"] = known.get("rows are apart") or _rows_are_apart(model, function, sequence, size)
    return known["rows are apart"]


def _rows_are_apart(model: Any, function: Any, sequence: ArraySequence, size: int) -> bool:
    """Whether half of a wide batch keeps its predictions, bit for bit, when the other half changes."""
    backend = backends.active()
    rows = np.arange(size) * len(sequence.rows) // size
    others = rows.copy()
    others[1::2] = rows[size // 2]
    try:
        engine = backend.engine(model, "predict", function)
        with engine.standalone(), backend.keeping_scopes():
            results = [
                engine.tensors.gathered([engine.run(engine.batch(sequence.read(each)))]) for each in (rows, others)
            ]
        pairs = list(zip(*map(keras.tree.flatten, results), strict=True))
        # If no prediction changes at all, the rows are too much alike to show anything.
        changed = all(a.shape[0] == size and not identical(a[1::2], b[1::2]) for a, b in pairs)
        return changed and all(identical(a[::2], b[::2]) for a, b in pairs)
    except Exception:  # Keras's own batches meet it again, if it is a fault.
        return False
