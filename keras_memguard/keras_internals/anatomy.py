"""What a Keras model is made of."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state

from keras_memguard.keras_internals import reach
from keras_memguard.keras_internals.hooks import Hook

KERAS_VERSION = tuple(int(part) for part in keras.__version__.split(".")[:2])


def check_model(model: Any) -> None:
    if isinstance(model, keras.Model):
        return
    modules = [cls.__module__ for cls in type(model).__mro__]
    if any(name.startswith(("tf_keras", "tensorflow.python.keras", "keras.engine")) for name in modules):
        raise TypeError(
            "keras_memguard needs a Keras 3 model, and this is a Keras 2 model. Build it with "
            f"`import keras`, not `tf_keras`, and unset TF_USE_LEGACY_KERAS. Received: model={model}"
        )
    raise TypeError(f"Expected `model` to be a `keras.Model`. Received: {type(model)}")


def unhooked(model: Any, name: str) -> Any:
    """An attribute of the model as it would be without this package."""
    own = vars(model).get(name)
    while isinstance(own, Hook):
        own = own.replaces
    return own or getattr(type(model), name).__get__(model, type(model))


def overrides(model: Any, name: str) -> bool:
    """Whether the model's class, or the model itself, has its own version of a method."""
    return getattr(unhooked(model, name), "__func__", None) is not getattr(keras.Model, name)


def has_own_steps(model: Any, mode: str) -> bool:
    """Whether steps are made in a way that an engine would not reproduce."""
    uses_nnx = keras.backend.backend() == "jax" and keras.config.is_nnx_enabled()
    return uses_nnx or overrides(model, f"make_{mode}_function")


def layers(model: Any) -> list[Any]:
    return model._flatten_layers()


def layers_in_reach(model: Any) -> list[Any]:
    """Also those that the user's code calls without the model owning them."""
    return unique(x for layer in reach.attachments(model) if isinstance(layer, keras.Layer) for x in layers(layer))


