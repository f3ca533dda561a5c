"""What a prediction tells about a model on torch."""

from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_memguard.backends import Batch, Probes
from keras_memguard.backends.probes import run_stateless
from keras_memguard.backends.torch.tensors import on_device

_FUSED = 16  # An operation with several outputs, such as a whole LSTM, allocates this many times their size.


class TorchProbes(Probes[Any]):
    def _aside(self, function: Callable[[Any], Any], batch: Batch) -> Any:
        with torch.no_grad():
            return run_stateless(function, on_device(batch))

    def gradient(self, function: Callable[[Any], Any], inputs: Any) -> tuple[Any, Any]:
        leaves = [leaf.detach().requires_grad_() for leaf in keras.tree.flatten(inputs)]
        with torch.enable_grad():
            value = function(keras.tree.pack_sequence_as(inputs, leaves)) + 0 * leaves[0].sum()
            return value.detach(), torch.autograd.grad(value, leaves, materialize_grads=True)

    def counting(self, sizes: list[int]) -> Any:
        return Watching(
            lambda x, is_fused: sizes.append(x.numel() * x.element_size() * (_FUSED if is_fused else 1))
        )


class Watching(torch.overrides.TorchFunctionMode):
    """Within this, `note` gets each new tensor, and whether it is one of several from one operation."""

    def __init__(self, note: Callable[[Any, bool], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple) else (result,):
            # Neither a view nor an argument handed back takes memory.
            if isinstance(output, torch.Tensor) and output._base is None and not any(output is x for x in args):
                self._note(output, isinstance(result, tuple))
        return result
