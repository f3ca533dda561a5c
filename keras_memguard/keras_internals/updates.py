"""Bend what a step's optimizers and BatchNorm layers do, while it is traced or run eagerly."""

import contextlib
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_memguard.keras_internals import anatomy, reach
from keras_memguard.keras_internals.check import changed
from keras_memguard.keras_internals.hooks import around_call, patched
from keras_memguard.keras_internals.row_wise import may_vary

_SUMMARY = 251  # Numbers for each gradient. A prime, so that no axis of a weight lines up with it.
_LOSS_SCALE = 128.0  # Keeps float16 gradients clear of both underflow and overflow.


class Count(NamedTuple):
    """An optimizer's steps before the present batch."""

    batches: Any  # The user's.
    updates: Any  # Those that it has really made.


def rescaled(optimizer: Any, factor: float, ratio: float, count: Count) -> contextlib.AbstractContextManager[None]:
    """Within this, the rate is the user's rate at their present batch, times `factor`.

    Keras multiplies weight decay by the rate, so the decay is adjusted to stay the same per sample
    in a batch that is `ratio` times the user's.
    """
    current, update, was_read = optimizer._get_current_learning_rate, optimizer._backend_update_step, False

    def checked_update(*args: Any, **kwargs: Any) -> Any:
        if not was_read:
            raise RuntimeError(changed(f"the way in which {type(optimizer).__name__} reads its learning rate"))
        return update(*args, **kwargs)

    def rate() -> Any:
        nonlocal was_read
        was_read = True
        schedule = optimizer._learning_rate
        is_schedule = isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule)
        return ops.convert_to_tensor(schedule(count.batches) if is_schedule else current()) * factor

    own = vars(optimizer).items()
    decays = {k: v * (ratio / factor) for k, v in own if k.endswith("weight_decay") and _is_number(v)}
    methods = {"_get_current_learning_rate": rate, "_backend_update_step": checked_update}
    return patched(optimizer, **methods, **decays, **_warming_up(optimizer, ratio, count))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.ndarray | keras.Variable) or ops.is_tensor(value)


def _warming_up(optimizer: Any, ratio: float, count: Count) -> dict[str, Any]:
    """ScheduleFreeAdamW has a schedule built in, whose length is also meant in the user's batches."""
    if not isinstance(optimizer, keras.optimizers.ScheduleFreeAdamW) or not optimizer.warmup_steps > 0:
        return {}
    update, length = optimizer.update_step, optimizer.warmup_steps
    period = optimizer.gradient_accumulation_steps or 1

    def update_step(gradient: Any, variable: Any, rate: Any) -> None:
        # The whole batches before this one, and the part of it that this update completes.
        pieces = ops.cast((optimizer.iterations + 1) * period, "float32") - ops.cast(count.updates, "float32")
        done = (ops.cast(count.batches, "float32") + pieces * ratio) / period
        update(gradient, variable, rate * ops.cast(ops.minimum(done / length, 1.0), rate.dtype))

    return {"warmup_steps": 0, "update_step": update_step}


@contextlib.contextmanager
def gradients_kept(optimizer: Any, share: Any) -> Iterator[list[Any]]:
    """Within this, Keras's `train_step` puts `share` of its gradients in a list and updates nothing."""
    kept: list[Any] = []
    scale_loss = optimizer.scale_loss

    def stateless_apply(slots: list[Any], gradients: list[Any], weights: list[Any]) -> tuple[Any, Any]:
        kept.extend(gradients)
        return weights, slots

    with patched(
        optimizer,
        scale_loss=lambda loss: scale_loss(loss * ops.cast(share, loss.dtype)),
        apply=lambda gradients, weights: kept.extend(gradients),
        stateless_apply=stateless_apply,
    ):
        yield kept


@contextlib.contextmanager
def slowed(batch_norms: list[Any], share: Any) -> Iterator[None]:
    """Within this, moving statistics advance by `share` of a step."""
    with contextlib.ExitStack() as stack:
        for layer in batch_norms:
            dtype = keras.backend.result_type(layer.compute_dtype, "float32")
            momentum = ops.power(ops.cast(layer.momentum, dtype), ops.cast(share, dtype))
            stack.enter_context(patched(layer, momentum=momentum))
        yield


@contextlib.contextmanager
def gradients_watched(model: Any) -> Iterator[list[Any]]:
    """Within this, no optimizer updates anything, and a list gains a summary of each gradient."""
    seen: list[Any] = []

    def apply(grads: Any, trainable_variables: Any = None) -> None:
        seen.extend(_summary(gradient) for gradient in grads if gradient is not None)

    def stateless_apply(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> tuple[Any, Any]:
        apply(grads)
        return trainable_variables, optimizer_variables

    methods = {"apply": apply, "stateless_apply": stateless_apply, "scale_loss": lambda loss: loss * _LOSS_SCALE}
    with contextlib.ExitStack() as stack:
        for optimizer in anatomy.optimizers(model):
            stack.enter_context(patched(optimizer, **methods))
        yield seen


def _summary(gradient: Any) -> Any:
    """Sums of elements, which add up over pieces as the gradient does."""
    flat = ops.reshape(ops.cast(ops.convert_to_tensor(gradient, sparse=False), "float32"), (-1,))
    if (rows := math.prod(flat.shape) // _SUMMARY) > 1:
        flat = ops.sum(ops.reshape(flat[: rows * _SUMMARY], (rows, _SUMMARY)), axis=0)
    return ops.stop_gradient(flat)


def steadied(model: Any) -> contextlib.AbstractContextManager[None]:
    """Within this, BatchNorm and Keras's random layers act as in inference."""
    layers = anatomy.layers(model)
    return inferring(x for x in layers if may_vary(x) or (x._seed_generators and not reach.is_users(x)))


@contextlib.contextmanager
def inferring(layers: Iterable[Any]) -> Iterator[None]:
    """Within this, the layers act as in inference, whatever they are told."""

    def untold(layer: Any, call: Any, args: Any, kwargs: Any) -> Any:
        return call(*args, **kwargs | dict.fromkeys(kwargs.keys() & {"training"}, False))

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(around_call(layer, untold))
        yield
