"""A stretch of a forward pass that runs once for real, and can run again without leaving a trace.

The first run is the plain one, so statistics, seeds, losses and attributes change once, as they would anyway.
Any other sees what the first saw: `training`, the autocast scope, masks, seeds and Python's own state.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope

from keras_memguard.keras_internals import anatomy, reach
from keras_memguard.keras_internals.hooks import patched
from keras_memguard.keras_internals.python_state import PythonState

_CHANGED_BY_A_CALL = ("current_call_ctx", "name_scope_stack")


class Contents:
    """What some layers can reach. It takes long to find, so it is kept from step to step."""

    def __init__(self, outermost: list[Any]) -> None:
        self.attached = anatomy.unique(x for layer in outermost for x in reach.attachments(layer))
        reached = (x for x in self.attached if isinstance(x, keras.Layer))
        layers = self.layers = anatomy.unique(inner for layer in reached for inner in anatomy.layers(layer))
        self.name = next(filter(reach.is_users, layers), layers[0]).name if layers else ""
        self.has_own_code = bool(reach.own_functions(self.attached))
        self.variables = anatomy.unique(v for x in self.attached for v in anatomy.variables_of(x))
        loose = [v for x in self.attached if not isinstance(x, keras.Layer) for v in anatomy.variables_of(x)]
        weights = {id(v) for layer in layers for v in layer._trainable_variables}
        state = [v for layer in layers for v in anatomy.layer_state(layer)] + loose
        self.state = anatomy.unique(v for v in state if id(v) not in weights)  # What a call may well write.
        self.with_losses = [
            x for x in layers if x.activity_regularizer or not type(x).__module__.startswith("keras.")
        ]
        self.python = [PythonState(layer) for layer in outermost] if self.has_own_code else []


def value_of(variable: Any) -> Any:
    """What a variable holds at this point of the step, before any autocasting."""
    scope = get_stateless_scope()
    value = scope.get_current_value(variable) if scope else None
    return variable._value if value is None else value


class _Sandbox(keras.StatelessScope):
    def __init__(self, outer: Any) -> None:
        super().__init__(collect_losses=not outer or outer.collect_losses, initialize_variables=False)
        self.state_mapping, self._is_nested = dict(outer.state_mapping) if outer else {}, bool(outer)
        self.changes_weights = False
        self.written: set[int] = set()  # The ids of variables.

    def add_update(self, update: tuple[Any, Any]) -> None:
        # No gradient passes through a real assignment. What is read after one still counts for the variable.
        variable, value = update
        self.written.add(id(variable))
        self.changes_weights |= variable.trainable and not self._is_nested
        super().add_update((variable, value if self._is_nested else keras.ops.stop_gradient(value)))


class Segment:
    """`function(arguments)`. Its inputs are the distinct tensors of `tensor_type` among the arguments.

    Its outputs are the float tensors in its result, their logits, and the losses that it adds.
    """

    def __init__(
        self, contents: Contents, function: Callable[[Any], Any], arguments: Any, tensor_type: Any
    ) -> None:
        self.contents, self.function, self._tensor_type = contents, function, tensor_type
        self._arguments, self._layout = arguments, keras.tree.map_structure(lambda leaf: leaf, arguments)
        self.leaves = keras.tree.flatten(arguments)
        self.inputs = anatomy.unique(filter(self.is_tensor, self.leaves))
        self.masks = list(map(get_keras_mask, self.inputs))  # Attention takes them off its inputs.
        self._scopes = _copied(vars(global_state.GLOBAL_STATE_TRACKER))
        self._before = _Sandbox(get_stateless_scope())
        self._trainable = [layer._trainable for layer in contents.layers]  # It decides what BatchNorm does.
        self._python = [state.hold() for state in contents.python]
        self.changes_weights = False  # Known once it has run `again`.

    @property
    def tensors(self) -> list[Any]:
        """Its inputs and their masks, each once."""
        return anatomy.unique(x for x in self.inputs + self.masks if x is not None)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self._tensor_type)

    def within(self, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> Segment:
        def function(arguments: Any) -> Any:
            with context():
                return self.function(arguments)

        other = copy.copy(self)
        other.function = function
        return other

    def run(self, reroute: Callable[[list[Any]], list[Any]]) -> Any:
        """The real run. `reroute` gives the tensors that stand in for its outputs from then on."""
        earlier = set(map(id, self._losses()))
        result = self.function(self._arguments)
        losses = [loss for loss in self._losses() if id(loss) not in earlier]
        outputs = self._outputs(result, losses)
        new = {id(x): y for x, y in zip(outputs, reroute(outputs), strict=True) if y is not x}
        for output in outputs:
            if id(output) in new and (mask := get_keras_mask(output)) is not None:
                set_keras_mask(new[id(output)], mask)
            if id(output) in new and (logits := logits_of(output)) is not None:
                set_logits(new[id(output)], new.get(id(logits), logits))
        for layer in self.contents.with_losses if losses else ():
            _replace_losses(layer, new)
        return _replaced(result, new) if new else result

    def again(self, inputs: list[Any], values: list[tuple[Any, Any]]) -> list[Any]:
        """The outputs for these `inputs`. `values` pairs variables with what they held before the real run."""
        with self.sandbox(values) as scope:
            result = self.call(inputs, self.masks)
            self.changes_weights = scope.changes_weights
            return self._outputs(result, self._losses())

    @contextlib.contextmanager
    def sandbox(self, values: list[tuple[Any, Any]]) -> Iterator[_Sandbox]:
        """Within this, all is as it was when the segment was made, and nothing lasts."""
        with self._as_before(), copy.copy(self._before) as scope:
            scope.losses, scope.written = [], set()
            scope.state_mapping = scope.state_mapping | {id(variable): value for variable, value in values}
            yield scope

    def call(self, inputs: list[Any], masks: list[Any]) -> Any:
        """The function's result for other inputs, within the `sandbox`."""
        for x, mask in zip(inputs, masks, strict=True):
            if mask is not None:
                set_keras_mask(x, mask)
        return self.function(_replaced(self._layout, dict(zip(map(id, self.inputs), inputs, strict=True))))

    def _losses(self) -> list[Any]:
        return [loss for layer in self.contents.with_losses for loss in layer._get_own_losses()]

    def _outputs(self, result: Any, losses: list[Any]) -> list[Any]:
        floats = [x for x in keras.tree.flatten(result) + losses if self.is_tensor(x) and is_float(x)]
        return floats + [logits for logits in map(logits_of, floats) if logits is not None]

    @contextlib.contextmanager
    def _as_before(self) -> Iterator[None]:
        # Keras keeps its scopes for each thread, and torch's backward pass on a card has a thread of its own.
        scopes = vars(global_state.GLOBAL_STATE_TRACKER)
        now = dict(scopes)
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: (scopes.clear(), scopes.update(now)))
            for state in self.contents.python:
                stack.enter_context(state.unchanged())
            for layer in self.contents.with_losses:
                stack.enter_context(patched(layer, _losses=[], _loss_ids=set()))
            for layer, trainable in zip(self.contents.layers, self._trainable, strict=True):
                if layer._trainable != trainable:
                    stack.enter_context(patched(layer, _trainable=trainable))
            scopes.clear()
            scopes.update(_copied(self._scopes))
            for restore in self._python:
                restore()
            yield


