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

    from keras_memguard.budget import peak_of

    logging.getLogger("keras_memguard").setLevel(logging.ERROR)

    def timed(work, contender):
        keras.utils.set_random_seed(0)
        call, seconds = CONTENDERS[contender](work, work.model()), []

        def run():
            start = time.perf_counter()
            own = call()  # A contender that times a part of itself returns the seconds.
            seconds.append(own if isinstance(own, OwnTime) else time.perf_counter() - start)

        gc.collect()
        peak = peak_of(run)
        return seconds[0], peak / 2**20

    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        out, sys.stdout = sys.stdout, nowhere  # Progress bars are drawn, but not shown.
        for number, work in enumerate(
            workloads(Path(folder), lambda name: not only or any(t in name for t in only))
        ):
            if number == 0:
                timed(work, work.contenders[0])  # The framework's own start-up.
            rounds = [{name: timed(work, name) for name in work.contenders[:: (-1) ** i]} for i in range(repeats)]
            base, *others = work.contenders

            def cell(name, rounds=rounds, base=base):
                ratio = statistics.median(row[base][0] / row[name][0] for row in rounds)
                return f"{name} **{ratio:.2f}x** ({statistics.median(row[name][1] for row in rounds):.0f} MiB)"

            seconds, peak = (statistics.median(row[base][i] for row in rounds) for i in (0, 1))
            line = [
                keras.backend.backend(),
                work.name,
                f"{seconds:.2f} s ({peak:.0f} MiB)",
                ", ".join(map(cell, others)),
            ]
            print("| " + " | ".join(line) + " |", file=out, flush=True)


IMPORT = "import keras, time; t = time.perf_counter(); import keras_memguard; print(time.perf_counter() - t)"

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
