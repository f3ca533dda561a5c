"""`safe_fit`, `safe_evaluate` and `safe_predict`: stream the arrays, add the guard, call Keras."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from keras_memguard import interrupts, streaming
from keras_memguard.backends import anatomy
from keras_memguard.backends.engine import Mode
from keras_memguard.calling import Call
from keras_memguard.collector import Collector, OutputRelay
from keras_memguard.sequence import ArraySequence
from keras_memguard.widening import widest_batch

Function = TypeVar("Function", bound=Callable[..., Any])


def _takes_arguments_of(method: Callable[..., Any]) -> Callable[[Function], Function]:
    """Show Keras's arguments in `help`. They stay `*args`, as an override may order them otherwise."""

    def decorate(function: Function) -> Function:
        model, *own = inspect.signature(function).parameters.values()
        keras_own = list(inspect.signature(method).parameters.values())[1:]
        shown = [p for p in keras_own if p.kind is p.POSITIONAL_OR_KEYWORD] + [
            p for p in own if p.kind is p.KEYWORD_ONLY
        ]
        vars(function)["__signature__"] = inspect.Signature([model, *shown])
        return function

    return decorate


def _stream(call: Call, mode: Mode, sequence: ArraySequence, padded: bool = False) -> None:
    feed = call.job.feeds[mode] = streaming.make_feed(sequence, dealt=mode != "predict", padded=padded)
    if mode != call.mode:
        call.arguments.update(validation_data=(feed,), validation_split=0.0)
        return
    call.arguments["x"] = feed
    for name in ("y", "sample_weight", "class_weight"):
        if name in call.arguments:
            call.arguments[name] = None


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
        call.job.report.streamed, call.job.report.requested_batch_size = True, train.batch_size
        _stream(call, "train", train)
    size, steps = get("validation_batch_size") or size, get("validation_steps")
    if (
        validation
        and can_validate
        and (test := streaming.as_sequence(validation, size, steps, rows=rows and rows[1]))
    ):
        _stream(call, "test", test)


@_takes_arguments_of(keras.Model.fit)
@interrupts.held()
def safe_fit(
    model: keras.Model,
    *args: Any,
    on_oom: str = "halve",
    lr_scaling: str = "auto",
    min_batch_size: int | None = None,
    memory_limit: int | str | None = None,
    **kwargs: Any,
) -> keras.callbacks.History:
    """`model.fit(...)`, which goes on when memory runs out.

    Arrays are streamed a batch at a time. A step that does not fit is undone and run again in
    pieces. If nothing fits, the back end's error is raised with a diagnosis, and the model is intact.

    Args:
        model: A compiled Keras 3 model.
        *args, **kwargs: The arguments of `model.fit`.
        on_oom, lr_scaling, min_batch_size, memory_limit: See `MemoryGuard`.

    Returns:
        Keras's `History`, with the `Report` as `history.memguard`.

    Example:

    ```python
    history = safe_fit(model, x, y, batch_size=256, epochs=10)
    print(history.memguard)
    ```
    """
    options = {"lr_scaling": lr_scaling, "min_batch_size": min_batch_size, "memory_limit": memory_limit}
    call = Call(model, "train", args, kwargs, on_oom=on_oom, **options)
    if call.can_stream:
        _stream_fit(call)
    history = call.run(
        evaluate=functools.partial(_from_callback, call, "evaluate", safe_evaluate),
        predict=functools.partial(_from_callback, call, "predict", safe_predict),
    )
    if isinstance(history, keras.callbacks.History):
        history.memguard = call.job.report
    return history


def _from_callback(fit: Call, name: str, safe: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A callback's `evaluate` or `predict` is as safe as the fit around it."""
    if kwargs.get("_use_cached_eval_dataset") or anatomy.overrides(fit.model, name):  # The fit's own validation.
        return anatomy.unhooked(fit.model, name)(*args, **kwargs)
    options = dataclasses.asdict(fit.job.options)
    return safe(fit.model, *args, **kwargs, on_oom=options["on_oom"], memory_limit=options["memory_limit"])


@_takes_arguments_of(keras.Model.evaluate)
@interrupts.held()
def safe_evaluate(
    model: keras.Model,
    *args: Any,
    on_oom: str = "halve",
    min_batch_size: int | None = None,
    memory_limit: int | str | None = None,
    **kwargs: Any,
) -> Any:
    """`model.evaluate(...)`, with arrays streamed and batches split if they do not fit.

    Args:
        model: A compiled Keras 3 model.
        *args, **kwargs: The arguments of `model.evaluate`.
        on_oom, min_batch_size, memory_limit: See `MemoryGuard`. Any `on_oom` but `"raise"` splits.

    Returns:
        What `model.evaluate` returns.
    """
    call = Call(
        model, "test", args, kwargs, on_oom=on_oom, min_batch_size=min_batch_size, memory_limit=memory_limit
    )
    size, steps = call.arguments.get("batch_size"), call.arguments.get("steps")
    if call.can_stream and (sequence := streaming.as_sequence(call.data(), size, steps)):
        _stream(call, "test", sequence)
    return call.run()


@_takes_arguments_of(keras.Model.predict)
@interrupts.held()
def safe_predict(
    model: keras.Model,
    *args: Any,
    out: Any = None,
    on_oom: str = "halve",
    min_batch_size: int | None = None,
    memory_limit: int | str | None = None,
    **kwargs: Any,
) -> Any:
    """`model.predict(...)`, with arrays streamed, batches split, and outputs gathered on the host.

    With no `batch_size`, `steps` or `callbacks`, a light model made of Keras's own layers runs on
    larger batches than Keras's 32, as that cannot change its predictions.

    Args:
        model: A Keras 3 model.
        *args, **kwargs: The arguments of `model.predict`.
        out: An array, memmap or HDF5 dataset to fill, with a row for each sample. For several
            outputs, a list or dict of them, nested as the outputs are.
        on_oom, min_batch_size, memory_limit: See `MemoryGuard`. Any `on_oom` but `"raise"` splits.

    Returns:
        What `model.predict` returns, or the arrays of `out`.

    Example:

    ```python
    out = np.lib.format.open_memmap("masks.npy", "w+", "float32", (len(x), 512, 512, 1))
    safe_predict(model, x, out=out)
    ```
    """
    call = Call(
        model, "predict", args, kwargs, on_oom=on_oom, min_batch_size=min_batch_size, memory_limit=memory_limit
    )
    if not call.can_stream:
        if out is not None:
            raise ValueError("`out` cannot be filled by a model with a `predict` of its own. Leave it out.")
        return call.run()
    size, steps = call.arguments.get("batch_size"), call.arguments.get("steps")
    rows, widened = 0, False
    if sequence := streaming.as_sequence(call.data(), size, steps):
        if not (size or steps or call.callbacks or isinstance(call.arguments["x"], ArraySequence)):
            wide = widest_batch(model, sequence, call.job.options)
            widened, sequence.batch_size = wide > sequence.batch_size, wide
        rows = len(sequence.rows[: steps and steps * sequence.batch_size])
        _stream(call, "predict", sequence, padded=widened)
    collector = call.job.collector = Collector(out, rows, padded=widened)
    if call.callbacks:
        call.callbacks.insert(0, OutputRelay(collector))
    call.run()
    return collector.result()
