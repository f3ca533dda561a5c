"""A segment as a pure function of some of its rows, and the way back from all its pieces to one result."""

import contextlib
from typing import Any, NamedTuple

import keras
from keras import ops
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from keras_memguard.keras_internals import anatomy, row_wise
from keras_memguard.keras_internals.hooks import patched
from keras_memguard.keras_internals.segment import Segment, logits_of, set_logits, value_of


class Outputs(NamedTuple):
    """Of a function on one piece, or on all. Any tensor but the state may be None."""

    by_row: list[Any]
    summed: list[Any]  # Over the pieces.
    state: list[Any]  # It goes from each piece to the next.


class _Slot(NamedTuple):
    """Where a tensor of the result is among the outputs, with those that Keras keeps beside it."""

    value: int
    mask: int | None
    logits: int | None


class Piecewise:
    """For a batch in `count` pieces. Its `state` is what BatchNorm and Dropout write, and `shared` all else."""

    def __init__(self, segment: Segment, count: int) -> None:
        self.segment, self.count, contents = segment, count, segment.contents
        self.rows = segment.tensors
        varying = list(filter(row_wise.may_vary, contents.layers))
        self._batch_norms = [x for x in varying if isinstance(x, keras.layers.BatchNormalization)]
        self._state = anatomy.unique(v for layer in varying for v in anatomy.layer_state(layer))
        carried = set(map(id, self._state))
        self._shared = [
            v for v in anatomy.unique(contents.variables + anatomy.global_seed()) if id(v) not in carried
        ]
        self._written: set[int] = set()
        self._layout: Any = None  # The result, with the number of its slot for each tensor.
        self._slots: list[_Slot | None] = []
        self._context: dict[str, Any] = {}

    def shared(self) -> list[Any]:
        return list(map(value_of, self._shared))

    def state(self) -> list[Any]:
        return list(map(value_of, self._state))

    def __call__(self, rows: list[Any], shared: list[Any], state: list[Any]) -> Outputs:
        segment, new = self.segment, dict(zip(map(id, self.rows), rows, strict=True))
        values = [*zip(self._shared, shared, strict=False), *zip(self._state, state, strict=True)]
        with segment.sandbox(values) as scope, contextlib.ExitStack() as stack:
            for layer in self._batch_norms:  # Its moving statistics keep the whole batch's pace.
                stack.enter_context(patched(layer, momentum=layer.momentum ** (1 / self.count)))
            result = segment.call([new[id(x)] for x in segment.inputs], [new.get(id(x)) for x in segment.masks])
            if scope.losses or scope.written - set(map(id, self._state)):
                raise RuntimeError(
                    f"{segment.contents.name!r} cannot run in pieces: it adds a loss or keeps state."
                )
            self._written |= scope.written
            self._context = dict(_call_context())
            state = [ops.stop_gradient(scope.get_current_value(variable)) for variable in self._state]
        return Outputs(self._flattened(result), [], state)

    def _flattened(self, result: Any) -> list[Any]:
        leaves, is_tensor = keras.tree.flatten(result), self.segment.is_tensor
        groups = [(x, get_keras_mask(x), logits_of(x)) if is_tensor(x) else () for x in leaves]
        outputs = anatomy.unique(x for group in groups for x in group if x is not None)
        place = {id(x): i for i, x in enumerate(outputs)}
        self._slots = [
            _Slot(place[id(g[0])], place.get(id(g[1])), place.get(id(g[2]))) if g else None for g in groups
        ]
        self._layout = keras.tree.map_structure(lambda x: 0 if is_tensor(x) else x, result)
        return outputs

    def finish(self, outputs: Outputs) -> Any:
        """What the segment would have returned, with what it would have changed."""
        for variable, value in zip(self._state, outputs.state, strict=True):
            if id(variable) in self._written:
                variable.assign(value)
        _call_context().update(self._context)  # An explicit `training` holds for the layers that follow, too.
        leaves, tensors = keras.tree.flatten(self._layout), outputs.by_row
        for i, slot in enumerate(self._slots):
            if slot:
                leaves[i] = tensors[slot.value]
                if slot.mask is not None:
                    set_keras_mask(leaves[i], tensors[slot.mask])
                if slot.logits is not None:
                    set_logits(leaves[i], tensors[slot.logits])
        return keras.tree.pack_sequence_as(self._layout, leaves)


def _call_context() -> dict[str, Any]:
    context = global_state.get_global_attribute("current_call_ctx")
    return vars(context) if context else {}


def is_training() -> bool:
    """What the layers that are called now would be told."""
    return bool(_call_context().get("training"))
