"""Trace a leak to what grows, and to whoever holds it."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from keras_memguard.monitoring import census
from keras_memguard.monitoring.census import SLACK, TENSORS, Census
from keras_memguard.planning.budget import HOST

_TELLING = 0.5  # Of the growth.

type Shapes = tuple[tuple[int, ...], ...]


class Tracer:
    """For one `fit`. A census is dear, so the first is taken only when the next epoch may show a leak."""

    def __init__(self, model: Any, callbacks: Sequence[Any], loaders: Sequence[Any]) -> None:
        self._model, self._suspects = model, dict[str, Any]()
        for kind, suspects in (("callback", callbacks), ("dataset", loaders)):
            names = [getattr(x, "__name__", type(x).__name__) for x in suspects]
            for i, (name, suspect) in enumerate(zip(names, suspects, strict=True)):
                number = f" (number {names[: i + 1].count(name)} of them)" * (names.count(name) > 1)
                self._suspects[f"the {kind} {name}{number}"] = suspect
        self._before: tuple[int, Census, int] | None = None  # An epoch, its census, and the count of shapes.

    def prepare(self, epoch: int, shapes: Sequence[Shapes]) -> None:
        if self._before is None and (found := self._census()):
            self._before = epoch, found, len(shapes)

    def _census(self) -> Census | None:
        with contextlib.suppress(
            Exception
        ):  # Neither an odd object of the user's nor want of memory may end the run.
            return census.take(self._model, self._suspects)
        return None

    def cause(self, place: str, rate: float, epoch: int, shapes: Sequence[Shapes]) -> str:
        """A sentence. `shapes` has those that a step has been compiled for, oldest first."""
        if self._before is None or self._before[0] == epoch or not (now := self._census()):
            return ""
        then, before, known = self._before
        least = rate * (epoch - then) * _TELLING
        kinds = now.kinds - before.kinds if place == HOST else Counter({TENSORS: least})
        slack = kinds.pop(SLACK, 0)
        kind, size = max(kinds.items(), key=lambda pair: pair[1], default=("", 0))
        holder, held = max((now.holders - before.holders).items(), key=lambda pair: pair[1], default=("", 0))
        is_told, new_shapes = size >= least, shapes[known:]
        if is_told and held >= least:
            return f"{kind[0].upper()}{kind[1:]} pile up in {holder}."
        if new_shapes and place == HOST:
            return (
                f"New traces pile up: a step is compiled for each shape of batch, such as {new_shapes[-1][0]}. "
                "Pad the batches to a few shapes."
            )
        if now.traces - before.traces >= epoch - then and place == HOST:
            return "New traces pile up: something makes a model or compiles a function in each epoch."
        if is_told:
            return f"{kind[0].upper()}{kind[1:]} pile up, but in no callback, dataset, layer or global variable."
        if slack >= least:
            return "It is the allocator's own slack, memory that is free but not given back. `safe_fit` returns it."
        return (
            "It is not in Python's objects, arrays, tensors or traces, but in a native library or a worker process."
        )
