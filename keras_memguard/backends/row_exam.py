"""Find the parts of a call that give the same on each row by itself as on several, and do nothing else.

The call is run on two made-up rows. Each part that is not known to work by rows is then run again on either.
"""

import contextlib
import functools
import gc
import numbers
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_memguard.core import tolerating_faults
from keras_memguard.keras_internals import anatomy, row_wise, updates
from keras_memguard.keras_internals.hooks import around_call, patched
from keras_memguard.keras_internals.nodes import Bind, Nodes, Values, around_graph, graph_of, has_parts
from keras_memguard.keras_internals.segment import Contents, Segment, is_float

if TYPE_CHECKING:
    from keras_memguard.backends.engine import Engine

type Key = tuple[int, int | None]  # The id of a graph and the position of a node; or that of a layer, and None.
type Effects = Callable[[Contents], AbstractContextManager[list[Any]]]  # The list gains what Keras does not see.

_ROWS = 2
_OPEN_AXIS = 32  # The length of one that a trace leaves open.


def has_rows(segment: Segment) -> bool:
    """Whether all that it is given can be cut alike."""
    tensors = segment.tensors
    if not all(_is_plain(segment, x) for x in segment.leaves + tensors):
        return False
    return len(firsts := {tuple(x.shape[:1]) for x in tensors}) == 1 and firsts != {()}


def _is_plain(segment: Segment, leaf: Any) -> bool:
    """Neither sparse, ragged nor text, and no object that could hold a tensor."""
    if segment.is_tensor(leaf):
        return "string" not in str(leaf.dtype) and "sparse" not in str(getattr(leaf, "layout", ""))
    return isinstance(leaf, numbers.Number | str | None)


class RowExam:
    def __init__(self, engine: Engine, effects: Effects) -> None:
        self._engine, self._effects, self._tensor_type = engine, effects, engine.recomputer.tensor_type
        self._verdicts: dict[Key, bool] = {}
        self._failures = 0
        self._is_watching = True

    def passed(self, root: Any, segment: Segment, values: list[tuple[Any, Any]]) -> set[Key]:
        """Run it outside any trace. `segment` is the call of `root`, whose hooks it has to go through."""
        layers, rng = anatomy.layers(root), np.random.default_rng(0)
        with tolerating_faults(), contextlib.ExitStack() as stack:
            stack.enter_context(updates.inferring(filter(row_wise.may_vary, layers)))
            for layer in layers:
                stack.enter_context(around_call(layer, self._layer))
                if graph := graph_of(layer):
                    stack.enter_context(around_graph(graph, functools.partial(self._graph, graph)))
            made_up = {id(x): _made_up(x, rng) for x in segment.tensors}
            with segment.sandbox(values):
                segment.call([made_up[id(x)] for x in segment.inputs], [made_up.get(id(x)) for x in segment.masks])
        return {key for key, passed in self._verdicts.items() if passed}

    def _layer(self, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def run(given: Any) -> Any:
            with patched(self, _is_watching=self._is_watching and has_parts(layer)):
                return call(*given[0], **given[1])

        if not self._is_watching or row_wise.is_known(layer):
            return call(*args, **kwargs)
        is_graph = graph_of(layer) and type(layer).__module__.startswith("keras.")
        return self._watch((id(layer), None), [layer], run, (args, kwargs), has_own_code=not is_graph)

    def _graph(self, graph: Any, inputs: Any, bind: Bind) -> Any:
        nodes = Nodes(graph)

        def node(start: int, stop: int, run: Callable[[Values], Values], given: Values) -> Values:
            layers = nodes.layers(start, stop)
            has_own_code = not layers or bool(layers[0].activity_regularizer)
            return self._watch((id(graph), start), layers, run, given, has_own_code)

        return nodes.walk(inputs, bind, nodes.singly() if self._is_watching else {}, node)

    def _watch(self, key: Key, layers: list[Any], run: Callable[[Any], Any], given: Any, has_own_code: bool) -> Any:
        """A part passes if all within it do, and its own code does."""
        segment, before = Segment(Contents(layers), run, given, self._tensor_type), self._failures
        is_by_row = has_rows(segment) and segment.inputs[0].shape[0] == _ROWS
        passed = False
        try:
            result = run(given)
            if is_by_row and self._failures == before and all(map(row_wise.is_repeatable, segment.contents.layers)):
                with tolerating_faults(), patched(self, _is_watching=False):
                    passed = not has_own_code or self._is_row_wise(segment, result)
        finally:
            self._verdicts[key] = passed and self._verdicts.get(key, True)
        # A layer that is given something other than rows, such as windows, is tested with the code that calls it.
        self._failures += not passed and (is_by_row or key[1] is not None)
        return result

    def _is_row_wise(self, segment: Segment, result: Any) -> bool:
        tensors, whole = self._engine.tensors, keras.tree.flatten(result)
        if not all(_is_plain(segment, x) and (not segment.is_tensor(x) or x.shape[0] == _ROWS) for x in whole):
            return False
        pieces: list[Any] = []
        for row in range(_ROWS):
            given, masks = ([_row(x, row) for x in group] for group in (segment.inputs, segment.masks))
            with self._effects(segment.contents) as effects:
                pieces.append(self._without_effect(segment, given, masks))
            if effects or pieces[-1] is None:
                return False
        expected = tensors.arrays(list(filter(segment.is_tensor, whole)))
        found = map(np.concatenate, zip(*pieces, strict=True))
        return all(
            a.shape == b.shape and self._engine.probes.is_close(a, b) for a, b in zip(expected, found, strict=True)
        )

    def _without_effect(self, segment: Segment, given: list[Any], masks: list[Any]) -> list[Any] | None:
        """The arrays of its result, unless it adds a loss, or changes variables, attributes or its inputs."""
        tensors, contents = self._engine.tensors, segment.contents
        may_change = {id(v) for x in filter(row_wise.may_vary, contents.layers) for v in anatomy.layer_state(x)}
        inputs = list(map(np.array, tensors.arrays(given)))
        with segment.sandbox([]) as scope:
            python = [state.fingerprint() for state in contents.python]
            result = keras.tree.flatten(segment.call(given, masks))
            if python != [state.fingerprint() for state in contents.python]:
                return None
        if (
            scope.losses
            or scope.written - may_change
            or not all(map(np.array_equal, inputs, tensors.arrays(given), strict=True))
        ):
            return None
        return list(map(np.array, tensors.arrays(list(filter(segment.is_tensor, result)))))


def survivors(made: list[weakref.ref[Any]]) -> list[Any]:
    """Those that something still holds, such as a hook that collects features."""
    if any(ref() is not None for ref in made):
        gc.collect()
    return [ref for ref in made if ref() is not None]


def _row(tensor: Any, row: int) -> Any:
    return None if tensor is None else keras.ops.copy(tensor[row : row + 1])


def _made_up(tensor: Any, rng: np.random.Generator) -> Any:
    """Floats from 0 to 1. Of any other type, ones; and in the second row zeros after them, as in padding."""
    shape = (_ROWS, *(_OPEN_AXIS if size is None else size for size in tensor.shape[1:]))
    values = rng.random(shape, "float32") if is_float(tensor) else np.ones(shape, "float32")
    if not is_float(tensor):
        values.reshape(_ROWS, -1)[1, values[1].size // 2 :] = 0
    return keras.ops.cast(keras.ops.convert_to_tensor(values), keras.backend.standardize_dtype(tensor.dtype))
