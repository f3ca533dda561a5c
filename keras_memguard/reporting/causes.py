"""Weigh what can take the memory against what is free, and give the advice that cures each."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras

from keras_memguard.core import MIB, format_bytes
from keras_memguard.keras_internals import anatomy, feed
from keras_memguard.planning.budget import HOST, Budget
from keras_memguard.reporting.holders import WORTH_SAYING, Advice, holders
from keras_memguard.step.job import Job

_SLIGHT = 0.02  # Of the memory: no cause, however little is free.
_TO_LIST_OBJECTS = 64 * MIB
_BESIDE = 1 / 4  # Of the largest cause, for another to be named too.
_KEPT_IN_TRAINING = 3  # Times its layers' outputs, that a step holds at the least.
FEWER = "Lower `batch_size`."
SMALLER_BATCHES = (
    "Lower the batch size where the loader is made: a batch can be split only after it has arrived. "
    "Arrays given to `safe_fit` are read in pieces."
)


class Costs:
    def __init__(self, model: Any, training: bool, per_sample: float | None = None) -> None:
        self.training = training
        self.weights = anatomy.nbytes(model.weights)
        self.optimizer = anatomy.optimizer_bytes(model) if training else 0
        self.gradients = anatomy.nbytes(model.trainable_weights) if training else 0
        self.state = self.weights + self.optimizer + self.gradients
        views = (keras.Model, keras.layers.Flatten, keras.layers.Reshape)
        self.outputs = {x.name: anatomy.output_bytes(x) for x in anatomy.layers(model) if not isinstance(x, views)}
        self.per_sample = per_sample or sum(self.outputs.values())
        self.is_measured = bool(per_sample)

    def __str__(self) -> str:
        parts = {"weights": self.weights, "optimizer state": self.optimizer, "gradients": self.gradients}
        text = [f"{name} {format_bytes(size)}" for name, size in parts.items() if size]
        if self.per_sample:
            text.append(
                f"activations {'' if self.is_measured else 'at least '}{format_bytes(self.per_sample)} per sample"
            )
        return ", ".join(text)


@dataclass
class Scene:
    """What is known of a shortage."""

    model: Any
    job: Job
    costs: Costs
    limit: Budget | None
    computing: bool = False  # Whether the model was being built or run.
    apart: bool = False  # Whether it is the host that is short, while the model is on an accelerator.
    rows: int = 0  # In the step, if there can be no fewer.
    bound: float = 0  # On what that step adds, a generous one.
    loaded: int = 0  # The bytes of the batch, if a loader has made it.
    gathered: int = 0  # The bytes of the batch's predictions, if they are joined from pieces.
    metrics: tuple[str, ...] = ()  # Those without which the step fits.


def causes(scene: Scene) -> list[str]:
    """What has taken the memory, the most first, with the advice for it."""
    free, total = (scene.limit.free, scene.limit.total) if scene.limit else (0, scene.costs.state)
    if scene.metrics:
        names = " and ".join(map(repr, scene.metrics))
        return [
            f"The step fits without the metric {names}. Leave it out of `compile` and compute it on predictions "
            "afterwards, or make it cheaper, as with fewer thresholds."
        ]
    found = sorted([*_in_the_data(scene), *(() if scene.apart else _in_the_model(scene))], reverse=True)
    least = max(free / 2, total * _SLIGHT, *(size * _BESIDE for size, _ in found[:1]))
    lines = [text for size, text in found if size >= least]
    could_be_the_sample = scene.rows and not scene.apart and scene.bound > free / 2
    if not lines and could_be_the_sample and free > total * _SLIGHT:  # Nothing else is left to blame.
        lines.append(_about_samples(scene))
    # Listing every object takes memory, which must neither end the process nor hide the error.
    if scene.limit and scene.limit.hard and free < _TO_LIST_OBJECTS:
        return lines
    with contextlib.suppress(MemoryError):
        lines += [
            text
            for size, text in sorted(holders(scene.model, scene.job.devices), reverse=True)
            if size >= total * WORTH_SAYING
        ]
    return lines


def unweighed(job: Job) -> list[str]:
    """What may be large, though its size is not known."""
    counts = [count for loader in job.loaders for count, size in feed.shuffle_buffers(loader) if size is None]
    return [f"A shuffle buffer holds up to {count:,} elements of unknown size." for count in counts]


def _in_the_data(scene: Scene) -> Iterator[Advice]:
    job, outputs = scene.job, scene.job.collector.nbytes if scene.job.collector else 0
    cure = "Give `safe_predict` a memmap or HDF5 dataset as `out=`, or predict a part of the data at a time."
    yield outputs, f"The predictions take {format_bytes(outputs)}. {cure}"
    yield scene.gathered, f"One batch's predictions take {format_bytes(scene.gathered)}. {FEWER} {cure}"
    yield scene.loaded, f"The loader's batch takes {format_bytes(scene.loaded)}. {SMALLER_BATCHES}"
    for count, size in (buffer for loader in job.loaders for buffer in feed.shuffle_buffers(loader)):
        text = f"A shuffle buffer of {count:,} elements holds up to {format_bytes(count * (size or 0))}."
        yield count * (size or 0), f"{text} Make it smaller, or shuffle before the `map` that loads the samples."
    grown = job.watch.grown()
    size = grown.pop(HOST, 0) - outputs
    is_allocators = scene.limit and any(scene.limit.name == f"on {place}" for place in grown)
    if is_allocators or (job.devices.has_accelerator() and not scene.apart):
        size = max(grown.values(), default=0)
    text = (
        f"The memory in use has grown by {format_bytes(max(size, 0))} since the first steps, which fitted. "
        "Look for what keeps something from each step or epoch: a list in a loader or callback, "
        "`Dataset.cache()`, a model built in a callback, the outputs of a plain `predict`."
    )
    yield size, text


def _in_the_model(scene: Scene) -> Iterator[Advice]:
    model, costs = scene.model, scene.costs
    if scene.computing:
        lines = [f"The model takes {format_bytes(costs.state)} at any batch size.", *_about_weights(model, costs)]
        if scene.job.options.on_oom == "accumulate" and costs.gradients and scene.rows:
            saving = f'`on_oom="halve"` would save about {format_bytes(costs.gradients)}'
            lines.append(f"Accumulating keeps a second copy of the gradients; {saving}.")
        yield costs.state, "\n".join(lines)
    if scene.rows:
        copies = _KEPT_IN_TRAINING if costs.training and not costs.is_measured else 1
        yield costs.per_sample * copies * scene.rows, _about_samples(scene)


def _about_weights(model: Any, costs: Costs) -> Iterator[str]:
    if costs.gradients and (copies := round(costs.optimizer / costs.gradients)):
        name = type(anatomy.updaters(model)[0]).__name__
        kept = {1: "a copy", 2: "two copies"}.get(copies, f"{copies} copies")
        saving = f"Adafactor or plain SGD would save about {format_bytes(costs.optimizer)}"
        yield f"{name} keeps {kept} of every weight as optimizer state; {saving}."
    layers = sorted(anatomy.layers(model), key=lambda layer: -anatomy.nbytes(anatomy.own_weights(layer)))
    size, *others = (anatomy.nbytes(anatomy.own_weights(layer)) for layer in [*layers[:3], model])
    if size:
        text = f"The largest layer is {layers[0].name!r} ({format_bytes(size)})"
        if anatomy.follows_flatten(layers[0]):
            text += ", after a Flatten; global pooling there would shrink it"
        rest = [
            f"{x.name!r} ({format_bytes(n)})" for x, n in zip(layers[1:3], others, strict=False) if n > size / 4
        ]
        yield f"{text}{', then ' * bool(rest)}{' and '.join(rest)}."


def _about_samples(scene: Scene) -> str:
    model, costs = scene.model, scene.costs
    text = "One sample is too large: crop or downscale the inputs, or train on patches."
    if any(costs.outputs.values()):
        name = max(costs.outputs, key=lambda name: costs.outputs[name])
        text += f" The largest output is that of {name!r} ({format_bytes(costs.outputs[name])} per sample)."
    if scene.job.devices.has_accelerator() and not anatomy.is_half_precision(model):
        text += '\nThe dtype policy "mixed_float16" would about halve the activations.'
    return text
