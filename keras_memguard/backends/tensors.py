"""A framework's arrays, and the batches that are made of them."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.feed import Unread


class Tensors:
    def shape(self, leaf: Any) -> tuple[int, ...]:
        return tuple(np.shape(leaf))

    def slice(self, leaf: Any, start: int, stop: int) -> Any:
        return leaf[start:stop]

    def to_host(self, tensor: Any) -> Any:
        return keras.ops.convert_to_numpy(tensor)

    def dense(self, tensor: Any) -> Any:
        """An output as a NumPy array, even if it is sparse or ragged."""
        return np.asarray(keras.ops.convert_to_numpy(tensor))

    def arrays(self, structure: Any) -> list[Any]:
        return [self.dense(leaf) for leaf in keras.tree.flatten(structure) if leaf is not None]

    def from_host(self, array: Any) -> Any:
        """A prediction, in the form that Keras's own `predict` collects."""
        return array

    def join(self, parts: list[Any]) -> Any:
        """Predictions on the host, joined as Keras's own `predict` joins them."""
        return np.concatenate(parts)

    def gathered(self, outputs: list[Any]) -> Any:
        """The predictions of several steps as one, on the host."""

        def gather(*column: Any) -> Any:
            return self.join(list(map(self.to_host, column))) if len(column) > 1 else self.to_host(column[0])

        if not keras.tree.is_nested(outputs[0]):
            return gather(*outputs)
        return keras.tree.map_structure(gather, *outputs)

    def unstacked(self, stacked: Any, count: int) -> Iterator[Any]:
        """The results of each of `count` steps, which are not looked at before the first is asked for."""
        if type(stacked) is dict and not any(map(keras.tree.is_nested, stacked.values())) and stacked:
            for row in zip(*map(self._by_step, stacked.values()), strict=True):
                yield dict(zip(stacked, row, strict=True))  # At a tenth of the general way's cost.
        else:
            columns = list(map(self._by_step, keras.tree.flatten(stacked)))
            yield from (keras.tree.pack_sequence_as(stacked, [c[i] for c in columns]) for i in range(count))

    def _by_step(self, stacked: Any) -> Any:
        return self.to_host(stacked)


class Batch:
    """The data of one step. If it is `shared`, every replica has all of its rows."""

    unread_bytes = 0  # What reading it is still to take.

    def __init__(self, data: Any, tensors: Tensors, shared: bool = False) -> None:
        self.data, self.tensors, self.shared = data, tensors, shared
        self.leaves = keras.tree.flatten(data)
        self.shapes = tuple([tensors.shape(leaf) for leaf in self.leaves if leaf is not None])
        self.rows = next((sizes[0] for sizes in self.shapes if sizes), 1)

    @property
    def sample(self) -> tuple[int, ...]:
        """The elements that one sample has in each array."""
        return tuple(math.prod(sizes[1:]) for sizes in self.shapes)

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def nbytes(self) -> int:
        """As if every array were dense."""
        leaves = [leaf for leaf in keras.tree.flatten(self.layout) if leaf is not None]
        widths = [anatomy.itemsize(keras.backend.standardize_dtype(getattr(x, "dtype", "int8"))) for x in leaves]
        return sum(math.prod(shape) * width for shape, width in zip(self.shapes, widths, strict=True))

    @property
    def target_shapes(self) -> list[tuple[int, ...]]:
        x, y, _ = keras.utils.unpack_x_y_sample_weight(self.layout)
        inputs, targets = (sum(leaf is not None for leaf in keras.tree.flatten(part)) for part in (x, y))
        return list(self.shapes[inputs : inputs + targets])

    @property
    def layout(self) -> Any:
        """Data that is nested like this, with the same types and sizes of sample."""
        return self.data

    def map(self, function: Callable[[Any], Any]) -> Batch:
        leaves = [None if leaf is None else function(leaf) for leaf in self.leaves]
        return Batch(keras.tree.pack_sequence_as(self.data, leaves), self.tensors, self.shared)

    def cut(self, start: int, stop: int) -> Batch:
        return self if stop - start == self.rows else self.map(lambda leaf: self.tensors.slice(leaf, start, stop))

    def select(self, index: Any) -> Batch:
        """The rows with these numbers."""
        tensors = self.tensors

        def rows(leaf: Any) -> Any:
            whole = tensors.to_host(tensors.slice(leaf, 0, self.rows))
            if isinstance(whole, np.ndarray):
                return whole[index]
            return tensors.join([tensors.slice(whole, i, i + 1) for i in index.tolist()])

        return self.map(rows)


class UnreadBatch(Batch):
    """Its rows are read when they are first used, so that one piece is in memory at a time."""

    def __init__(self, source: Unread, tensors: Tensors, shared: bool = False) -> None:
        one = Batch(source.one, tensors)
        self._source, self.tensors, self.shared, self.rows = source, tensors, shared, len(source.rows)
        self.shapes = tuple((self.rows, *shape[1:]) for shape in one.shapes)
        self.unread_bytes = self.rows * dense_bytes(source.one)

    @functools.cached_property
    def data(self) -> Any:
        return self._source.read(self._source.rows)

    @functools.cached_property
    def leaves(self) -> Any:
        return keras.tree.flatten(self.data)

    @property
    def layout(self) -> Any:
        return self._source.one

    def cut(self, start: int, stop: int) -> Batch:
        return self._with_rows(self._source.rows[start:stop])

    def select(self, index: Any) -> Batch:
        return self._with_rows(np.asarray(self._source.rows)[index])

    def _with_rows(self, rows: Any) -> Batch:
        return UnreadBatch(replace(self._source, rows=rows), self.tensors, self.shared)


def dense_bytes(data: Any) -> int:
    return sum(leaf.nbytes for leaf in keras.tree.flatten(data) if isinstance(leaf, np.ndarray))
