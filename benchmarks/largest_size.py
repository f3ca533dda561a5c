"""Does `safe_fit` end at the batch size that one would pick by hand? Models and real caps are drawn from a seed.

KERAS_BACKEND=torch python benchmarks/largest_size.py [--seed 0] [--pairs 30]

Each run has a process of its own. Plain Keras is tried at every power of two, from the requested size down.
The cap is that of TensorFlow's GPU allocator, used on the CPU, and an rlimit for JAX and torch.
"""

import argparse
import multiprocessing
import os
import random
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0", CUDA_VISIBLE_DEVICES="-1")

import keras
import numpy as np
import psutil
from keras import layers

from keras_memguard import safe_fit

REQUESTED, ROWS = 256, 512
TIMEOUT = 300  # Seconds.


def attention(x, width):
    x = layers.Dense(8)(x)
    return layers.LayerNormalization()(x + layers.MultiHeadAttention(width // 64, 4)(x, x))


def stacked(*stack):
    return lambda x, width: keras.Sequential([make(width) for make in stack])(x)


# Each gives the shape of a sample of some length, and the layers of some width.
FAMILIES = {
    "dense": (lambda n: (2 * n, 4), stacked(lambda w: layers.Dense(2 * w, "relu"), lambda w: layers.Dense(4))),
    "deep": (lambda n: (2 * n, 4), stacked(*[lambda w: layers.Dense(w // 4, "tanh")] * 5)),
    "conv": (
        lambda n: (n // 2, 32, 3),
        stacked(
            lambda w: layers.Conv2D(w // 8, 3, activation="relu"),
            lambda w: layers.BatchNormalization(),
            lambda w: layers.MaxPooling2D(),
            lambda w: layers.Conv2D(4, 3),
        ),
    ),
    "attention": (lambda n: (n, 4), attention),
    "recurrent": (lambda n: (n, 4), stacked(lambda w: layers.Dense(2 * w, "gelu"), lambda w: layers.GRU(8))),
    "heavy": (
        lambda n: (n, 4),
        stacked(lambda w: layers.Dense(2 * w, "relu"), lambda w: layers.Flatten(), lambda w: layers.Dense(48)),
    ),
}


class Pair(NamedTuple):
    family: str
    length: int
    width: int
    optimizer: str
    cap: int  # MiB.


def draw(rng):
    sizes = rng.randrange(96, 257, 8), rng.randrange(128, 321, 32)
    return Pair(rng.choice(list(FAMILIES)), *sizes, rng.choice(["adam", "sgd"]), rng.randrange(120, 400))


def build(pair):
    shape, body = FAMILIES[pair.family]
    inputs = keras.Input(shape(pair.length))
    model = keras.Model(inputs, layers.Dense(1)(layers.Flatten()(body(inputs, pair.width))))
    model.compile(pair.optimizer, "mse")
    return model


def train(pair, size, guarded, pipe):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    x = np.random.default_rng(0).random((ROWS, *FAMILIES[pair.family][0](pair.length)), "float32")
    y = x.reshape(ROWS, -1)[:, :1].copy()
    if keras.backend.backend() == "tensorflow":
        os.environ.update(TF_CPU_ALLOCATOR_USE_BFC="true", TF_CPU_BFC_MEM_LIMIT_IN_MB=str(pair.cap))
    else:
        # The framework's threads and libraries start before the cap does.
        small = pair._replace(length=32, width=64)
        build(small).fit(np.ones((8, *FAMILIES[pair.family][0](32))), np.ones(8), verbose=0)
        limit = psutil.Process().memory_info().data + pair.cap * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
    model = build(pair)
    history = (safe_fit if guarded else keras.Model.fit)(model, x, y, size, verbose=0)
    model.get_weights()  # JAX reports a failure only now.
    pipe.send(history.memguard.batch_size if guarded else size)


def run(pair, size, guarded=False):
    """The size at which training has finished, or 0."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=train, args=(pair, size, guarded, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(TIMEOUT) else 0
    except EOFError:
        return 0
    finally:
        process.kill()
        process.join()


def by_hand(pair):
    return next((size for power in range(REQUESTED.bit_length()) if (size := run(pair, REQUESTED >> power))), 0)


def compare(pair):
    sizes = by_hand(pair), run(pair, REQUESTED, guarded=True)
    print(f"{pair}: by hand {sizes[0]}, safe_fit {sizes[1]}", flush=True)
    return sizes


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pairs", type=int, default=30)
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(["keras_memguard.api"])
    rng = random.Random(arguments.seed)
    # TensorFlow sleeps for 10 s before each failure.
    with ThreadPoolExecutor(6 if keras.backend.backend() == "tensorflow" else 2) as pool:
        results = list(pool.map(compare, [draw(rng) for _ in range(arguments.pairs)]))
    ratios = [ours / plain for plain, ours in results if plain]
    outcomes = {
        "larger": sum(ratio > 1 for ratio in ratios),
        "the same": ratios.count(1),
        "half": ratios.count(0.5),
        "less": sum(0 < ratio < 0.5 for ratio in ratios),
        "not finished": ratios.count(0),
    }
    print(f"Of {len(ratios)} that plain Keras trains:", ", ".join(f"{k} {n}" for k, n in outcomes.items()))
