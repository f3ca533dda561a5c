"""What `safe_fit`, `safe_evaluate` and `safe_predict` do: stream the arrays, add the guard, call Keras."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_memguard.api.calling import Call, turn
from keras_memguard.core import interrupts
from keras_memguard.data import streaming
from keras_memguard.data.collector import Collector, OutputRelay
from keras_memguard.data.sequence import ArraySequence
from keras_memguard.keras_internals import anatomy, keras_call
from keras_memguard.planning.budget import room_to_gather
from keras_memguard.step.widening import widest_batch


def _stream_fit(call: Call) -> None:
    get, data = call.arguments.get, call.data()
    validation, rows = get("validation_data"), None
    can_validate = not anatomy.overrides(call.model, "evaluate") and not anatomy.has_own_steps(call.model, "test")
    if validation is not None:
        validation = keras.utils.unpack_x_y_sample_weight(validation)
    elif get("validation_split"):
        validation, rows = (
            data,
            streaming.split_rows(streaming.count_rows(data), call.arguments["validation_split"]),
        )
        if rows is None or not can_validate:
            return
    size, steps = get("batch_size"), get("steps_per_epoch")
    shuffle = get("shuffle", True)
    if train := streaming.as_sequence(data, size, steps, shuffle, get("class_weight"), rows and rows[0]):
        call.stream("train", train)
    size, steps = get("validation_batch_size") or size, get("validation_steps")
    if (
        validation
        and can_validate
        and (test := streaming.as_sequence(validation, size, steps, rows=rows and rows[1]))
    ):
        call.stream("test", test)


@interrupts.held()
def fit(model: keras.Model, *args: Any, **kwargs: Any) -> keras.callbacks.History:
    return run_fit(Call(model, "train", args, kwargs))


def run_fit(call: Call) -> keras.callbacks.History:
    if call.can_stream:
        _stream_fit(call)
    history = call.run(
        evaluate=functools.partial(_from_callback, call, "evaluate", evaluate),
        predict=functools.partial(_from_callback, call, "predict", predict),
    )
    if isinstance(history, keras.callbacks.History):
        history.memguard = call.report
    return history


def _from_callback(outer: Call, name: str, safe: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A callback's `evaluate` or `predict` is as safe as the fit around it."""
    if keras_call.is_validation(kwargs) or anatomy.overrides(outer.model, name):
        return anatomy.unhooked(outer.model, name)(*args, **kwargs)
    return safe(outer.model, *args, **kwargs, on_oom=outer.options.on_oom, memory_limit=outer.options.memory_limit)


@interrupts.held()
def evaluate(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    return run_evaluate(Call(model, "test", args, kwargs))


def run_evaluate(call: Call) -> Any:
    size, steps = call.arguments.get("batch_size"), call.arguments.get("steps")
    if call.can_stream and (sequence := streaming.as_sequence(call.data(), size, steps)):
        call.stream("test", sequence)
    return call.run()


@interrupts.held()
def predict(model: keras.Model, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    return run_predict(Call(model, "predict", args, kwargs), out)


def run_predict(call: Call, out: Any = None) -> Any:
    if not call.can_stream:
        if out is not None:
            raise ValueError("`out` cannot be filled by a model with a `predict` of its own. Leave it out.")
        return call.run()
    size, steps = call.arguments.get("batch_size"), call.arguments.get("steps")
    rows, widened = 0, False
    if sequence := streaming.as_sequence(call.data(), size, steps):
        if not (size or steps or call.callbacks or isinstance(call.arguments["x"], ArraySequence)):
            with turn(call.model, call.mode):
                wide = widest_batch(call.model, sequence, call.options)
            widened, sequence.batch_size = wide > sequence.batch_size, wide
        rows = len(sequence.rows[: steps and steps * sequence.batch_size])
        call.stream("predict", sequence, padded=widened)
    collector = Collector(
        out, rows, widened, functools.partial(room_to_gather, call.devices, call.options.memory_limit)
    )
    if call.callbacks:
        call.callbacks.insert(0, OutputRelay(collector))
    call.run(collector)
    return collector.result()
