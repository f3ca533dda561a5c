"""The state of a TensorFlow model, and what a failed XLA step leaves of it."""

import ctypes
import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from keras_memguard.backends import State, Variables
from keras_memguard.backends.tensorflow.graphs import Graph
from keras_memguard.backends.tensorflow.tensors import TensorFlowTensors
from keras_memguard.core import Mode
from keras_memguard.keras_internals import trainers


def components(variable: Any) -> list[Any]:
    """The framework's own variable on each replica."""
    return [] if (value := trainers.storage(variable)) is None else list(getattr(value, "values", [value]))


def _value(slot: Any) -> Any:
    with tf.device(slot.device):  # It would be copied to the default device otherwise.
        return slot.read_value()


class TensorFlowVariables(Variables):
    """`compiled` outlives the call. `traces` has the lists of the graphs of the model's step in it."""

    def __init__(self, model: Any, mode: Mode, traces: Iterable[list[Graph]], compiled: dict[Any, Any]) -> None:
        super().__init__(model, mode)
        self._traces, self._compiled = traces, compiled
        self._jit = bool(model.jit_compile) and not model.run_eagerly
        self._damaged = False
        self._stepped = False  # Since the last undo point, which holds only the values of that time.
        self._in_use: int | None = None

    def execute(self, graph: Graph, inputs: list[Any]) -> Any:
        """Run a step, and note what `clean_up` has to know if it fails."""
        self._in_use = self._allocated() if self._jit else None
        try:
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

    def slots(self, variable: Any) -> list[Any]:
        return components(variable)

    def captured(self) -> list[Any]:
        return [
            variable for graphs in list(self._traces) for graph in graphs for variable in graph.concrete.variables
        ]

    def loose_slots(self, attached: list[Any]) -> list[Any]:
        tracked = {id(slot) for variable in self.model.variables for slot in self.slots(variable)}
        used = [x.state for x in attached if isinstance(x, tf.random.Generator)]
        found = (slot for x in attached + used if isinstance(x, tf.Variable) for slot in self.slots(x))
        return [slot for slot in found if id(slot) not in tracked]

    def size(self, slot: Any) -> int:
        return (slot.shape.num_elements() or 0) * slot.dtype.size

    def holder(self, slots: list[Any]) -> Callable[[], list[Any]]:
        # A tensor that has been read shares the variable's memory; the next write then goes elsewhere.
        def read() -> list[Any]:
            return list(map(_value, slots))

        self._share_on_read(slots)
        if self.model.run_eagerly or not slots:
            return read
        key = tuple(map(id, slots))
        if key not in self._compiled:
            self._compiled[key] = Graph(read, []), slots  # Kept, so that their ids stay theirs.
        graph = self._compiled[key][0]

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
        return TensorFlowTensors().to_host(_value(slot))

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
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(_value(slot)))
        self._damaged = False
        trainers.clear_losses(self.model)
