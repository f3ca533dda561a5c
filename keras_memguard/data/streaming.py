"""Turn the arrays among a call's arguments into streams of batches."""

import copy
import functools
import itertools
import math
import random
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_memguard import backends
from keras_memguard.backends import Devices
from keras_memguard.backends.tensors import dense_bytes
from keras_memguard.core import MIB
from keras_memguard.data.sequence import ArraySequence
from keras_memguard.keras_internals import feed
from keras_memguard.keras_internals.feed import Feed, Shared, Unread
from keras_memguard.memory.threads import small_stack
from keras_memguard.memory.tracebacks import shortage_from

_BLOCK = MIB  # Small batches are read this much at a time.
_AHEAD_SHARE = 1 / 16  # Of the free memory, for the batch that is read ahead.


def as_sequence(
    data: tuple[Any, Any, Any],
    batch_size: int | None,
    steps: int | None,
    shuffle: bool | str = False,
    class_weight: Any = None,
    rows: range | None = None,
) -> ArraySequence | None:
    """The data as a sequence of our own, or None if it is Keras's to feed."""
    x, y, sample_weight = data
    if type(x) is ArraySequence and y is None and sample_weight is None and class_weight is None:
        sequence = copy.copy(x)
        if shuffle and not x.shuffle:
            sequence.shuffle, sequence.seed = shuffle, random.getrandbits(31)
        elif x.shuffle:
            x.seed += 1  # The next call gets other permutations.
        return sequence if len(sequence) else None
    if not (count := count_rows(data)):
        return None
    batch_size = batch_size or (math.ceil(len(rows or range(count)) / steps) if steps else 32)
    return ArraySequence(x, y, sample_weight, batch_size, shuffle, class_weight=class_weight, rows=rows)


def count_rows(data: Any) -> int:
    """The rows in the data if it is made of arrays, else 0."""
    arrays = [array for array in keras.tree.flatten(data) if array is not None]
    sized = arrays and feed.are_arrays(data) and all(len(getattr(array, "shape", ())) for array in arrays)
    return int(arrays[0].shape[0]) if sized else 0


def split_rows(count: int, validation_split: float) -> tuple[range, range] | None:
    """The training and validation rows as Keras chooses them, or None if Keras would refuse."""
    at = math.floor(count * (1.0 - validation_split))
    return (range(at), range(at, count)) if 0 < at < count else None


class _Block(NamedTuple):
    """Rows that are read together: a batch, or several small ones."""

    rows: Any  # A range or an array.
    shared: bool = False


