"""Gather predictions on the host, batch by batch, into one array for each output."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_memguard.backends import Tensors
from keras_memguard.core import MIB, format_bytes
from keras_memguard.data.rows import unmap


class _Growing:
    """An array that is filled in place, so that no second copy is ever made."""

    def __init__(self, expected: int, claim: Callable[[int], None]) -> None:
        self._expected, self._claim, self._rows = expected, claim, 0
        self._array: Any = None
        self._rest: list[Any] = []  # What is ragged, sparse or of another shape.

    def append(self, value: Any) -> None:
        dense = isinstance(value, np.ndarray) and value.ndim and not self._rest
        if dense and self._array is None:
            is_all = len(value) == self._expected
            if is_all and value.flags.owndata and value.flags.writeable:
                self._array, self._rows = value, len(value)
                return
            rows = max(self._expected, len(value))
            self._claim(rows * value[:1].nbytes)
            self._array = np.empty((rows, *value.shape[1:]), value.dtype)
        if not dense or (value.shape[1:], value.dtype) != (self._array.shape[1:], self._array.dtype):
            self._rest.append(value)
            return
        stop = self._rows + len(value)
        if stop > len(self._array):
            self._claim((stop + stop // 8 - len(self._array)) * value[:1].nbytes)
            self._resize(stop + stop // 8)
        self._array[self._rows : stop] = value
        self._rows = stop

    def _resize(self, rows: int) -> None:
        if rows != len(self._array):
            self._array.resize((rows, *self._array.shape[1:]), refcheck=False)

    def result(self, tensors: Tensors) -> Any:
        if self._array is None:
            return tensors.join(self._rest)
        self._resize(self._rows)
        return tensors.join([self._array, *self._rest]) if self._rest else self._array


class _Given:
    """An array, memmap or HDF5 dataset of the user's."""

    def __init__(self, array: Any, expected: int) -> None:
        self._array, self._expected, self._rows = array, expected, 0

    def append(self, value: Any) -> None:
        array = self._array
        shape = (self._expected or len(array), *value.shape[1:])
        fits = tuple(array.shape) == shape and self._rows + len(value) <= len(array)
        if not fits or not np.can_cast(value.dtype, array.dtype, "same_kind"):
            rows = self._expected or f"at least {self._rows + len(value)}"
            raise ValueError(
                f"Expected `out` to hold {rows} rows of shape {shape[1:]} and dtype {value.dtype}. "
                f"Received: out.shape={array.shape}, out.dtype={array.dtype}"
            )
        array[self._rows : self._rows + len(value)] = value
        unmap(array, self._rows, self._rows + len(value))
        self._rows += len(value)

    def result(self, tensors: Tensors) -> Any:
        if self._rows < len(self._array):
            raise ValueError(f"`out` has {len(self._array)} rows, and only the first {self._rows} were predicted.")
        return self._array


class Collector:
    """`expected` is the number of rows, or 0 if that is not known. If `padded`, any beyond are dropped.

    `room` gives the bytes that may still be taken. Allocating shows nothing, as pages count only once written.
    """

    def __init__(self, out: Any, expected: int, padded: bool, room: Callable[[], float]) -> None:
        self._out, self._expected, self._room = out, expected, room
        self.nbytes = 0  # That the outputs have asked for.
        self._unwritten = 0
        self._left = expected if padded else None
        self._columns: list[_Growing | _Given] = []
        self._tensors: Tensors | None = None
        self.latest: Any = None

    def add(self, tensors: Tensors, outputs: list[Any]) -> None:
        self._unwritten = 0
        self._tensors, self.latest = tensors, tensors.gathered(outputs)
        values = keras.tree.flatten(self.latest)
        if self._left is not None:
            values = [value[: self._left] for value in values]
            self._left -= values[0].shape[0]
        if not self._columns and self._out is None:
            self._columns = [_Growing(self._expected, self._claim) for _ in values]
        elif not self._columns:
            if keras.tree.is_nested(self._out) or len(values) > 1:
                keras.tree.assert_same_paths(self._out, self.latest)
            self._columns = [_Given(array, self._expected) for array in keras.tree.flatten(self._out)]
        for column, value in zip(self._columns, values, strict=True):
            column.append(value)

    def _claim(self, size: int) -> None:
        self.nbytes, self._unwritten = self.nbytes + size, self._unwritten + size
        if self._unwritten > MIB and self._unwritten > self._room():
            raise MemoryError(f"The predictions need {format_bytes(self.nbytes)}, which would not fit in memory.")

    def result(self) -> Any:
        assert self._tensors
        return keras.tree.pack_sequence_as(self.latest, [column.result(self._tensors) for column in self._columns])


class OutputRelay(keras.callbacks.Callback):
    """Shows the callbacks after it the outputs that the collector has kept from Keras."""

    def __init__(self, collector: Collector) -> None:
        super().__init__()
        self._collector = collector

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        outputs = self._collector.latest
        logs.update(outputs if isinstance(outputs, dict) else {"outputs": outputs})  # Keras flattens dicts.
