"""TensorFlow's tensors: dense, ragged, sparse, or dealt out among replicas."""

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.values import PerReplica
from tensorflow.python.eager import context
from tensorflow.python.framework.ops import EagerTensor

from keras_memguard.backends import Tensors
from keras_memguard.keras_internals import trainers


def as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        # `tf.constant` would make one more copy first, in case the array is written to. Ours never are.
        return EagerTensor(leaf, context.context().device_name)
    return (
        leaf
        if tf.is_tensor(leaf) or isinstance(leaf, PerReplica | tf.IndexedSlices)
        else tf.convert_to_tensor(leaf)
    )


def is_absent(leaf: Any) -> bool:
    """Whether this is how `tf.data` carries None."""
    return isinstance(leaf.values[0] if isinstance(leaf, PerReplica) else leaf, tf.experimental.Optional)


class TensorFlowTensors(Tensors):
    def shape(self, leaf: Any) -> tuple[int, ...]:
        if isinstance(leaf, np.ndarray):
            return leaf.shape
        if is_absent(leaf):
            return ()
        if isinstance(leaf, PerReplica):
            shapes = list(map(self.shape, leaf.values))
            return (sum(shape[0] for shape in shapes), *shapes[0][1:]) if shapes[0] else ()
        if isinstance(leaf, tf.RaggedTensor):
            return tuple(leaf.bounding_shape().numpy().tolist())
        return tuple(as_tensor(leaf).shape)

    def slice(self, leaf: Any, start: int, stop: int) -> Any:
        with tf.device("/CPU:0"):
            if isinstance(leaf, PerReplica):
                sparse = isinstance(leaf.values[0], tf.SparseTensor)
                leaf = tf.sparse.concat(0, leaf.values) if sparse else tf.concat(leaf.values, 0)
            if isinstance(leaf, tf.SparseTensor):
                return tf.sparse.slice(leaf, [start] + [0] * (leaf.shape.rank - 1), [stop - start, *leaf.shape[1:]])
            return leaf[start:stop]

    def to_host(self, tensor: Any) -> Any:
        if isinstance(tensor, tf.RaggedTensor | tf.SparseTensor):
            return tensor
        return tensor.numpy() if tf.is_tensor(tensor) and tensor.dtype == tf.string else np.asarray(tensor)

    def _by_step(self, stacked: Any) -> Any:
        # Reading logs would wait for the device. Predictions have to be read anyway.
        stays = stacked.shape.rank == 1 and "CPU" not in stacked.device
        return tf.unstack(stacked) if stays else self.to_host(stacked)

    def from_host(self, array: Any) -> Any:
        with tf.device("/CPU:0"):
            return as_tensor(array)

    def join(self, parts: list[Any]) -> Any:
        with tf.device("/CPU:0"):
            return self.to_host(trainers.tensorflow_joined(list(map(as_tensor, parts))))
