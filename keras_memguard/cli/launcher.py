"""Choose a back end, and start the demo in a process of its own: some settings count only as a framework loads."""

import importlib.util
import os
import subprocess
import sys

_PACKAGES = {"tensorflow": ["tensorflow"], "jax": ["jax", "scipy"], "torch": ["torch"]}  # By back end.
CAPPABLE = {"TF_ENABLE_ONEDNN_OPTS": "0"}  # oneDNN has an allocator of its own.
_ON_A_CPU = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
    "KERAS_TORCH_DEVICE": "cpu",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


def choose_backend(asked: str | None) -> str:
    """The one that is asked for, or else the first that is installed."""
    installed = [name for name, packages in _PACKAGES.items() if all(map(importlib.util.find_spec, packages))]
    usable = [name for name in installed if asked in (name, "", None)]
    if not usable:
        raise ImportError(_what_to_install(asked))
    return usable[0]


def launch_demo() -> int:
    settings = CAPPABLE | _ON_A_CPU | {"KERAS_BACKEND": choose_backend(os.environ.get("KERAS_BACKEND"))}
    return subprocess.run([sys.executable, "-u", "-m", "keras_memguard.demo"], env=os.environ | settings).returncode


def _what_to_install(asked: str | None) -> str:
    if asked in ("jax", "torch"):
        return f"KERAS_BACKEND is {asked}, which is not installed. Run `pip install {' '.join(_PACKAGES[asked])}`."
    lack = f"cannot use KERAS_BACKEND={asked} here: unset it" if asked else "needs a back end for Keras"
    return f"This command {lack}. Run `pip install jax scipy` or `pip install torch`."
