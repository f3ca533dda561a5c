"""Bend what a step's optimizers and BatchNorm layers do, while it is traced or run eagerly."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_memguard.backends.hooks import patched


def rescaled(optimizer: Any, factor: float, ratio: float, count: Any) -> contextlib.AbstractContextManager[None]:
    """Within this, the rate is the user's rate at their batch number `count`, times `factor`.

    Keras multiplies weight decay by the rate, so the decay is adjusted to stay the same per sample
    in a batch that is `ratio` times the user's.
    """
    current = optimizer._get_current_learning_rate

    def rate() -> Any:
        schedule = optimizer._learning_rate
        is_schedule = isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule)
        return ops.convert_to_tensor(schedule(count) if is_schedule else current()) * factor

    own = vars(optimizer).items()
    decays = {k: v * ratio / factor for k, v in own if k.endswith("weight_decay") and type(v) in (int, float)}
    return patched(optimizer, _get_current_learning_rate=rate, **decays)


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
