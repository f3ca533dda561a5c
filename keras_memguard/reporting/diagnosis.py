"""When nothing helps: the numbers, and the advice that applies to them."""

import contextlib
import gc
import math
from collections.abc import Iterator
from typing import Any

import keras

from keras_memguard import backends
from keras_memguard.backends import Engine
from keras_memguard.core import MIB, Options, classify, format_bytes
from keras_memguard.keras_internals import anatomy
from keras_memguard.memory import nvml, tracebacks
from keras_memguard.planning.budget import Budget, budget
from keras_memguard.planning.foresight import Stuck

_HEADING = "keras_memguard: "
_ELSEWHERE = "Another process cannot go on, so this one stops too. Its error has the cause."
_WORTH_SAYING = 0.05  # Of the memory.

type Advice = tuple[float, str]  # The bytes that it would save, and what to do.


def is_explained(error: BaseException) -> bool:
    return any(note.startswith(_HEADING) for note in getattr(error, "__notes__", ()))


def explain_step(error: BaseException, engine: Engine, stuck: Stuck, options: Options) -> None:
    """Attach the diagnosis of a step that no size could save."""
    limit = budget(options.memory_limit)
    memory = f"the {format_bytes(limit.total)} {limit.name}" if limit else "memory"
    processes = backends.active().processes.count()
    rows, replicas = stuck.rows * processes, engine.replicas * processes
    smallest = False
    if stuck.elsewhere:
        lines = [_ELSEWHERE]
    elif stuck.obstacle:
        lines = [f"A batch of {rows} does not fit in {memory}, and was not split: {stuck.obstacle}."]
    elif classify(error) == "maybe":
        lines = ["This error can mean that the GPU has no memory left. A smaller batch did not help."]
    elif options.min_batch_size and rows > replicas:
        lines = [f"A batch of {rows} does not fit in {memory}, and `min_batch_size` allows none smaller."]
    else:
        lines, smallest = [f"Even a batch of {rows} does not fit in {memory}."], True
    costs = _Costs(engine.model, engine.mode == "train", stuck.per_sample)
    lines.append(f"  {costs}")
    if smallest:
        lines.append("A smaller batch cannot help.")
        if replicas > 1:
            lines[-1] += " Nor would more GPUs: each holds the whole model and at least one sample."
    if not stuck.elsewhere:
        accumulating = options.on_oom == "accumulate" and not stuck.obstacle
        lines += _advice(engine.model, costs, limit, smallest, accumulating)
    error.add_note(_HEADING + "\n".join(lines))


def explain_outside(error: Exception, model: Any, options: Options, started: bool) -> None:
    """Attach the diagnosis of an allocation that failed outside any step."""
    if callback := _callback_in(error):
        lines = [f"Memory ran out in the callback {callback}, not in a step, so the batch size is not the cause."]
        if callback.startswith("TensorBoard"):
            lines.append("Its histograms copy each weight many times over: set `histogram_freq=0`.")
    else:
        when = "outside a step, such as in loading data" if started else "before the first step"
        lines = [f"Memory ran out {when}, so a smaller batch cannot help."]
    limit, costs = budget(options.memory_limit), _Costs(model, training=True)
    advice = _advice(model, costs, limit)
    error.add_note(_HEADING + "\n".join([lines[0], f"  {costs}", *lines[1:], *advice]))


def explain_lost_peer(error: Exception) -> None:
    error.add_note(_HEADING + _ELSEWHERE)


def explain_leak(error: Exception, model: Any) -> None:
    advice = (
        "The model is intact: save it, and resume in a new process with `initial_epoch`. Look for what keeps "
        "something each epoch: a list in a callback or generator, `Dataset.cache()`, a model built in a callback."
    )
    error.add_note(f"{_HEADING}{_Costs(model, training=True)}\n{advice}")


def _callback_in(error: BaseException) -> str | None:
    for frame in tracebacks.frames(error):
        if frame.f_code.co_name.startswith("on_"):
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.callbacks.Callback):
                return f"{type(owner).__name__}.{frame.f_code.co_name}"
    return None


class _Costs:
    def __init__(self, model: Any, training: bool, per_sample: float | None = None) -> None:
        self.weights = anatomy.nbytes(model.weights)
        self.optimizer = anatomy.optimizer_bytes(model) if training else 0
        self.gradients = anatomy.nbytes(model.trainable_weights) if training else 0
        self.state = self.weights + self.optimizer + self.gradients
        views = (keras.Model, keras.layers.Flatten, keras.layers.Reshape)
        self.outputs = {x.name: anatomy.output_bytes(x) for x in anatomy.layers(model) if not isinstance(x, views)}
        self.per_sample = per_sample or sum(self.outputs.values())
        self._measured = bool(per_sample)

    def __str__(self) -> str:
        parts = {"weights": self.weights, "optimizer state": self.optimizer, "gradients": self.gradients}
        text = [f"{name} {format_bytes(size)}" for name, size in parts.items() if size]
        if self.per_sample:
            text.append(
                f"activations {'' if self._measured else 'at least '}{format_bytes(self.per_sample)} per sample"
            )
        return ", ".join(text)


