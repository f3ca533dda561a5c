"""What happened in the calls of a `guarded` block."""

from collections import Counter
from typing import Any

from keras_memguard.reporting.report import Report


class Summary:
    """What happened in the calls of a `guarded` block.

    Attributes:
        calls: How often each of Keras's methods was called, by its name.
        reports: The `Report` of each `fit`, of each model's `train_on_batch` calls,
            and of any other call that has events.
    """

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self._reports: dict[int, tuple[str, Report]] = {}

    @property
    def reports(self) -> list[Report]:
        return [report for _, report in self._reports.values()]

    def add(self, method: str, model: Any, report: Report) -> None:
        self.calls[method] += 1
        if id(report) not in self._reports and (report.events or method in ("fit", "train_on_batch")):
            number = f" number {self.calls[method]}" * (not method.endswith("_on_batch"))
            self._reports[id(report)] = f"{method}{number} of {model!r}", report

    def __repr__(self) -> str:
        calls = ", ".join(f"{count} of {name}" for name, count in self.calls.items())
        lines = [
            f"keras_memguard: guarded these calls: {calls}." if calls else "keras_memguard: no call was guarded."
        ]
        for title, report in self._reports.values():
            if report.events:
                lines += [f"{title}:", *(f"  - {event.message}" for event in report.events)]
        return "\n".join(lines if lines[1:] or not calls else [f"{lines[0]} Nothing had to be changed."])
