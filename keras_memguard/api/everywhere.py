"""`guarded`: guard every Keras call within a block, whoever makes it."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import keras

from keras_memguard.api import safe
from keras_memguard.api.calling import METHODS, Call, callbacks_in
from keras_memguard.api.guard import MemoryGuard
from keras_memguard.api.on_batch import BatchCalls
from keras_memguard.core import Mode, Options, interrupts
from keras_memguard.core.options import check_options
from keras_memguard.keras_internals.keras_call import is_validation
from keras_memguard.reporting.summary import Summary

_RUNS: dict[Mode, Callable[[Call], Any]] = {
    "train": safe.run_fit,
    "test": safe.run_evaluate,
    "predict": safe.run_predict,
}


class _Block(NamedTuple):
    options: Options
    summary: Summary
    batches: BatchCalls


_blocks: list[_Block] = []  # The latest counts.
_lock = threading.Lock()
_replaced: dict[str, Any] = {}  # What `keras.Model` itself had under each name.


@contextlib.contextmanager
def guarded(
    *,
    on_oom: str = "halve",
    lr_scaling: str = "auto",
    min_batch_size: int | None = None,
    memory_limit: int | str | None = None,
) -> Iterator[Summary]:
    """Within this, every model's `fit`, `evaluate`, `predict` and `*_on_batch` are guarded, in any thread.

    Args:
        on_oom, lr_scaling, min_batch_size, memory_limit: See `MemoryGuard`. A call that is given a
            `MemoryGuard`, and a call of `safe_fit`, keep their own.

    Yields:
        A `Summary` of the calls, with their `Report`s as `reports`.

    Example:

    ```python
    with guarded(on_oom="accumulate") as summary:
        for x, y in batches:
            model.train_on_batch(x, y)
    print(summary)
    ```
    """
    options, summary = check_options(on_oom, lr_scaling, min_batch_size, memory_limit), Summary()
    block = _Block(options, summary, BatchCalls(options, summary))
    with _lock:
        if not _blocks:
            _install()
        _blocks.append(block)
    try:
        yield summary
    finally:
        with _lock:
            _blocks[:] = [other for other in _blocks if other is not block]
            if not _blocks:
                _uninstall()
        block.batches.close()


def _install() -> None:
    for mode, name in METHODS.items():
        for each, run in ((name, _on_data), (f"{mode}_on_batch", _on_batch)):
            _replaced[each] = vars(keras.Model).get(each)
            setattr(keras.Model, each, _standing_in(getattr(keras.Model, each), mode, run))


def _uninstall() -> None:
    for name, own in _replaced.items():
        if own:
            setattr(keras.Model, name, own)
        else:
            delattr(keras.Model, name)


def _standing_in(plain: Any, mode: Mode, run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def stand_in(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = plain.__get__(model)
        for block in _blocks[-1:]:
            with interrupts.held():
                return run(block, model, mode, method, args, kwargs)
        return method(*args, **kwargs)  # Somebody has kept it beyond the block.

    return stand_in


def _on_data(block: _Block, model: Any, mode: Mode, method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = inspect.signature(method).bind(*args, **kwargs).arguments.get("callbacks")
    guards = [x for x in callbacks_in(given) if isinstance(x, MemoryGuard)]
    if is_validation(kwargs) or any(guard.given for guard in guards):  # It is a part of another call.
        return method(*args, **kwargs)
    options = {} if guards else asdict(block.options)
    if mode != "train":
        options.pop("lr_scaling", None)
    call = Call(model, mode, args, kwargs | options, method)
    try:
        return _RUNS[mode](call)
    finally:
        block.summary.add(METHODS[mode], model.name, call.report)


def _on_batch(block: _Block, model: Any, mode: Mode, method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return block.batches.run(model, mode, functools.partial(method, *args, **kwargs))
