"""Bend a model's compiled loss so that the pieces of a batch add up to the whole.

Keras weighs a batch by its rows. So each piece's loss is rescaled to the value that it would have
if the whole batch were like this piece; the mean of those, weighed by rows, is the whole batch's loss.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.losses import loss as keras_loss

from keras_memguard.keras_internals import anatomy, reach
from keras_memguard.keras_internals.hooks import patched

# Takes the output's number, its loss, and that loss's arguments.
type Bend = Callable[[int, Any, Any, Any, Any], Any]

_ELEMENTWISE = (
    "binary_crossentropy",
    "binary_focal_crossentropy",
    "hinge",
    "huber",
    "log_cosh",
    "mean_absolute_error",
    "mean_absolute_percentage_error",
    "mean_squared_error",
    "mean_squared_logarithmic_error",
    "poisson",
    "sparse_categorical_crossentropy",
    "squared_hinge",
)
# These work along the last axis, which is that of the rows where there is no other.
_BY_COLUMNS = ("categorical_crossentropy", "categorical_focal_crossentropy", "cosine_similarity", "kl_divergence")


def rows_of(data: Any) -> Any:
    first = next(leaf for leaf in keras.tree.flatten(data) if leaf is not None and len(leaf.shape))
    return ops.cast(ops.shape(first)[0], "float32")


@contextlib.contextmanager
def _when_built(model: Any, change: Callable[[Any], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Keep `change` on the compiled loss, which TensorFlow builds only within the first step."""
    compiled = model._compile_loss
    with contextlib.ExitStack() as stack:
        if compiled is not None and compiled.built:
            stack.enter_context(change(compiled))
        elif compiled is not None:
            build = compiled.build

            def build_then_change(*args: Any) -> None:
                build(*args)
                stack.enter_context(change(compiled))

            stack.enter_context(patched(compiled, build=build_then_change))
        yield


def bent(model: Any, bend: Bend) -> contextlib.AbstractContextManager[None]:
    def change(compiled: Any) -> Any:
        entries = enumerate(compiled._flat_losses)
        return patched(
            compiled, _flat_losses=[e._replace(loss=functools.partial(bend, i, e.loss)) for i, e in entries]
        )

    return _when_built(model, change)


def _reweighed(tracker: Any, weight: Callable[[Any, Any], Any]) -> contextlib.AbstractContextManager[None]:
    update = tracker.update_state
    return patched(
        tracker, update_state=lambda value, sample_weight=None: update(value, weight(value, sample_weight))
    )


def weighed(model: Any, weight: Callable[[], Any]) -> contextlib.AbstractContextManager[None]:
    """Within this, the logged loss of each of several outputs counts `weight()` times."""

    @contextlib.contextmanager
    def change(compiled: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for tracker in compiled.metrics:
                stack.enter_context(_reweighed(tracker, lambda *_: weight()))
            yield

    return _when_built(model, change)


def _scaled(value: Any, logged: Any, learned: Any) -> Any:
    """`value` times `logged`, with the gradient of `value` times `learned`."""
    value = ops.convert_to_tensor(value)
    logged, learned = ops.cast(logged, value.dtype), ops.cast(learned, value.dtype)
    return value * learned + ops.stop_gradient(value * (logged - learned))


@contextlib.contextmanager
def as_part(
    model: Any, rows: Any, whole: Any, output_weight: Any, shares: dict[int, Any], own_update: bool
) -> Iterator[None]:
    """Within this, a step on `rows` of a batch of `whole` logs and learns its part of that batch.

    Args:
        shares: By number, for each loss that is no mean over rows, this piece's part of the divisor.
        own_update: The piece is an update by itself, so only the logs are rescaled.
    """
    times = whole / rows

    def bend(i: int, loss: Any, *arguments: Any) -> Any:
        value = loss(*arguments)
        if anatomy.is_summed(loss):
            return _scaled(value, 1.0 if len(value.shape) else times, 1.0 if own_update else times)
        if i in shares:
            return value * ops.cast(shares[i] * times, value.dtype)
        return value

    with bent(model, bend), weighed(model, lambda: output_weight / times):
        yield


def _for_each_loss(model: Any, data: Any, look: Callable[..., Any]) -> list[Any]:
    """`look(loss, y_true, y_pred, weights)` on a forward pass. A compiler keeps only what that needs."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    found: list[Any] = []

    def bend(i: int, *arguments: Any) -> Any:
        found.append(look(*arguments))
        return ops.zeros(())

    outer = get_stateless_scope()
    with keras.StatelessScope() as scope, bent(model, bend):
        scope.state_mapping.update(outer.state_mapping if outer else {})
        y_pred = model(x, training=False) if model._call_has_training_arg else model(x)
        model._compile_loss(y, y_pred, sample_weight)
    return found


def divisors(model: Any, data: Any, unknown: set[str]) -> list[Any]:
    """What each output's loss is divided by on this data; None where that is just the rows.

    `unknown` gains the losses that reduce the batch in a way of their own.
    """
    return _for_each_loss(model, data, functools.partial(_divisor, unknown=unknown))


def arguments(model: Any, data: Any) -> list[dict[str, Any]]:
    """What each compiled loss is given on this data, for `slope`."""

    def look(loss: Any, y_true: Any, y_pred: Any, weights: Any) -> dict[str, Any]:
        return {"y_true": y_true, "y_pred": y_pred, "masks": with_masks(y_pred)[1], "weights": weights}

    return _for_each_loss(model, data, look)


def slope(loss: Any, gradient: Callable[..., Any], given: dict[str, Any]) -> tuple[Any, Any, Any]:
    """A loss's value, its gradient by the outputs, and its divisor."""

    def call(function: Callable[..., Any], y_pred: Any) -> Any:
        return function(given["y_true"], masked((y_pred, given["masks"])), given["weights"])

    divisor = call(functools.partial(_divisor, loss, unknown=set()), given["y_pred"])
    return *gradient(lambda y_pred: ops.sum(call(loss, y_pred)), given["y_pred"]), divisor


def map_tensors(function: Callable[..., Any], *structures: Any) -> Any:
    return keras.tree.map_structure(lambda *leaves: None if leaves[0] is None else function(*leaves), *structures)


def with_masks(values: Any) -> tuple[Any, Any]:
    """Keras keeps a tensor's mask beside it, where it would be lost on the way out of a step."""
    return values, map_tensors(get_keras_mask, values)


def masked(pair: tuple[Any, Any]) -> Any:
    """The reverse of `with_masks`."""
    for value, mask in zip(*map(keras.tree.flatten, pair), strict=True):
        if mask is not None:
            set_keras_mask(value, mask)
    return pair[0]


def compiled(model: Any) -> list[Any]:
    return [entry.loss for entry in model._compile_loss._flat_losses]


def name_of(value: Any) -> str:
    return getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__)


