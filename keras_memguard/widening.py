"""Choose a batch size for predictions where the user has left it open."""

import math
from typing import Any

from keras_memguard import backends
from keras_memguard.backends import anatomy
from keras_memguard.backends.row_wise import is_row_wise
from keras_memguard.budget import budget
from keras_memguard.options import Options
from keras_memguard.sequence import ArraySequence
from keras_memguard.units import MIB

_WIDEST = 4096
_WORKING_SET = {False: 8 * MIB, True: 256 * MIB}  # On a CPU, about what stays in its cache; on a card.


def widest_batch(model: Any, sequence: ArraySequence, options: Options) -> int:
    """Keras's 32, or more for a light model whose predictions cannot depend on the batch."""
    backend = backends.active()
    size, rows = sequence.batch_size, len(sequence.rows)
    if rows <= size or options.on_oom == "raise" or backend.processes()[1] > 1 or not is_row_wise(model):
        return size
    outputs = list(map(anatomy.output_bytes, anatomy.layers(model)[1:]))
    if not all(outputs):  # Of unknown size.
        outputs.append(int(64 * min(sequence.row_bytes, MIB)))
    per_sample = sum(outputs)
    limit = budget(options.memory_limit)
    room = min(_WORKING_SET[backend.has_accelerator()], limit.free / 16 if limit else _WORKING_SET[False])
    while size < min(_WIDEST, rows) and size * 2 * per_sample <= room:
        size *= 2
    return max(math.ceil(rows / math.ceil(rows / size)), sequence.batch_size)  # So the last is nearly full.
