"""Run a function in a child process, where memory can be capped for real."""

import ctypes
import multiprocessing
import os
import resource
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import keras
import psutil

BACKEND = keras.backend.backend()
MIB = 2**20
TIMEOUT = int(os.environ.get("CHILD_TIMEOUT", 300))  # Seconds.

# Children are forked from a process that has imported the frameworks and has not yet used them.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["keras_memguard.api", "tensorflow", "pandas", "pytest", "models", "children"])


def _main(pipe, function, args, kwargs):
    try:
        pipe.send((True, function(*args, **kwargs)))
    except BaseException:
        pipe.send((False, traceback.format_exc(limit=-4)))


class Child:
    """Starts at once, so that the 10 s that TensorFlow waits before each failure can overlap."""

    def __init__(self, function, *args, **kwargs):
        self._pipe, theirs = _CONTEXT.Pipe(duplex=False)
        self.process = _CONTEXT.Process(target=_main, args=(theirs, function, args, kwargs))
        self.process.start()
        theirs.close()

    def result(self, timeout=TIMEOUT):
        try:
            assert self._pipe.poll(timeout), "The child hangs."
            succeeded, value = self._pipe.recv()
        except EOFError:
            self.process.join()
            raise ChildProcessError(f"The child died with exit code {self.process.exitcode}.") from None
        finally:
            self.process.kill()
            self.process.join()
        assert succeeded, value
        return value


def in_child(function, *args, **kwargs):
    return Child(function, *args, **kwargs).result()


def fresh_python(code, *args, unset=(), **env):
    """Start an interpreter of its own, for what has to be set before the frameworks load."""
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here), str(here.parent), os.environ.get("PYTHONPATH", "")])
    env = {key: value for key, value in os.environ.items() if key not in unset} | {"PYTHONPATH": paths} | env
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def ending(process, timeout=TIMEOUT):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return SimpleNamespace(out=out, err=err)


def finish(process):
    printed = ending(process)
    assert process.returncode == 0, printed
    return printed.out


def cap(megabytes):
    """Give this process so much memory to compute in. Call it before any other use of the framework."""
    if BACKEND == "tensorflow":
        os.environ.update(TF_CPU_ALLOCATOR_USE_BFC="true", TF_CPU_BFC_MEM_LIMIT_IN_MB=str(megabytes))
    else:
        warm_up()
        limit_data(megabytes)


def warm_up():
    import models

    return_freed_memory()
    models.wide().fit(*models.wide_data(8), verbose=0)


def return_freed_memory():
    """Make glibc give large blocks back at once, so that a cap means the same on every run."""
    ctypes.CDLL(None).mallopt(-3, 128 * 1024)  # M_MMAP_THRESHOLD
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 * 1024)  # As if it had been set at the start.


def limit_data(megabytes):
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + megabytes * MIB, hard))


def use_small_device(library, megabytes):
    from tensorflow.python.framework import load_library

    os.environ["SMALL_DEVICE_MB"] = str(megabytes)
    load_library.load_pluggable_device_library(library)


def blind(until=()):
    """Hide the limit from the guard, so that it has to meet it by failing; or only `until` a list has an item."""
    from keras_memguard.planning import foresight

    budget = foresight.budget
    foresight.budget = lambda *args: budget(*args) if until else None


def unwatched():
    """Keep the guard from seeing between two steps that memory has been taken, so that a step fails for real."""
    from keras_memguard.planning.watch import Watch

    Watch.still_has = lambda *_: True


def count_failures():
    """A list that gains each failed allocation that the guard meets, in a step or in a trial."""
    from keras_memguard.planning import meters
    from keras_memguard.step import loop

    seen = []

    def note(error, shortage_from=loop.shortage_from):
        seen.append(shortage_from(error))
        return error

    loop.shortage_from = meters.shortage_from = note
    return seen


def ballast(megabytes):
    return (
        keras.ops.ones((megabytes * 256, 1024)) + 1
        if megabytes < 16
        else [ballast(8) for _ in range(megabytes // 8)]
    )


def high_water():
    """The kernel's own peak of resident memory since `reset_high_water`."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def reset_high_water():
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return high_water()
