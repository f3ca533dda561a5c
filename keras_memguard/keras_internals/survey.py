"""Watch one call of a model, to learn which parts it is made of."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_memguard.core.segments import Part
from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.hooks import Hook, patched
from keras_memguard.keras_internals.nodes import RUNNER, Bind, Nodes, graph_of

type Weigh = Callable[[Part], AbstractContextManager[Any]]  # Counts what is made within it towards the part.


def has_parts(layer: Any) -> bool:
    """Keras's own layers count as one, as they may call their sub-layers in a loop or past `__call__`."""
    is_open = isinstance(layer, keras.Model) or not type(layer).__module__.startswith("keras.")
    return is_open and bool(layer._layers or graph_of(layer))


def around_call(layer: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within this, the layer runs `wrapper(layer, call, args, kwargs)` in place of its `call`."""
    name = "quantized_call" if layer.quantization_mode else "call"
    call = getattr(layer, name)
    return patched(
        layer, **{name: functools.wraps(call)(lambda *args, **kwargs: wrapper(layer, call, args, kwargs))}
    )


@contextlib.contextmanager
def around_graph(graph: Any, wrapper: Callable[[Any, Bind], Any]) -> Iterator[None]:
    """Within this, a functional model runs `wrapper(inputs, bind)` for this thread, unless asked for shapes."""
    plain = getattr(graph, RUNNER)

    def run(inputs: Any, operation_fn: Bind = lambda operation: operation, call_fn: Any = None) -> Any:
        return plain(inputs, operation_fn, call_fn) if call_fn else wrapper(inputs, operation_fn)

    hook = Hook(graph, RUNNER, run)
    try:
        yield
    finally:
        hook.remove()


def _is_repeatable(layer: Any) -> bool:
    """One kind exchanges values with other replicas, and the other writes the weight that it is about to use."""
    return not (getattr(layer, "synchronized", False) or isinstance(layer, keras.layers.SpectralNormalization))


class Survey:
    def __init__(self, root: Any, weigh: Weigh) -> None:
        self._root, self._weigh = root, weigh
        self.whole = Part()
        self.owners: dict[int, Any] = {}  # The layers and graphs, by the keys of their parts.
        self._open: list[Part] = []
        self._in_leaf = False
        self._unrepeatable = {id(layer) for layer in anatomy.layers(root) if not _is_repeatable(layer)}

    def watch(self, call: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            for layer in anatomy.layers(self._root):
                stack.enter_context(around_call(layer, self._layer))
                if graph := graph_of(layer):
                    stack.enter_context(around_graph(graph, functools.partial(self._graph, graph)))
                if id(layer) in self._unrepeatable:
                    stack.enter_context(patched(layer, synchronized=False))
            with self._entered(self.whole):
                return call()

    @contextlib.contextmanager
    def _entered(self, part: Part) -> Iterator[Part]:
        if self._open and not self._in_leaf:
            self._open[-1].parts.append(part)
        self._open.append(part)
        try:
            with self._weigh(part):
                yield part
        finally:
            self._open.pop()

    def _layer(self, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.owners[id(layer)] = layer
        with self._entered(Part(id(layer))) as part, patched(self, _in_leaf=self._in_leaf or not has_parts(layer)):
            if id(layer) in self._unrepeatable:
                for each in self._open:
                    each.is_repeatable = False
            result = call(*args, **kwargs)
        part.outputs = [(_nbytes(x), math.inf) for x in keras.tree.flatten(result)]
        return result

    def _graph(self, graph: Any, inputs: Any, bind: Bind) -> Any:
        self.owners[id(graph)], nodes = graph, Nodes(graph)
        values = nodes.begin(inputs)
        with self._entered(Part(id(graph), is_graph=True)):
            for position in range(len(nodes)):
                with self._entered(Part()) as part:
                    made = nodes.run(position, position + 1, bind, values)
                part.outputs = [(_nbytes(x), nodes.last_reader(key)) for key, x in made.items()]
                values = nodes.live(values | made, position + 1)
        return nodes.end(values)


def _nbytes(value: Any) -> int:
    if not keras.ops.is_tensor(value):
        return 0
    return math.prod(size or 0 for size in value.shape) * anatomy.itemsize(
        keras.backend.standardize_dtype(value.dtype)
    )
