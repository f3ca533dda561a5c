"""Tell the models that are made only of layers meant to work on each row by itself.

That is no proof. But such layers draw no random numbers in inference and treat all places alike, so to test
the model it is enough to change some rows and watch the others.
"""

from typing import Any

import keras

from keras_memguard.keras_internals import anatomy

# Keras's own layers that compute on each row by itself in inference, unless given axis 0.
_PACKAGES = (
    "activations",
    "attention",
    "convolutional",
    "core.dense",
    "core.embedding",
    "core.identity",
    "core.input_layer",
    "core.masking",
    "merging",
    "normalization.batch_normalization",
    "normalization.group_normalization",
    "normalization.layer_normalization",
    "pooling",
    "preprocessing.normalization",
    "preprocessing.rescaling",
    "regularization",
    "reshaping",
    "rnn",
)
_AXES = ("axis", "axes", "_attention_axes")
_ANY_RANK = (keras.layers.InputLayer, keras.layers.Reshape, keras.layers.Rescaling)


def is_row_wise(model: Any) -> bool:
    """False for whatever runs the user's own code."""
    if anatomy.overrides(model, "predict_step") or anatomy.fixed_batch_size(model):
        return False
    return all(map(_is_row_wise, anatomy.layers(model)))


def _is_row_wise(layer: Any) -> bool:
    module = type(layer).__module__
    if module == "keras.src.models.sequential":
        return layer._functional is not None
    if module == "keras.src.models.functional":
        nodes = [node for depth in layer._nodes_by_depth.values() for node in depth]
        return all(isinstance(n.operation, keras.Layer) and not n.arguments.kwargs.get("training") for n in nodes)
    if not module.startswith(tuple(f"keras.src.layers.{package}" for package in _PACKAGES)):
        return False
    activations = [value for name, value in vars(layer).items() if name.endswith("activation") and value]
    if getattr(layer, "stateful", False) or not all(_module(a).startswith("keras.src.") for a in activations):
        return False
    axes = [a for name in _AXES if name in vars(layer) for a in keras.tree.flatten(vars(layer)[name])]
    ranks = [len(x.shape) for node in layer._inbound_nodes for x in node.outputs]
    # Without an axis of its own to work along, a layer takes that of the rows.
    if min(ranks, default=3) < (3 if ".attention." in module else 2) and not isinstance(layer, _ANY_RANK):
        return False
    return not any(
        axis == 0 or (-axis in ranks if axis else isinstance(layer, keras.layers.Softmax)) for axis in axes
    )


def _module(function: Any) -> str:
    return getattr(function, "__module__", None) or ""