def unique(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


def optimizers(model: Any, attached: Iterable[Any] | None = None) -> list[Any]:
    """Every optimizer in reach, wrapped ones too, `model.optimizer` first."""
    near = [getattr(model, "optimizer", None), *(reach.attachments(model) if attached is None else attached)]
    found = [value for value in near if isinstance(value, keras.Optimizer)]
    for optimizer in found:
        found.extend(_wrapped(optimizer))
    return unique(found)


def _wrapped(optimizer: Any) -> list[Any]:
    values = [v if isinstance(v, list | tuple) else [v] for v in vars(optimizer).values()]
    return [value for group in values for value in group if isinstance(value, keras.Optimizer)]


def updaters(model: Any) -> list[Any]:
    """The optimizers that update weights themselves; a GAN's `model.optimizer` is never built."""
    own = [optimizer for optimizer in optimizers(model) if not _wrapped(optimizer)]
    return sorted(own, key=lambda optimizer: not optimizer.built)


def counter(optimizer: Any) -> Any:
    """The variable behind `optimizer.iterations`."""
    return optimizer._iterations


def settings(model: Any, found: list[Any]) -> list[Any]:
    """Rates, counters and metrics: what belongs to the user's present batch, whatever the weights do."""
    owned = [value for optimizer in found for value in (counter(optimizer), optimizer._learning_rate)]
    return [value for value in owned if isinstance(value, keras.Variable)] + model.metrics_variables


def written(model: Any, attached: list[Any], found: list[Any], mode: str) -> list[Any]:
    """The variables that a step may write. Keras's own code leaves frozen weights alone; the user's may not."""
    variables, training, own_step = model.metrics_variables, mode == "train", overrides(model, f"{mode}_step")
    for layer in layers(model):
        variables += layer_state(layer)
        if (training and reach.is_users(layer)) or (own_step and layer is model):
            variables += layer.variables
    if training:
        variables += model.trainable_variables
    for optimizer in found:
        variables += optimizer.variables + list(optimizer._trainable_variables)
    if training or own_step:
        tracked = set(map(id, model.variables + layers(model)))
        loose = (v for x in attached if id(x) not in tracked for v in variables_of(x))
        variables += [variable for variable in loose if id(variable) not in tracked]
    return unique(variables)


def layer_state(layer: Any) -> list[Any]:
    """The layer's own seeds and statistics."""
    has_constants = layer.quantization_mode not in (None, "float8")  # Its kernels are among the non-trainable.
    return [x.state for x in layer._seed_generators] + (
        [] if has_constants else list(layer._non_trainable_variables)
    )


def variables_of(value: Any) -> list[Any]:
    if isinstance(value, keras.random.SeedGenerator):
        return [value.state]
    if isinstance(value, keras.Layer | keras.Metric):
        return value.variables
    return [value] if isinstance(value, keras.Variable) else []


def global_seed() -> list[Any]:
    generator = global_state.get_global_attribute("global_seed_generator")
    return [generator.state] if generator else []


def nbytes(variables: Iterable[Any]) -> int:
    return sum(math.prod(v.shape) * itemsize(v.dtype) for v in variables)


def itemsize(dtype: str) -> int:
    return 8 if dtype == "string" else np.dtype(dtype).itemsize


def held_bytes(model: Any) -> int:
    """The size of the weights, and of as much of the optimizer's state as has been made."""
    return nbytes(model.weights + getattr(getattr(model, "optimizer", None), "variables", []))


def own_weights(layer: Any) -> list[Any]:
    return layer._trainable_variables + layer._non_trainable_variables


def optimizer_bytes(model: Any) -> int:
    """The size of the optimizers' state, found without allocating any that is not built yet."""
    found = updaters(model)
    if not found or found[0].built:
        return nbytes(unique(v for optimizer in found for v in optimizer.variables))
    sizes = []

    def add_variable(shape: Any, initializer: Any = None, dtype: Any = None, **_: Any) -> None:
        sizes.append(math.prod(shape) * itemsize(dtype or keras.config.floatx()))

    twin = type(found[0]).from_config({**found[0].get_config(), "learning_rate": 0.1})
    vars(twin)["add_variable"] = add_variable
    twin.build(model.trainable_variables)
    return sum(sizes)


class Unbuilt:
    """Takes optimizers back to before their `build`, which a failure leaves half done."""

    def __init__(self, found: Iterable[Any]) -> None:
        self._saved = [
            (optimizer, optimizer._variables[:], dict(vars(optimizer)))
            for optimizer in found
            if not optimizer.built
        ]

    def restore(self) -> None:
        built = [entry for entry in self._saved if entry[0].built or len(entry[0]._variables) > len(entry[1])]
        for optimizer, variables, attributes in built:
            for variable in optimizer._variables[len(variables) :]:
                optimizer._untrack_variable(variable)
            for name in set(vars(optimizer)) - set(attributes):
                delattr(optimizer, name)
            vars(optimizer).update(attributes)
            optimizer._trainable_variables_indices.clear()


def losses(model: Any) -> list[Any]:
    """The losses given to `compile`, as objects or functions."""
    given = keras.tree.flatten(vars(model).get("loss"))
    return [keras.losses.get(loss) for loss in given if loss is not None and loss not in _BY_SHAPE]


_BY_SHAPE = ("crossentropy", "ce")  # Keras picks these by the shapes; all are means.


def is_summed(loss: Any) -> bool:
    """Whether the gradient of this loss grows with the batch."""
    return getattr(loss, "reduction", "mean") in ("sum", "none", None)


def compiled_metrics(model: Any) -> list[Any]:
    return model._compile_metrics.metrics if model._compile_metrics else []


def is_half_precision(model: Any) -> bool:
    return any("16" in (layer.compute_dtype or "") for layer in layers(model))


def batch_norms(model: Any) -> list[Any]:
    """The BatchNorm layers that train on the statistics of the batch."""
    return [x for x in layers(model) if isinstance(x, keras.layers.BatchNormalization) and x.trainable]


def sees_one_value(batch_norm: Any) -> bool:
    """Whether one sample gives this layer a single value per channel, which it would turn into 0."""
    shape = list(next(iter((batch_norm._build_shapes_dict or {}).values()), (None, None)))
    shape[batch_norm.axis] = 1
    return all(size == 1 for size in shape[1:])


def is_random(layer: Any) -> bool:
    """Whether the layer itself draws random numbers in training."""
    rates = (getattr(layer, name, None) for name in ("rate", "dropout", "recurrent_dropout"))
    given = [rate for rate in rates if isinstance(rate, int | float)]
    return bool(layer._seed_generators) and (any(given) or not given)


def fixed_batch_size(model: Any) -> int | None:
    # A Sequential with no `Input` makes one from the first batch that it sees, and tracks it after its layers.
    if isinstance(model, keras.Sequential) and model._layers[:1] != model._tracker.config["layers"][1][:1]:
        return None
    inputs = [x for x in keras.tree.flatten(signature(model)[0]) if x is not None]
    return next((x.shape[0] for x in inputs if x.shape and x.shape[0] is not None), None)


def follows_flatten(layer: Any) -> bool:
    while hasattr(layer, "input") and hasattr(layer.input, "_keras_history"):
        layer = layer.input._keras_history.operation
        if not isinstance(layer, keras.layers.Dropout):
            return isinstance(layer, keras.layers.Flatten)
    return False


def output_bytes(layer: Any) -> int:
    """What a layer of a functional model puts out for one sample, as far as its shapes are known."""
    return _per_sample([x for node in layer._inbound_nodes[-1:] for x in node.outputs])


def prediction_bytes(model: Any) -> int:
    """Likewise for the whole model."""
    return _per_sample([x for x in keras.tree.flatten(signature(model)[1]) if x is not None])


def _per_sample(tensors: list[Any]) -> int:
    return sum(math.prod(x.shape[1:]) * itemsize(x.dtype) for x in tensors if None not in x.shape[1:])


def signature(model: Any) -> tuple[Any, Any]:
    """The symbolic inputs and outputs of a functional or sequential model, else None for both."""
    inner = getattr(model, "_functional", None)
    own = vars(model if inner is None else inner)
    return own.get("_inputs_struct"), own.get("_outputs_struct")
