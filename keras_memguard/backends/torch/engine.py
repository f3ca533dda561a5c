"""Steps on torch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import torch

from keras_memguard.backends import Batch, Body, Engine
from keras_memguard.backends.torch.devices import TorchDevices
from keras_memguard.backends.torch.pieces import TorchPieces
from keras_memguard.backends.torch.probes import TorchProbes
from keras_memguard.backends.torch.recomputer import TorchRecomputer
from keras_memguard.backends.torch.tensors import TorchTensors, as_tensor, on_device
from keras_memguard.backends.torch.variables import TorchVariables
from keras_memguard.core import Mode
from keras_memguard.keras_internals import reach, trainers
from keras_memguard.keras_internals.hooks import patched


class TorchEngine(Engine):
    tensors = TorchTensors()
    variables: TorchVariables
    _alone = False

    def __init__(self, model: Any, mode: Mode, function: Any) -> None:
        super().__init__(model, mode, function)
        self.variables, self.devices, self.probes = TorchVariables(model, mode), TorchDevices(), TorchProbes(self)
        self.recomputer, self.pieces = TorchRecomputer(self), TorchPieces(self)

    def receive(self, args: tuple[Any, ...]) -> Iterator[Batch]:
        return map(self.batch, args[0])

    def apply(self, gradients: list[Any]) -> None:
        with torch.no_grad():
            super().apply(gradients)

    def run(self, batch: Batch | None, body: Body | None = None, args: Any = None) -> Any:
        if batch and batch.shared and torch.distributed.get_rank():
            # Metrics are summed over the processes, so rows that all of them have count on the first alone.
            with self.variables.unchanged([variable.value for variable in self.model.metrics_variables]):
                return self.run(self.batch(batch.data), body, args)
        data = batch and on_device(batch)
        is_lean = self.mode != "train" and not self.model.jit_compile
        with self.recomputer.keeping_nothing() if is_lean else contextlib.nullcontext():
            if body is None and not (self._alone or self.recomputer.way):
                return self.function([data])
            with torch.set_grad_enabled(self.mode == "train"):
                return body(data, keras.tree.map_structure(as_tensor, args)) if body else self.step(data)

    def add_gradients(self, batch: Batch, body: Body, args: Any, totals: list[Any]) -> tuple[Any, list[Any]]:
        def taking(*inputs: Any) -> tuple[Any, list[Any]]:
            result = body(*inputs)
            self.variables.drop_gradients()  # The body has them now.
            return result

        return super().add_gradients(batch, taking, args, totals)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with (
            trainers.torch_alone(self.model) as is_distributed,
            patched(self, _alone=self._alone or is_distributed),
        ):
            yield

    def foreign_optimizer(self) -> str | None:
        found = (x for x in reach.attachments(self.model) if isinstance(x, torch.optim.Optimizer))
        return next((f"torch.optim.{type(optimizer).__name__}" for optimizer in found), None)
