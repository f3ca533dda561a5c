"""Hand Keras a stream of host batches, past its own input pipelines and their whole-array copies."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import keras
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing, data_adapter_utils, get_data_adapter
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

_MOST_STAGES = 50  # Looking through a longer pipeline would cost more than it gains.

are_arrays = array_data_adapter.can_convert_arrays
class_weights = data_adapter_utils.class_weight_to_sample_weights
sliceable = array_slicing.convert_to_sliceable
is_torch_tensor = data_adapter_utils.is_torch_tensor


def is_sparse_or_ragged(array: Any) -> bool:
    kinds = ("scipy_sparse", "tensorflow_sparse", "tensorflow_ragged", "jax_sparse")
    return any(getattr(data_adapter_utils, f"is_{kind}")(array) for kind in kinds)


def sparse_rows(sliceable: Any, rows: Any) -> Any:
    """Rows of a sparse or ragged array, as Keras would feed them."""
    if (backend := keras.backend.backend()) != "tensorflow":
        return getattr(sliceable, f"convert_to_{backend}_compatible")(rows)
    if data_adapter_utils.is_scipy_sparse(rows):
        return data_adapter_utils.scipy_sparse_to_tf_sparse(rows)
    return data_adapter_utils.jax_sparse_to_tf_sparse(rows) if data_adapter_utils.is_jax_sparse(rows) else rows


def checked_inputs(x: Any, y: Any, sample_weight: Any) -> Any:
    """The arrays as a step receives them. Keras checks them, and reads none of their rows."""
    inputs = array_data_adapter.ArrayDataAdapter(x, y, sample_weight)._inputs
    return keras.tree.lists_to_tuples(inputs) if keras.backend.backend() == "tensorflow" else inputs


def check_class_weight(data: Any, class_weight: Any) -> None:
    array_data_adapter.ArrayDataAdapter(*keras.utils.unpack_x_y_sample_weight(data), class_weight=class_weight)


def first_batch(x: Any) -> Any:
    """The first batch of a dataset of any kind that `fit` takes."""
    adapter = get_data_adapter(x)
    adapter.on_epoch_begin()
    try:
        return next(iter(adapter.get_numpy_iterator()))
    finally:
        adapter.on_epoch_end()


def loaders_among(arguments: Mapping[str, Any]) -> list[Any]:
    """The datasets and generators among the arguments of a call."""
    given = (arguments.get(name) for name in ("x", "validation_data"))
    return [x for x in given if x is not None and not isinstance(x, Feed | tuple | list) and not are_arrays(x)]


def is_loading(frame: FrameType) -> bool:
    """Whether this frame is Keras's own way to a loader."""
    return frame.f_globals.get("__name__", "").startswith(data_adapter_utils.__package__)


def shuffle_buffers(loader: Any) -> Iterator[tuple[int, int | None]]:
    """For each in a `tf.data` pipeline, the elements that it holds, and the bytes of one if they are known."""
    for stage in _stages(loader):
        # Slices of a tensor share its memory.
        if type(stage).__name__ == "_ShuffleDataset" and not hasattr(source := stage._input_dataset, "_tensors"):
            count = min(n for n in (int(stage._buffer_size), int(source.cardinality()), sys.maxsize) if n > 0)
            specs = keras.tree.flatten(source.element_spec)
            sizes = [spec.dtype.is_numeric and spec.shape.num_elements() for spec in specs]
            known = sum(size * spec.dtype.size for size, spec in zip(sizes, specs, strict=True) if size)
            yield count, known if all(sizes) else None


def _stages(dataset: Any) -> Iterator[Any]:
    stages = [dataset] if hasattr(dataset, "_functions") else []
    for stage in stages:
        yield stage
        stages.extend(stage._inputs())


def is_foreseeable(adapter: Any) -> bool:
    """Whether the batches to come have samples of one shape, and cannot depend on the steps before them."""
    if isinstance(adapter, TFDatasetAdapter):
        shapes = [
            spec.shape for spec in keras.tree.flatten(adapter._dataset.element_spec) if hasattr(spec, "shape")
        ]
        return all(shape[1:].is_fully_defined() for shape in shapes) and _is_pure(adapter._dataset)
    return isinstance(adapter, Feed | array_data_adapter.ArrayDataAdapter)


def _is_pure(dataset: Any) -> bool:
    """Whether no stage of a `tf.data` pipeline reads a variable or calls Python."""
    stages = list(itertools.islice(_stages(dataset), _MOST_STAGES))  # None, if it has been distributed.
    functions = (each.function for stage in stages for each in stage._functions())
    return 0 < len(stages) < _MOST_STAGES and not any(x.function_def.signature.is_stateful for x in functions)


@contextlib.contextmanager
def arrays_kept(place: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Within this, the datasets that Keras makes of whole arrays are made at `place`."""
    adapter = array_data_adapter.ArrayDataAdapter
    make = adapter.get_tf_dataset

    def make_there(self: Any) -> Any:
        with place():
            return make(self)

    adapter.get_tf_dataset = make_there
    try:
        yield
    finally:
        adapter.get_tf_dataset = make


class Ticket:
    """Stands in for each batch of a pass, so that a step takes as many as it wants, and from the host.

    It travels as a dict's key, which Keras's iterators neither convert nor copy to the device.
    """

    def __init__(self, batches: Iterator[Any]) -> None:
        self.batches = batches

    @staticmethod
    def redeem(item: Any) -> Iterator[Any] | None:
        """The batches, or None if `item` is data."""
        key = next(iter(item), None) if isinstance(item, dict) else None
        return key.batches if isinstance(key, Ticket) else None


class Shared(NamedTuple):
    """Rows too few to deal out among the replicas, each of which has them all."""

    data: Any


@dataclass(frozen=True)
class Unread:
    """Stands in for a batch that there may be no memory to read whole."""

    read: Callable[[Any], Any]
    rows: Any  # Their numbers, as a range or an array.
    one: Any  # The data of one row, for its shapes.


class Feed(DataAdapter):
    """What `fit` takes as `x`. `batches` starts one pass over the data, and `first` has a batch's shapes."""

    def __init__(
        self, batches: Callable[[], Generator[Any]], count: int, first: Any, as_dataset: Callable[[Feed], Any]
    ) -> None:
        self._batches, self._count, self.first, self._as_dataset = batches, count, first, as_dataset
        self._passes: list[Generator[Any]] = []
        self.running = False  # Until then, Keras only wants a batch to build the model from.

    @property
    def num_batches(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        if not self.running:
            return iter([self.first])
        self.close()
        self._passes.append(self._batches())
        return self._passes[-1]

    def close(self) -> None:
        """End the pass that is under way, and its reader thread."""
        while self._passes:
            self._passes.pop().close()

    def tickets(self) -> Iterator[Any]:
        return itertools.repeat({Ticket(iter(self)): ()}) if self.running else iter(self)

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        return self._as_dataset(self)

    get_tf_dataset = get_torch_dataloader = get_jax_iterator
