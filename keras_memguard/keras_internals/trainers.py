"""What the trainer of each back end keeps to itself."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend import compute_output_spec as compute_output_spec
from keras.src.backend import device_scope
from keras.src.backend.common.stateless_scope import get_stateless_scope as get_stateless_scope
from keras.src.trainers.data_adapters import data_adapter_utils

from keras_memguard.core import classify
from keras_memguard.keras_internals import anatomy
from keras_memguard.keras_internals.feed import Feed
from keras_memguard.keras_internals.hooks import Hook, patched
from keras_memguard.memory.tracebacks import let_go

_trainer = importlib.import_module(f"keras.src.backend.{keras.backend.backend()}.trainer")

# The lists of values that JAX's trainer hands to a step.
JAX_GROUPS = {
    "train": ("trainable_variables", "non_trainable_variables", "optimizer_variables", "metrics_variables"),
    "test": ("trainable_variables", "non_trainable_variables", "metrics_variables"),
    "predict": ("trainable_variables", "non_trainable_variables"),
}
# JAX cuts NumPy's 64-bit arrays to 32 bits. Since Keras 3.16, the user can ask for them to stay whole.
keep_64_bits = getattr(_trainer, "_keep_64bit_dtypes", lambda data: data)


def build(model: Any, data: Any) -> None:
    """Make the variables that `fit` makes before its first step. TensorFlow leaves most to the first trace."""
    getattr(model, "_maybe_symbolic_build", model._symbolic_build)(data_batch=data)


def clear_losses(model: Any) -> None:
    model._clear_losses()


def storage(variable: Any) -> Any:
    """The framework's own variable; None if it has not been made yet."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def tensorflow_reduced(outputs: Any, strategy: Any, mode: str) -> Any:
    return _trainer.reduce_per_replica(outputs, strategy, "concat" if mode == "predict" else "auto")


def tensorflow_joined(parts: list[Any]) -> Any:
    return _trainer.potentially_ragged_concat(parts)


def jax_batches(execution: Any, to_host: Any) -> list[Any] | None:
    """The batches of one execution of several steps, which Keras 3.16 stacks. None for Keras 3.15."""
    if not hasattr(data_adapter_utils, "PartialBatchList"):
        return None
    if isinstance(execution, data_adapter_utils.PartialBatchList):
        return list(execution)
    leaves = keras.tree.flatten(execution)
    count = next(len(leaf) for leaf in leaves if leaf is not None)
    columns = [[None] * count if leaf is None else to_host(leaf) for leaf in leaves]
    return [keras.tree.pack_sequence_as(execution, [column[i] for column in columns]) for i in range(count)]


def jax_note_state(model: Any, mode: str, state: Any) -> None:
    """Keras keeps copies of these lists to write back, which would miss what happens before an error."""
    vars(model)["_jax_state"] = dict(zip(JAX_GROUPS[mode], state, strict=True))


def jax_weights(model: Any) -> list[Any]:
    """The values of the trainable weights, which are not in their variables during a call."""
    taken = (getattr(model, "_jax_state", None) or {}).get("trainable_variables")
    return taken or list(map(storage, model.trainable_variables))


def jax_settle(model: Any) -> None:
    model.jax_state_sync()
    model._jax_state = None


def jax_hooks(model: Any, settle: Callable[[], None]) -> list[Hook]:
    get_state = model._get_jax_state
    sync_name = "state_sync" if anatomy.KERAS_VERSION >= (3, 16) else "jax_state_sync"
    sync = getattr(model, sync_name)

    # Whoever looks at the variables has them filled by this, as has Keras when a pass ends early.
    def settle_and_sync() -> None:
        settle()
        sync()

    # Keras empties the variables, and notes where their values are only after a step has returned.
    def note_state(purge_model_variables: bool = False, **groups: bool) -> Any:
        state = get_state(**groups)
        if purge_model_variables:
            model._jax_state = dict(zip(filter(groups.get, JAX_GROUPS["train"]), state, strict=True))
            model._jax_state_synced = False
            model._purge_model_variables(**groups)
        return state

    hooks = [Hook(model, "_get_jax_state", note_state), Hook(model, sync_name, settle_and_sync)]
    if (optimizer := getattr(model, "optimizer", None)) is not None:
        finalize, handling = optimizer.finalize_variable_values, sys.exception()

        # Keras replaces the weights by their moving average even after an error, zero as it may be.
        def finalize_if_finished(variables: Any) -> None:
            if sys.exception() in (None, handling):
                finalize(variables)

        hooks.append(Hook(optimizer, "finalize_variable_values", finalize_if_finished))
    return hooks


def torch_device() -> Any:
    """That of this thread's `keras.device`, or else Keras's default."""
    return sys.modules[device_scope.__module__].get_device()


@contextlib.contextmanager
def torch_alone(model: Any) -> Iterator[bool]:
    """Within this, the model's steps involve no other process. Yields whether they otherwise would."""
    is_distributed = getattr(model, "ddp_model", None) is not None
    with patched(model, **{"ddp_model": None, "get_metrics_result": dict} if is_distributed else {}):
        yield is_distributed


def build_hook(model: Any) -> Hook:
    """Keras builds the model from a whole batch, which may not fit."""
    build = model._symbolic_build

    def build_on_less(iterator: Any = None, data_batch: Any = None) -> None:
        if keras.backend.backend() == "torch" and data_batch is None:
            _torch_build(model, build, iterator)
        elif isinstance(getattr(iterator, "data_adapter", None), Feed):  # The iterator would copy it to the device.
            build(data_batch=iterator.data_adapter.first)
        else:
            build(iterator, data_batch)

    return Hook(model, "_symbolic_build", build_on_less)


def _torch_build(model: Any, build: Any, iterator: Any) -> None:
    """If an operation has no "meta" version, Keras really runs the batch."""
    first = functools.cache(lambda: next(iter(iterator))[-1][0])  # Each start of a loader draws a seed.

    def top(rows: int | None) -> Iterator[Any]:
        yield 0, 0, [keras.tree.map_structure(lambda x: x if rows is None or x is None else x[:rows], first())]

    # A layer that is not built yet may keep something for each row, as a stateful one does.
    sizes = (2, 1, None) if all(layer.built for layer in anatomy.layers(model)) else (None, 2, 1)
    for rows in sizes:
        unbuilt = anatomy.Unbuilt(anatomy.optimizers(model))
        try:
            return build(top(rows))
        except Exception as error:
            is_the_loaders = not first.cache_info().currsize
            if rows == sizes[-1] or is_the_loaders or (rows is None and not classify(error)):
                raise
            let_go(error)
        unbuilt.restore()
