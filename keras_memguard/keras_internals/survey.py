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
from keras_memguard.keras_internals.hooks import around_call, patched
from keras_memguard.keras_internals.nodes import Bind, Nodes, Values, around_graph, graph_of, has_parts
from keras_memguard.keras_internals.row_wise import is_repeatable

type Weigh = Callable[[Part], AbstractContextManager[Any]]  # Counts what is made within it towards the part.


class Survey:
    def __init__(self, root: Any, weigh: Weigh) -> None:
        self._root, self._weigh = root, weigh
        self.whole = Part()
        self.owners: dict[int, Any] = {}  # The layers and graphs, by the keys of their parts.
        self._open: list[Part] = []
        self._in_leaf = False
        self._unrepeatable = {id(layer) for layer in anatomy.layers(root) if not is_repeatable(layer)}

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

        def node(start: int, stop: int, run: Callable[[Values], Values], given: Values) -> Values:
            with self._entered(Part()) as part:
                made = run(given)
            part.outputs = [(_nbytes(x), nodes.last_reader(key)) for key, x in made.items()]
            return made

        with self._entered(Part(id(graph), is_graph=True)):
            return nodes.walk(inputs, bind, nodes.singly(), node)


def _nbytes(value: Any) -> int:
    if not keras.ops.is_tensor(value):
        return 0
    return math.prod(size or 0 for size in value.shape) * anatomy.itemsize(
        keras.backend.standardize_dtype(value.dtype)
    )
