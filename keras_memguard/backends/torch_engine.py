"""Steps on torch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch
from keras.src.backend.common import global_state

from keras_memguard.backends import anatomy
from keras_memguard.backends.engine import Batch, Body, Engine, Mode, State, run_forward
from keras_memguard.backends.hooks import patched

# Keras keeps these types, but takes longer to find that out than to copy a small batch.
_AS_THEY_ARE = set(map(np.dtype, ("float32", "float16", "int32", "uint8", "bool")))


def current_device() -> Any:
    return _device(global_state.get_global_attribute("torch_device"))


@functools.cache
def _device(scope: Any) -> Any:
    return keras.ops.convert_to_tensor(0).device


def _generators() -> list[Any]:
    """The global generators, from which Dropout draws unless it was given a seed."""
    device = current_device()
    on_card = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_card]


def _tensor(leaf: Any) -> Any:
    return keras.ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _own_tensor(leaf: Any) -> Any:
    """A step may write to its inputs, as `x /= 255` does, and they may be needed for another."""
    if isinstance(leaf, np.ndarray) and leaf.dtype in _AS_THEY_ARE:
        return torch.from_numpy(leaf.copy()).to(current_device())
    return _tensor(leaf).clone() if isinstance(leaf, np.ndarray | torch.Tensor) else leaf


class _Counting(torch.overrides.TorchFunctionMode):
    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self._sizes = sizes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple) else (result,):
            # Neither a view nor an argument handed back takes memory.
            if isinstance(output, torch.Tensor) and output._base is None and not any(output is x for x in args):
                fused = 16 if isinstance(result, tuple) else 1  # Such as a whole LSTM.
                self._sizes.append(output.numel() * output.element_size() * fused)
        return result


class TorchEngine(Engine):
    def __init__(self, model: Any, mode: Mode, function: Any) -> None:
        super().__init__(model, mode, function)
        self._alone = False

    def receive(self, args: tuple[Any, ...], count: int) -> list[Batch]:
        return list(map(self.batch, args[0]))

    def shape(self, leaf: Any) -> tuple[int, ...]:
        return tuple(getattr(leaf, "shape", ()))

    def slice(self, leaf: Any, start: int, stop: int) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided:
            return leaf.to_sparse_coo().narrow_copy(0, start, stop - start)
        return leaf[start:stop]

    def _tensors(self, batch: Batch) -> Any:
        return keras.tree.pack_sequence_as(batch.data, list(map(_own_tensor, batch.leaves)))

    def step(self, data: Any) -> Any:
        return getattr(self.model, f"{self.mode}_step")(data)

    def apply(self, gradients: list[Any]) -> None:
        with torch.no_grad():
            super().apply(gradients)

    def prepare(self, batch: Batch) -> None:
        if not all(layer.built for layer in anatomy.layers(self.model)):
            self.footprint(batch)

    def run(self, batch: Batch | None, body: Body | None = None, args: Any = None) -> Any:
        if batch and batch.shared and torch.distributed.get_rank():
            # Metrics are summed over the processes, so rows that all of them have count on the first alone.
            with self.unchanged([variable.value for variable in self.model.metrics_variables]):
                return self.run(self.batch(batch.data), body, args)
        data = batch and self._tensors(batch)
        if body is None and not self._alone:
            return self.function([data])
        with torch.set_grad_enabled(self.mode == "train"):
            result = body(data, keras.tree.map_structure(_tensor, args)) if body else self.step(data)
        if body and result[1]:
            self._drop_gradients()  # The body has them now.
        return result

    def _drop_gradients(self) -> None:
        for variable in self.model.trainable_variables:
            variable.value.grad = None

    def forward(self, batch: Batch) -> tuple[Any, bool]:
        generators = _generators()
        states = [generator.get_state() for generator in generators]
        try:
            with torch.no_grad():
                return run_forward(self.model, self._tensors(batch))
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def footprint(self, batch: Batch) -> int:
        return self.footprint_by_forward(batch, _Counting)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        if getattr(self.model, "ddp_model", None) is None:
            yield
            return
        with patched(self, _alone=True), patched(self.model, ddp_model=None, get_metrics_result=dict):
            yield

    def foreign_optimizer(self) -> str | None:
        found = (x for x in anatomy.attachments(self.model) if isinstance(x, torch.optim.Optimizer))
        return next((f"torch.optim.{type(optimizer).__name__}" for optimizer in found), None)

    def slots(self, variable: Any) -> list[Any]:
        value = variable._value if isinstance(variable, keras.Variable) else variable
        return [] if value is None else [value]

    def loose_slots(self, attached: list[Any]) -> list[Any]:
        tracked = {id(variable._value) for variable in self.model.variables}
        found = [*self.model.buffers(), *(x for x in attached if isinstance(x, torch.nn.Parameter))]
        for optimizer in (x for x in attached if isinstance(x, torch.optim.Optimizer)):
            found += [x for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)]
        return [slot for slot in found if id(slot) not in tracked] + _generators()

    def size(self, slot: Any) -> int:
        return 0 if isinstance(slot, torch.Generator) else slot.numel() * slot.element_size()

    def holder(self, slots: list[Any]) -> Callable[[], list[Any]]:
        generators = [(i, slot) for i, slot in enumerate(slots) if isinstance(slot, torch.Generator)]
        tensors = [slot.detach() for slot in slots if not isinstance(slot, torch.Generator)]
        copies: list[Any] = []

        def hold() -> list[Any]:
            copies[:] = copies or list(map(torch.empty_like, tensors))
            if tensors:
                torch._foreach_copy_(copies, tensors)
            values = copies[:]
            for i, generator in generators:
                values.insert(i, generator.get_state())
            return values

        return hold

    def read(self, slot: Any) -> Any:
        return slot.get_state().numpy() if isinstance(slot, torch.Generator) else self.to_host(slot)

    def write(self, slot: Any, value: Any) -> None:
        if isinstance(value, np.ndarray | np.generic):
            value = torch.as_tensor(np.asarray(value, "float32" if value.dtype.name == "bfloat16" else None))
        if isinstance(slot, torch.Generator):
            slot.set_state(value)
        else:
            slot.detach().copy_(value)

    def to_host(self, tensor: Any) -> Any:
        if isinstance(tensor, torch.Tensor) and tensor.dtype != torch.bfloat16:
            return tensor.numpy(force=True)
        return super().to_host(tensor)

    def mark(self, slots: list[Any]) -> object:
        return [slot._version for slot in slots]

    def clean_up(self, state: State, all_held: bool) -> None:
        self._drop_gradients()
        self.model._clear_losses()
