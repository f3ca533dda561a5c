"""Tell TensorFlow's tapes that the gradient of some tensors comes from a second run."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import op_def_registry

from keras_memguard.keras_internals.segment import is_float

# TensorFlow marks these as having state, but only what is inside them can have any that matters here.
_HARMLESS = {"Assert", "Case", "CudnnRNNV3", "If", "StatefulPartitionedCall", "While"}


def is_stateful(operation: str) -> bool:
    return operation not in _HARMLESS and bool((kind := op_def_registry.get(operation)) and kind.is_stateful)


def has_state(traced: Any) -> bool:
    """Whether a second run could differ, as with `tf.random` or a variable that is not Keras's."""
    graph = traced.graph.as_graph_def()
    nodes = itertools.chain(graph.node, *(function.node_def for function in graph.library.function))
    return any(map(is_stateful, {node.op for node in nodes}))


def is_watched(tensor: Any) -> bool:
    return is_float(tensor) and record.should_record_backprop([tensor])


def rerouted(outputs: list[Any], sources: list[Any], backward: Callable[[dict[int, Any]], list[Any]]) -> list[Any]:
    """Stand-ins for the `outputs`. `backward` gets the gradients of those that a pass has come through, by number.

    A tape fills in zeros for the others. They must not reach the weights, which would then decay.
    """
    reached: set[int] = set()

    def note(index: int, gradient: Any) -> list[Any]:
        reached.add(index)
        return [gradient]

    def of_reached(*gradients: Any) -> list[Any]:
        found = {i: tf.convert_to_tensor(gradients[i]) for i in sorted(reached or range(len(gradients)))}
        reached.clear()
        return backward(found)

    outputs = recorded(same, outputs, sources, of_reached)
    return [recorded(same, [x], [x], functools.partial(note, i))[0] for i, x in enumerate(outputs)]


def same(tensors: list[Any]) -> list[Any]:
    return list(map(tf.identity, tensors))


def recorded(function: Callable[..., Any], tensors: list[Any], sources: list[Any], backward: Any) -> list[Any]:
    with record.stop_recording():
        results = list(function(tensors))
    record.record_operation("Recomputed", results, sources, backward)
    return results
