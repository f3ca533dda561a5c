"""Start the demo in a process of its own, as its cap has to be there when the framework loads."""

import importlib.util
import os
import subprocess
import sys

_PACKAGES = {"tensorflow": ["tensorflow"], "jax": ["jax", "scipy"], "torch": ["torch"]}  # By back end.
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
    "KERAS_TORCH_DEVICE": "cpu",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    # The allocator that TensorFlow uses on a GPU.
    "TF_CPU_ALLOCATOR_USE_BFC": "true",
    "TF_CPU_BFC_MEM_LIMIT_IN_MB": "200",
}


def launch_demo() -> int:
    """Run it on the back end that `KERAS_BACKEND` names, or else on the first that is installed."""
    asked = os.environ.get("KERAS_BACKEND")
    installed = [name for name, packages in _PACKAGES.items() if all(map(importlib.util.find_spec, packages))]
    usable = [name for name in installed if asked in (name, "", None)]
    if not usable:
        raise ImportError(_what_to_install(asked))
    command = [sys.executable, "-u", "-m", "keras_memguard.demo"]
    return subprocess.run(command, env=os.environ | _SETTINGS | {"KERAS_BACKEND": usable[0]}).returncode


def _what_to_install(asked: str | None) -> str:
    if asked in ("jax", "torch"):
        return f"KERAS_BACKEND is {asked}, which is not installed. Run `pip install {' '.join(_PACKAGES[asked])}`."
    lack = f"cannot use KERAS_BACKEND={asked} here: unset it" if asked else "needs a back end for Keras"
    return f"The demo {lack}. Run `pip install jax scipy` or `pip install torch`."
