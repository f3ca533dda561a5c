"""Everything that depends on a framework, or on an undocumented part of Keras."""

import functools
import importlib

import keras

from keras_memguard.backends.protocol import Backend


@functools.cache
def active() -> Backend:
    """The back end that Keras runs on. No other framework is imported."""
    name = keras.backend.backend()
    if name not in ("tensorflow", "jax", "torch"):
        raise ValueError(f"keras_memguard needs the tensorflow, jax or torch back end. Received: {name}")
    return importlib.import_module(f"{__name__}.{name}").BACKEND
