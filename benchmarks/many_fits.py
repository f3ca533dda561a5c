"""Memory over many fits on fresh models, and what one call costs beside plain Keras's.

KERAS_BACKEND=torch python benchmarks/many_fits.py [folds] [search] [calls]

Memory is resident memory, with each loop in a process of its own. A call's time is the median of 200, each on one
batch of a small model, taken in turns with the plain ones.
"""

import argparse
import contextlib
import functools
import statistics
import time

from recomputing import children, keras  # It has set up the environment and the path.

import loops  # isort: skip
import models  # isort: skip
from keras_memguard import guarded, safe_fit

COUNTS = {"folds": 50, "search": 30}
CALLS = 200


def memory(name):
    for title, is_guarded in (("Keras", False), ("guarded", True)):
        held = [size / children.MIB for size in children.in_child(getattr(loops, name), COUNTS[name], is_guarded)]
        every = " ".join(f"{size:.0f}" for size in held[2::5])
        growth = f"Last {held[-1] / held[2]:.2f}x, most {max(held) / held[2]:.2f}x."
        print(f"{name}, {title}: MiB after every fifth from the third: {every}. {growth}", flush=True)


def milliseconds(call, block=contextlib.nullcontext):
    with block():
        call()
        times = []
        for _ in range(CALLS // 10):
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1000)
    return times


def calls():
    (x, y), plain, model = models.table(32), models.mlp("adam"), models.mlp("adam")
    pairs = {
        "fit": [
            functools.partial(milliseconds, functools.partial(fit, each, x, y, verbose=0))
            for fit, each in ((keras.Model.fit, plain), (safe_fit, model))
        ],
        "train_on_batch": [
            lambda: milliseconds(lambda: plain.train_on_batch(x, y)),
            lambda: milliseconds(lambda: model.train_on_batch(x, y), guarded),
        ],
    }
    for name, pair in pairs.items():
        rounds = [[measure() for measure in pair] for _ in range(10)]
        theirs, ours = (
            statistics.median(x for times in column for x in times) for column in zip(*rounds, strict=True)
        )
        print(f"{name}: {ours:.1f} ms a call guarded, {theirs:.1f} ms plain: {ours - theirs:+.1f} ms.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", choices=[*COUNTS, "calls"])
    for part in parser.parse_args().parts or [*COUNTS, "calls"]:
        calls() if part == "calls" else memory(part)
