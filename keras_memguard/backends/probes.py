"""Ways to learn about a model without taking a step."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_memguard.backends.tensors import Batch
from keras_memguard.backends.variables import SMALL
from keras_memguard.core import tolerating_faults
from keras_memguard.keras_internals import anatomy, reach, trainers
from keras_memguard.keras_internals.python_state import PythonState

if TYPE_CHECKING:
    from keras_memguard.backends.engine import Body, Engine

_ELEMENT_BYTES = 4
_UNKNOWN_GROWTH = 1000  # Taken for activations against inputs where there is no forward pass to count, as in a GAN.
# A training step holds at most this many times what a prediction allocates, and this many copies of the weights.
_ACTIVATION_COPIES, _WEIGHT_COPIES = 4, 6
# Accelerators multiply float32 in fewer bits, and choose their kernels by the batch size.
_ROUNDING = {"half": 3e-2, "accelerator": 5e-3, "cpu": 1e-4}


class Probes[E: Engine](ABC):
    def __init__(self, engine: E) -> None:
        self.engine: E = weakref.proxy(engine)  # A cycle would keep the engine's tensors until a collection.

    def aside(self, function: Callable[[Any], Any], batch: Batch) -> Any:
        """`function(data)` in this process alone. Leaves no trace."""
        model, variables = self.engine.model, self.engine.variables
        loose = [slot for slot in variables.loose_slots(reach.attachments(model)) if variables.size(slot) <= SMALL]
        lean = self.engine.recomputer.keeping_nothing()
        with self.engine.alone(), variables.unchanged(loose), PythonState(model).unchanged(), lean:
            return self._aside(function, batch)

    @abstractmethod
    def _aside(self, function: Callable[[Any], Any], batch: Batch) -> Any: ...

    @abstractmethod
    def gradient(self, function: Callable[[Any], Any], inputs: Any) -> tuple[Any, Any]:
        """The value of `function(inputs)`, a scalar, and its gradient, for `aside` to call."""

    def predictions(self, batch: Batch) -> list[Any]:
        return self.engine.tensors.arrays(self.aside(self.engine.predict, batch))

    def is_close(self, a: Any, b: Any) -> bool:
        """Whether two arrays of predictions differ by no more than rounding at two batch sizes makes them."""
        engine = self.engine
        # Ragged outputs are padded to their longest row.
        common = tuple(slice(min(sizes)) for sizes in zip(a.shape, b.shape, strict=False))
        if a.ndim != b.ndim or len(a) != len(b):
            return False
        a, b = a[common], b[common]
        if a.dtype.kind in "OSUbiu":
            return bool(np.array_equal(a, b))
        a, b, halved = a.astype("float64"), b.astype("float64"), anatomy.is_half_precision(engine.model)
        tolerance = _ROUNDING["half" if halved else "accelerator" if engine.devices.has_accelerator() else "cpu"]
        finite = np.abs(a[np.isfinite(a)])
        # JAX answers an index into other rows with NaN, so NaN everywhere proves nothing.
        return (bool(finite.size) or not a.size) and np.allclose(a, b, 0, tolerance * finite.max(initial=0), True)

    def trace(self, inputs: Any) -> None:
        """Run every layer's `call` on shapes alone. The model's `compute_output_spec` would only ask the layers."""
        model, variables = self.engine.model, self.engine.variables
        with PythonState(model).unchanged():
            trainers.compute_output_spec(lambda x: run_stateless(model, x, variables.values()), inputs)

    def analysis(self, batch: Batch, body: Body | None = None) -> int:
        """What the compiler plans to add to the memory in use, if the engine `has_analysis`."""
        raise NotImplementedError

    def footprint(self, batch: Batch) -> int:
        """A generous bound on what a step adds to the memory in use. By default, from predicting two samples."""
        engine, key = self.engine, ("forward", batch.sample)
        if key not in engine.compiled:
            few, inputs = batch.cut(0, min(batch.rows, 2)), sum(batch.sample) * _ELEMENT_BYTES
            sizes, total = [inputs], inputs * _UNKNOWN_GROWTH
            with tolerating_faults(), self.counting(sizes):
                self.aside(engine.predict, few)
                total = sum(sizes)
            engine.compiled[key] = total // few.rows, anatomy.nbytes(engine.model.trainable_variables)
        per_sample, weights = engine.compiled[key]
        if engine.mode != "train":
            return per_sample * batch.rows
        return per_sample * batch.rows * _ACTIVATION_COPIES + weights * _WEIGHT_COPIES

    @abstractmethod
    def counting(self, sizes: list[int]) -> AbstractContextManager[Any]:
        """Within this, `sizes` gains the bytes of each tensor that is made."""


def run_stateless(function: Callable[[Any], Any], data: Any, values: Any = None) -> Any:
    """`function(data)`, whose assignments do not last. `values` pairs variables with what they hold."""
    with keras.StatelessScope(values):
        return function(data)
