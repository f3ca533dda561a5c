"""Recomputing on torch: what a segment saves for the backward pass is dropped, and made again on demand."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from keras_memguard.backends import Recomputer
from keras_memguard.backends.torch.devices import current_device
from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.segment import Contents, Segment, value_of

_SAMPLED = 256  # Elements of each output, to tell whether a second run gives the same.
_ROUNDING = 0.02  # Of the largest of those. Some kernels add up in any order.


class TorchRecomputer(Recomputer[Any]):
    tensor_type, is_possible = torch.Tensor, True

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._open: list[_Saved] = []
        self._loose: dict[Contents, list[Any]] = {}
        self._compared: set[Contents] = set()  # Comparing waits for the device, so it is done once.

    @contextlib.contextmanager
    def clearing(self) -> Iterator[None]:
        try:
            yield
        finally:
            # A tensor that a layer has put aside holds on to its segment, and that to the one of the step before.
            while self._open:
                vars(self._open.pop()).clear()

    def loose(self, contents: Contents) -> list[Any]:
        """The buffers and generators in its reach."""
        if contents not in self._loose:
            slots = self.engine.variables.loose_slots(contents.attached)
            self._loose[contents] = [slot for slot in slots if not isinstance(slot, torch.nn.Parameter)]
        return self._loose[contents]

    def _rerun(self, segment: Segment) -> _Rerun:
        return _Rerun(segment, Surroundings(self.loose(segment.contents)))

    def _rehearse(self, segment: Segment) -> None:
        rerun, self._sizes = self._rerun(segment), []
        with torch.no_grad():
            inputs = [x.clone() for x in segment.inputs]  # A layer may write to them.
            with self.engine.probes.counting(self._sizes):
                rerun(inputs)

    def _checkpoint(self, segment: Segment) -> Any:
        if not torch.is_grad_enabled():
            return segment.run(lambda outputs: outputs)
        contents = segment.contents
        saved = _Saved(self._rerun(segment), compares=contents.has_own_code and contents not in self._compared)
        self._compared.add(contents)
        self._open.append(saved)
        with torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack):
            result = segment.run(saved.note)
        if not saved.drop():
            self.refused.add(contents.name)
        return result


class Surroundings:
    """Torch's own state as it is now: some buffers and generators, and autocasting."""

    def __init__(self, loose: list[Any]) -> None:
        self._loose, self._held, device = loose, list(map(copy_of, loose)), current_device().type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        now = [_swap(slot, copy_of(value)) for slot, value in zip(self._loose, self._held, strict=True)]
        try:
            with torch.autocast(*self._autocast):
                yield
        finally:
            for slot, value in reversed(list(zip(self._loose, now, strict=True))):
                _swap(slot, value)


class _Rerun:
    """Runs a segment from the state in which it is now."""

    def __init__(self, segment: Segment, surroundings: Surroundings) -> None:
        self.segment, self._surroundings = segment, surroundings
        state = segment.contents.state + anatomy.global_seed()
        self._values = [(variable, copy_of(value_of(variable))) for variable in state]
        copied = set(map(id, state))
        self._read = segment.inputs + [value_of(v) for v in segment.contents.variables if id(v) not in copied]
        self._versions = [x._version for x in self._read]

    def is_possible(self) -> bool:
        """Whether its inputs and weights are as they were."""
        return self._versions == [x._version for x in self._read]

    def __call__(self, inputs: list[Any]) -> list[Any]:
        with self._surroundings.again():
            return self.segment.again(inputs, [(variable, copy_of(x)) for variable, x in self._values])


def copy_of(slot: Any) -> Any:
    return slot.get_state() if isinstance(slot, torch.Generator) else slot.detach().clone()


def _swap(slot: Any, value: Any) -> Any:
    """Returns what it held. A write would count against what other layers have saved for their backward pass."""
    if isinstance(slot, torch.Generator):
        before = slot.get_state()
        slot.set_state(value)
    else:
        before, slot.data = slot.data, value
    return before


class _Saved:
    """The tensors that one run of a segment saves. Unlike `torch.utils.checkpoint`, it can decide to keep them."""

    def __init__(self, rerun: _Rerun, compares: bool) -> None:
        self._rerun, self._compares, self._name = rerun, compares, rerun.segment.contents.name
        self._tensors: list[tuple[Any, int] | None] = []  # Each with its version.
        self._shapes: list[Any] = []
        self._samples: list[Any] = []
        self._is_dropped = False

    def pack(self, tensor: Any) -> int:
        self._tensors.append((tensor.detach(), tensor._version))
        return len(self._tensors) - 1

    def note(self, outputs: list[Any]) -> list[Any]:
        self._samples = self._sampled(outputs)
        return outputs

    def _sampled(self, outputs: list[Any]) -> list[Any]:
        dense = (x.detach().flatten() for x in outputs if self._compares and x.layout == torch.strided)
        return [x[:: len(x) // _SAMPLED + 1].clone().nan_to_num(0, 0, 0) for x in dense if len(x)]

    def drop(self) -> bool:
        self._is_dropped = self._rerun.is_possible()
        if self._is_dropped:
            self._shapes = [entry and entry[0].shape for entry in self._tensors]
            self._tensors = [None] * len(self._shapes)
        return self._is_dropped

    def unpack(self, index: int) -> Any:
        tensor, version = self._tensors[index] or self._refill()[index]
        if self._is_dropped:
            self._tensors[index] = None
        if tensor._version != version:
            raise RuntimeError(f"A tensor that {self._name!r} needs for its gradient has been changed in place.")
        return tensor

    def _refill(self) -> list[Any]:
        if not self._rerun.is_possible():
            raise RuntimeError(
                f"{self._name!r} cannot be recomputed: its input or a weight has been changed in place."
            )
        self._tensors = []
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack):
            outputs = self._rerun([x.detach().requires_grad_(x.requires_grad) for x in self._rerun.segment.inputs])
        is_alike = self._shapes == [entry and entry[0].shape for entry in self._tensors]
        if not (is_alike and all(map(_is_close, self._samples, self._sampled(outputs), strict=True))):
            raise RuntimeError(
                f"{self._name!r} cannot be recomputed: it gives another result when it is run again."
            )
        return self._tensors


def _is_close(a: Any, b: Any) -> bool:
    return a.shape == b.shape and bool((a - b).abs().max() <= a.abs().max() * _ROUNDING)
