"""The undocumented parts of Keras that `keras_internals/` leans on. A failure names what a release changed."""

import inspect
import re
from pathlib import Path

import faults
import keras
import pytest
from keras import layers, ops
from models import BACKEND, NOISY, assert_close, mlp, table

from keras_memguard import safe_fit
from keras_memguard.keras_internals import check, keras_call, scopes

X, Y = table()

PRIVATE = {
    "model": "_call_has_training_arg _clear_losses _compile_loss _compile_metrics _flatten_layers _functional "
    "_layers _symbolic_build _tracker",
    "functional": "_inputs_struct _nodes_by_depth _outputs_struct",
    "layer": "_build_shapes_dict _inbound_nodes _non_trainable_variables _seed_generators _trainable_variables",
    "loss": "_flat_losses",
    "metrics": "_user_metrics _user_weighted_metrics",
    "optimizer": "_get_current_learning_rate _iterations _learning_rate _trainable_variables "
    "_trainable_variables_indices _untrack_variable _variables",
    "variable": "_value",
}
BY_BACKEND = {
    "tensorflow": "_maybe_symbolic_build",
    "jax": "_get_jax_state _jax_state _jax_state_synced _purge_model_variables",
    "torch": "",
}


@pytest.mark.core
def test_private_attributes():
    model = mlp("adam", hidden=NOISY, metrics=["mae"])
    model.fit(X, Y, verbose=0)
    owners = [
        model,
        model._functional,
        model.layers[1],
        model._compile_loss,
        model._compile_metrics,
        model.optimizer,
        model.weights[0],
    ]
    wanted = [*zip(owners, PRIVATE.values(), strict=True), (model, BY_BACKEND[BACKEND])]
    assert [name for owner, names in wanted for name in names.split() if not hasattr(owner, name)] == []


@pytest.mark.core
def test_fit_looks_up_its_step_function_each_time():
    model, seen = mlp(), []

    def wrap(logs):
        step = model.train_function
        model.train_function = lambda *args: seen.append(args) or step(*args)

    model.fit(X, Y, 25, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=wrap)])
    assert [len(args) for args in seen[:2]] == [2 if BACKEND == "jax" else 1] * 2
    assert isinstance(seen[0][-1], list) if BACKEND == "torch" else hasattr(seen[0][-1], "__next__")


@pytest.mark.only("jax")
def test_64_bit_data_is_kept_whole_by_one_function():
    assert hasattr(keras.src.backend.jax.trainer, "_keep_64bit_dtypes") == hasattr(keras.config, "x64_mode")


def test_the_names_of_a_threads_scopes():
    source = "".join(path.read_text("utf-8") for path in Path(keras.src.__file__).parent.rglob("*.py"))
    assert [name for name in scopes.NAMES if f'"{name}"' not in source] == []


def test_validation_is_told_apart_by_its_argument():
    assert "_use_cached_eval_dataset=True" in inspect.getsource(inspect.getmodule(inspect.unwrap(keras.Model.fit)))


def test_the_rate_and_the_decay_come_from_one_method():
    weight, optimizer = keras.Variable(1.0), keras.optimizers.SGD(0.5, weight_decay=0.5)
    optimizer._get_current_learning_rate = lambda: ops.convert_to_tensor(0.1)
    optimizer.apply([ops.convert_to_tensor(1.0)], [weight])
    assert_close(ops.convert_to_numpy(weight), 1 - 0.1 * 0.5 - 0.1)


def test_activity_regularizers_are_a_mean_over_the_batch():
    layer = layers.Identity(activity_regularizer=keras.regularizers.L1(1.0))
    layer(ops.ones((4, 1)))
    assert float(layer.losses[0]) == 1


@pytest.mark.parametrize(
    ("callback", "watches"),
    [(keras.callbacks.EarlyStopping(), False), (keras.callbacks.TerminateOnNaN(), True)],
)
def test_which_callbacks_watch_batches(callback, watches):
    assert keras_call.watches_batches(callback) == watches


def test_a_release_that_has_renamed_something_is_named(monkeypatch):
    module = keras.src.optimizers.base_optimizer
    source = inspect.getsource(module).replace("_get_current_learning_rate", "_get_current_learning_rate_v2")
    monkeypatch.setattr(module.__loader__, "get_code", lambda name: compile(source, name, "exec"))
    with pytest.raises(
        ImportError, match=rf"Keras {keras.__version__} .*base_optimizer._get_current_learning_rate\."
    ):
        check.check_keras()


@pytest.mark.once
def test_the_check_lists_every_private_attribute_that_is_used():
    source = "".join(path.read_text() for path in Path(check.__file__).parent.glob("*.py"))
    used = set(re.findall(r"(?<!\bself)\.(_[a-z]\w+)", source))
    listed = " ".join([*check.USED.values(), *check.USED_BY_BACKEND.values()]).split()
    assert used.difference(listed) == {
        "_buffer_size",
        "_functions",
        "_input_dataset",
        "_getframe",
        "_replace",
    }  # Not Keras's.


@pytest.mark.core
def test_an_optimizer_that_reads_its_rate_another_way_is_never_left_unscaled():
    class Direct(keras.optimizers.SGD):
        learning_rate = property(lambda self: self._learning_rate)

    model, untrained = mlp(Direct(0.1)), mlp()
    with faults.above(8), pytest.raises(RuntimeError, match=f"Keras {keras.__version__} .*Direct reads its"):
        safe_fit(model, X, Y, 32, verbose=0)
    assert_close(model.get_weights(), untrained.get_weights(), 0)
