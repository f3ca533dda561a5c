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
from keras.src.backend.common.masking import get_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.losses import loss as keras_loss

from keras_memguard.backends import anatomy
from keras_memguard.backends.hooks import patched

# Takes the output's number, its loss, and that loss's arguments.
Bend = Callable[[int, Any, Any, Any, Any], Any]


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


def _bent(model: Any, bend: Bend) -> contextlib.AbstractContextManager[None]:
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
    model: Any, rows: Any, whole: Any, output_weight: Any, shares: list[Any] | None, own_update: bool
) -> Iterator[None]:
    """Within this, a step on `rows` of a batch of `whole` logs and learns its part of that batch.

    Args:
        shares: For each output whose mean is not over rows, this piece's part of the divisor.
        own_update: The piece is an update by itself, so only the logs are rescaled.
    """
    times = whole / rows

    def bend(i: int, loss: Any, *arguments: Any) -> Any:
        value = loss(*arguments)
        if anatomy.is_summed(loss):
            return _scaled(value, 1.0 if len(value.shape) else times, 1.0 if own_update else times)
        if shares and shares[i] is not None:
            return value * ops.cast(shares[i] * times, value.dtype)
        return value

    def summed(regularizer: Any, output: Any) -> Any:
        return _scaled(regularizer(output), times, 1.0 if own_update else times)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_bent(model, bend))
        stack.enter_context(weighed(model, lambda: output_weight / times))
        for layer in anatomy.layers(model) if anatomy.KERAS_VERSION < (3, 14) else ():
            if layer.activity_regularizer is not None:  # A sum over the batch, until it became a mean.
                regularizer = functools.partial(summed, layer.activity_regularizer)
                stack.enter_context(patched(layer, activity_regularizer=regularizer))
        yield


def divisors(model: Any, data: Any, unknown: set[str]) -> list[Any]:
    """What each output's loss is divided by on this data; None where that is just the rows.

    A compiler keeps only the masks of this forward pass. `unknown` gains the losses that reduce
    the batch in a way of their own.
    """
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    found: list[Any] = []

    def bend(i: int, loss: Any, y_true: Any, y_pred: Any, weights: Any) -> Any:
        found.append(_divisor(loss, y_true, y_pred, weights, unknown))
        return ops.zeros(())

    outer = get_stateless_scope()
    with keras.StatelessScope() as scope, _bent(model, bend):
        scope.state_mapping.update(outer.state_mapping if outer else {})
        y_pred = model(x, training=False) if model._call_has_training_arg else model(x)
        model._compile_loss(y, y_pred, sample_weight)
    return found


def _divisor(loss: Any, y_true: Any, y_pred: Any, weights: Any, unknown: set[str]) -> Any:
    if not isinstance(loss, keras.Loss) or type(loss).__call__ is not keras.Loss.__call__:
        unknown.add(getattr(loss, "name", type(loss).__name__))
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
    """Whether a layer's code calls `add_loss`, whose reduction only its author knows."""
    codes = (getattr(getattr(x, "call", None), "__code__", None) for x in anatomy.layers(model))
    return any(code and "add_loss" in code.co_names for code in codes)


def coupling(model: Any) -> str | None:
    """The name of a compiled loss that is known to mix the samples of a batch."""
    for loss in anatomy.losses(model):
        function, axis = getattr(loss, "fn", loss), getattr(loss, "axis", None)
        overlaps = function in (keras.losses.dice, keras.losses.tversky)
        if function is keras.losses.circle or (overlaps and (axis is None or 0 in keras.tree.flatten(axis))):
            return function.__name__
    return None
