"""Tell steady growth from warm-up and noise, and say when it will end the run."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from keras_memguard.core import MIB, format_bytes

_EPOCHS = 3  # Of growth in a row, after the first epoch, which traces and compiles.
_WINDOW = 12  # A slower leak shows over this many.
_PLAIN = 16 * MIB  # An epoch's growth that is worth a warning even if this run will survive it.
_FAINT = MIB


class Usage(NamedTuple):
    """One epoch at one place, in bytes."""

    used: int  # At its end.
    peak: int
    free: int | None


class Leak(NamedTuple):
    place: str
    rate: float
    last_epoch: int | None  # In which memory runs out, counted from 1; None if the limit is unknown.
    cause: str = ""  # A sentence.

    def __str__(self) -> str:
        end = f", and at that rate will run out at epoch {self.last_epoch}" if self.last_epoch else ""
        return f"{self.place} memory is growing by {format_bytes(self.rate)} per epoch{end}. {self.cause}".strip()


def _steady_rate(used: Sequence[int]) -> float:
    """The growth per epoch if each third of `used` grew about alike, else 0. Warm-up dies away."""
    span = (len(used) - 1) // _EPOCHS
    marks = used[-1 - _EPOCHS * span :: span]
    steps = [(marks[i + 1] - marks[i]) / span for i in range(_EPOCHS)]
    rate = median(steps)
    return rate if min(steps) > 0.6 * rate and steps[-1] > 0.7 * steps[0] else 0.0


def continued(history: Sequence[Usage]) -> list[Usage]:
    """With one more epoch, that grows as the last has."""
    if len(history) < _EPOCHS:
        return list(history)
    (used, peak, free), step = history[-1], history[-1].used - history[-2].used
    return [*history, Usage(used + step, peak + step, free and free - step)]


def find_leak(place: str, history: Sequence[Usage], epoch: int, epochs: int) -> Leak | None:
    """The leak in `history`, which ends with epoch number `epoch` of `epochs`."""
    used = [usage.used for usage in history]
    if len(used) <= _EPOCHS:
        return None
    rate = _steady_rate(used[-1 - _EPOCHS :])
    if rate < _PLAIN:  # Allocators wander by a few MiB, so this takes a longer look.
        rate = _steady_rate(used[-1 - _WINDOW :]) if len(used) > _WINDOW else 0.0
    if rate < _FAINT:
        return None
    # The least that a recent epoch has needed on top of what it started with.
    rise = min(history[i].peak - history[i - 1].used for i in range(-_EPOCHS, 0))
    free = history[-1].free
    if free is None:
        return Leak(place, rate, None) if rate >= _PLAIN else None
    last_epoch = epoch + max(int((free - rise) // rate) + 2, 1)
    if rate < _PLAIN and last_epoch > epochs:
        return None
    return Leak(place, rate, last_epoch)
