"""What a Keras model is made of. Read only; `tests/test_keras_internals.py` pins what is private."""

import inspect
import math
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state

from keras_memguard.backends.hooks import Hook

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
    return own or getattr(type(model), name).__get__(model)


def overrides(model: Any, name: str) -> bool:
    """Whether the model's class, or the model itself, has its own version of a method."""
    return getattr(unhooked(model, name), "__func__", None) is not getattr(keras.Model, name)


def has_own_steps(model: Any, mode: str) -> bool:
    """Whether steps are made in a way that an engine would not reproduce."""
    uses_nnx = keras.backend.backend() == "jax" and getattr(keras.config, "is_nnx_enabled", bool)()
    return uses_nnx or overrides(model, f"make_{mode}_function")


def layers(model: Any) -> list[Any]:
    return model._flatten_layers()


def attachments(model: Any) -> Iterator[Any]:
    """The objects that a step can reach: attributes of any layer, and the names `train_step` uses."""
    roots = [value for layer in layers(model) for value in vars(layer).values()]
    if overrides(model, "train_step") and inspect.isfunction(step := _unwrapped(model.train_step)):
        names = inspect.getclosurevars(step)
        roots += [*names.nonlocals.values(), *names.globals.values()]
    seen: set[int] = set()
    for value in roots:
        if isinstance(value, dict | list | tuple):
            # Longer ones are data, such as a vocabulary.
            if 0 < len(value) <= 1000 and id(value) not in seen:
                seen.add(id(value))
                roots.extend(value.values() if isinstance(value, dict) else value)
        elif value is not None:
            yield value


def _unwrapped(method: Any) -> Any:
    method = inspect.unwrap(method)
    return getattr(method, "__func__", method)


def unique(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


def optimizers(model: Any, attached: Iterable[Any] | None = None) -> list[Any]:
    """Every optimizer in reach, wrapped ones too, `model.optimizer` first."""
    reach = [getattr(model, "optimizer", None), *(attachments(model) if attached is None else attached)]
    found = [value for value in reach if isinstance(value, keras.Optimizer)]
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


def written(model: Any, found: list[Any], training: bool) -> list[Any]:
    """The variables that a step may write: frozen weights are not among them, but seeds are."""
    variables = model.metrics_variables
    for layer in layers(model):
        variables += [generator.state for generator in layer._seed_generators]
        # Outside training, BatchNorm only reads its statistics.
        if layer.trainable and (training or not isinstance(layer, keras.layers.BatchNormalization)):
            variables += layer._non_trainable_variables
        elif getattr(layer, "stateful", False):
            variables += layer.variables
    if training:
        variables += model.trainable_variables
        for optimizer in found:
            variables += optimizer.variables + list(optimizer._trainable_variables)
    return unique(variables)


def global_seed() -> list[Any]:
    generator = global_state.get_global_attribute("global_seed_generator")
    return [generator.state] if generator else []


def nbytes(variables: Iterable[Any]) -> int:
    return sum(math.prod(v.shape) * _itemsize(v.dtype) for v in variables)


def _itemsize(dtype: str) -> int:
    return 8 if dtype == "string" else np.dtype(dtype).itemsize


def own_weights(layer: Any) -> list[Any]:
    return layer._trainable_variables + layer._non_trainable_variables


def optimizer_bytes(model: Any) -> int:
    """The size of the optimizers' state, found without allocating any that is not built yet."""
    found = updaters(model)
    if not found or found[0].built:
        return nbytes(unique(v for optimizer in found for v in optimizer.variables))
    sizes = []

    def add_variable(shape: Any, initializer: Any = None, dtype: Any = None, **_: Any) -> None:
        sizes.append(math.prod(shape) * _itemsize(dtype or keras.config.floatx()))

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

    def restore(self) -> bool:
        """Returns whether any had been built since."""
        built = [entry for entry in self._saved if entry[0].built or len(entry[0]._variables) > len(entry[1])]
        for optimizer, variables, attributes in built:
            for variable in optimizer._variables[len(variables) :]:
                optimizer._untrack_variable(variable)
            for name in set(vars(optimizer)) - set(attributes):
                delattr(optimizer, name)
            vars(optimizer).update(attributes)
            optimizer._trainable_variables_indices.clear()
        return bool(built)


def losses(model: Any) -> list[Any]:
    """The losses given to `compile`, as objects or functions."""
    given = keras.tree.flatten(vars(model).get("loss"))
    return [keras.losses.get(loss) for loss in given if loss is not None and loss not in _BY_SHAPE]


_BY_SHAPE = ("crossentropy", "ce")  # Keras picks these by the shapes; all are means.


def is_summed(loss: Any) -> bool:
    """Whether the gradient of this loss grows with the batch."""
    return getattr(loss, "reduction", "mean") in ("sum", "none", None)


def batch_norms(model: Any) -> list[Any]:
    """The BatchNorm layers that train on the statistics of the batch."""
    return [x for x in layers(model) if isinstance(x, keras.layers.BatchNormalization) and x.trainable]


def sees_one_value(batch_norm: Any) -> bool:
    """Whether one sample gives this layer a single value per channel, which it would turn into 0."""
    shape = list(next(iter((batch_norm._build_shapes_dict or {}).values()), (None, None)))
    shape[batch_norm.axis] = 1
    return all(size == 1 for size in shape[1:])


def is_random(model: Any) -> bool:
    """Whether any layer draws random numbers in training."""
    rates = ("rate", "dropout", "recurrent_dropout")
    for layer in layers(model):
        given = [getattr(layer, name) for name in rates if isinstance(getattr(layer, name, None), int | float)]
        if layer._seed_generators and (any(given) or not given):
            return True
    return False


def fixed_batch_size(model: Any) -> int | None:
    inputs = [x for x in keras.tree.flatten(signature(model)[0]) if x is not None]
    return next((x.shape[0] for x in inputs if x.shape and x.shape[0] is not None), None)


def output_bytes(layer: Any) -> int:
    """What a layer of a functional model puts out for one sample, as far as its shapes are known."""
    outputs = [x for node in layer._inbound_nodes[-1:] for x in node.outputs if None not in x.shape[1:]]
    return sum(math.prod(x.shape[1:]) * _itemsize(x.dtype) for x in outputs)


def signature(model: Any) -> tuple[Any, Any]:
    """The symbolic inputs and outputs of a functional or sequential model, else None for both."""
    inner = getattr(model, "_functional", None)
    own = vars(model if inner is None else inner)
    return own.get("_inputs_struct"), own.get("_outputs_struct")
