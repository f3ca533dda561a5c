"""What recomputing saves and costs, and whether it trains under a cap where plain Keras fails.

KERAS_BACKEND=torch python benchmarks/recomputing.py [--xla] [--uncapped] [MODEL ...]

The peak is what one step adds to the process's resident memory, by the kernel's count. The time is the best of
three steps, taken in turns with the plain ones. The cap lies between the two peaks, on top of the weights and
the optimizer's state.
"""

import argparse
import contextlib
import functools
import os
import sys
import time
from pathlib import Path

os.environ.update(
    TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0", CUDA_VISIBLE_DEVICES="-1", CHILD_TIMEOUT="1800"
)
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import children
import keras
import large
import numpy as np

from keras_memguard import backends
from keras_memguard.core.segments import PLAIN, Way
from keras_memguard.keras_internals import anatomy, trainers

NAMES = ["transformer", "unet", "resnet", "stateful", "backbone"]
REMAT_MODES = ["full", "activations", "larger_than"]


def make(name, xla):
    model, x, y = getattr(large, name)()
    model.jit_compile |= xla
    return model, x, y


def stepper(job, way=PLAIN, remat=None):
    """A function that takes one step, and gives its peak in MiB and its seconds."""
    with keras.RematScope(remat) if remat else contextlib.nullcontext():
        model, x, y = job()
    data, rows = keras.utils.pack_x_y_sample_weight(x, None if y is None else y.astype("float32")), large.rows_of(x)
    trainers.build(model, data)
    model.make_train_function()
    engine = backends.active().engine(model, "train", model.train_function)

    def step():
        time.sleep(0.3)  # JAX gives back the last step's memory late.
        before, start = children.reset_high_water(), time.perf_counter()
        with engine.standalone(), engine.recomputer.at(way, rows // way.pieces):
            engine.run(engine.batch(data))
        return (children.high_water() - before) / children.MIB, time.perf_counter() - start

    step()
    return step


def measure(job, ways, times=3):
    children.return_freed_memory()
    steps = [stepper(job, *way) for way in ways]
    return np.array([[step() for step in steps] for _ in range(times)]).min(axis=0)


def state_of(job):
    model = job()[0]
    return (anatomy.nbytes(model.weights) + anatomy.optimizer_bytes(model)) / children.MIB


def under_a_cap(job, cap):
    failed = large.fails(children.Child(large.train, job, cap))
    try:
        actual, report = children.in_child(large.train, job, cap, True, on_oom="recompute")
    except (AssertionError, ChildProcessError) as error:
        print(error, file=sys.stderr)
        return f"{cap} MiB: safe_fit FAILS"
    expected, _ = children.in_child(large.train, job)
    distance = max(np.abs(a.astype("float64") - b).max() for a, b in zip(actual, expected, strict=True))
    outcome = f"batch {report.batch_size} of {report.requested_batch_size}, {report.recomputed:.0%} recomputed"
    return f"{cap} MiB: fit {'fails' if failed else 'TRAINS'}; {outcome}, weights within {distance:.0e}"


def best_remat(job):
    peaks = {}
    for mode in REMAT_MODES:
        with contextlib.suppress(AssertionError):  # Not every mode works on every back end.
            peaks[mode] = children.in_child(measure, job, [(PLAIN, mode)], 1)[0, 0]
    return ", ".join(f"{mode} {peaks[mode]:.0f}" if mode in peaks else f"{mode} fails" for mode in REMAT_MODES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", choices=NAMES)
    parser.add_argument("--xla", action="store_true")
    parser.add_argument("--uncapped", action="store_true", help="only measure")
    arguments = parser.parse_args()
    print("| Model | Peak, MiB | Less | Time | Under a cap | RematScope, MiB |", "| --- " * 6 + "|", sep="\n")
    for name in arguments.names or NAMES:
        job = functools.partial(make, name, arguments.xla)
        (plain, seconds), (least, longer) = children.in_child(measure, job, [(PLAIN,), (Way(1.0),)])
        row = [name, f"{plain:.0f} to {least:.0f}", f"{plain / least:.1f}x", f"{longer / seconds:.2f}x", "", ""]
        if not arguments.uncapped:
            cap = round(large.cap_between(least, plain) + children.in_child(state_of, job))
            row[4:] = under_a_cap(job, cap), best_remat(job) if name == "resnet" else ""
        print(f"| {' | '.join(row)} |", flush=True)
