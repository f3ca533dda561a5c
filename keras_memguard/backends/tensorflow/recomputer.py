"""Recomputing on TensorFlow: a tape takes a segment's gradient from a second run, in the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import record

from keras_memguard.backends import Recomputer
from keras_memguard.backends.tensorflow.rerouting import has_state, is_watched, recorded, rerouted, same
from keras_memguard.core import tolerating_faults
from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.segment import Segment, is_float, value_of

type Gate = Callable[[list[Any]], list[Any]]  # Gives the same tensors, none of them before all are there.


class TensorFlowRecomputer(Recomputer[Any]):
    tensor_type = tf.Tensor

    def _rehearse(self, segment: Segment) -> None:
        shapes = ([self._rows if size is None else size for size in x.shape] for x in segment.inputs)
        specs = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, segment.inputs, strict=True)]
        values, self._sizes = _read(segment), []
        with self.engine.probes.counting(self._sizes):
            _traced(segment, specs, values)

    def _checkpoint(self, segment: Segment) -> Any:
        values, traced = _read(segment), None
        with tolerating_faults():
            traced = _traced(segment, list(map(tf.TensorSpec.from_tensor, segment.inputs)), values)
        if traced is None or segment.changes_weights or has_state(traced):
            return self._keep(segment)
        after: Gate = _after
        if self.engine.compiles_each_size:
            after = _behind_barrier if self.engine.devices.has_accelerator() else _entangled
        return segment.run(functools.partial(_reroute, segment, values, traced.captured_inputs, after))


def _read(segment: Segment) -> list[tuple[Any, Any]]:
    """An optimizer may have changed the weights by the time of a later backward pass."""
    variables = segment.contents.variables + anatomy.global_seed()
    return [(variable, tf.convert_to_tensor(value_of(variable))) for variable in variables]


def _traced(segment: Segment, specs: list[Any], values: list[tuple[Any, Any]]) -> Any:
    """Only to be looked at. XLA would take the inputs of a function that is differentiated for constants."""
    function = tf.function(lambda *inputs: segment.again(list(inputs), values), autograph=False)
    with record.stop_recording():
        return function.get_concrete_function(*specs)


def _reroute(
    segment: Segment, values: list[tuple[Any, Any]], captured: list[Any], after: Gate, outputs: list[Any]
) -> list[Any]:
    """Tell the tapes that a segment's outputs have come straight from its inputs and what it has `captured`."""
    read = anatomy.unique(segment.inputs + captured)
    watched = list(filter(is_watched, read))
    # Tensors from a closure cannot be held back, as the segment finds them by itself.
    given = set(map(id, segment.inputs + [value for _, value in values]))
    held = [x for x in read if is_float(x) and id(x) in given]

    def backward(reached: dict[int, Any]) -> list[Any]:
        waited = after([*held, *reached.values()])
        new = dict(zip(map(id, held), waited, strict=False))
        sources, inputs = ([new.get(id(x), x) for x in group] for group in (watched, segment.inputs))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            again = segment.again(inputs, [(v, new.get(id(x), x)) for v, x in values])
        found = tape.gradient([again[i] for i in reached], sources, waited[len(held) :])
        dense = [x for x in found if isinstance(x, tf.Tensor)]
        new = dict(zip(map(id, dense), after(dense) if dense else (), strict=True))
        return [new.get(id(x), x) for x in found]

    return rerouted(outputs, watched, backward) if outputs and watched else outputs


def _after(tensors: list[Any]) -> list[Any]:
    with tf.control_dependencies([tf.group(tensors)]):
        return same(tensors)


def _behind_barrier(tensors: list[Any]) -> list[Any]:
    """XLA ignores control dependencies, and would merge the two runs."""
    return recorded(_barrier, tensors, tensors, lambda *gradients: list(gradients))


def _barrier(tensors: list[Any]) -> list[Any]:
    results = xla.optimization_barrier(*tensors)
    for result, tensor in zip(results, tensors, strict=True):
        result.set_shape(tensor.shape)
    return results


def _entangled(tensors: list[Any]) -> list[Any]:
    """On a CPU, XLA drops barriers too early. So each tensor is made to depend on the values of all."""
    never = tf.add_n([tf.reduce_sum(tf.cast(tf.abs(tf.reshape(x, [-1])[:1]), "float32")) for x in tensors]) < 0
    return _behind_barrier([tf.where(never, tf.zeros_like(x), x) for x in tensors])
