"""Peaks over a span of time, from high-water marks that the whole process shares."""

import threading
import weakref
from collections.abc import Callable, Mapping

type Reading = Mapping[str, tuple[int, int]]  # By place: (bytes in use, high-water mark).

_lock = threading.RLock()
_open: weakref.WeakSet[Peaks] = weakref.WeakSet()


class Peaks:
    """The most memory in use at each place since the last `take`.

    A mark that rose within the span gives its peak exactly. One that did not says nothing, and the
    peak is then the highest `sample`. `reset` lowers the marks, so that they always rise.
    """

    def __init__(self, read: Callable[[], Reading], reset: Callable[[], None] | None) -> None:
        self._read, self._reset = read, reset
        self._marks: dict[str, int] = {}
        self._peaks: dict[str, int] = {}
        with _lock:
            _open.add(self)
            self.take()

    def sample(self) -> dict[str, int]:
        """The peaks so far."""
        with _lock:
            self.see(self._read())
            return dict(self._peaks)

    def take(self) -> dict[str, int]:
        """The peaks of the span that ends now. The next one begins."""
        with _lock:
            self._share()
            peaks, self._peaks = self._peaks, {}
            if self._reset:
                self._reset()
            self._share()
            return peaks

    def _share(self) -> None:
        # Every open span sees the marks before and after a reset, so none loses a peak to it.
        reading = self._read()
        for span in _open:
            span.see(reading)

    def see(self, reading: Reading) -> None:
        for place, (used, mark) in reading.items():
            risen = mark if mark > self._marks.get(place, mark) else 0
            self._marks[place] = mark
            self._peaks[place] = max(self._peaks.get(place, 0), used, risen)
