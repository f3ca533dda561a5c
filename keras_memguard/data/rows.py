"""Read some rows of an array, whatever holds it, as Keras would feed them and without touching the rest."""

import math
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy.lib.array_utils import byte_bounds

from keras_memguard.core import MIB
from keras_memguard.keras_internals import feed

type Index = slice | np.ndarray
_LONG_ROW = 16 * 1024  # Bytes from which a row is copied and cast in one pass of its own.
_SMALL_FILE = 32 * MIB
_HUGE_PAGE = 2 * MIB  # Touching one byte of a file can map this much.
_ROWS_MAPPED = 16


class Reader(NamedTuple):
    read: Callable[[Index], Any]
    row_bytes: float  # Infinite for sparse and ragged arrays, which are read a batch at a time.


def reader(array: Any) -> Reader:
    if feed.is_sparse_or_ragged(array):
        return _sparse(array)
    if hasattr(array, "iloc"):
        return _pandas(array)
    if feed.is_torch_tensor(array):
        array = array.detach().cpu()
        array = (array.float() if array.is_floating_point() and array.element_size() < 4 else array).numpy()
    if type(array).__module__.startswith("h5py"):
        array = _mapped(array)
    elif not isinstance(array, np.ndarray) or isinstance(array, np.matrix | np.ma.MaskedArray):
        array = np.asarray(array)
    dtype = _fed_dtype(array.dtype)
    gather = _gather_in_order if not isinstance(array, np.ndarray) or _mapping(array) else _gather
    return Reader(lambda index: gather(array, index, dtype), math.prod(array.shape[1:]) * dtype.itemsize)


def _fed_dtype(dtype: Any) -> Any:
    is_float = dtype.kind == "f" or dtype.name.startswith(("float", "bfloat"))
    return np.dtype(keras.config.floatx()) if is_float else dtype.newbyteorder("=")


def _gather(array: Any, index: Index, dtype: Any) -> Any:
    """Always a copy: a framework may share the memory, and a model may write to it."""
    if isinstance(index, slice):
        return np.array(array[index], dtype, order="C")
    if array.dtype == dtype or array[:1].nbytes < _LONG_ROW:
        return np.asarray(array.take(index, 0) if array.flags.c_contiguous else array[index], dtype, order="C")
    rows = np.empty((len(index), *array.shape[1:]), dtype)
    for i, row in enumerate(index):
        rows[i] = array[row]
    return rows


def _gather_in_order(array: Any, index: Index, dtype: Any) -> Any:
    """For a file: read front to back, and keep few of its pages in this process."""
    if isinstance(index, slice):
        rows = _gather(array, index, dtype)
        unmap(array, index.start, index.stop)
        return rows
    rows = np.empty((len(index), *array.shape[1:]), dtype)
    order = np.argsort(index)
    for start in range(0, len(index), _ROWS_MAPPED):
        places = order[start : start + _ROWS_MAPPED]
        wanted = index[places]
        if rows[:1].nbytes < _LONG_ROW and isinstance(array, np.ndarray):
            rows[places] = array[wanted]
        else:  # HDF5 is also slow to select scattered rows at once.
            for place, row in zip(places, wanted, strict=True):
                rows[place] = array[row]
        unmap(array, int(wanted[0]), int(wanted[-1]) + 1)
    return rows


def _mapping(array: Any) -> Any:
    """The large file mapping behind an array, if dropping its pages loses nothing."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    shared = isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED")
    return array.base if shared and array.nbytes > _SMALL_FILE else None


def unmap(array: Any, start: int, stop: int) -> None:
    """The pages stay in the system's file cache, but no longer count as this process's memory."""
    if (mapping := _mapping(array)) is not None and stop > start:
        base = np.frombuffer(mapping, "uint8").ctypes.data
        low, high = (address - base for address in byte_bounds(array[start:stop]))
        low = max(low - _HUGE_PAGE, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        mapping.madvise(mmap.MADV_DONTNEED, low, high + _HUGE_PAGE - low)


def _mapped(dataset: Any) -> Any:
    """A plain HDF5 dataset is just bytes in a file, and far quicker to read as such."""
    file, offset = dataset.file, dataset.id.get_offset()
    if offset is None or file.mode != "r" or file.driver != "sec2" or dataset.dtype.kind not in "fiub":
        return dataset
    with open(file.id.get_vfd_handle(), "rb", closefd=False) as handle:
        return np.asarray(np.memmap(handle, dataset.dtype, "r", offset, dataset.shape))


def _pandas(table: Any) -> Reader:
    frame = table.to_frame() if table.ndim == 1 else table
    kinds = {
        getattr(dtype, "categories", dtype).dtype.kind if dtype == "category" else dtype.kind
        for dtype in frame.dtypes
    }
    dtype = frame.iloc[:1].to_numpy().dtype
    if kinds <= set("fiub"):
        nullable = [i for i, kind in enumerate(frame.dtypes) if not isinstance(kind, np.dtype)]
        if dtype.kind in "fO" or any(frame.iloc[:, i].hasnans for i in nullable):
            dtype = np.dtype(keras.config.floatx())

    def read(index: Index) -> Any:
        part = frame.iloc[index]
        return np.array(
            part.to_numpy(dtype, na_value=np.nan) if dtype.kind == "f" else part.to_numpy(dtype), order="C"
        )

    return Reader(read, frame.shape[1] * dtype.itemsize)


def _sparse(array: Any) -> Reader:
    rows = feed.sliceable(array)
    return Reader(lambda index: feed.sparse_rows(rows, rows[index]), math.inf)
