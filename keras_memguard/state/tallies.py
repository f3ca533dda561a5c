"""The updates that a halved optimizer has really made, which Adam's bias correction needs, in later calls too.

Between steps, `optimizer.iterations` shows the user's batches. Steps hand their tally on as tensors, as reading a
count on the host would wait for the device.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from keras import ops

from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.updates import Count


class Tally(NamedTuple):
    batches: Any  # The user's.
    updates: Any
    earlier: Any  # The updates before the present batch.


TALLIES: weakref.WeakKeyDictionary[Any, Tally] = weakref.WeakKeyDictionary()  # By optimizer.


def hold(optimizers: list[Any]) -> Callable[[], None]:
    """A function that puts these optimizers' tallies back to what they are now."""
    held = [(optimizer, TALLIES.get(optimizer)) for optimizer in optimizers]

    def restore() -> None:
        for optimizer, tally in held:
            if tally:
                TALLIES[optimizer] = tally
            else:
                TALLIES.pop(optimizer, None)

    return restore


@contextlib.contextmanager
def counting_updates(optimizer: Any, last: Tally, ends_batch: Any, new: list[Tally]) -> Iterator[Count]:
    """For a body. Within this, the optimizer sees its true count. Afterwards, `new` gains its tally."""
    counter = anatomy.counter(optimizer)
    batches = ops.copy(counter.value)
    # Fewer batches than last time mean that earlier weights have been loaded.
    then = ops.cast(batches, "float32") * ops.cast(last.updates, "float32") / ops.cast(last.batches, "float32")
    before = ops.where(batches < last.batches, ops.cast(then, counter.dtype), last.updates + batches - last.batches)
    earlier = last.earlier + before - last.updates
    counter.assign(before)
    yield Count(batches, earlier)
    after = ops.copy(counter.value)
    # A batch counts as its last piece does: twice for a critic that is trained twice, never for an idle one.
    tally = Tally(
        ops.where(ends_batch, batches + after - before, batches), after, ops.where(ends_batch, after, earlier)
    )
    counter.assign(tally.batches)
    new.append(tally)
