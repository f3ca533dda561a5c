"""The package as users get it: in a new environment, with only the dependencies that it declares."""

import inspect
import os
import shutil
import subprocess
import sys

import keras
import pytest

import keras_memguard
from cli.test_manual import ROOT, check_demo, run

pytestmark = pytest.mark.once
slow = pytest.mark.slow
CLEAN = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "KERAS_", "JAX_"))}


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A copy of the checkout, beside the working folder."""
    monkeypatch.chdir(tmp_path)
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", source)
    (built,) = source.glob("dist/*.whl")
    return built


def git_url(source):
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m copy"):
        run("git", *command.split(), cwd=source)
    return f"git+{source.as_uri()}"


class Environment:
    def __init__(self, python, folder):
        run(python, "-m", "venv", folder)
        self.folder = folder

    def __call__(self, *arguments, **env):
        command = [self.folder / "bin/python", "-m", *arguments]
        return subprocess.run(command, env=CLEAN | env, capture_output=True, text=True)

    def output(self, *arguments, **env):
        done = self(*arguments, **env)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    def install(self, target):
        self.output("pip", "install", "--no-compile", target, CFLAGS="-O0")  # h5py may have to be compiled.


@slow
def test_the_demo_from_a_wheel_and_from_git(source, tmp_path):
    python = Environment(sys.executable, tmp_path / "env")
    for target in (git_url(source), wheel(source)):
        python.install(target)
        (installed,) = python.folder.glob("lib/*/site-packages/keras_memguard")
        assert (installed / "py.typed").exists()
        modules = [{p.relative_to(top) for p in top.rglob("*.py")} for top in (installed, ROOT / "keras_memguard")]
        assert modules[0] == modules[1]
        out = python.output("keras_memguard", "demo")
        assert "on tensorflow" in out
        check_demo(out)
        python.output("pip", "uninstall", "--yes", "keras-memguard")
    shutil.rmtree(python.folder)


@slow
@pytest.mark.skipif(not shutil.which("python3.15"), reason="needs Python 3.15")
def test_python_3_15_needs_no_tensorflow(source, tmp_path):
    python, built = Environment("python3.15", tmp_path / "env"), wheel(source)
    python.install(built)
    for env, advice in (({}, "pip install jax scipy"), ({"KERAS_BACKEND": "torch"}, "pip install torch")):
        bare = python("keras_memguard", "demo", **env)
        (line,) = bare.stderr.splitlines()
        assert (bare.returncode, bare.stdout) == (1, "") and advice in line
    assert "8.8 GiB in epoch 1" in python.output(
        "keras_memguard", "show", ROOT / "tests/monitoring/log_version_1.jsonl"
    )
    python.install(f"{built}[jax]")
    check_demo(python.output("keras_memguard", "demo"))
    shutil.rmtree(python.folder)


@pytest.mark.parametrize("name", ["fit", "evaluate", "predict"])
def test_signatures_are_those_of_keras(name):
    def positional(function):
        parameters = list(inspect.signature(function).parameters.values())[1:]
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(keras_memguard, f"safe_{name}")) == positional(getattr(keras.Model, name))


TYPED = """\
from keras_memguard import safe_evaluate, safe_fit, safe_predict
safe_fit(None, [1], [1], 32, epochs=3, validation_split=0.2, on_oom="accumulate")
safe_evaluate(None, [1], [1], return_dict=True)
safe_predict(None, [1], steps=2, out=[])
safe_fit(None, [1], epoch=3)
safe_evaluate(None, [1], batch_size="32")
safe_predict(None, [1], epochs=2)
"""


@slow
def test_a_type_checker_sees_the_parameters(tmp_path):
    from mypy import api

    options = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", tmp_path, ROOT / "keras_memguard"]
    (script := tmp_path / "script.py").write_text(TYPED)
    errors = [line for line in api.run(list(map(str, [*options, script])))[0].splitlines() if ": error:" in line]
    assert [line.split(":")[1] for line in errors] == ["5", "6", "7"]
