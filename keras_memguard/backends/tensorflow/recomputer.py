"""Recomputing on TensorFlow: a segment is traced a second time, and tapes take its gradient from that trace."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import record
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import op_selector

from keras_memguard.backends import Recomputer
from keras_memguard.core import tolerating_faults
from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.segment import Segment, value_of

# TensorFlow marks these as having state, but only what is inside them can have any that matters here.
_HARMLESS = {"Assert", "Case", "CudnnRNNV3", "If", "StatefulPartitionedCall", "While"}


class TensorFlowRecomputer(Recomputer[Any]):
    tensor_type = tf.Tensor

    def _rehearse(self, segment: Segment) -> None:
        shapes = ([self._rows if size is None else size for size in x.shape] for x in segment.inputs)
        self._sizes = []
        with self.engine.probes.counting(self._sizes):
            _traced(segment, [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, segment.inputs, strict=True)])

    def _checkpoint(self, segment: Segment) -> Any:
        traced = None
        with tolerating_faults():
            traced = _traced(segment, list(map(tf.TensorSpec.from_tensor, segment.inputs)))
        if traced is None or segment.changes_weights or _has_state(traced):
            return self._keep(segment)
        # What it has captured is all else that the segment reads: weights, seeds, masks, and tensors in closures.
        sources = segment.inputs + traced.captured_inputs
        after = _behind_barrier if self.engine.compiles_each_size else _after
        return segment.run(_Rerouting(traced, sources, after))


def _traced(segment: Segment, specs: list[Any]) -> Any:
    # The weights are read now, as an optimizer may have changed them by the time of a later backward pass.
    variables = segment.contents.variables + anatomy.global_seed()
    values = [(variable, tf.convert_to_tensor(value_of(variable))) for variable in variables]
    function = tf.function(lambda *inputs: segment.again(list(inputs), values), autograph=False)
    with record.stop_recording():
        return function.get_concrete_function(*specs)


def _has_state(traced: Any) -> bool:
    """Whether a second run could differ, as with `tf.random` or a variable that is not Keras's."""
    graph = traced.graph.as_graph_def()
    nodes = itertools.chain(graph.node, *(function.node_def for function in graph.library.function))
    kinds = filter(None, map(op_def_registry.get, {node.op for node in nodes} - _HARMLESS))
    return any(kind.is_stateful for kind in kinds)


class _Rerouting:
    """Tells the tapes that a segment's outputs have come straight from its sources."""

    def __init__(self, traced: Any, sources: list[Any], after: Callable[..., list[Any]]) -> None:
        self._traced, self._sources, self._after = traced, sources, after
        self._floats = [i for i, x in enumerate(sources) if x.dtype.is_floating or x.dtype.is_complex]
        self._reached: set[int] = set()  # The outputs that the present backward pass has come through.

    def __call__(self, outputs: list[Any]) -> list[Any]:
        self._watched = [i for i in self._floats if record.should_record_backprop([self._sources[i]])]
        if not (outputs and self._watched):
            return outputs
        outputs = _recorded(tf.identity_n, outputs, [self._sources[i] for i in self._watched], self._backward)
        return [_recorded(tf.identity_n, [x], [x], functools.partial(self._note, i))[0] for i, x in enumerate(outputs)]

    def _note(self, index: int, gradient: Any) -> list[Any]:
        self._reached.add(index)
        return [gradient]

    def _backward(self, *gradients: Any) -> list[Any]:
        # A tape fills in zeros for an unused output. They must not reach its weights, which would then decay.
        reached, self._reached = sorted(self._reached or range(len(gradients))), set()
        graph = self._traced.graph
        used = set(op_selector.get_backward_walk_ops([graph.outputs[i] for i in reached], only_differentiable=True))
        sources = dict(enumerate(self._sources))
        incoming = [tf.convert_to_tensor(gradients[i]) for i in reached]
        waited = self._after([sources[i] for i in self._floats] + incoming)
        sources |= zip(self._floats, waited, strict=False)
        wanted = {i: sources[i] for i in self._watched if graph.inputs[i].op in used}
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(wanted)
            outputs = self._traced._call_flat([], list(sources.values()))
        found = tape.gradient([outputs[i] for i in reached], wanted, waited[len(self._floats) :])
        dense = {i: x for i, x in found.items() if isinstance(x, tf.Tensor)}
        found |= zip(dense, self._after(list(dense.values())) if dense else (), strict=True)
        return [found.get(i) for i in self._watched]


def _recorded(function: Callable[..., Any], tensors: list[Any], sources: list[Any], backward: Any) -> list[Any]:
    with record.stop_recording():
        results = list(function(tensors))
    record.record_operation("Recomputed", results, sources, backward)
    return results


def _after(tensors: list[Any]) -> list[Any]:
    """The same tensors, none of which can be used before all are there."""
    with tf.control_dependencies([tf.group(tensors)]):
        return list(map(tf.identity, tensors))


def _behind_barrier(tensors: list[Any]) -> list[Any]:
    """Likewise for XLA, which ignores such dependencies and would merge the two runs."""
    results = _recorded(lambda xs: xla.optimization_barrier(*xs), tensors, tensors, lambda *gradients: list(gradients))
    for result, tensor in zip(results, tensors, strict=True):
        result.set_shape(tensor.shape)
    return results
