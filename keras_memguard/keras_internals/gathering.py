"""Give metrics and losses that do not add up the whole batch's outputs, in the step of its last piece."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_memguard.keras_internals import anatomy, losses, reach
from keras_memguard.keras_internals.hooks import patched

_BY_SHAPE = ("accuracy", "acc", "crossentropy", "ce")
_ALONG_AN_AXIS = ("correlation", "cosine")  # Which may be that of the rows.


def batchwise_metrics(model: Any) -> list[str]:
    """The names of the metrics that may not add up over pieces."""
    if anatomy.overrides(model, "compute_metrics"):
        return ["compute_metrics"]
    compiled = model._compile_metrics
    given = keras.tree.flatten([compiled._user_metrics, compiled._user_weighted_metrics]) if compiled else []
    named = (x for x in given if x is not None and not (isinstance(x, str) and x.lower() in _BY_SHAPE))
    metrics = [keras.metrics.get(x) if isinstance(x, str) else x for x in named]
    return [losses.name_of(metric) for metric in metrics if not _adds_up(metric)]


def _adds_up(metric: Any) -> bool:
    if type(metric) is keras.metrics.MeanMetricWrapper:
        return _adds_up(metric._fn)
    name = getattr(metric, "__name__", type(metric).__name__).lower()
    if reach.is_users(metric) or any(word in name for word in _ALONG_AN_AXIS):
        return False
    return isinstance(metric, keras.Metric) or losses.is_elementwise(metric) or "accuracy" in name


class Gatherer:
    """For one piece's step. `earlier` is what the pieces before it have kept; None unless this is the last."""

    def __init__(self, earlier: list[Any] | None) -> None:
        self._earlier = earlier
        self._calls = 0
        self.kept: list[Any] = []

    def _whole(self, *arguments: Any) -> Any:
        """The arguments of this call for the whole batch; or None, having kept them for the last piece."""
        mine = losses.with_masks(arguments)
        self._calls += 1
        if self._earlier is None:
            self.kept.append(losses.map_tensors(_detached, mine))
            return None
        return losses.masked(losses.map_tensors(_joined, *(kept[self._calls - 1] for kept in self._earlier), mine))

    @contextlib.contextmanager
    def for_metrics(self, model: Any) -> Iterator[None]:
        compiled, compute = model._compile_metrics, model.compute_metrics

        def compute_metrics(x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            whole = self._whole(x, y, y_pred, sample_weight)
            return compute(*whole) if whole else {}

        def update_state(y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
            if whole := self._whole(y_true, y_pred, sample_weight):
                type(compiled).update_state(compiled, *whole)
            elif not compiled.built:
                compiled.build(y_true, y_pred)

        own = anatomy.overrides(model, "compute_metrics")
        with (
            patched(model, compute_metrics=compute_metrics) if own else patched(compiled, update_state=update_state)
        ):
            yield

    def for_losses(self, times: Any) -> Callable[..., Any]:
        """A `losses.Bend`. The last piece, which is one in `times` of the batch, logs all of the loss."""

        def bend(i: int, loss: Any, *arguments: Any) -> Any:
            if not (whole := self._whole(*arguments)):
                return ops.zeros(())
            value = loss(*whole)
            return value * ops.cast(times, value.dtype)

        return bend


def _detached(value: Any) -> Any:
    return ops.stop_gradient(value) if keras.backend.backend() == "torch" else value


def _joined(*column: Any) -> Any:
    return ops.concatenate(column, axis=0) if len(column[-1].shape) else column[-1]
