"""Tracing a step once, for every batch size, and reading its size off the graph."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status
from tensorflow.python.distribute.values import PerReplica, PerReplicaSpec
from tensorflow.python.eager.polymorphic_function.autograph_util import py_func_from_autograph
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.ops.resource_variable_ops import default_variable_creator_v2

from keras_memguard.keras_internals.hooks import Hook

_CALL = Function.__call__
_inlining: list[None] = []  # An item for each thread that is within `functions_inlined`.
# Loops and nested functions hide what they allocate.
_OPAQUE = {"While", "StatelessWhile", "PartitionedCall", "StatefulPartitionedCall", "EagerPyFunc", "PyFunc"}
_MARGIN, _OPAQUE_MARGIN = 3, 32  # For what a graph allocates beyond the outputs of its operations.
_ALIASES = {"Identity", "IdentityN", "ReadVariableOp", "Reshape", "Squeeze", "ExpandDims", "StopGradient"}


def any_batch_size(value: Any) -> Any:
    """The spec of `value` with its first dimension left open."""
    if isinstance(value, PerReplica):
        return PerReplicaSpec(*map(any_batch_size, value.values))
    spec = tf.type_spec_from_value(value)
    shape = [None, *spec.shape[1:]] if spec.shape.rank else spec.shape
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def any_slices(value: Any) -> Any:
    """The spec of `value`; for a sparse gradient, with any number of slices."""
    if isinstance(value, PerReplica):
        return PerReplicaSpec(*map(any_slices, value.values))
    spec = tf.type_spec_from_value(value)
    if isinstance(value, tf.IndexedSlices):
        shape_dtype = None if value.dense_shape is None else value.dense_shape.dtype
        return tf.IndexedSlicesSpec([None, *value.values.shape[1:]], value.dtype, value.indices.dtype, shape_dtype)
    return spec


def _create_at_once(next_creator: Callable[..., Any], **arguments: Any) -> Any:
    """Make a variable outside the trace. `tf.function` would defer it, then trace all over again."""
    value = arguments.pop("initial_value")
    known = tf.get_static_value(value) if tf.is_symbolic_tensor(value) else value
    if known is None or tf.distribute.has_strategy():
        return next_creator(initial_value=value, **arguments)
    with tf.init_scope():
        return default_variable_creator_v2(initial_value=known, **arguments)


def _call_inline(function: Any, *args: Any, **kwargs: Any) -> Any:
    python = function.python_function
    if str(getattr(python, "__module__", "")).startswith("tensorflow."):
        return _CALL(function, *args, **kwargs)
    if tf.executing_eagerly() or not function._autograph:
        return python(*args, **kwargs)
    with ControlStatusCtx(Status.ENABLED):
        return py_func_from_autograph(python)(*args, **kwargs)


@contextlib.contextmanager
def functions_inlined() -> Iterator[None]:
    """Within this, the user's own `tf.function`s run their Python code, as a stored trace would miss patches."""
    with Hook.lock:
        _inlining.append(None)
        Function.__call__ = _call_inline
    try:
        yield
    finally:
        with Hook.lock:
            _inlining.pop()
            Function.__call__ = _call_inline if _inlining else _CALL


class Graph:
    """A traced function of tensors."""

    def __init__(self, function: Callable[..., Any], specs: list[Any], jit: bool = False) -> None:
        def traced(*inputs: Any) -> Any:
            with tf.variable_creator_scope(_create_at_once):
                return function(*inputs)

        self.specs = specs
        self.concrete = tf.function(traced, jit_compile=jit, autograph=False).get_concrete_function(*specs)
        self._captured = self.concrete.captured_inputs
        self._dense = all(isinstance(spec, tf.TensorSpec) for spec in specs)
        self._bytes: Counter[int] | None = None

    def __call__(self, inputs: list[Any]) -> Any:
        # The public call matches arguments to the signature anew, which takes as long as a small step.
        flat = inputs if self._dense else tf.nest.flatten(inputs, expand_composites=True)
        return self.concrete._call_flat(flat, self._captured)

    def footprint(self, rows: int, inputs: list[Any]) -> int:
        """The outputs of all operations as if none were freed, with room for shapes that are unknown."""
        if self._bytes is None:
            self._bytes = self._bytes_by_open_dimensions()
        pairs = zip(self.specs, inputs, strict=True)
        opened = [
            [size for known, size in zip(spec.shape[1:], value.shape[1:], strict=True) if known is None]
            for spec, value in pairs
            if isinstance(spec, tf.TensorSpec) and spec.shape.rank
        ]
        length = max((size for sizes in opened for size in sizes), default=1)
        most = max(map(len, opened), default=0) + 1  # Attention squares a length.
        return sum(
            size * rows * length ** min(count - 1, most) if count else size for count, size in self._bytes.items()
        )

    def _bytes_by_open_dimensions(self) -> Counter[int]:
        sizes: Counter[int] = Counter()
        operations = self.concrete.graph.get_operations()
        margin = _OPAQUE_MARGIN if any(op.type in _OPAQUE for op in operations) else _MARGIN
        for op in operations:
            for tensor in () if op.type in _ALIASES else op.outputs:
                if tensor.shape.rank:
                    dimensions = tensor.shape.as_list()
                    known = math.prod(size for size in dimensions if size is not None)
                    sizes[dimensions.count(None)] += known * tensor.dtype.size * margin
        return sizes


def looped(step: Graph, *stacked: Any) -> Any:
    """Run `step` on each batch of a stack in turn, and stack its results."""
    template = step.concrete.structured_outputs
    count = tf.shape(stacked[0])[0]

    def body(i: Any, arrays: list[Any]) -> tuple[Any, list[Any]]:
        outputs = tf.nest.flatten(step.concrete(*(tensor[i] for tensor in stacked)))
        return i + 1, [array.write(i, output) for array, output in zip(arrays, outputs, strict=True)]

    arrays = [tf.TensorArray(output.dtype, size=count) for output in tf.nest.flatten(template)]
    _, arrays = tf.while_loop(lambda i, _: i < count, body, (0, arrays), parallel_iterations=1)
    return tf.nest.pack_sequence_as(template, [array.stack() for array in arrays])
