"""Find out at once if a release of Keras has dropped or renamed something that this folder uses."""

import importlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_memguard.keras_internals.reach import codes

# By module under `keras.src`, the attributes, local variables and keys that it has to use.
USED = {
    "activations.activations": "_keras_logits",
    "backend.common.global_state": "GLOBAL_STATE_TRACKER get_global_attribute set_global_attribute",
    "backend.common.masking": "get_keras_mask set_keras_mask",
    "backend.common.name_scope": "name_scope_stack",
    "backend.common.stateless_scope": "add_update collect_losses get_stateless_scope state_mapping stateless_scope",
    "backend.common.symbolic_scope": "symbolic_scope",
    "backend.common.variables": "_value autocast_scope",
    "callbacks.callback": "_model",
    "layers.layer": "_build_shapes_dict _call_has_training_arg _clear_losses _flatten_layers _get_own_losses "
    "_layers _loss_ids _losses _non_trainable_variables "
    "_seed_generators _tracker _trainable _trainable_variables current_call_ctx",
    "losses.loss": "apply_mask",
    "metrics.reduction_metrics": "_fn",
    "models.sequential": "_functional",
    "ops.function": "_inputs_struct _nodes_by_depth _outputs_struct _run_through_graph "
    "call_fn fill_in operation_fn",
    "ops.node": "_inbound_nodes _keras_history",
    "optimizers.base_optimizer": "_backend_update_step _get_current_learning_rate _iterations _learning_rate "
    "_trainable_variables _trainable_variables_indices _untrack_variable _variables",
    "random.seed_generator": "global_seed_generator",
    "trainers.compile_utils": "_flat_losses _user_metrics _user_weighted_metrics",
    "trainers.data_adapters.array_data_adapter": "_inputs can_convert_arrays get_tf_dataset",
    "trainers.data_adapters.array_slicing": "convert_to_sliceable",
    "trainers.data_adapters.data_adapter_utils": "class_weight_to_sample_weights is_jax_sparse is_scipy_sparse "
    "is_tensorflow_ragged is_tensorflow_sparse is_torch_tensor jax_sparse_to_tf_sparse scipy_sparse_to_tf_sparse",
    "trainers.data_adapters.tf_dataset_adapter": "_dataset",
    "trainers.epoch_iterator": "_num_batches _steps_seen",
    "trainers.trainer": "_compile_loss _compile_metrics _symbolic_build",
    "utils.tracking": "tracking_on",
}
_TRAINER = "_use_cached_eval_dataset begin_step callbacks epoch_iterator"
USED_BY_BACKEND = {
    "tensorflow": f"{_TRAINER} _maybe_symbolic_build potentially_ragged_concat reduce_per_replica",
    "jax": f"{_TRAINER} _get_jax_state _jax_state _jax_state_synced _purge_model_variables",
    "torch": _TRAINER,
}


def changed(what: str) -> str:
    return (
        f"Keras {keras.__version__} has changed what keras_memguard relies on: {what}. "
        "Upgrade keras_memguard, or install an earlier Keras."
    )


def check_keras() -> None:
    backend = keras.backend.backend()
    used = USED | {f"backend.{backend}.trainer": USED_BY_BACKEND.get(backend, "")}
    missing = [f"{module}.{name}" for module, names in used.items() for name in _missing(module, names)]
    if missing:
        raise ImportError(changed(", ".join(missing)))


def _missing(module: str, names: str) -> list[str]:
    return sorted(set(names.split()).difference(_words(f"keras.src.{module}")))


def _words(module: str) -> Iterator[Any]:
    """The names and strings in a module's compiled code. Reading that builds no model and starts no device."""
    try:
        loader: Any = importlib.import_module(module).__loader__
    except ImportError:
        return
    for code in codes(loader.get_code(module)):
        yield from code.co_names + code.co_varnames + code.co_cellvars
        yield from (value for value in code.co_consts if isinstance(value, str))
