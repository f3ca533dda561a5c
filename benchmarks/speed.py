"""Whole calls on fresh models, tracing included, as median ratios to plain Keras in the same run.

python benchmarks/speed.py [--backends tensorflow jax torch] [--only TEXT ...] [--repeats 5]
"""

import argparse
import gc
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def run_here(only, repeats):
    import keras
    from contenders import CONTENDERS, OwnTime
    from workloads import workloads

    from keras_memguard import backends
    from keras_memguard.planning.budget import peak_of

    devices = backends.active().devices()
    logging.getLogger("keras_memguard").setLevel(logging.ERROR)

    def fresh(work, contender):
        keras.utils.set_random_seed(0)
        call = CONTENDERS[contender](work, work.model())
        gc.collect()
        return call

    def timed(call):
        start, own = time.perf_counter(), call()  # A contender that times a part of itself returns the seconds.
        return own if isinstance(own, OwnTime) else time.perf_counter() - start

    def wanted(name):
        return not only or any(text in name for text in only)

    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        out, sys.stdout = sys.stdout, nowhere  # Progress bars are drawn, but not shown.
        for number, work in enumerate(workloads(Path(folder), wanted)):
            base, *others = names = work.contenders
            if number == 0:
                fresh(work, base)()  # The framework's own start-up.
            # In a round of their own, as watching the memory takes time.
            peaks = {name: f"({peak_of(devices, fresh(work, name)) / 2**20:.0f} MiB)" for name in names}
            rounds = [{name: timed(fresh(work, name)) for name in names[:: (-1) ** i]} for i in range(repeats)]
            ratios = {name: statistics.median(row[base] / row[name] for row in rounds) for name in others}
            plain = f"{statistics.median(row[base] for row in rounds):.2f} s {peaks[base]}"
            cells = ", ".join(f"{name} **{ratio:.2f}x** {peaks[name]}" for name, ratio in ratios.items())
            print(f"| {keras.backend.backend()} | {work.name} | {plain} | {cells} |", file=out, flush=True)


IMPORT = "import keras, time; t = time.perf_counter(); import keras_memguard.api; print(time.perf_counter() - t)"

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--backends", nargs="+", default=["tensorflow", "jax", "torch"])
    parser.add_argument("--only", nargs="+", default=[], help="run the workloads whose names contain one of these")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        run_here(arguments.only, arguments.repeats)
        sys.exit()
    print(
        "| Back end | Work | Plain Keras (peak) | Speed against it (peak) |\n| --- | --- | --- | --- |", flush=True
    )
    for backend in arguments.backends:
        env = os.environ | {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
        subprocess.run([sys.executable, __file__, "--here", *sys.argv[1:]], env=env, check=True)
        seconds = float(subprocess.check_output([sys.executable, "-c", IMPORT], env=env))
        print(f"| {backend} | `import keras_memguard` after Keras | | {seconds * 1000:.0f} ms |", flush=True)
