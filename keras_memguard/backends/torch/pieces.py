"""Pieces on torch: a function of autograd's, whose passes are loops."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from keras_memguard.backends.pieces import Pass, Pieces
from keras_memguard.backends.row_exam import survivors
from keras_memguard.backends.torch.probes import Watching
from keras_memguard.backends.torch.recomputer import Surroundings, copy_of
from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.piece import Outputs, Piecewise
from keras_memguard.keras_internals.segment import Contents


class TorchPieces(Pieces[Any]):
    def _outside(self) -> AbstractContextManager[Any]:
        return _leaving_no_trace(Surroundings(self.engine.recomputer.loose(Contents([self.engine.model]))))

    @contextlib.contextmanager
    def _effects(self, contents: Contents) -> Iterator[list[Any]]:
        slots, found = self.engine.recomputer.loose(contents), list[Any]()
        before, made = list(map(copy_of, slots)), list[weakref.ref[Any]]()
        with Watching(lambda tensor, _: made.append(weakref.ref(tensor))):
            yield found
        found += survivors(made)
        found += [slot for slot, old in zip(slots, before, strict=True) if not torch.equal(copy_of(slot), old)]

    def _in_pieces(self, piece: Piecewise) -> Outputs:
        contents, recomputer, own = piece.segment.contents, self.engine.recomputer, piece.shared()
        modules = (x for x in contents.attached if isinstance(x, torch.nn.Module))
        loose = [x for x in contents.attached if isinstance(x, torch.nn.Parameter)]
        others = anatomy.unique(own + loose + [x for module in modules for x in module.parameters(recurse=False)])
        known = set(map(id, own))
        loop = _Loop(piece, Surroundings(recomputer.loose(contents)), recomputer.clearing)
        return loop.recorded(Pass(piece, piece.rows, own + [x for x in others if id(x) not in known]))


@contextlib.contextmanager
def _leaving_no_trace(surroundings: Surroundings) -> Iterator[None]:
    with torch.no_grad(), surroundings.again():
        yield


class _Loop:
    """The passes of one call. All start from the same state, and so draw the same random numbers."""

    def __init__(self, piece: Piecewise, surroundings: Surroundings, clearing: Any) -> None:
        self.surroundings, self._clearing = surroundings, clearing
        self._count, self._state = piece.count, list(map(copy_of, piece.state()))

    def recorded(self, work: Pass) -> Outputs:
        found: list[Any] = []
        flat = list(_Recorded.apply(self, work, found, *work.rows, *work.shared))
        count, state = found
        return Outputs(flat[:count], flat[count:], state)

    def run(self, work: Pass) -> Outputs:
        shared = [x if x.is_leaf else _leaf(x, x) for x in work.shared]
        by_row, summed, state = dict[int, Any](), dict[int, Any](), list(map(copy_of, self._state))
        for start in range(self._count):
            dealt = slice(start, None, self._count)
            with self._clearing():
                outputs = work.function([_leaf(x[dealt].contiguous(), x) for x in work.rows], shared, state)
            for i, x in _present(outputs.by_row):
                if i not in by_row:
                    by_row[i] = x.new_zeros((len(work.rows[0]), *x.shape[1:]))
                by_row[i][dealt] = x.reshape(by_row[i][dealt].shape)  # Another shape must not be broadcast.
            for i, x in _present(outputs.summed):
                summed[i] = summed[i].add_(x) if i in summed else x.clone()
            sizes, state = (len(outputs.by_row), len(outputs.summed)), outputs.state
            del outputs
        return Outputs(list(map(by_row.get, range(sizes[0]))), list(map(summed.get, range(sizes[1]))), state)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loop: _Loop, work: Pass, found: list[Any], *sources: Any) -> tuple[Any, ...]:
        outputs = loop.run(work)
        # Torch tells if one of these is changed in place. The others may be, as a metric in reach is.
        context.save_for_backward(*work.rows, *(x if x.requires_grad else None for x in work.shared))
        context.constants = [None] * len(work.rows) + [None if x.requires_grad else x for x in work.shared]
        context.set_materialize_grads(False)
        context.loop, context.function, context.counts = loop, work.function, (len(work.rows), len(outputs.by_row))
        found += [len(outputs.by_row), outputs.state]
        return (*outputs.by_row, *outputs.summed)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        given, made = context.counts
        sources = [
            x if saved is None else saved for saved, x in zip(context.saved_tensors, context.constants, strict=True)
        ]
        wanted = [i for i, is_needed in enumerate(context.needs_input_grad[3:]) if is_needed]
        by_row, summed = dict(_present(gradients[:made])), dict(_present(gradients[made:]))
        work = Pass(context.function, sources[:given], sources[given:]).backward(wanted, by_row, summed, _gradient)
        with context.loop.surroundings.again():
            outputs = context.loop.recorded(work)
        return None, None, None, *outputs.by_row, *outputs.summed


def _present(tensors: Any) -> Iterator[tuple[int, Any]]:
    return ((i, x) for i, x in enumerate(tensors) if x is not None)


def _leaf(value: Any, like: Any) -> Any:
    return value.detach().requires_grad_(like.requires_grad)


def _gradient(forward: Callable[[], Any], sources: list[Any], incoming: list[Any]) -> tuple[list[Any], list[Any]]:
    is_nested = torch.is_grad_enabled()
    with torch.enable_grad():
        outputs, state = forward()
        pairs = [
            (x, gradient)
            for x, gradient in zip(outputs, incoming, strict=True)
            if x is not None and x.requires_grad
        ]
        if not pairs:
            return [None] * len(sources), state
        outputs, incoming = map(list, zip(*pairs, strict=True))
        _check_sources(outputs, sources + incoming)
        return list(
            torch.autograd.grad(outputs, sources, incoming, create_graph=is_nested, allow_unused=True)
        ), state


def _check_sources(outputs: list[Any], sources: list[Any]) -> None:
    """A tensor that a layer finds by itself would silently get no gradient."""
    known, nodes = set(map(id, sources)), [x.grad_fn for x in outputs if x.grad_fn]
    seen = set(nodes)
    for node in nodes:
        if hasattr(node, "variable") and id(node.variable) not in known:
            raise RuntimeError("A layer cannot run in pieces, as it reads a trained tensor that it was not given.")
        earlier = {other for other, _ in node.next_functions if other} - seen
        seen |= earlier
        nodes += earlier
