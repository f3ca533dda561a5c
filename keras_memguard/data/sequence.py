"""`ArraySequence`: arrays, read a batch at a time."""

import math
import random
from typing import Any

import keras
import numpy as np

from keras_memguard.core import check_count, reject
from keras_memguard.data.rows import Index, reader
from keras_memguard.keras_internals import feed


class ArraySequence(keras.utils.PyDataset):
    """A `keras.utils.PyDataset` over arrays, which never copies or casts one whole.

    Use it in place of `tf.data.Dataset.from_tensor_slices`, or to stream arrays into a plain `fit`.

    Args:
        x: Arrays as `fit` takes them: NumPy, memmap, HDF5, pandas, sparse or back-end tensors, in
            any nesting of lists and dicts.
        y: Targets, likewise.
        sample_weight: Weights, likewise.
        batch_size: The rows in a batch.
        shuffle: `True` to permute the samples afresh each epoch, reproducibly under
            `keras.utils.set_random_seed`; `"batch"` to permute only within each batch.
        class_weight: Weights by class, as in `fit`.
        rows: A `range` of the rows to use. Defaults to all.
        **kwargs: `workers`, `use_multiprocessing` and `max_queue_size`, as in `PyDataset`.

    Example:

    >>> sequence = ArraySequence(np.zeros((100, 3)), np.ones(100), batch_size=32)
    >>> len(sequence), sequence[3][0].shape, sequence[3][0].dtype.name
    (4, (4, 3), 'float32')
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        batch_size: int = 32,
        shuffle: bool | str = False,
        *,
        class_weight: dict[Any, float] | None = None,
        rows: range | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.batch_size, self.shuffle = check_count("batch_size", batch_size), shuffle
        self._inputs = feed.checked_inputs(x, y, sample_weight)
        arrays = keras.tree.flatten(self._inputs)
        count = int(next(array for array in arrays if array is not None).shape[0])
        self.rows = range(count) if rows is None else rows
        if (
            not isinstance(self.rows, range)
            or self.rows.step != 1
            or not 0 <= self.rows.start <= self.rows.stop <= count
        ):
            reject("rows", rows, f"a range within the {count} rows, with a step of 1")
        self._readers = [None if array is None else reader(array) for array in arrays]
        self.row_bytes = sum(source.row_bytes for source in self._readers if source)
        self.class_weight = None
        if class_weight is not None:
            feed.check_class_weight(self.read(slice(0, 1)), class_weight)
            self.class_weight = class_weight
        self.seed = random.getrandbits(31) if shuffle else 0
        self._epoch = 0
        self._order: Any = None

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        start = range(0, len(self.rows), self.batch_size)[index]
        data = self.read(self.index(start, start + self.batch_size))
        # Keras cannot tell the type of an array of objects in a `PyDataset`.
        data = keras.tree.map_structure(_strings_as_tensor, data)
        return data if isinstance(data, tuple) else (data,)

    def on_epoch_end(self) -> None:
        self._epoch += 1
        self._order = None

    def index(self, start: int, stop: int) -> Index:
        """The rows that come from place `start` to `stop` of this epoch."""
        rows = self.rows[start:stop]
        if not self.shuffle:
            return slice(rows.start, rows.stop)
        if self.shuffle == "batch":
            keys = np.random.default_rng([self.seed, self._epoch, start]).random(len(rows))
            return np.argsort(np.arange(len(rows)) // self.batch_size + keys) + rows.start
        if (order := self._order) is None:
            order = np.arange(self.rows.start, self.rows.stop, dtype=np.min_scalar_type(self.rows.stop))
            np.random.default_rng([self.seed, self._epoch]).shuffle(order)
            self._order = order
        return order[start:stop].astype(np.intp)

    def read(self, index: Index) -> Any:
        """The data of these rows, as a step receives it."""
        arrays = [source and source.read(index) for source in self._readers]
        data = keras.tree.pack_sequence_as(self._inputs, arrays)
        return data if self.class_weight is None else (*data, feed.class_weights(data[1], self.class_weight))


def _strings_as_tensor(array: Any) -> Any:
    is_objects = isinstance(array, np.ndarray) and array.dtype == object
    return keras.ops.convert_to_tensor(array, "string") if is_objects else array
