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
_RANDOM = ("attention", "regularization", "rnn")  # Those with Dropout and its kin.
_AXES = ("axis", "axes", "_attention_axes")
_ANY_RANK = (keras.layers.InputLayer, keras.layers.Reshape, keras.layers.Rescaling)


def is_row_wise(model: Any) -> bool:
    """False for whatever runs the user's own code."""
    if anatomy.overrides(model, "predict_step") or anatomy.fixed_batch_size(model):
        return False
    return all(map(_is_row_wise, anatomy.layers(model)))


def is_known(layer: Any) -> bool:
    """Whether it may run in pieces without a test."""
    return all(_is_row_wise(x) and is_repeatable(x) and not x.activity_regularizer for x in anatomy.layers(layer))


def is_repeatable(layer: Any) -> bool:
    """Not if it exchanges values with other replicas, writes its own weight, or keeps state in gradients."""
    is_float8 = any(weight.overwrite_with_gradient for weight in anatomy.own_weights(layer))
    return not (
        getattr(layer, "synchronized", False) or isinstance(layer, keras.layers.SpectralNormalization) or is_float8
    )


def may_vary(layer: Any) -> bool:
    """BatchNorm and Dropout. They are all over a model, so they run in pieces though that changes their result."""
    packages = tuple(f"keras.src.layers.{package}" for package in _RANDOM)
    kinds = keras.layers.BatchNormalization | keras.layers.TorchModuleWrapper
    return isinstance(layer, kinds) or type(layer).__module__.startswith(packages)


def changes_in_pieces(layers: list[Any]) -> list[str]:
    """How training these layers on pieces differs from training them on the whole batch."""
    wrappers = (x for x in layers if isinstance(x, keras.layers.TorchModuleWrapper))
    modules = " ".join(type(module).__name__ for wrapper in wrappers for module in wrapper.module.modules())
    found = []
    if "BatchNorm" in modules or any(
        isinstance(x, keras.layers.BatchNormalization) and x.trainable for x in layers
    ):
        found.append("BatchNorm normalizes each piece by its own statistics")
    if "Dropout" in modules or any(map(anatomy.is_random, layers)):
        found.append("Dropout and other random layers draw different masks")
    return found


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
