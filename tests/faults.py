"""Injected failures, to cover many situations quickly. The tests marked `capped` use real ones."""

import contextlib
import math
import threading
from unittest import mock

import keras

from keras_memguard import backends
from keras_memguard.planning import foresight
from keras_memguard.planning.stuck import Stuck

OUT_OF_MEMORY = "OOM when allocating tensor with shape[64,64] on GPU:0 by allocator GPU_0_bfc"


@contextlib.contextmanager
def failing(when, error=None, early=False, cured=lambda engine, batch: False):
    """Raise after each step for which `when(mode, batch)` holds: it has run, so all of it must be undone.

    A step is spared if it is `cured`. If `early`, raise in place of the step.
    `tripwire.py` fails in the middle of one. Yields the (mode, rows) of the steps that failed.
    """
    failed = []
    backend = backends.active()
    make = backend.engine

    def engine(model, mode, function):
        made = make(model, mode, function)
        run = made.run

        def run_then_fail(batch, *args):
            result = None if early else run(batch, *args)
            if batch is not None and not cured(made, batch) and when(mode, batch):
                failed.append((mode, batch.rows))
                raise error() if error else RuntimeError(OUT_OF_MEMORY)
            return run(batch, *args) if early else result

        made.run = run_then_fail
        made.many_pays_from += 1000  # Steps that run ahead would get past `when`.
        return made

    # Collecting garbage takes longer than these tests' steps.
    no_collecting = mock.patch.object(backend.devices, "collect")
    no_limit = mock.patch.object(foresight, "budget", lambda *_: None)
    with mock.patch.object(backend, "engine", engine), no_limit, no_collecting:
        yield failed


def above(rows, modes=("train", "test", "predict"), **options):
    return failing(lambda mode, batch: mode in modes and batch.rows > rows, **options)


def unless_in_pieces(rows, **options):
    """As `above`, but only the rows in a call of the model count: the whole batch's outputs fit."""
    return above(rows, cured=lambda engine, batch: batch.rows <= rows * engine.recomputer.way.pieces, **options)


def unless_recomputed(plain=0, recomputed=math.inf):
    """Training steps fit with so many rows as they are, and with so many if all is recomputed."""
    return above(
        plain, ["train"], cured=lambda engine, batch: engine.recomputer.way.share == 1 and batch.rows <= recomputed
    )


def nth(*numbers, **options):
    """Fail the training steps with these numbers, counted from 0 with repeats."""
    count = iter(range(10**9))
    return failing(lambda mode, batch: mode == "train" and next(count) in numbers, **options)


@contextlib.contextmanager
def late(*numbers):
    """The waits with these numbers fail, counted from 0 among those that come after another step's start."""
    engine, count = backends.active().engine, iter(range(10**9))

    def start(self, work, start=engine.start):
        finish = start(self, work)

        def finish_and_fail():
            result = finish()
            if next(count) in numbers:
                raise RuntimeError(OUT_OF_MEMORY)
            return result

        return finish_and_fail

    with mock.patch.object(engine, "start", start), failing(lambda *_: False):
        yield


@contextlib.contextmanager
def sharing_at_once():
    """Let even a short run share its dispatches, as a long one does."""
    backend = backends.active()
    make = backend.engine

    def engine(*args):
        made = make(*args)
        made.many_pays_from = 0 if made.many_pays_from < math.inf else math.inf
        return made

    with mock.patch.object(backend, "engine", engine):
        yield


def only_fitting(most):
    """Tell the guard that no more rows fit, without a failure."""
    foresee = foresight.Foresight.foresee

    def told(self, batch, sizes, *args):
        return foresee(self, batch, [min(sizes[0], most)], *args)

    return mock.patch.object(foresight.Foresight, "foresee", told)


def only_recomputed():
    """Tell the guard that no plain step fits, without a failure."""
    foresee = foresight.Foresight.foresee

    def told(self, batch, sizes, *args):
        if not self._engine.recomputer.way:
            raise Stuck(sizes[-1])
        return foresee(self, batch, sizes, *args)

    return mock.patch.object(foresight.Foresight, "foresee", told)


def has_nothing_of_ours(model):
    owners = [model, *model._flatten_layers(), getattr(model, "optimizer", None), model._compile_loss]
    attributes = [value for owner in filter(None, owners) for value in vars(owner).values()]
    attributes = [value for value in attributes if not isinstance(value, keras.callbacks.History)]
    return not any("keras_memguard" in str(getattr(value, "__module__", "")) for value in attributes)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("keras_memguard")]
