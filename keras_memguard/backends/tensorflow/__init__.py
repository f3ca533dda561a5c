"""TensorFlow as a whole."""

import os
from typing import Any

import tensorflow as tf

from keras_memguard.backends import Backend, Engine
from keras_memguard.backends.tensorflow.devices import TensorFlowDevices
from keras_memguard.backends.tensorflow.engine import TensorFlowEngine
from keras_memguard.backends.tensorflow.replicas import MirroredEngine
from keras_memguard.core import MIB, Mode
from keras_memguard.keras_internals.feed import Feed


class TensorFlow(Backend):
    devices = TensorFlowDevices

    def engine(self, model: Any, mode: Mode, function: Any) -> Engine:
        mirrored = model.distribute_strategy.num_replicas_in_sync > 1
        return (MirroredEngine if mirrored else TensorFlowEngine)(model, mode, function)

    def cap(self, size: int) -> bool:
        cards = tf.config.get_visible_devices("GPU")
        for card in cards:
            tf.config.set_logical_device_configuration(card, [tf.config.LogicalDeviceConfiguration(size / MIB)])
        if not cards:  # The allocator that it uses on a GPU.
            os.environ.update(TF_CPU_ALLOCATOR_USE_BFC="true", TF_CPU_BFC_MEM_LIMIT_IN_MB=str(size // MIB))
        return True

    def as_dataset(self, feed: Feed) -> Any:
        # Keras passes a dataset that is already distributed through, and only iterates over it.
        return type("Stream", (tf.distribute.DistributedDataset,), {"__iter__": lambda _: feed.tickets()})()


BACKEND = TensorFlow()
