"""`check`: run each case in a process of its own, and print a table to paste into a bug report."""

import json
import os
import subprocess
import sys
from typing import NamedTuple

from keras_memguard.cli.launcher import CAPPABLE, choose_backend

CASES = {
    "recovery.plain_fit": "Plain fit, batch too large",
    "recovery.halve": "Halve",
    "recovery.halve_later": "Halve in a later epoch",
    "recovery.accumulate": "Accumulate",
    "recovery.plain_copy": "Plain fit, arrays too large",
    "recovery.stream": "Stream those arrays",
    "recovery.predict": "Predict, batch too large",
    "recovery.estimate": "Estimate",
    "figures.logger": "Logger",
}
TIMINGS = {"figures.light_speed": "Speed against fit, MLP", "figures.heavy_speed": "Speed against fit, CNN"}
_MAY_DIE = ("recovery.plain_fit", "recovery.plain_copy")
_PATIENCE_SECONDS = 600
_MOST_CHARACTERS = 300


class Result(NamedTuple):
    status: str
    detail: str
    errors: str = ""


def run_case(name: str, environment: dict[str, str]) -> Result:
    command = [sys.executable, "-m", "keras_memguard.check", name]
    settings = environment | (CAPPABLE if name.startswith("recovery") else {})
    try:
        ended = subprocess.run(
            command, env=settings, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Result("FAILED", f"It has not ended in {_PATIENCE_SECONDS} s.")
    if ended.returncode < 0 and name in _MAY_DIE:
        return Result("ok", f"is killed by signal {-ended.returncode}")
    if ended.returncode:
        return Result("FAILED", f"The process has ended with code {ended.returncode}.", ended.stderr)
    status, detail = json.loads(ended.stdout.splitlines()[-1])
    return Result(status, detail, ended.stderr)


def _print_row(case: str, status: str, detail: str) -> None:
    text = " ".join(detail.split())[:_MOST_CHARACTERS].replace("|", r"\|")
    print(f"| {case:<27} | {status:<7} | {text} |", flush=True)


def check() -> int:
    """The errors of the cases that fail go to stderr."""
    own = subprocess.run(
        [sys.executable, "-c", "import keras; print(keras.backend.backend())"], capture_output=True
    )
    configured = own.stdout.decode().split()[-1] if own.returncode == 0 else None
    environment = os.environ | {"KERAS_BACKEND": choose_backend(configured or os.environ.get("KERAS_BACKEND"))}
    about = run_case("figures.about", environment)
    print(f"{about.detail}\n")
    _print_row("Case", "Result", "What was seen")
    _print_row("---", "---", "---")
    results = [about]
    for name, title in (CASES | TIMINGS).items():
        results.append(run_case(name, environment))
        _print_row(title, *results[-1][:2])
    failed = [result for result in results if result.status == "FAILED"]
    for result in failed:
        print(f"\n{result.errors}", file=sys.stderr)
    return int(bool(failed))
