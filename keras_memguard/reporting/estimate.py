"""What `estimate_memory` has found."""

from dataclasses import dataclass

from keras_memguard.core import format_bytes
from keras_memguard.reporting import tables


@dataclass(frozen=True, repr=False)
class Estimate:
    """The memory that training needs, in bytes. What could not be measured is None.

    Attributes:
        batch_size: The size that `peak` and `fits` are for.
        weights, optimizer_state, gradients: The model's fixed costs.
        activations_per_sample: What each further sample in a batch adds.
        peak: The weights, the optimizer's state and the most that one step adds to them.
        available: What `peak` may come to, on the device that computes.
        max_batch_size: The largest batch that fits; 0 if none does.
        peak_recomputed: `peak` with the activations recomputed; None if the model has nothing to recompute.
    """

    batch_size: int
    weights: int
    optimizer_state: int
    gradients: int
    activations_per_sample: int | None = None
    peak: int | None = None
    available: int | None = None
    max_batch_size: int | None = 0
    peak_recomputed: int | None = None

    @property
    def fits(self) -> bool | None:
        return None if self.max_batch_size is None else self.batch_size <= self.max_batch_size

    def _table(self) -> tables.Table:
        sizes = {
            "Weights": self.weights,
            "Optimizer state": self.optimizer_state,
            "Gradients": self.gradients,
            "Activations per sample": self.activations_per_sample,
            f"Peak at batch size {self.batch_size}": self.peak,
            **({"Peak with recomputing": self.peak_recomputed} if self.peak_recomputed else {}),
            "Available": self.available,
        }
        verdict = {True: "fits", False: "does not fit", None: "unknown"}[self.fits]
        return [
            (f"Batch size {self.batch_size}", verdict),
            *((name, "unknown" if size is None else format_bytes(size)) for name, size in sizes.items()),
            ("Largest batch size", "unknown" if self.max_batch_size is None else f"{self.max_batch_size:,}"),
        ]

    def __repr__(self) -> str:
        return tables.as_text(self._table())

    def _repr_html_(self) -> str:
        return tables.as_html(self._table())