def make_feed(
    sequence: ArraySequence, devices: Devices, room: Callable[[], float], dealt: bool = True, padded: bool = False
) -> Feed:
    """With several processes, each reads its own rows of every batch, unless they are not `dealt`.

    A `padded` last batch is filled up with copies of its last row, which saves compiling for its size.
    `room` gives the bytes that are free for reading.
    """
    backend = backends.active()
    rank, processes = backend.processes.rank(), backend.processes.count()
    rows, size = len(sequence.rows), sequence.batch_size
    last = rows % size or min(size, rows)
    if processes == 1:
        span = size * max(int(_BLOCK // (max(sequence.row_bytes, 1) * size)), 1)
        blocks = functools.partial(_spans, sequence, span, last if padded and last < size < rows else 0)
        count = len(sequence)
    else:
        replicas = backend.processes.replicas()
        if dealt and (size < replicas or size % replicas):
            raise ValueError(
                f"Expected `batch_size` to be a multiple of the {replicas} replicas, as it is the size "
                f"of the batch of all processes together. Received: batch_size={size}"
            )
        sequence.seed = backend.processes.agree([sequence.seed])[0]
        odd = last % replicas if backend.processes.needs_even_shards or last < replicas else 0
        blocks = functools.partial(_shares, sequence, rank, processes, odd if dealt else None)
        count = len(sequence) + (dealt and 0 < odd < last)
    one = _read(sequence, sequence.rows[:1])

    def batches() -> Generator[Any]:
        size_in_bytes = dense_bytes(one) * min(size, rows)
        ahead = size_in_bytes <= _BLOCK or size_in_bytes <= room() * _AHEAD_SHARE
        return _batches(sequence, devices, blocks(), one, ahead)

    return Feed(batches, count, _stand_in(sequence, one), backend.as_dataset)


def _stand_in(sequence: ArraySequence, one: Any) -> Any:
    """For Keras to build from: the shapes of the first batch, in the memory of `one` row if it is dense."""
    rows = sequence.rows[: sequence.batch_size]
    if not all(leaf is None or isinstance(leaf, np.ndarray) for leaf in keras.tree.flatten(one)):
        return _read(sequence, rows)
    return keras.tree.map_structure(
        lambda row: row if row is None else backends.active().repeated(row, len(rows)), one
    )


def _read(sequence: ArraySequence, rows: Any) -> Any:
    return sequence.read(slice(rows.start, rows.stop) if isinstance(rows, range) else rows)


def _numbers(sequence: ArraySequence, start: int, stop: int) -> Any:
    index = sequence.index(start, stop)
    return range(index.start, index.stop) if isinstance(index, slice) else index


def _spans(sequence: ArraySequence, span: int, to_pad: int) -> Iterator[_Block]:
    whole = len(sequence.rows) - to_pad
    for start in range(0, whole, span):
        yield _Block(_numbers(sequence, start, min(start + span, whole)))
    if to_pad:
        yield _Block(np.pad(sequence.rows[whole:], (0, sequence.batch_size - to_pad), "edge"))


def _shares(sequence: ArraySequence, rank: int, processes: int, odd: int | None) -> Iterator[_Block]:
    """Rows are dealt in turn, so that the processes' pieces together are a run of the global batch.

    The last `odd` rows cannot be dealt out, and make a batch that every process computes whole.
    """
    rows = len(sequence.rows)
    for start in range(0, rows, sequence.batch_size):
        index = np.asarray(_numbers(sequence, start, start + sequence.batch_size))
        even = 0 if odd is None else len(index) - odd * (start + len(index) == rows)
        if even:
            yield _Block(index[rank:even:processes])
        if even < len(index):
            yield _Block(index[even:], shared=True)


def _batches(
    sequence: ArraySequence, devices: Devices, blocks: Iterator[_Block], one: Any, ahead: bool
) -> Generator[Any]:
    """One pass over the data. What there is no room to read `ahead` is left for the step to read."""
    sequence.on_epoch_end()
    size = sequence.batch_size

    def read(rows: Any) -> Any:
        with devices.scope():  # Sparse and ragged rows are the framework's own tensors.
            return _read(sequence, rows)

    for block, data in _read_ahead(read, blocks) if ahead else zip(blocks, itertools.repeat(None)):
        if data is not None:
            yield from _slices(data, block, size)
            continue
        for start in range(0, len(block.rows), size):
            unread = Unread(read, block.rows[start : start + size], one)
            yield Shared(unread) if block.shared else unread


def _read_ahead(read: Callable[[Any], Any], blocks: Iterator[_Block]) -> Iterator[tuple[_Block, Any]]:
    """Each block with its data, or None if memory ran out. A thread reads while the block before is in use."""
    with ThreadPoolExecutor(1, "keras_memguard") as pool:
        block = next(blocks)
        data = _if_memory_allows(read, block.rows)
        for following in blocks:
            with small_stack():
                coming = data is not None and _if_memory_allows(
                    pool.submit, _if_memory_allows, read, following.rows
                )
            yield block, data
            block, data = following, coming.result() if coming else None
        yield block, data


def _if_memory_allows(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        shortage_from(error)
    return None


def _slices(data: Any, block: _Block, size: int) -> Iterator[Any]:
    rows = len(block.rows)
    if rows <= size:
        yield Shared(data) if block.shared else data
        return
    arrays = keras.tree.flatten(data)
    flat = type(data) is tuple and all(a is b for a, b in zip(data, arrays, strict=False))
    for start in range(0, rows, size):
        parts = [None if array is None else array[start : start + size] for array in arrays]
        yield tuple(parts) if flat else keras.tree.pack_sequence_as(data, parts)
