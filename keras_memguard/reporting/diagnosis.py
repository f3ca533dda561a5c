"""When nothing helps: what happened, the figures, and the causes that they show."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from keras_memguard import backends
from keras_memguard.core import Mode, classify, format_bytes
from keras_memguard.keras_internals import anatomy, feed
from keras_memguard.memory import tracebacks
from keras_memguard.planning.budget import Budget, budget, on_host, tightest
from keras_memguard.planning.stuck import Recomputed, Stuck
from keras_memguard.reporting.causes import FEWER, SMALLER_BATCHES, Costs, Scene, causes, unweighed
from keras_memguard.step.events import Abandoned
from keras_memguard.step.job import Job

_HEADING = "keras_memguard: "
_ELSEWHERE = "Another process cannot go on, so this one stops too. Its error has the cause."
_UNTOLD = "These figures do not tell what has taken the memory."


def is_explained(error: BaseException) -> bool:
    return any(note.startswith(_HEADING) for note in getattr(error, "__notes__", ()))


def explain_lost_peer(error: BaseException) -> None:
    error.add_note(_HEADING + _ELSEWHERE)


@contextlib.contextmanager
def _if_memory_allows() -> Iterator[None]:
    """A diagnosis that finds no memory for itself must not replace the error."""
    with contextlib.suppress(MemoryError):
        yield


@_if_memory_allows()
def explain_step(event: Abandoned, stuck: Stuck, job: Job) -> None:
    """Attach the diagnosis of a step that no size could save."""
    batch, engine, error = event.batch, event.engine, event.error
    if stuck.elsewhere:
        return explain_lost_peer(error)
    model, processes = engine.model, backends.active().processes.count()
    costs = Costs(model, engine.mode == "train", stuck.measured.per_sample)
    scene = _scene(model, job, costs, is_hosts=event.failure == "host" or not stuck.rows)
    scene.computing, scene.bound, scene.metrics = bool(stuck.rows), stuck.bound, tuple(stuck.metrics)
    if job.loaders and engine.mode not in job.feeds:
        scene.loaded = batch.nbytes
    if engine.mode == "predict" and stuck.rows < batch.rows:
        scene.gathered = batch.rows * anatomy.prediction_bytes(model)
    rows, replicas, memory = stuck.rows * processes, engine.replicas * processes, _free(scene.limit)
    size, need = f"batch of {rows}", stuck.measured.needs.get(stuck.rows, 0)
    figures = f"{costs}; its step needs about {format_bytes(need)}" if need > 0 else str(costs)
    if stuck.recomputed and stuck.recomputed.need and stuck.recomputed.has_saved:
        figures += f"; with recomputing, a step needs about {format_bytes(stuck.recomputed.need)}"
    otherwise = [_UNTOLD, *unweighed(job)]
    if not rows:
        heading = f"Stopped before the process is killed: the next steps would use up {memory}."
    elif stuck.obstacle:
        heading, otherwise = f"A {size} does not fit in {memory}, and was not split: {stuck.obstacle}.", []
    elif job.options.min_batch_size and rows > replicas:
        heading, otherwise = f"A {size} does not fit in {memory}, and `min_batch_size` allows none smaller.", []
    else:
        heading, scene.rows = f"Even a {size} does not fit in {memory}.", stuck.rows
        if classify(error) == "maybe":
            heading = f"This error can mean that memory ran out. A {size} fails too, with {memory}."
    lines = causes(scene) or otherwise
    if scene.rows and lines != otherwise and not any(cure in x for x in lines for cure in (SMALLER_BATCHES, FEWER)):
        more = " Nor would more GPUs: each holds the whole model and at least one sample." * (replicas > 1)
        lines.insert(0, f"A smaller batch cannot help.{more}")
    return _add(error, heading, figures, [*lines, *(_about_recomputing(stuck.recomputed) if rows else ())])


def _about_recomputing(found: Recomputed | None) -> Iterator[str]:
    if found and found.has_saved and not found.need:
        yield "It does not fit with the activations recomputed either."
    if found and not found.is_possible:
        yield "Activations are recomputed only in a compiled step: leave `run_eagerly` and `jit_compile` unset."
    if found and found.refused:
        names = ", ".join(map(repr, found.refused[:3]))
        yield (
            f"These could not be recomputed, as a second run might differ: {names}. "
            "Draw random numbers with `keras.random`, and change neither inputs nor weights in `call`."
        )


@_if_memory_allows()
def explain_outside(error: Exception, model: Any, mode: Mode, job: Job) -> None:
    """Attach the diagnosis of an allocation that failed outside any step."""
    frames = list(tracebacks.frames(error))
    callback = next(filter(None, map(_callback_of, frames)), None)
    names = {frame.f_code.co_name for frame in frames}
    generators = any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame in frames if frame.f_back is None)
    is_loading = job.loaders and (generators or "receive" in names or any(map(feed.is_loading, frames)))
    is_building = not callback and not is_loading and not job.started.is_set()
    is_running = is_building and "call" in names  # On one row, at the last.
    tracebacks.let_go(error)
    job.devices.collect()
    costs = Costs(model, mode == "train")
    scene = _scene(model, job, costs, is_hosts=classify(error) == "host")
    scene.computing, scene.rows = is_building, int(is_running)
    lines = causes(scene)
    if callback:
        where = f"in the callback {callback}, not in a step"
        if callback.startswith("TensorBoard"):
            lines.insert(0, "Its histograms copy each weight many times over: set `histogram_freq=0`.")
    elif is_loading:
        where, lines = "in the loader, as it made a batch", lines or [SMALLER_BATCHES, *unweighed(job)]
    else:
        where = "before the first step" if is_building else "between two steps"
        lines = [*["A smaller batch cannot help."] * is_building, *lines] if lines else [_UNTOLD]
    _add(error, f"Memory ran out {where}, with {_free(scene.limit)}.", str(costs), lines)


def _add(error: BaseException, heading: str, figures: str, lines: list[str]) -> None:
    error.add_note(_HEADING + "\n".join([heading, f"  {figures}", *lines]))


def _scene(model: Any, job: Job, costs: Costs, is_hosts: bool) -> Scene:
    given, apart = job.options.memory_limit, is_hosts and job.devices.has_accelerator()
    return Scene(
        model,
        job,
        costs,
        tightest(on_host(job.devices, given)) if apart else budget(job.devices, given),
        apart=apart,
    )


def _free(limit: Budget | None) -> str:
    if limit is None:
        return "the memory that is free"
    return f"the {format_bytes(max(limit.free, 0))} free of the {format_bytes(limit.total)} {limit.name}"


def _callback_of(frame: Any) -> str | None:
    owner = frame.f_locals.get("self") if frame.f_code.co_name.startswith("on_") else None
    return f"{type(owner).__name__}.{frame.f_code.co_name}" if isinstance(owner, keras.callbacks.Callback) else None
