"""The memory log on disk: JSON Lines, each of which carries the format's version."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

VERSION = 1
_REQUIRED = ("run", "epoch", "finished", "host_mem_mb", "host_peak_mb")


class Log(NamedTuple):
    runs: list[list[dict[str, Any]]]  # The rows of each `fit`, oldest first.
    torn: int  # Lines that could not be read.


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
    runs: dict[str, list[dict[str, Any]]] = {}
    torn = 0
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            row = json.loads(line)
        except ValueError:
            torn += bool(line.strip())
            continue
        version = row.get("version") if isinstance(row, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise ValueError(f"{path}, line {number}: format version {version} needs a newer keras_memguard.")
        if version != VERSION or not all(key in row for key in _REQUIRED):
            raise ValueError(f"{path}, line {number}: this is not a row of a memory log.")
        runs.setdefault(row["run"], []).append(row)
    if not runs:
        raise ValueError(f"{path} has no rows of a memory log.")
    return Log(list(runs.values()), torn)


def by_epoch(run: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One row for each epoch: its last, or for an epoch that never finished, its latest."""
    rows = {row["epoch"]: row for row in run}
    return list((rows | {row["epoch"]: row for row in run if row["finished"]}).values())
