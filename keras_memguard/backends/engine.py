"""Running one model's steps."""

import contextlib
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_memguard.backends.devices import Devices
from keras_memguard.backends.pieces import Pieces
from keras_memguard.backends.probes import Probes
from keras_memguard.backends.recomputer import Recomputer
from keras_memguard.backends.tensors import Batch, Tensors, UnreadBatch
from keras_memguard.backends.variables import Variables
from keras_memguard.core import Cuts, Mode
from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.feed import Shared, Unread

# A step of our own, as `body(data, args)`. It reads and writes Keras variables like eager code,
# calls `Engine.step` for the model's step, and is compiled as the model's step would be.
# It returns what the model's step returned, and a list of values that stay with their replica.
type Body = Callable[[Any, Any], tuple[Any, list[Any]]]
# Compiled steps outlive a call, as Keras's do. They go when the function that Keras made goes.
COMPILED: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Lasting:
    """A body that later calls need not compile again. Its `key` tells all that it does, and holds no model."""

    key: Hashable
    body: Body = field(compare=False)

    def __call__(self, data: Any, args: Any) -> tuple[Any, list[Any]]:
        return self.body(data, args)


class Engine(ABC):
    """Stands in for `function`, which Keras has made for one mode's steps."""

    tensors: Tensors
    devices: Devices
    variables: Variables
    probes: Probes[Any]
    recomputer: Recomputer[Any]
    pieces: Pieces[Any]
    has_analysis = False  # Whether the compiler tells a step's memory, so that it need not be run to be measured.
    compiles_each_size = False  # If so, measuring at small sizes is slow.
    is_eager = True  # Whether each step runs the model's Python code anew.
    is_async = False  # Whether a failure shows only to whoever waits for the step.
    many_pays_from: float = math.inf  # The steps in a run from which `run_many` earns back its compilation.
    replicas = 1  # In this process.

    def __init__(self, model: Any, mode: Mode, function: Any) -> None:
        self.model, self.mode, self.function = model, mode, function
        self.compiled = COMPILED.setdefault(function, {})
        self._bodies: dict[Body, dict[Any, Any]] = {}
        self._constants: dict[tuple[float, str], Any] = {}

    def _cache_for(self, body: Body | None, lasting: dict[Any, Any]) -> dict[Any, Any]:
        """Where the compiled forms of a body are kept."""
        if isinstance(body, Lasting):
            return lasting.setdefault(("body", body.key), {})
        return lasting.setdefault("step", {}) if body is None else self._bodies.setdefault(body, {})

    def adopt(self, args: tuple[Any, ...]) -> None:
        """Take the model's state from the arguments of Keras's function, if it is among them."""
        return None

    @abstractmethod
    def receive(self, args: tuple[Any, ...]) -> Iterator[Batch]:
        """The batches to come, from the arguments of Keras's function."""

    def reply(self, outputs: Any) -> Any:
        """What Keras's function would return."""
        return outputs

    def is_stale(self, args: tuple[Any, ...]) -> bool:
        """Whether these arguments show that the model's variables have been regrouped."""
        return False

    def standalone(self) -> AbstractContextManager[None]:
        """Within this, steps can run outside any Keras call."""
        return contextlib.nullcontext()

    def alone(self) -> AbstractContextManager[None]:
        """Within this, steps involve no other process."""
        return contextlib.nullcontext()

    def batch(self, data: Any) -> Batch:
        content, shared = (data.data, True) if isinstance(data, Shared) else (data, False)
        return (UnreadBatch if isinstance(content, Unread) else Batch)(content, self.tensors, shared)

    def parts(self, batch: Batch, cuts: Cuts) -> Iterator[Batch]:
        """The pieces of a batch whose results are added up: each sample keeps its replica."""
        return (batch.cut(*bounds) for bounds in cuts)

    def constant(self, value: float, dtype: str) -> Any:
        """A number as an argument for a body. It is copied to the device only once."""
        if (value, dtype) not in self._constants:
            self._constants[value, dtype] = self._on_device(np.array(value, dtype))
        return self._constants[value, dtype]

    def _on_device(self, array: Any) -> Any:
        return keras.ops.convert_to_tensor(array, array.dtype.name)

    def rows_in_step(self, batch: Batch) -> Any:
        """The rows that a body would see of this batch, as an argument for one."""
        return self.constant(batch.rows, "float32")

    def output_loss_weight(self, rows: Any) -> Any:
        """The weight that Keras gives a batch in the logged loss of each output."""
        return rows

    def step(self, data: Any) -> Any:
        """The model's own step, for a body to call."""
        return self._own_step(data)

    def _own_step(self, *args: Any) -> Any:
        with self.recomputer.stepping():
            return getattr(self.model, f"{self.mode}_step")(*args)

    def predict(self, data: Any) -> Any:
        """The model's predictions, for `Probes.aside` to call."""
        return self.model.predict_step(inputs_of(data))

    def apply(self, gradients: list[Any]) -> None:
        """Update the weights, for a body to call."""
        self.model.optimizer.apply(gradients, self.model.trainable_weights)

    def prepare(self, batch: Batch) -> None:
        """Trace or build, so that every variable that can be made ahead of the first step exists."""
        if not all(layer.built for layer in anatomy.layers(self.model)):
            self.probes.footprint(batch)

    def forget(self, shapes: tuple[tuple[int, ...], ...]) -> None:
        """Free the step that was compiled for batches of these shapes."""
        return None

    @abstractmethod
    def run(self, batch: Batch | None, body: Body | None = None, args: Any = None) -> Any:
        """Run `body`, by default the model's step. A failed allocation raises here, unless within `start`."""

    def run_many(self, batches: list[Batch], steps_in_run: int) -> Iterable[Any]:
        """Run the model's step on batches of one shape, within `start`."""
        raise NotImplementedError

    def start[T](self, work: Callable[[], T]) -> Callable[[], T]:
        """Call `work`, and wait for none of its steps. The function that is returned does, and gives its result."""
        result = work()
        return lambda: result

    def own(self, batch: Batch) -> Batch:
        """The batch, safe from a loader that fills the same array again."""
        return batch

    def add_gradients(self, batch: Batch, body: Body, args: Any, totals: list[Any]) -> tuple[Any, list[Any]]:
        """`run` a body that keeps `[gradients, anything]`, and add the former to the totals, which are used up."""
        logs, (values, other) = self.run(batch, body, args)
        sums = []
        while values:
            value, total = values.pop(), totals.pop() if totals else None
            sums.append(value if total is None else self.plus(total, value))
        return logs, [sums[::-1], other]

    def plus(self, total: Any, value: Any) -> Any:
        return total + value

    def foreign_optimizer(self) -> str | None:
        """The name of an optimizer in reach that is not Keras's."""
        return None


def inputs_of(data: Any) -> Any:
    return keras.utils.pack_x_y_sample_weight(keras.utils.unpack_x_y_sample_weight(data)[0])
