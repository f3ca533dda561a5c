"""The memory log on disk: JSON Lines, each of which carries the format's version."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

VERSION = 1
_REQUIRED = {"run", "epoch", "finished", "host_mem_mb", "host_peak_mb"}
_OF_A_CARD = {"index", "name", "reserved_mb", "others_mb", "total_mb"}
_FIGURES = ("_mb", "batch_size", "learning_rate_scale")  # How their keys end.
_MOST = 1e15  # No count or figure comes near this.


class Log(NamedTuple):
    runs: list[list[dict[str, Any]]]  # The rows of each `fit`, oldest first.
    torn: int  # Lines that could not be read.
    newer: int  # Lines in a format that this release does not know.


def start(path: Path) -> None:
    """Fail now if the log cannot be written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("ab").close()


def append(path: Path, row: dict[str, Any]) -> None:
    with path.open("a+b") as file:
        if file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
        torn = file.read(1) not in (b"", b"\n")  # By a kill or a full disk.
        file.write(b"\n" * torn + json.dumps({"version": VERSION, **row}).encode() + b"\n")


def read(path: Path) -> Log:
    """A line that cannot be used costs only itself."""
    runs: dict[str, list[dict[str, Any]]] = {}
    torn = newer = 0
    for line in filter(bytes.strip, path.read_bytes().splitlines()):
        try:
            row = json.loads(line)
        except ValueError, RecursionError:
            row = None
        if _is_row(row):
            runs.setdefault(row["run"], []).append(row)
        elif isinstance(row, dict) and _is_count(row.get("version")) and row["version"] > VERSION:
            newer += 1
        else:
            torn += 1
    if not runs:
        raise ValueError(
            f"{path} needs a newer keras_memguard." if newer else f"{path} has no rows of a memory log."
        )
    return Log(list(runs.values()), torn, newer)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < _MOST


def _has_figures(record: Any, required: set[str]) -> bool:
    """Whether it has these keys, and each figure is a number or null."""
    if not isinstance(record, dict) or not required <= record.keys():
        return False
    figures = (value for key, value in record.items() if key.endswith(_FIGURES) and value is not None)
    return all(type(value) in (int, float) and abs(value) < _MOST for value in figures)


def _is_row(row: Any) -> bool:
    return (
        _has_figures(row, _REQUIRED)
        and row.get("version") == VERSION
        and (isinstance(row["run"], str) and row["run"].isprintable())
        and isinstance(row["finished"], bool)
        and (_is_count(row["epoch"]) and _is_count(row.get("epochs") or 0))
        and isinstance(cards := row.get("nvml") or [], list)
        and all(_has_figures(card, _OF_A_CARD) for card in cards)
    )


def by_epoch(run: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One row for each epoch: its last, or for an epoch that never finished, its latest."""
    rows = {row["epoch"]: row for row in run}
    return list((rows | {row["epoch"]: row for row in run if row["finished"]}).values())
