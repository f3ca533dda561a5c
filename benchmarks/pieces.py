"""What it takes to run a batch's calls in pieces, and whether that trains under a cap where plain Keras fails.

KERAS_BACKEND=torch python benchmarks/pieces.py [--uncapped] [--rows N] [--width N] [JOB ...]

A peak is what one step adds to the process's resident memory, by the kernel's count. The batch is 8 pieces. Its
peak is set against a plain step's on one piece, plus the whole batch's inputs and outputs.
The time is the best of three steps, taken in turns with the plain ones on the whole batch.
"""

import argparse
import functools

from recomputing import children, keras, large, measure, np  # It has set up the environment and the path.

import coupled  # isort: skip
from keras_memguard.core.segments import PLAIN, Way

PIECES = 8
JOBS = {job.__name__: job for job in coupled.JOBS}


def in_and_out(job):
    """The MiB that the outermost calls of a step take and give."""
    model, x, y = job()
    seen, call = {}, keras.Layer.__call__
    depth = 0

    def counted(layer, *args, **kwargs):
        nonlocal depth
        depth += 1
        result = call(layer, *args, **kwargs)
        depth -= 1
        if not depth:
            seen.update((id(t), t) for t in keras.tree.flatten((args, result)) if None not in t.shape)
        return result

    keras.Layer.__call__, model.run_eagerly = counted, True
    if isinstance(model, coupled.Stepping):
        model.train_on_batch(x, y)
    else:
        model(keras.tree.map_structure(keras.ops.convert_to_tensor, x))
    return sum(np.prod(tuple(t.shape)) * 4 for t in seen.values()) / children.MIB


def under_a_cap(job, cap):
    failed = large.fails(children.Child(large.train, job, cap))
    actual, report = children.in_child(large.train, job, cap, True, on_oom="accumulate")
    expected, _ = children.in_child(large.train, job)
    distance = max(np.abs(a.astype("float64") - b).max() for a, b in zip(actual, expected, strict=True))
    return f"{cap} MiB: fit {'fails' if failed else 'TRAINS'}; pieces of {report.batch_size}, within {distance:.0e}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", choices=JOBS)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--uncapped", action="store_true", help="only measure")
    arguments = parser.parse_args()
    print("| Job | Whole, MiB | In pieces | One piece + in and out | Ratio | Time | Under a cap |")
    print("| --- " * 7 + "|")
    for name in arguments.names or JOBS:
        job, piece = (functools.partial(JOBS[name], arguments.rows // n, arguments.width) for n in (1, PIECES))
        (plain, seconds), (peak, longer) = children.in_child(measure, job, [(PLAIN,), (Way(pieces=PIECES),)])
        one = children.in_child(measure, piece, [(PLAIN,)])[0, 0]
        ends = children.in_child(in_and_out, functools.partial(JOBS[name], arguments.rows, 8))
        row = [name, f"{plain:.0f}", f"{peak:.0f}", f"{one:.0f} + {ends:.0f}", f"{peak / (one + ends):.2f}x"]
        row += [
            f"{longer / seconds:.2f}x",
            "" if arguments.uncapped else under_a_cap(job, large.cap_for(plain / PIECES)),
        ]
        print(f"| {' | '.join(row)} |", flush=True)