def _divisor(loss: Any, y_true: Any, y_pred: Any, weights: Any, unknown: set[str]) -> Any:
    if not isinstance(loss, keras.Loss) or type(loss).__call__ is not keras.Loss.__call__:
        unknown.add(name_of(loss))
        return None
    masks = [get_keras_mask(y_pred)]
    values = loss.call(*keras.tree.map_structure(lambda x: ops.convert_to_tensor(x, loss.dtype), (y_true, y_pred)))
    if not ops.ndim(values):
        unknown.add(loss.name)
        return None
    masks = [mask for mask in (*masks, get_keras_mask(values)) if mask is not None]
    mask = ops.cast(functools.reduce(ops.logical_and, masks), "float32") if masks else None
    if loss.reduction == "mean_with_sample_weight":
        weights = keras_loss.apply_mask(weights, mask, "float32", loss.reduction)
        return None if weights is None else ops.sum(ops.cast(weights, "float32"))
    return None if mask is None or anatomy.is_summed(loss) else ops.sum(mask)


def has_own_loss(model: Any) -> bool:
    """Whether the model computes its loss in a way that `divisors` cannot follow."""
    return model._compile_loss is None or anatomy.overrides(model, "compute_loss")


def adds_losses(model: Any) -> bool:
    """Whether a layer adds a loss whose reduction only its author knows."""
    layers, plain = (
        anatomy.layers(model),
        (type(None), keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2),
    )
    if any(type(layer.activity_regularizer) not in plain for layer in layers):
        return True
    codes = (getattr(getattr(x, "call", None), "__code__", None) for x in layers)
    return any(code and "add_loss" in code.co_names for code in codes) or reach.mentions(
        reach.attachments(model), "add_loss"
    )


def is_elementwise(loss: Any) -> bool:
    """Whether this is one of Keras's losses that never look from one row to another."""
    return _function_name(loss) in _ELEMENTWISE


def are_per_row(model: Any, shapes: list[tuple[int, ...]]) -> bool:
    """Whether the compiled losses are known to add up on targets of these shapes, so that they need no test."""
    by_columns = _BY_COLUMNS if all(len(shape) > 1 for shape in shapes) else ()
    return all(is_elementwise(loss) or _function_name(loss) in by_columns for loss in anatomy.losses(model))


def _function_name(loss: Any) -> str | None:
    function = getattr(loss, "fn", loss)
    if reach.is_users(loss) or reach.is_users(function) or getattr(loss, "axis", -1) != -1:
        return None
    return getattr(function, "__name__", None)