def is_float(tensor: Any) -> bool:
    return any(kind in str(tensor.dtype) for kind in ("float", "complex"))


def logits_of(tensor: Any) -> Any:
    """On TensorFlow, a cross-entropy skips the sigmoid or softmax that has made a tensor, and so is not clipped."""
    if keras.backend.backend() != "tensorflow":
        return None
    operation = getattr(tensor, "op", None)
    is_squashed = operation and operation.type in ("Sigmoid", "Softmax")
    return getattr(tensor, "_keras_logits", operation.inputs[0] if operation and is_squashed else None)


def set_logits(tensor: Any, logits: Any) -> None:
    tensor._keras_logits = logits


def _copied(scopes: dict[str, Any]) -> dict[str, Any]:
    return {name: copy.copy(value) if name in _CHANGED_BY_A_CALL else value for name, value in scopes.items()}


def _replaced(structure: Any, new: dict[int, Any]) -> Any:
    return keras.tree.map_structure(lambda leaf: new.get(id(leaf), leaf), structure)


def _replace_losses(layer: Any, new: dict[int, Any]) -> None:
    losses = scope.losses if (scope := get_stateless_scope()) else layer._losses
    own = set(map(id, layer._get_own_losses())) & new.keys()
    losses[:] = [new[id(loss)] if id(loss) in own else loss for loss in losses]
    if scope:
        layer._loss_ids.difference_update(own)
        layer._loss_ids.update(id(new[key]) for key in own)
