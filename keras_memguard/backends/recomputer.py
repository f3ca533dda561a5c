"""Run a training step so that it keeps only the boundaries of its segments, and recomputes the rest."""

import contextlib
import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import keras

from keras_memguard.core import segments, tolerating_faults
from keras_memguard.core.segments import PLAIN, Part, Span, Way
from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.hooks import around_call, patched
from keras_memguard.keras_internals.nodes import Bind, Nodes, Values, around_graph, graph_of, has_parts
from keras_memguard.keras_internals.segment import Contents, Segment
from keras_memguard.keras_internals.survey import Survey

if TYPE_CHECKING:
    from keras_memguard.backends.engine import Engine


class Outline(NamedTuple):
    """How the call of one outermost layer is cut."""

    spans: list[Span]
    owners: dict[int, Any]  # See `Survey`.


class Recomputer[E: Engine](ABC):
    """Any layer that the step calls itself is outermost: the model, or the sub-models of a custom `train_step`."""

    tensor_type: Any

    def __init__(self, engine: E) -> None:
        self.engine: E = weakref.proxy(engine)
        self.way = PLAIN
        # These two stay with the compiled steps, which a later call runs without tracing them.
        self._spans: dict[int, tuple[list[Span], int]] = engine.compiled.setdefault("spans", {})  # With the rows.
        self.refused: set[str] = engine.compiled.setdefault("refused", set())  # Layers that cannot be run twice.
        self._rows = 1
        self._sizes: list[int] = []  # Of the tensors that a rehearsal has made.
        self._outlines: dict[int, Outline] = {}
        self._nodes: dict[int, Nodes] = {}
        self._contents: dict[tuple[int, int, int], Contents] = {}
        self._in_call = self._in_segment = False

    @property
    def is_possible(self) -> bool:
        """Where the first run is only traced, what it would have kept is never made."""
        return not self.engine.is_eager

    @abstractmethod
    def _checkpoint(self, segment: Segment) -> Any:
        """The segment's result, with a gradient that comes from running it again."""

    @abstractmethod
    def _rehearse(self, segment: Segment) -> None:
        """Run or trace the segment without keeping anything, to fill in the parts that it has `_weigh` count."""

    @contextlib.contextmanager
    def _weigh(self, part: Part) -> Iterator[None]:
        start = len(self._sizes)
        yield
        part.made = sum(self._sizes[start:])

    @contextlib.contextmanager
    def at(self, way: Way, rows: int) -> Iterator[None]:
        """Within this, the engine's steps run that way, with about so many rows in a call."""
        before, self.way, self._rows = self.way, way, rows
        try:
            yield
        finally:
            self.way = before

    @property
    def has_segments(self) -> bool:
        return any(spans for spans, _ in self._spans.values())

    def plain_need(self, least: float, rows: int) -> float:
        """A guess at what a plain step needs, if it needs `least` with all recomputed."""
        saved = sum(span.saved * rows / surveyed for spans, surveyed in self._spans.values() for span in spans)
        peak = sum(segments.peak(spans) * rows / surveyed for spans, surveyed in self._spans.values())
        return least + saved * min(least / peak, 1)  # Not all that a segment makes is held at once.

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        with self.clearing(), self.engine.pieces.stepping() if self.way.pieces > 1 else self.cutting():
            yield

    def clearing(self) -> contextlib.AbstractContextManager[None]:
        """After this, nothing is left of the segments that have run within it."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def cutting(self) -> Iterator[None]:
        """Within this, calls are cut into segments."""
        with contextlib.ExitStack() as stack:
            for layer in self._candidates if self.way.share else ():
                stack.enter_context(around_call(layer, self._outermost))
            yield

    @contextlib.contextmanager
    def keeping_nothing(self) -> Iterator[None]:
        """For an eager pass without gradients, in which Keras would keep every layer's output to the end."""
        with contextlib.ExitStack() as stack:
            for graph in filter(None, map(graph_of, self._models)):
                stack.enter_context(around_graph(graph, functools.partial(self._run_graph, graph, {})))
            yield

    @functools.cached_property
    def _models(self) -> list[Any]:
        return [layer for layer in anatomy.layers(self.engine.model) if isinstance(layer, keras.Model)]

    @functools.cached_property
    def _candidates(self) -> list[Any]:
        return list(filter(has_parts, anatomy.layers_in_reach(self.engine.model)))

    def _outermost(self, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._in_call or self._in_segment:
            return call(*args, **kwargs)
        with patched(self, _in_call=True), contextlib.ExitStack() as stack:
            if id(layer) not in self._outlines:
                self._outlines[id(layer)] = self._survey(layer, call, (args, kwargs))
            spans, owners = self._outlines[id(layer)]
            stops: dict[int, dict[int, int]] = {}
            for span in segments.first(spans, self.way.share):
                if span.stop:
                    stops.setdefault(span.key, {})[span.start] = span.stop
                else:
                    stack.enter_context(around_call(owners[span.key], self._run_layer))
            for key, each in stops.items():
                stack.enter_context(
                    around_graph(owners[key], functools.partial(self._run_graph, owners[key], each))
                )
            return call(*args, **kwargs)

    def _survey(self, layer: Any, call: Callable[..., Any], arguments: Any) -> Outline:
        survey = Survey(layer, self._weigh)

        def watched(arguments: Any) -> Any:
            return survey.watch(lambda: call(*arguments[0], **arguments[1]))

        with tolerating_faults():
            self._rehearse(Segment(Contents([layer]), watched, arguments, self.tensor_type))
            spans = segments.cut(survey.whole)
            self._spans[id(layer)] = spans, self._rows
            return Outline(spans, survey.owners)
        self.refused.add(layer.name)
        return Outline([], {})

    def _run_layer(self, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._run((id(layer), 0, 0), [layer], lambda given: call(*given[0], **given[1]), (args, kwargs))

    def _run_graph(self, graph: Any, stops: dict[int, int], inputs: Any, bind: Bind) -> Any:
        nodes = self._nodes.get(id(graph)) or self._nodes.setdefault(id(graph), Nodes(graph))

        def span(start: int, stop: int, run: Callable[[Values], Values], given: Values) -> Values:
            return self._run((id(graph), start, stop), nodes.layers(start, stop), run, given)

        return nodes.walk(inputs, bind, stops, span)

    def _run(self, key: tuple[int, int, int], layers: list[Any], function: Callable[[Any], Any], given: Any) -> Any:
        if self._in_segment:  # A shared layer is a segment in one place, and a part of one in another.
            return function(given)

        def as_segment(given: Any) -> Any:
            with patched(self, _in_segment=True):
                return function(given)

        contents = self._contents.get(key) or self._contents.setdefault(key, Contents(layers))
        return self._checkpoint(Segment(contents, as_segment, given, self.tensor_type))

    def _keep(self, segment: Segment) -> Any:
        """Run a segment that cannot be recomputed."""
        self.refused.add(segment.contents.name)
        return segment.run(lambda outputs: outputs)
