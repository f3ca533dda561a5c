import gc
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

# The capped CPU allocator needs this before TensorFlow loads. Tests of the defaults start afresh.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Beside other tests, torch's spinning threads take minutes.
# The caps are on the CPU. `backends/test_gpu.py` shows the cards again.
os.environ.update(CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu")


def pytest_configure(config):
    """A folder that the workers and children of one run share."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["TEST_RUN_FOLDER"] = folder.name


@pytest.fixture(scope="session", autouse=True)
def quicker():
    """Many tests compile the same programs, and every collection would go through the frameworks' objects."""
    import jax

    jax.config.update("jax_compilation_cache_dir", os.environ["TEST_RUN_FOLDER"])
    jax.config.update("jax_disable_most_optimizations", True)  # Children, which meet real caps, keep them.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    gc.freeze()


def pytest_collection_modifyitems(config, items):
    """`tests/run` runs the suite once for each back end, and each test only where it means something."""
    import keras

    backend = keras.backend.backend()

    def applies(item):
        once = item.get_closest_marker("once") or isinstance(item, pytest.DoctestItem)
        is_for_backend = all(backend in mark.args for mark in item.iter_markers("only"))
        return is_for_backend and (not once or backend == "tensorflow")

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def small_device(tmp_path_factory):
    """A TensorFlow device with little memory of its own, to copy arrays to."""
    home = Path(importlib.util.find_spec("tensorflow").origin).parent
    library = tmp_path_factory.mktemp("device") / "libsmall.so"
    source = Path(__file__).with_name("small_device.c")
    link = [f"-L{home}", "-l:libtensorflow_framework.so.2", f"-Wl,-rpath,{home}"]
    subprocess.run(
        ["gcc", "-O2", "-shared", "-fPIC", f"-I{home}/include", source, "-o", library, *link], check=True
    )
    return str(library)


@pytest.fixture(scope="session")
def fake_nvml(tmp_path_factory):
    """The folder of a stand-in for the driver's `libnvidia-ml`."""
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", source, "-o", library], check=True)
    return library
