"""Steps under a `tf.distribute` strategy with several replicas, none of which gets an empty batch."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.distribute.values import PerReplica

from keras_memguard.backends import Batch, Body
from keras_memguard.backends.tensorflow.engine import TensorFlowEngine
from keras_memguard.backends.tensorflow.tensors import as_tensor
from keras_memguard.core import Cuts, even_cuts
from keras_memguard.keras_internals.hooks import handing_over, patched


class MirroredEngine(TensorFlowEngine):
    def _shares(self, batch: Batch) -> list[int]:
        """The rows of each replica; none if the batch has not been dealt."""
        first = next(leaf for leaf in batch.leaves if leaf is not None)
        return (
            [math.prod(self.tensors.shape(part)[:1]) for part in first.values]
            if isinstance(first, PerReplica)
            else []
        )

    def _deal(self, batch: Batch) -> Batch:
        """As `tf.distribute` deals, unless a replica would get nothing. Too few rows go to every replica."""
        if min(self._shares(batch), default=0):
            return batch
        rows, share = batch.rows, math.ceil(batch.rows / self.replicas)
        cuts = [(min(i * share, rows), min(i * share + share, rows)) for i in range(self.replicas)]
        if cuts[-1][0] == rows:
            cuts = even_cuts(rows, self.replicas) if rows >= self.replicas else [(0, rows)] * self.replicas
        with tf.device("/CPU:0"):
            dealt = batch.map(lambda x: PerReplica([as_tensor(self.tensors.slice(x, *bounds)) for bounds in cuts]))
        dealt.shared = rows < self.replicas
        return dealt

    def parts(self, batch: Batch, cuts: Cuts) -> Iterator[Batch]:
        # Keras averages the loss, and clips gradients, on each replica by itself.
        dealt = self._deal(batch)
        shares = self._shares(dealt)

        def part(bounds: tuple[tuple[int, int], ...], leaf: Any) -> Any:
            return PerReplica(
                [as_tensor(self.tensors.slice(x, *b)) for x, b in zip(leaf.values, bounds, strict=True)]
            )

        for bounds in zip(*(even_cuts(share, min(len(cuts), *shares)) for share in shares), strict=True):
            yield dealt.map(functools.partial(part, bounds))

    def _on_device(self, array: Any) -> Any:
        return PerReplica([tf.constant(array) for _ in range(self.replicas)])

    def rows_in_step(self, batch: Batch) -> Any:
        return PerReplica([tf.constant(float(share)) for share in self._shares(self._deal(batch))])

    def _inputs(self, batch: Batch | None, args: Any) -> list[Any]:
        return super()._inputs(batch and self._deal(batch), args)

    def _distributed(self, body: Body | None, data: Any, args: Any) -> Any:
        def on_replica(*inputs: Any) -> Any:
            # Each replica has a thread, and the next takes over wherever they exchange values.
            context = tf.distribute.get_replica_context()
            with patched(context, merge_call=functools.partial(handing_over, context.merge_call)):
                return (body or self._plain)(*inputs)

        outputs = super()._distributed(on_replica, data, args)
        return outputs if body else outputs[0]

    def run(self, batch: Batch | None, body: Body | None = None, args: Any = None) -> Any:
        if batch is None or (batch.rows >= self.replicas and not batch.shared):
            return super().run(batch, body, args)
        # Every replica computes these rows, and only the first counts them.
        with self.variables.unchanged(
            [slot for x in self.model.metrics_variables for slot in self.variables.slots(x)[1:]]
        ):
            outputs = super().run(batch, body, args)
        if self.mode == "predict":
            return keras.tree.map_structure(lambda output: self.tensors.slice(output, 0, batch.rows), outputs)
        return outputs

    def plus(self, total: Any, value: Any) -> Any:
        if isinstance(total, PerReplica):
            return PerReplica(list(map(super().plus, total.values, value.values, strict=True)))
        return super().plus(total, value)
