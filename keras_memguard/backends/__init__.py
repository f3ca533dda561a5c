"""What the package asks of a framework, and each framework's answer in a folder of its own."""

import functools
import importlib

import keras

from keras_memguard.backends.backend import Backend, Processes
from keras_memguard.backends.devices import Device, Devices
from keras_memguard.backends.engine import COMPILED, Body, Engine, Lasting
from keras_memguard.backends.probes import Probes
from keras_memguard.backends.recomputer import Recomputer
from keras_memguard.backends.tensors import Batch, Tensors
from keras_memguard.backends.variables import State, Variables


@functools.cache
def active() -> Backend:
    """The back end that Keras runs on. No other framework is imported."""
    name = keras.backend.backend()
    if name not in ("tensorflow", "jax", "torch"):
        raise ValueError(f"keras_memguard needs the tensorflow, jax or torch back end. Received: {name}")
    return importlib.import_module(f"{__name__}.{name}").BACKEND
