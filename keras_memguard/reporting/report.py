"""What happened during a guarded call, and why."""

from dataclasses import asdict, dataclass, field
from typing import Any

from keras_memguard.core import MIB, format_bytes
from keras_memguard.reporting import tables
from keras_memguard.reporting.plot import plot_memory

_MOST_ROWS = 20


@dataclass(frozen=True)
class Event:
    """One thing that the guard did or noticed. `epoch` and `step` count from 0, as in callbacks.

    `kind` is "halve", "accumulate", "recompute", "grow", "split" (evaluation or prediction),
    "retry" (at the same size), "lost", "transfer", "inexact", "batch_norm", "leak" or "unguarded".
    """

    kind: str
    message: str
    mode: str
    epoch: int | None = None
    step: int | None = None
    old_batch_size: int | None = None
    new_batch_size: int | None = None
    learning_rate_scale: float = 1.0
    lost: int = 0  # Batches.


@dataclass(repr=False)
class Report:
    """What happened during a guarded `fit`.

    Attributes:
        requested_batch_size: The user's batch size; for a dataset, its largest batch.
        batch_size: The smallest batch or piece that training had to use, else the requested size.
        learning_rate_scale: The factor on the learning rate at that size.
        recomputed: The largest share of the activations that training had to recompute, from 0 to 1.
        streamed: Whether the training arrays were read batch by batch.
        events: A list of `Event`.
        memory: A dict of figures for each epoch: its memory in MiB, its batch size and its factor on the rate.
        trial: The id of KerasTuner's trial, if this is one.
    """

    requested_batch_size: int | None = None
    learning_rate_scale: float = 1.0
    streamed: bool = False
    events: list[Event] = field(default_factory=list)
    memory: list[dict[str, Any]] = field(default_factory=list)
    recomputed: float = 0.0
    trial: str | None = None
    _smallest: int | None = None
    _now: tuple[int, float] | None = None  # The least size since it last went up, and its factor on the rate.

    @property
    def batch_size(self) -> int | None:
        return self._smallest or self.requested_batch_size

    def running_at(self) -> dict[str, Any]:
        """The figures for a row of `memory`."""
        size, scale = self._now or (self.requested_batch_size, 1.0)
        return {"batch_size": size, "learning_rate_scale": scale}

    def grow(self, size: int, scale: float) -> None:
        self._now = size, scale

    def shrink(self, size: int, scale: float) -> None:
        self._now = min(self._now or (size, scale), (size, scale))
        if self._smallest is None or size < self._smallest:
            self._smallest, self.learning_rate_scale = size, scale

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for `json.dump`."""
        return {"batch_size": self.batch_size} | {k: v for k, v in asdict(self).items() if not k.startswith("_")}

    def plot(self) -> Any:
        """A matplotlib figure of memory against its limits, with recoveries marked."""
        marks = [(e.epoch, f"{e.old_batch_size} → {e.new_batch_size}") for e in self.events if e.new_batch_size]
        return plot_memory(self.memory, [(epoch, label) for epoch, label in marks if epoch is not None])

    def _summary(self) -> list[tuple[str, str]]:
        size = f"{self.requested_batch_size}, as requested" if self.requested_batch_size else "no step has run"
        if self._smallest:
            size = f"{self._smallest} (requested {self.requested_batch_size})"
        lines = [
            ("Batch size", size),
            ("Learning rate", "unchanged" if self.learning_rate_scale == 1 else f"x{self.learning_rate_scale:.3g}"),
            ("Data", "streamed batch by batch" if self.streamed else "fed by Keras"),
        ]
        if self.trial is not None:
            lines.insert(0, ("Trial", self.trial))
        if self.recomputed:
            lines.insert(2, ("Recomputed", f"{self.recomputed:.0%} of the activations"))
        for name, key in (("Host peak", "host_peak_mb"), ("GPU peak", "gpu_peak_mb")):
            if peaks := [row[key] for row in self.memory if key in row]:
                lines.append((name, format_bytes(max(peaks) * MIB)))
        return lines

    def __repr__(self) -> str:
        lines = [f"{name + ':':<15}{value}" for name, value in self._summary()]
        return "\n".join(lines + [f"- {event.message}" for event in self.events])

    def _repr_html_(self) -> str:
        events = [(event.kind.replace("_", " ").capitalize(), event.message) for event in self.events]
        summary = tables.as_html([("keras_memguard", ""), *self._summary(), *events], left=2)
        return summary + (tables.as_html(tables.memory_table(self.memory, _MOST_ROWS)) if self.memory else "")
