"""`run`: a program of the user's, in this process, guarded from the moment at which it imports Keras."""

import atexit
import contextlib
import importlib
import runpy
import sys
from pathlib import Path
from typing import Any

import wrapt


def run(script: str, arguments: list[str], options: dict[str, Any]) -> None:
    """The block is never left, as the program's threads may outlive its last line."""
    block, summary = contextlib.ExitStack(), ["keras_memguard: the program has not imported Keras 3."]

    def guard(keras: Any) -> None:
        summary[0] = block.enter_context(importlib.import_module("keras_memguard").guarded(**options))

    wrapt.register_post_import_hook(guard, "keras")
    atexit.register(lambda _: print(summary[0], file=sys.stderr), block)
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")
