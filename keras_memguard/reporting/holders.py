"""What else holds memory: datasets, other models and other processes."""

import gc
import math
from collections.abc import Iterator
from typing import Any

import keras

from keras_memguard.backends import Devices
from keras_memguard.core import MIB, format_bytes
from keras_memguard.keras_internals import anatomy
from keras_memguard.memory import nvml

WORTH_SAYING = 0.05  # Of the memory.

type Advice = tuple[float, str]  # The bytes that it would save, and what to do.


def holders(model: Any, devices: Devices) -> Iterator[Advice]:
    objects = gc.get_objects()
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
    for number, card in nvml.cards(devices.cards()).items():
        for holder in card.holders[:3]:
            if holder.used is None or holder.used > (card.total or 0) * WORTH_SAYING:
                amount = "some" if holder.used is None else format_bytes(holder.used)
                whole = f"the {format_bytes(card.total)} on " if card.total else ""
                who = "Another process" if card.reserved is not None or holder.name != "unknown" else "A process"
                yield math.inf, f"{who}, {holder.name} (pid {holder.pid}), holds {amount} of {whole}GPU {number}."
