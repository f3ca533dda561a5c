"""The state of a torch model: its parameters, buffers and generators."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch

from keras_memguard.backends import State, Variables
from keras_memguard.backends.torch.devices import current_device
from keras_memguard.backends.torch.tensors import TorchTensors
from keras_memguard.keras_internals import reach, trainers


def _generators() -> list[Any]:
    """The global generators, from which Dropout draws unless it was given a seed."""
    device = current_device()
    on_card = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [
        torch.default_generator,
        *([torch.mps._get_default_mps_generator()] if device.type == "mps" else on_card),
    ]


def _is_storage(value: Any) -> bool:
    """Whether this is a tensor that a step could keep state in."""
    return (
        torch.is_tensor(value)
        and value.is_leaf
        and not value.is_meta
        and not value.is_inference()
        and (value.layout == torch.strided and value.is_contiguous())
    )


def _hold(owner: Any) -> Callable[[], None]:
    """An optimizer makes its state in its first step, and a scheduler or scaler counts in its attributes."""
    if isinstance(owner, torch.optim.Optimizer):
        held = [(each, each.copy()) for each in (owner.state, *owner.state.values(), *owner.param_groups)]
    else:
        copies = {name: copy.copy(x) for name, x in vars(owner).items() if isinstance(x, list | dict)}
        clones = {name: x.clone() for name, x in vars(owner).items() if torch.is_tensor(x)}
        held = [(vars(owner), vars(owner) | copies | clones)]

    def restore() -> None:
        for each, before in held:
            each.clear()
            each.update(before)

    return restore


class TorchVariables(Variables):
    def slots(self, variable: Any) -> list[Any]:
        return [] if (value := trainers.storage(variable)) is None else [value]

    def loose_slots(self, attached: list[Any]) -> list[Any]:
        tracked = {id(trainers.storage(variable)) for variable in self.model.variables}
        found = [*self.model.buffers(), *(x for x in attached if isinstance(x, torch.Generator))]
        if reach.own_functions(attached):
            found += filter(_is_storage, attached)
            for module in (
                x for x in attached if isinstance(x, torch.nn.Module) and not isinstance(x, keras.Layer)
            ):
                found += [*module.parameters(), *module.buffers()]
        for optimizer in (x for x in attached if isinstance(x, torch.optim.Optimizer)):
            found += [x for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)]
        return [slot for slot in found if id(slot) not in tracked] + _generators()

    def hold_others(self) -> list[Callable[[], object]]:
        return list(map(_hold, self._optimizing))

    @functools.cached_property
    def _optimizing(self) -> list[Any]:
        kinds = torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler
        return [x for x in reach.attachments(self.model) if isinstance(x, kinds)]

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
        return slot.get_state().numpy() if isinstance(slot, torch.Generator) else TorchTensors().to_host(slot)

    def write(self, slot: Any, value: Any) -> None:
        if isinstance(value, np.ndarray | np.generic):
            value = torch.as_tensor(np.asarray(value, "float32" if value.dtype.name == "bfloat16" else None))
        if isinstance(slot, torch.Generator):
            slot.set_state(value)
        else:
            slot.detach().copy_(value)

    def mark(self, slots: list[Any]) -> object:
        return object() if self._writes_unseen else [slot._version for slot in slots]

    @functools.cached_property
    def _writes_unseen(self) -> bool:
        """A write through `tensor.data` leaves the tensor's version as it was."""
        return reach.mentions(reach.attachments(self.model), "data")

    def clean_up(self, state: State, all_held: bool) -> None:
        self.drop_gradients()
        trainers.clear_losses(self.model)

    def drop_gradients(self) -> None:
        for variable in self.model.trainable_variables:
            variable.value.grad = None
