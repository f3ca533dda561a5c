"""torch's tensors."""

from typing import Any

import keras
import numpy as np
import torch

from keras_memguard.backends import Batch, Tensors
from keras_memguard.backends.torch.devices import current_device

# Keras keeps these types, but takes longer to find that out than to copy a small batch.
_AS_THEY_ARE = set(map(np.dtype, ("float32", "float16", "int32", "uint8", "bool")))


def as_tensor(leaf: Any) -> Any:
    return keras.ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _own_tensor(leaf: Any) -> Any:
    """A step may write to its inputs, as `x /= 255` does, and they may be needed for another."""
    if isinstance(leaf, np.ndarray) and leaf.dtype in _AS_THEY_ARE:
        return torch.from_numpy(leaf.copy()).to(current_device())
    return as_tensor(leaf).clone() if isinstance(leaf, np.ndarray | torch.Tensor) else leaf


def on_device(batch: Batch) -> Any:
    return keras.tree.pack_sequence_as(batch.data, list(map(_own_tensor, batch.leaves)))


class TorchTensors(Tensors):
    def shape(self, leaf: Any) -> tuple[int, ...]:
        return tuple(getattr(leaf, "shape", ()))

    def slice(self, leaf: Any, start: int, stop: int) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided:
            return leaf.to_sparse_coo().narrow_copy(0, start, stop - start)
        return leaf[start:stop]

    def to_host(self, tensor: Any) -> Any:
        if isinstance(tensor, torch.Tensor) and tensor.dtype != torch.bfloat16:
            return tensor.numpy(force=True)
        return tensor if isinstance(tensor, np.ndarray) else super().to_host(tensor)
