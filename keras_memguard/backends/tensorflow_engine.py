"""Steps on TensorFlow: graph, XLA or eager."""

import contextlib
import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import potentially_ragged_concat, reduce_per_replica
from tensorflow.python.distribute.values import PerReplica
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks
from tensorflow.python.framework.ops import EagerTensor

from keras_memguard.backends import anatomy
from keras_memguard.backends.engine import Batch, Body, Engine, Mode, State, run_forward
from keras_memguard.backends.feed import Ticket
from keras_memguard.backends.losses import rows_of, weighed
from keras_memguard.backends.tensorflow_graphs import Graph, any_batch_size, any_slices
from keras_memguard.errors import classify
from keras_memguard.memory import host


def as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        # `tf.constant` would make one more copy first, in case the array is written to. Ours never are.
        return EagerTensor(leaf, context.context().device_name)
    return (
        leaf
        if tf.is_tensor(leaf) or isinstance(leaf, PerReplica | tf.IndexedSlices)
        else tf.convert_to_tensor(leaf)
    )


def _is_absent(leaf: Any) -> bool:
    return isinstance(leaf.values[0] if isinstance(leaf, PerReplica) else leaf, tf.experimental.Optional)


def _refill(structure: Any, values: Iterator[Any]) -> Any:
    return keras.tree.map_structure(lambda leaf: None if leaf is None else next(values), structure)