def _advice(
    model: Any, costs: _Costs, limit: Budget | None, smallest: bool = False, accumulating: bool = False
) -> list[str]:
    found = list(_about_weights(model, costs))
    with contextlib.suppress(MemoryError):  # Listing every object takes memory, and must not hide the error.
        found.extend(_about_others(model))
    if accumulating and costs.gradients:
        saving = f'`on_oom="halve"` would save about {format_bytes(costs.gradients)}'
        found.append((costs.gradients, f"Accumulating keeps a second copy of the gradients; {saving}."))
    total = limit.total if limit else costs.state
    lines = [text for saves, text in sorted(found, reverse=True) if saves >= total * _WORTH_SAYING]
    # Not the total, of which the framework itself may hold the most.
    usable = limit.free + costs.weights + costs.optimizer if limit else 0
    if smallest and (costs.state < usable / 2 or costs.per_sample > costs.state):
        lines.extend(_about_samples(model, costs))
    return lines


def _about_weights(model: Any, costs: _Costs) -> Iterator[Advice]:
    if costs.gradients and (copies := round(costs.optimizer / costs.gradients)):
        name = type(anatomy.updaters(model)[0]).__name__
        kept = {1: "a copy", 2: "two copies"}.get(copies, f"{copies} copies")
        saving = f"Adafactor or plain SGD would save about {format_bytes(costs.optimizer)}"
        yield costs.optimizer, f"{name} keeps {kept} of every weight as optimizer state; {saving}."
    layers = sorted(anatomy.layers(model), key=lambda layer: -anatomy.nbytes(anatomy.own_weights(layer)))
    size, *others = (anatomy.nbytes(anatomy.own_weights(layer)) for layer in [*layers[:3], model])
    if size:
        text = f"The largest layer is {layers[0].name!r} ({format_bytes(size)})"
        if anatomy.follows_flatten(layers[0]):
            text += ", after a Flatten; global pooling there would shrink it"
        rest = [
            f"{x.name!r} ({format_bytes(n)})" for x, n in zip(layers[1:3], others, strict=False) if n > size / 4
        ]
        yield size * costs.state / costs.weights / 2, f"{text}{', then ' * bool(rest)}{' and '.join(rest)}."


def _about_samples(model: Any, costs: _Costs) -> Iterator[str]:
    text = "One sample is too large: crop or downscale the inputs, or train on patches."
    if any(costs.outputs.values()):
        name = max(costs.outputs, key=lambda name: costs.outputs[name])
        text += f" The largest output is that of {name!r} ({format_bytes(costs.outputs[name])} per sample)."
    yield text
    if backends.active().devices.has_accelerator() and not anatomy.is_half_precision(model):
        yield 'The dtype policy "mixed_float16" would about halve the activations.'


def _about_others(model: Any) -> Iterator[Advice]:
    devices, objects = backends.active().devices, gc.get_objects()
    if held := devices.hoarders(objects):
        yield (
            held,
            (
                f"Datasets made by `from_tensor_slices` hold {format_bytes(held)}. "
                "Pass the arrays to `safe_fit`, or use `ArraySequence`."
            ),
        )
    ours = set(map(id, model.variables))
    models = [x for x in objects if issubclass(type(x), keras.Model) and vars(x).get("built")]
    rest = [x for x in models if not ours.issuperset(map(id, x.variables))]
    variables = [v for x in rest for v in x.variables + getattr(vars(x).get("optimizer"), "variables", [])]
    if held := anatomy.nbytes(v for v in anatomy.unique(variables) if id(v) not in ours):
        yield (
            held,
            f"Other models in this process hold {format_bytes(held)}. Delete them, then call `release_memory()`.",
        )
    own = anatomy.nbytes(model.weights) + anatomy.optimizer_bytes(model)
    for device in devices.in_use():
        if (held := device.used - own) > MIB:
            yield held / 2, f"Tensors other than this model's hold {format_bytes(held)} on {device.name}."
    for number, card in enumerate(nvml.cards(dict(devices.cards().values()))):
        for holder in card.holders[:3]:
            if holder.used is None or holder.used > (card.total or 0) * _WORTH_SAYING:
                amount = "some" if holder.used is None else format_bytes(holder.used)
                whole = f"the {format_bytes(card.total)} on " if card.total else ""
                who = "Another process" if card.reserved is not None or holder.name != "unknown" else "A process"
                yield math.inf, f"{who}, {holder.name} (pid {holder.pid}), holds {amount} of {whole}GPU {number}."
