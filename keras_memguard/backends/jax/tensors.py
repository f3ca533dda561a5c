"""JAX's arrays, which may be spread over devices and processes."""

import functools
import gc
from typing import Any

import jax
import numpy as np

from keras_memguard.backends import Tensors
from keras_memguard.backends.jax.devices import is_host
from keras_memguard.core import MIB
from keras_memguard.keras_internals.trainers import keep_64_bits

copied = jax.jit(lambda arrays: jax.tree.map(jax.numpy.copy, arrays))
_sliced = jax.jit(jax.lax.dynamic_slice_in_dim, static_argnums=2)
_number = functools.lru_cache(1024)(jax.device_put)


def local(array: Any) -> Any:
    """The part of a global array that this process holds."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return array
    if array.is_fully_replicated:
        return array.addressable_data(0)
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return np.concatenate([shards[at] for at in sorted(shards)])


def put(sharding: Any, value: Any) -> Any:
    """A host array on the devices. With several processes, each gives its own part."""
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(keep_64_bits(value), sharding)
    return jax.make_array_from_process_local_data(sharding, keep_64_bits(np.asarray(value)))


def own_copy(value: Any) -> Any:
    """A host array on the device, in memory of JAX's own, which can be donated."""
    array = jax.block_until_ready(put(None, value))
    is_shared = is_host(array.device) and array.unsafe_buffer_pointer() == np.asarray(value).ctypes.data
    array = jax.block_until_ready(jax.numpy.array(array)) if is_shared else array
    if array.nbytes > MIB:
        gc.collect(0)  # JAX lets go of the host's array only at a collection.
    return array


class JaxTensors(Tensors):
    def slice(self, leaf: Any, start: int, stop: int) -> Any:
        if isinstance(leaf, jax.Array) and not is_host(next(iter(leaf.devices()))):
            return _sliced(leaf, _number(start), stop - start)
        return (np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf)[start:stop]

    def to_host(self, tensor: Any) -> Any:
        return np.asarray(local(tensor))