class TensorFlowEngine(Engine):
    def __init__(self, model: Any, mode: Mode, function: Any) -> None:
        super().__init__(model, mode, function)
        self._strategy = model.distribute_strategy
        self.replicas = self._strategy.num_replicas_in_sync
        self._eager = model.run_eagerly
        self._jit = bool(model.jit_compile) and not self._eager
        self.compiles_each_size = self._jit
        if not self._eager and self.replicas == 1:
            self.many_pays_from = 300
        self._graphs: dict[Any, Graph] = {}
        self._bodies: dict[Body, dict[Any, Any]] = {}
        self._damaged = False
        self._stepped = False  # Since the last undo point, which holds only the values of that time.
        self._in_use: int | None = None
        # The allocator grows by doubling, and takes all that an rlimit leaves if that is less.
        self._sparing = host.sparing if host.rlimits() else contextlib.nullcontext

    def receive(self, args: tuple[Any, ...], count: int) -> list[Batch]:
        source = iter(args[0])  # For predictions, a list.
        first = next(source)
        items = Ticket.redeem(first, count) or [first, *itertools.islice(source, count - 1)]
        batches = [self.batch(data) for data in items]
        if any(map(_is_absent, batches[0].leaves)):  # How tf.data carries None.
            return [self._map(batch, lambda x: None if _is_absent(x) else x) for batch in batches]
        return batches

    def shape(self, leaf: Any) -> tuple[int, ...]:
        if isinstance(leaf, np.ndarray):
            return leaf.shape
        if _is_absent(leaf):
            return ()
        if isinstance(leaf, tf.RaggedTensor):
            return tuple(leaf.bounding_shape().numpy().tolist())
        return tuple(as_tensor(leaf).shape)

    def slice(self, leaf: Any, start: int, stop: int) -> Any:
        with tf.device("/CPU:0"):
            if isinstance(leaf, tf.SparseTensor):
                return tf.sparse.slice(leaf, [start] + [0] * (leaf.shape.rank - 1), [stop - start, *leaf.shape[1:]])
            return leaf[start:stop]

    def output_loss_weight(self, rows: Any) -> Any:
        # Keras weighs by the static batch size, and by 1 where its trace has none. Since 3.16 it
        # traces the first size apart. Before, it had one trace, so all batches weighed the same.
        if self._eager:
            return rows
        if anatomy.KERAS_VERSION < (3, 16) or self.model.steps_per_execution > 1:
            return 1.0
        first = math.ceil(self.compiled["first rows"] / self.replicas)
        return tf.where(tf.equal(rows, float(first)), rows, 1.0)

    def step(self, data: Any) -> Any:
        return getattr(self.model, f"{self.mode}_step")(data)

    def _plain(self, data: Any, args: Any) -> tuple[Any, list[Any]]:
        """The model's step, logging as Keras's own traces would have."""
        if self._eager or self.mode == "predict":
            return self.step(data), []
        with weighed(self.model, lambda: self.output_loss_weight(rows_of(data))):
            return self.step(data), []

    def _distributed(self, body: Body | None, data: Any, args: Any) -> Any:
        function = tf.autograph.experimental.do_not_convert(functools.partial(body or self._plain))
        outputs, kept = self._strategy.run(function, args=(data, args))
        outputs = reduce_per_replica(outputs, self._strategy, "concat" if self.mode == "predict" else "auto")
        return (outputs, kept) if body else outputs

    def _inputs(self, batch: Batch | None, args: Any) -> list[Any]:
        leaves = (batch.leaves if batch else []) + ([] if args is None else keras.tree.flatten(args))
        return [as_tensor(leaf) for leaf in leaves if leaf is not None]

    def _graph(self, batch: Batch | None, body: Body | None, args: Any, inputs: list[Any]) -> Graph:
        key = (body, batch and batch.shapes, args is None or tuple(map(tf.type_spec_from_value, inputs)))
        if key not in self._graphs:
            self._graphs[key] = self._trace(batch, body, args, inputs)
        return self._graphs[key]

    def _trace(self, batch: Batch | None, body: Body | None, args: Any, inputs: list[Any]) -> Graph:
        """A graph for any batch size if the model allows: constants of a batch's size are never folded."""
        structure = (batch and batch.data, args)
        self.compiled.setdefault("first rows", batch and batch.rows)
        count = len(batch.shapes) if batch else 0
        exact = list(map(tf.type_spec_from_value, inputs))
        layout = repr(keras.tree.map_structure(lambda leaf: leaf is None, structure))
        known = (self.compiled if body is None else self._bodies.setdefault(body, {})).setdefault(layout, [])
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
            try:
                found = Graph(function, specs, self._jit)
            except Exception as error:  # Such as a layer that reads `x.shape[0]`. A real fault recurs.
                if classify(error):
                    raise
        known.append(found or Graph(function, exact, self._jit))
        return known[-1]

    def prepare(self, batch: Batch) -> None:
        with tf.device(None):
            if not self._eager:
                self._graph(batch, None, None, self._inputs(batch, None))
            elif not all(layer.built for layer in anatomy.layers(self.model)):
                self.footprint(batch)

    def run(self, batch: Batch | None, body: Body | None = None, args: Any = None) -> Any:
        with tf.device(None):  # Out of `Backend.on_host`.
            inputs = self._inputs(batch, args)
            if self._eager:
                with self._sparing():
                    return self._distributed(body, *_refill((batch and batch.data, args), iter(inputs)))
            return self._execute(self._graph(batch, body, args, inputs), inputs)

    def _execute(self, graph: Graph, inputs: list[Any]) -> Any:
        self._in_use = self._allocated() if self._jit else None
        try:
            with self._sparing():
                outputs = graph(inputs)
        except tf.errors.OpError:
            self._damaged = self._jit
            raise
        self._stepped = True
        return outputs

    def _allocated(self) -> int | None:
        try:
            return tf.config.experimental.get_memory_info(self._device)["current"]
        except ValueError:
            return None

    @functools.cached_property
    def _device(self) -> str:
        return next((variable.value.device for variable in self.model.trainable_variables), "CPU:0")

    def run_many(self, batches: list[Batch], steps_in_run: int) -> list[Any]:
        columns = zip(*([x for x in batch.leaves if x is not None] for batch in batches), strict=True)
        inputs = [as_tensor(np.stack(c)) if isinstance(c[0], np.ndarray) else tf.stack(c) for c in columns]
        key = ("many", batches[0].shapes)
        if key not in self._graphs:
            step = self._graph(batches[0], None, None, self._inputs(batches[0], None))
            if (step, key) not in self.compiled:
                self.compiled[step, key] = Graph(functools.partial(_loop, step), list(map(any_batch_size, inputs)))
            self._graphs[key] = self.compiled[step, key]
        stacked = self._execute(self._graphs[key], inputs)
        return self.unstack(stacked, len(batches))

    def plus(self, total: Any, value: Any) -> Any:
        with tf.device(total.device):
            if isinstance(total, tf.IndexedSlices):  # As the whole batch's: a slice for each lookup.
                values, indices = tf.concat([total.values, value.values], 0), [total.indices, value.indices]
                return tf.IndexedSlices(values, tf.concat(indices, 0), total.dense_shape)
            return total + value

    def forward(self, batch: Batch) -> tuple[Any, bool]:
        with tf.device(None):
            return run_forward(self.model, self._map(batch, as_tensor).data)

    def footprint(self, batch: Batch) -> int:
        if not self._eager:
            inputs = self._inputs(batch, None)
            return self._graph(batch, None, None, inputs).footprint(batch.rows, inputs)
        return self.footprint_by_forward(batch, _counting)

    def to_host(self, tensor: Any) -> Any:
        if isinstance(tensor, tf.RaggedTensor | tf.SparseTensor):
            return tensor
        return tensor.numpy() if tf.is_tensor(tensor) and tensor.dtype == tf.string else np.asarray(tensor)

    def from_host(self, array: Any) -> Any:
        with tf.device("/CPU:0"):
            return as_tensor(array)

    def join(self, parts: list[Any]) -> Any:
        with tf.device("/CPU:0"):
            return self.to_host(potentially_ragged_concat(list(map(as_tensor, parts))))

    def slots(self, variable: Any) -> list[Any]:
        value = variable._value if isinstance(variable, keras.Variable) else variable
        return [] if value is None else list(getattr(value, "values", [value]))

    def loose_slots(self, attached: list[Any]) -> list[Any]:
        used = [variable for graph in self._graphs.values() for variable in graph.concrete.variables]
        tracked = {id(slot) for variable in self.model.variables for slot in self.slots(variable)}
        found = (slot for x in attached + used if isinstance(x, tf.Variable) for slot in self.slots(x))
        return [slot for slot in found if id(slot) not in tracked]

    def size(self, slot: Any) -> int:
        return (slot.shape.num_elements() or 0) * slot.dtype.size

    def holder(self, slots: list[Any]) -> Callable[[], list[Any]]:
        # A tensor that has been read shares the variable's memory; the next write then goes elsewhere.
        def read() -> list[Any]:
            return [slot.read_value() for slot in slots]

        self._share_on_read(slots)
        if self._eager or not slots:
            return read
        key = tuple(map(id, slots))
        if key not in self.compiled:
            self.compiled[key] = Graph(read, []), slots  # Kept, so that their ids stay theirs.
        graph = self.compiled[key][0]

        def hold() -> list[Any]:
            self._stepped = False
            return graph([])

        return hold

    def _share_on_read(self, slots: list[Any]) -> None:
        """After a sparse access a variable is copied when read, which would leave XLA free to take it."""
        for slot in slots if self._jit else ():
            tf.raw_ops.DisableCopyOnRead(resource=slot.handle)

    def read(self, slot: Any) -> Any:
        self._share_on_read([slot])
        return self.to_host(slot.read_value())

    def write(self, slot: Any, value: Any) -> None:
        with tf.device(slot.device):
            slot.assign(value, read_value=False)

    def is_damaged(self) -> bool:
        return self._damaged

    def clean_up(self, state: State, all_held: bool) -> None:
        if self._damaged:
            # XLA has freed the variables that it took, yet they still point there. Writing to one would
            # free that memory twice, so its dead tensor is kept for good. Keeping a live one is a leak:
            # XLA takes none that is held, and none at all if it fails in compiling.
            before, now = self._in_use, self._allocated()
            spared = before is not None and now is not None and before - now < state.large_bytes / 2
            alive = spared or (all_held and not self._stepped)
            for slot in state.settings + state.small + ([] if alive else state.large):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(slot.read_value()))
        self._damaged = False
        self.model._clear_losses()


def _loop(step: Graph, *stacked: Any) -> Any:
    """Run `step` on each batch of a stack in turn, and stack its results."""
    template = step.concrete.structured_outputs
    count = tf.shape(stacked[0])[0]

    def body(i: Any, arrays: list[Any]) -> tuple[Any, list[Any]]:
        outputs = tf.nest.flatten(step.concrete(*(tensor[i] for tensor in stacked)))
        return i + 1, [array.write(i, output) for array, output in zip(arrays, outputs, strict=True)]

    arrays = [tf.TensorArray(output.dtype, size=count) for output in tf.nest.flatten(template)]
    _, arrays = tf.while_loop(lambda i, _: i < count, body, (0, arrays), parallel_iterations=1)
    return tf.nest.pack_sequence_as(template, [array.stack() for array in arrays])


@contextlib.contextmanager
def _counting(sizes: list[int]) -> Iterator[None]:
    def count(op_type: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if op_type not in ("ReadVariableOp", b"ReadVariableOp"):
            sizes.extend((x.shape.num_elements() or 0) * x.dtype.size for x in outputs or ())

    op_callbacks.add_op_callback(count)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(count)
