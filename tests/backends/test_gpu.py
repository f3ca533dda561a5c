"""Recovery on a real card, whose memory is capped. Run `pytest -m gpu` once for each KERAS_BACKEND."""

import os
import shutil

import children
import keras
import numpy as np
import pytest
from children import BACKEND, MIB
from models import assert_close, values, wide, wide_data

from keras_memguard import MemoryLogger, estimate_memory, is_out_of_memory, safe_fit, safe_predict
from keras_memguard.memory import nvml

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")]
CAP_MB, SIZE = 768, 2**14  # One tensor of such a batch takes 1 GiB.
HIDING_CARDS = ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS")  # As `conftest.py` sets them.
QUIET = {"shuffle": False, "verbose": 0}
TOLERANCE = 1e-3  # A card multiplies in fewer bits, and adds in any order.


def cap_card():
    """Returns whether the framework has a card."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        cards = tf.config.list_physical_devices("GPU")
        for card in cards:
            tf.config.set_logical_device_configuration(card, [tf.config.LogicalDeviceConfiguration(CAP_MB)])
        return bool(cards)
    if BACKEND == "jax":
        import jax

        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{CAP_MB * MIB / nvml.cards({})[0].total:.6f}"
        return jax.default_backend() == "gpu"
    import torch

    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(CAP_MB * MIB / torch.cuda.mem_get_info()[1])
    return torch.cuda.is_available()


def on_card(check, *args):
    code = f"from backends.test_gpu import *; {check.__name__}(*{args}) if cap_card() else print('no card')"
    if "no card" in children.finish(children.fresh_python(code, unset=HIDING_CARDS)):
        pytest.skip(f"this {BACKEND} has no GPU support")


def plain_fit_fails():
    model = wide()
    try:
        model.fit(*wide_data(SIZE), SIZE, **QUIET)
        values(model.weights)
    except Exception as error:
        assert is_out_of_memory(error)
    else:
        raise AssertionError("The cap has not been applied.")


def halves(blind):
    if blind:
        children.blind()
    model, (x, y) = wide(), wide_data(SIZE)
    history = safe_fit(model, x, y, SIZE, callbacks=[MemoryLogger()], **QUIET)
    size = history.memguard.batch_size
    expected = wide(keras.optimizers.Adam(2**-8 * (size / SIZE) ** 0.5))
    expected.fit(x, y, size, **QUIET)
    assert size < SIZE
    assert_close(model.get_weights(), expected.get_weights(), TOLERANCE)
    assert_close(safe_predict(model, x, SIZE, verbose=0), expected.predict(x, 256, verbose=0), TOLERANCE)
    assert 0 < history.history["gpu_mem_mb"][0] <= history.history["gpu_peak_mb"][0] <= CAP_MB * 1.01
    assert history.memguard.memory[0]["nvml"][0]["total_mb"] > CAP_MB


def accumulates():
    x, y = wide_data(64)
    model, expected = (wide(keras.optimizers.SGD(0.1), noisy=False) for _ in range(2))
    copies = np.arange(SIZE) % 64  # They have the mean gradient of the 64.
    assert safe_fit(model, x[copies], y[copies], SIZE, 2, on_oom="accumulate", **QUIET).memguard.batch_size < SIZE
    expected.fit(x, y, 64, 2, **QUIET)
    assert_close(model.get_weights(), expected.get_weights(), TOLERANCE)


def estimates():
    model = wide()
    estimate = estimate_memory(model, batch_size=SIZE)
    assert not estimate.fits
    size = estimate.max_batch_size // 2
    assert safe_fit(model, *wide_data(size), size, **QUIET).memguard.events == []


def test_plain_fit_fails():
    on_card(plain_fit_fails)


@pytest.mark.parametrize("blind", [False, True], ids=["foreseen", "hit"])
def test_halving_equals_the_run_made_by_hand(blind):
    on_card(halves, blind)


def test_accumulating_equals_the_whole_batch():
    on_card(accumulates)


def test_the_estimate_knows_the_cap():
    on_card(estimates)
