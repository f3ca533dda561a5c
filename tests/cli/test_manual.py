"""The demo, the examples of the README and the docs, and the notebooks, run as a user would run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from backends.test_distribution import free_port
from children import finish, fresh_python

pytestmark = pytest.mark.once
slow = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def check_demo(out):
    plain, safe = out.split(">>> history = safe_fit")
    assert re.search(r"OOM when allocating|Out of memory|can't allocate memory", plain)
    assert re.search(r"Batch size: +\d+ \(requested 1024\)", safe)
    assert float(re.search(r"new pictures: ([\d.]+)%", safe)[1]) > 90


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("backend", ["tensorflow", *(pytest.param(name, marks=slow) for name in ("jax", "torch"))])
def test_the_demo(backend):
    check_demo(run(sys.executable, "-m", "keras_memguard", "demo", env=os.environ | {"KERAS_BACKEND": backend}))


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def programs():
    """An example that names its back ends is a whole program. The others go on from the first of all."""
    first = examples(ROOT / "docs/getting-started.md")[0]
    for page in PAGES:
        whole = {code: match[1] for code in examples(page) if (match := re.match(r"# KERAS_BACKEND=(.*)", code))}
        for number, (code, backends) in enumerate(whole.items()):
            for backend in backends.split(" or "):
                yield pytest.param(code, backend, id=f"{page.stem}-{number}-{backend}")
        if parts := [code for code in examples(page) if code not in whole and code != first]:
            yield pytest.param("\n".join([first, *parts]), "tensorflow", id=page.stem)


@slow
@pytest.mark.parametrize(("code", "backend"), list(programs()))
def test_examples(code, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = [f"127.0.0.1:{free_port()}", 2]
    ranks = range(2 if "distribution.initialize" in code else 1)
    started = [fresh_python(code, *arguments, i, KERAS_BACKEND=backend, GLOO_SOCKET_IFNAME="lo") for i in ranks]
    first, *others = map(finish, started)
    assert "loss: " in first
    assert not any("loss: " in out for out in others)


ON_CARDS = """
import keras, sys, torch
torch.cuda.set_device = lambda card: sys.exit(print(card))
with keras.device("gpu"):
    exec(sys.argv.pop(1))
"""


@slow
@pytest.mark.parametrize(("arguments", "card"), [([3], "3"), ([5, 1], "1")], ids=["one machine", "two"])
def test_each_process_of_the_launch_takes_its_own_card(arguments, card):
    launch = examples(ROOT / "docs/distribution.md")[-1]
    assert (
        finish(fresh_python(ON_CARDS, launch, "127.0.0.1:1", 8, *arguments, KERAS_BACKEND="torch")).strip() == card
    )


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


@slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rescuing_a_fit", ["ResourceExhaustedError", "(requested 1024)", "image/png"]),
        ("one_sample_is_too_large", ["ResourceExhaustedError", "Peak with recomputing", "are now recomputed"]),
        ("finding_a_leak", ["has grown by", "pile up in the callback", "MiB, guarded", "image/png"]),
    ],
)
def test_notebooks(name, expected, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    for cells in (notebook.cells, nbclient.execute(nbformat.from_dict(notebook), timeout=300).cells):
        outputs = str([cell.get("outputs") for cell in cells])
        assert [text for text in [*expected, "<table>"] if text not in outputs] == []
