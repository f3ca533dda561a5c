"""`python -m keras_memguard check`."""

import os
import subprocess
import sys

import keras
import pytest
from models import BACKEND

from keras_memguard.cli import verdict


@pytest.mark.slow
@pytest.mark.only("tensorflow", "jax")
@pytest.mark.parametrize("name", verdict.CASES)
def test_each_case_passes_here(name):
    result = verdict.run_case(name, dict(os.environ))
    assert result.status == "ok", result


@pytest.mark.slow
@pytest.mark.only("torch")
def test_the_command_passes_here():
    ended = subprocess.run([sys.executable, "-m", "keras_memguard", "check"], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    about, _, _, _, *rows = ended.stdout.splitlines()
    assert about.startswith("CPU") and f"Keras {keras.__version__}, {BACKEND} " in about
    assert [row.split("|")[2].strip() for row in rows] == ["ok"] * len(verdict.CASES | verdict.TIMINGS)


@pytest.mark.once
@pytest.mark.slow
def test_a_wrong_result_fails_its_row_and_the_command(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(
        "from keras_memguard.core import scaling\nscaling.rate_factor = lambda *args, **kwargs: 1.0\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setattr(verdict, "CASES", {"recovery.halve": "Halve"})
    monkeypatch.setattr(verdict, "TIMINGS", {})
    assert verdict.check() == 1
    printed = capsys.readouterr()
    assert "| FAILED  | AssertionError: It is off by" in printed.out and "Traceback" in printed.err
