"""The cases of `check` on a real card. Run `pytest -m gpu` once for each KERAS_BACKEND."""

import os
import shutil

import pytest
from models import BACKEND

from keras_memguard.cli.verdict import CASES, run_case

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")]
HIDING_CARDS = ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS")  # As `conftest.py` sets them.


@pytest.fixture(scope="module")
def with_cards():
    environment = {key: value for key, value in os.environ.items() if key not in HIDING_CARDS}
    if run_case("figures.about", environment).detail.startswith("CPU"):
        pytest.skip(f"this {BACKEND} has no GPU support")
    return environment


@pytest.mark.parametrize("name", CASES)
def test_on_a_card(name, with_cards):
    result = run_case(name, with_cards)
    assert result.status == "ok", result
