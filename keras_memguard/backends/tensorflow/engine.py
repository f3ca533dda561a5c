"""Steps on TensorFlow: graph, XLA or eager."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from keras_memguard.backends import Batch, Body, Engine, Probes
from keras_memguard.backends.probes import run_stateless
from keras_memguard.backends.tensorflow.devices import TensorFlowDevices
from keras_memguard.backends.tensorflow.graphs import Graph, any_batch_size, any_slices, functions_inlined, looped
from keras_memguard.backends.tensorflow.pieces import TensorFlowPieces
from keras_memguard.backends.tensorflow.placement import users_device
from keras_memguard.backends.tensorflow.recomputer import TensorFlowRecomputer
from keras_memguard.backends.tensorflow.tensors import TensorFlowTensors, as_tensor, is_absent
from keras_memguard.backends.tensorflow.variables import TensorFlowVariables
from keras_memguard.core import Mode, tolerating_faults
from keras_memguard.keras_internals import anatomy, trainers
from keras_memguard.keras_internals.feed import Ticket
from keras_memguard.keras_internals.losses import rows_of, weighed
from keras_memguard.memory import host

_LOOP_PAYS_FROM = 300  # Steps, as it has to be traced.


def _refill(structure: Any, values: Iterator[Any]) -> Any:
    return keras.tree.map_structure(lambda leaf: None if leaf is None else next(values), structure)


class TensorFlowEngine(Engine):
    tensors = TensorFlowTensors()
    variables: TensorFlowVariables

    def __init__(self, model: Any, mode: Mode, function: Any) -> None:
        super().__init__(model, mode, function)
        self._strategy = model.distribute_strategy
        self.replicas = self._strategy.num_replicas_in_sync
        self.is_eager = model.run_eagerly
        self.compiles_each_size = self._jit = bool(model.jit_compile) and not self.is_eager
        if not self.is_eager and self.replicas == 1:
            self.many_pays_from = _LOOP_PAYS_FROM
        self._graphs: dict[Any, Graph] = {}
        self.variables = TensorFlowVariables(
            model, mode, self._cache_for(None, self.compiled).values(), self.compiled
        )
        self.devices, self.probes = TensorFlowDevices(model), TensorFlowProbes(self)
        self.recomputer, self.pieces = TensorFlowRecomputer(self), TensorFlowPieces(self)
        # The allocator grows by doubling, and takes all that an rlimit leaves if that is less.
        self._sparing = host.sparing if host.rlimits() else contextlib.nullcontext

    def receive(self, args: tuple[Any, ...]) -> Iterator[Batch]:
        source = iter(args[0])  # For predictions, a list.
        first = next(source)
        if stream := Ticket.redeem(first):
            return map(self.batch, stream)
        batches = map(self.batch, itertools.chain([first], source))
        if any(map(is_absent, keras.tree.flatten(first))):
            return (batch.map(lambda x: None if is_absent(x) else x) for batch in batches)
        return batches

    def _on_device(self, array: Any) -> Any:
        with users_device():
            return tf.identity(array)

    def output_loss_weight(self, rows: Any) -> Any:
        # Keras weighs by the static batch size, and by 1 where its trace has none. Since 3.16 it
        # traces the first size apart. Before, it had one trace, so all batches weighed the same.
        if self.is_eager:
            return rows
        if anatomy.KERAS_VERSION < (3, 16) or self.model.steps_per_execution > 1:
            return 1.0
        first = math.ceil(self.compiled["first rows"] / self.replicas)
        return tf.where(tf.equal(rows, float(first)), rows, 1.0)

    def _plain(self, data: Any, args: Any) -> tuple[Any, list[Any]]:
        """The model's step, logging as Keras's own traces would have."""
        if self.is_eager or self.mode == "predict":
            return self.step(data), []
        with weighed(self.model, lambda: self.output_loss_weight(rows_of(data))):
            return self.step(data), []

    def _distributed(self, body: Body | None, data: Any, args: Any) -> Any:
        function = tf.autograph.experimental.do_not_convert(functools.partial(body or self._plain))
        with functions_inlined() if body or self.recomputer.way else contextlib.nullcontext():
            outputs, kept = self._strategy.run(function, args=(data, args))
        outputs = trainers.tensorflow_reduced(outputs, self._strategy, self.mode)
        return (outputs, kept) if body else outputs

    def _inputs(self, batch: Batch | None, args: Any) -> list[Any]:
        leaves = (batch.leaves if batch else []) + ([] if args is None else keras.tree.flatten(args))
        return [as_tensor(leaf) for leaf in leaves if leaf is not None]

    def _graph(self, batch: Batch | None, body: Body | None, args: Any, inputs: list[Any]) -> Graph:
        specs = args is None or tuple(map(tf.type_spec_from_value, inputs))
        key = (body, self.recomputer.way, batch and batch.shapes, specs)
        if key not in self._graphs:
            self._graphs[key] = self._trace(batch, body, args, inputs)
        return self._graphs[key]

    def _trace(self, batch: Batch | None, body: Body | None, args: Any, inputs: list[Any]) -> Graph:
        """A graph for any batch size if the model allows: constants of a batch's size are never folded."""
        structure = (batch and batch.data, args)
        self.compiled.setdefault("first rows", batch and batch.rows)
        count = len(batch.shapes) if batch else 0
        exact = list(map(tf.type_spec_from_value, inputs))
        layout = repr(keras.tree.map_structure(lambda leaf: leaf is None, structure)), self.recomputer.way
        known = self._cache_for(body, self.compiled).setdefault(layout, [])
        for graph in known:
            if all(mine.is_subtype_of(spec) for mine, spec in zip(exact, graph.specs, strict=True)):
                return graph

        def function(*tensors: Any) -> Any:
            unbuilt = anatomy.Unbuilt(anatomy.optimizers(self.model))
            try:
                return self._distributed(body, *_refill(structure, iter(tensors)))
            except BaseException:
                unbuilt.restore()
                raise

        specs = list(map(any_batch_size, inputs[:count])) + list(map(any_slices, inputs[count:]))
        for graph in known:
            pairs = zip(specs, graph.specs, strict=True)
            specs = [mine.most_specific_common_supertype([spec]) or mine for mine, spec in pairs]
        found = None
        if not anatomy.fixed_batch_size(self.model):
            with tolerating_faults():  # Such as that of a layer that reads `x.shape[0]`.
                found = Graph(function, specs, self._jit)
        known.append(found or Graph(function, exact, self._jit))
        return known[-1]

    def traced(self, batch: Batch) -> tuple[Graph, list[Any]]:
        """The graph of the model's step, and its inputs."""
        inputs = self._inputs(batch, None)
        return self._graph(batch, None, None, inputs), inputs

    def prepare(self, batch: Batch) -> None:
        with users_device():
            (super().prepare if self.is_eager else self.traced)(batch)

    def run(self, batch: Batch | None, body: Body | None = None, args: Any = None) -> Any:
        with users_device():
            inputs = self._inputs(batch, args)
            graph = None if self.is_eager else self._graph(batch, body, args, inputs)
            with self._sparing():
                if graph:
                    return self.variables.execute(graph, inputs)
                return self._distributed(body, *_refill((batch and batch.data, args), iter(inputs)))

    def run_many(self, batches: list[Batch], steps_in_run: int) -> Iterator[Any]:
        columns = zip(*([x for x in batch.leaves if x is not None] for batch in batches), strict=True)
        inputs = [as_tensor(np.stack(c)) if isinstance(c[0], np.ndarray) else tf.stack(c) for c in columns]
        key = ("many", batches[0].shapes)
        if key not in self._graphs:
            step = self.traced(batches[0])[0]
            if (step, key) not in self.compiled:
                self.compiled[step, key] = Graph(functools.partial(looped, step), list(map(any_batch_size, inputs)))
            self._graphs[key] = self.compiled[step, key]
        with users_device(), self._sparing():
            stacked = self.variables.execute(self._graphs[key], inputs)
        return self.tensors.unstacked(stacked, len(batches))

    def plus(self, total: Any, value: Any) -> Any:
        with tf.device(total.device):
            if isinstance(total, tf.IndexedSlices):  # As the whole batch's: a slice for each lookup.
                values, indices = tf.concat([total.values, value.values], 0), [total.indices, value.indices]
                return tf.IndexedSlices(values, tf.concat(indices, 0), total.dense_shape)
            return total + value


class TensorFlowProbes(Probes[TensorFlowEngine]):
    def _aside(self, function: Callable[[Any], Any], batch: Batch) -> Any:
        with users_device():
            return run_stateless(function, batch.map(as_tensor).data)

    def gradient(self, function: Callable[[Any], Any], inputs: Any) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = function(inputs)
        gradient = tape.gradient(value, inputs, unconnected_gradients="zero")
        return value, tf.nest.map_structure(tf.convert_to_tensor, gradient)

    def footprint(self, batch: Batch) -> int:
        if self.engine.is_eager:
            return super().footprint(batch)
        graph, inputs = self.engine.traced(batch)
        return graph.footprint(batch.rows, inputs)

    @contextlib.contextmanager
    def counting(self, sizes: list[int]) -> Iterator[None]:
        def count(op_type: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
            if op_type not in ("ReadVariableOp", b"ReadVariableOp"):
                sizes.extend((x.shape.num_elements() or 0) * x.dtype.size for x in outputs or ())

        op_callbacks.add_op_callback(count)
        try:
            yield
        finally:
            op_callbacks.remove_op_callback(count)
