"""Run the calls in a step in pieces of rows, and each again for its gradient (Gao et al., arXiv 2101.06983).

The step, its loss and its optimizers see the whole batch. So does any layer that fails the `RowExam`.
"""

import contextlib
import functools
import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from keras_memguard.backends.row_exam import Key, RowExam, has_rows
from keras_memguard.keras_internals import anatomy, reach, row_wise
from keras_memguard.keras_internals.hooks import around_call, call_of, patched
from keras_memguard.keras_internals.nodes import Bind, Nodes, Values, around_graph, graph_of, has_parts
from keras_memguard.keras_internals.piece import Outputs, Piecewise, is_training
from keras_memguard.keras_internals.segment import Contents, Segment, value_of

if TYPE_CHECKING:
    from keras_memguard.backends.engine import Engine


class Pieces[E: Engine](ABC):
    """Rows are dealt out in turn, so that each piece is like the batch even where that is sorted."""

    def __init__(self, engine: E) -> None:
        self.engine: E = weakref.proxy(engine)
        # By the name of each part that has run in pieces, how its result differs. It stays with the compiled steps.
        self.cut: dict[str, list[str]] = engine.compiled.setdefault("cut", {})
        self._passed: dict[object, set[Key]] = engine.compiled.setdefault("passed", {})
        self._contents: dict[tuple[int, int, int], Contents] = {}
        self._is_open = True  # Whether a layer that is called now may be cut.

    @abstractmethod
    def _in_pieces(self, piece: Piecewise) -> Outputs:
        """Its outputs for all its rows, with gradients that come from running each piece again."""

    @abstractmethod
    def _outside(self) -> AbstractContextManager[Any]:
        """Within this, operations run at once, and no gradient is recorded."""

    def _effects(self, contents: Contents) -> AbstractContextManager[list[Any]]:
        """The list gains any use of the framework's own random numbers or state, and any tensor that is kept."""
        return contextlib.nullcontext([])

    def _values(self, contents: Contents) -> list[tuple[Any, Any]]:
        """What the variables hold `_outside`."""
        return [(variable, value_of(variable)) for variable in contents.variables]

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self._candidates:
                stack.enter_context(around_call(layer, self._layer))
            yield

    @functools.cached_property
    def _candidates(self) -> list[Any]:
        """A simple layer by itself keeps no more than its input and its output."""
        return [x for x in anatomy.layers_in_reach(self.engine.model) if anatomy.layers(x)[1:] or reach.is_users(x)]

    def _segment(
        self, key: tuple[int, int, int], layers: list[Any], run: Callable[[Any], Any], given: Any
    ) -> Segment:
        def closed(given: Any) -> Any:
            with patched(self, _is_open=False):
                return run(given)

        contents = self._contents.get(key) or self._contents.setdefault(key, Contents(layers))
        return Segment(contents, closed, given, self.engine.recomputer.tensor_type)

    def _layer(self, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._is_open:
            return call(*args, **kwargs)
        # Whoever hooks the layer later has to see its call.
        key, again = (id(layer), 0, 0), lambda given: call_of(layer)(*given[0], **given[1])
        segment = self._segment(key, [layer], again, (args, kwargs))
        passed = self._examined(layer, segment) if has_rows(segment) else set()
        if (id(layer), None) in passed:
            return self._run(segment)
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(self, _is_open=has_parts(layer)))
            if graph := graph_of(layer):
                stack.enter_context(around_graph(graph, functools.partial(self._graph, graph, passed)))
            return call(*args, **kwargs)

    def _examined(self, layer: Any, segment: Segment) -> set[Key]:
        kinds = (
            len(x.shape) if segment.is_tensor(x) else isinstance(x, bool | str | None) and x for x in segment.leaves
        )
        key = (id(layer), is_training(), *map(repr, kinds), *(mask is None for mask in segment.masks))
        if key not in self._passed and row_wise.is_known(layer):
            self._passed[key] = {(id(layer), None)}
        elif key not in self._passed:
            with self._outside():
                exam = RowExam(self.engine, self._effects)
                self._passed[key] = exam.passed(layer, segment, self._values(segment.contents))
        return self._passed[key]

    def _graph(self, graph: Any, passed: set[Key], inputs: Any, bind: Bind) -> Any:
        nodes = Nodes(graph)

        def may_be_cut(position: int) -> bool:
            layers = nodes.layers(position, position + 1)
            return (id(graph), position) in passed or bool(layers and row_wise.is_known(layers[0]))

        def span(start: int, stop: int, run: Callable[[Values], Values], given: Values) -> Values:
            segment = self._segment((id(graph), start, stop), nodes.layers(start, stop), run, given)
            return self._run(segment) if has_rows(segment) else run(given)

        runs = [list(run) for is_cut, run in itertools.groupby(range(len(nodes)), may_be_cut) if is_cut]
        stops = {run[0]: run[-1] + 1 for run in runs if len(run) > 1 and self._is_open}
        return nodes.walk(inputs, bind, stops, span)

    def _run(self, segment: Segment) -> Any:
        recomputer, name = self.engine.recomputer, segment.contents.name
        count = min(recomputer.way.pieces, segment.inputs[0].shape[0] or recomputer.way.pieces)
        piece = Piecewise(segment.within(recomputer.cutting), count)
        result = piece.finish(self._in_pieces(piece))
        if name not in self.cut:
            varying = [x for x in segment.contents.layers if row_wise.may_vary(x) and self.engine.mode == "train"]
            self.cut[name] = row_wise.changes_in_pieces(varying)
        return result


type Function = Callable[[list[Any], list[Any], list[Any]], Outputs]  # Of some rows, the shared values, the state.
# Takes a function that gives some tensors and the state, their sources, and their own gradients.
type Gradient = Callable[
    [Callable[[], tuple[list[Any], list[Any]]], list[Any], list[Any]], tuple[list[Any], list[Any]]
]


class Pass:
    """A function on all the pieces of `rows`. Its backward pass is another, and so is that one's."""

    def __init__(self, function: Function, rows: list[Any], shared: list[Any]) -> None:
        self.function, self.rows, self.shared = function, rows, shared

    def backward(
        self, wanted: list[int], by_row: dict[int, Any], summed: dict[int, Any], gradient: Gradient
    ) -> Pass:
        """It gives the gradients of the `wanted` among the rows and shared values, from those of some outputs."""
        function, count, shares = self.function, len(self.rows), len(self.shared)
        reached = list(by_row), list(summed)

        def pulled_back(rows: list[Any], shared: list[Any], state: list[Any]) -> Outputs:
            def forward() -> tuple[list[Any], list[Any]]:
                outputs = function(rows[:count], shared[:shares], state)
                return [outputs.by_row[i] for i in reached[0]] + [
                    outputs.summed[i] for i in reached[1]
                ], outputs.state

            sources = rows[:count] + shared[:shares]
            found, after = gradient(forward, [sources[i] for i in wanted], rows[count:] + shared[shares:])
            gradients = list(map(dict(zip(wanted, found, strict=True)).get, range(len(sources))))
            return Outputs(gradients[:count], gradients[count:], after)

        return Pass(pulled_back, [*self.rows, *by_row.values()], [*self.shared, *summed.values()])
