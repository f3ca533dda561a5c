"""Run the graph of a functional model a few nodes at a time, in Keras's own order."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.hooks import Hook

type Values = dict[int, Any]  # By the id of the symbolic tensor.
type Bind = Callable[[Any], Callable[..., Any]]  # Gives what to call for an operation.
# Stands in for the nodes from a start to a stop. It gets a function that runs them, and what they read.
type Around = Callable[[int, int, Callable[[Values], Values], Values], Values]

_RUNNER = "_run_through_graph"  # The method that `Nodes` can stand in for.


def graph_of(layer: Any) -> Any:
    """The functional model that does this layer's work, if there is one."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return graph if isinstance(graph, keras.Model) and anatomy.signature(graph)[0] is not None else None


def has_parts(layer: Any) -> bool:
    """Keras's own layers count as one, as they may call their sub-layers in a loop or past `__call__`."""
    is_open = isinstance(layer, keras.Model) or not type(layer).__module__.startswith("keras.")
    return is_open and bool(layer._layers or graph_of(layer))


@contextlib.contextmanager
def around_graph(graph: Any, wrapper: Callable[[Any, Bind], Any]) -> Iterator[None]:
    """Within this, a functional model runs `wrapper(inputs, bind)` for this thread, unless asked for shapes."""
    plain = getattr(graph, _RUNNER)

    def run(inputs: Any, operation_fn: Bind = lambda operation: operation, call_fn: Any = None) -> Any:
        return plain(inputs, operation_fn, call_fn) if call_fn else wrapper(inputs, operation_fn)

    hook = Hook(graph, _RUNNER, run)
    try:
        yield
    finally:
        hook.remove()


class Nodes:
    def __init__(self, graph: Any) -> None:
        self._graph, by_depth = graph, graph._nodes_by_depth
        ordered = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
        self._nodes = [node for node in ordered if node.operation and not node.is_input]
        self._last_reader: dict[int, float] = {
            id(x): position for position, node in enumerate(self._nodes) for x in node.input_tensors
        } | dict.fromkeys(map(id, graph.outputs), math.inf)

    def __len__(self) -> int:
        return len(self._nodes)

    def layers(self, start: int, stop: int) -> list[Any]:
        return [node.operation for node in self._nodes[start:stop] if isinstance(node.operation, keras.Layer)]

    def singly(self) -> dict[int, int]:
        return {start: start + 1 for start in range(len(self))}

    def walk(self, inputs: Any, bind: Bind, stops: dict[int, int], around: Around) -> Any:
        """The graph's result. `stops` has, by their starts, the spans that go through `around`."""
        values, start = dict(zip(map(id, self._graph.inputs), keras.tree.flatten(inputs), strict=False)), 0
        while start < len(self):
            stop = stops.get(start, start + 1)
            run, given = functools.partial(self._run, start, stop, bind), self._read_by(values, start, stop)
            values |= around(start, stop, run, given) if start in stops else run(given)
            values, start = self._live(values, stop), stop
        return keras.tree.pack_sequence_as(
            self._graph._outputs_struct, [values[id(x)] for x in self._graph.outputs]
        )

    def last_reader(self, key: int) -> float:
        return self._last_reader.get(key, -1)

    def _live(self, values: Values, position: int) -> Values:
        """Those that are still to be read from this position on. Keras itself keeps all to the end."""
        return {key: value for key, value in values.items() if self.last_reader(key) >= position}

    def _read_by(self, values: Values, start: int, stop: int) -> Values:
        keys = (id(x) for node in self._nodes[start:stop] for x in node.input_tensors)
        return {key: values[key] for key in keys if key in values}

    def _run(self, start: int, stop: int, bind: Bind, given: Values) -> Values:
        """What these nodes make for the later ones."""
        made: Values = {}
        for position in range(start, stop):
            node = self._nodes[position]
            args, kwargs = node.arguments.fill_in(given | made)
            outputs = keras.tree.flatten(bind(node.operation)(*args, **kwargs))
            made = self._live(made | dict(zip(map(id, node.outputs), outputs, strict=False)), position + 1)
        return made
