"""`safe_fit`, `safe_evaluate` and `safe_predict` as `help`, editors and type checkers see them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_memguard.api import safe

type Callbacks = Sequence[keras.callbacks.Callback] | keras.callbacks.Callback | keras.callbacks.CallbackList


def _runs[Declared: Callable[..., Any]](function: Callable[..., Any]) -> Callable[[Declared], Declared]:
    """Hand `function` the arguments just as they were given, as a model's own `fit` may order them otherwise."""

    def decorate(declared: Declared) -> Any:
        return functools.wraps(declared)(lambda *args, **kwargs: function(*args, **kwargs))

    return decorate


@_runs(safe.fit)
def safe_fit(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Callbacks | None = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Mapping[Any, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    *,
    on_oom: str = "halve",
    lr_scaling: str = "auto",
    min_batch_size: int | None = None,
    memory_limit: int | str | None = None,
) -> keras.callbacks.History:
    """`model.fit(...)`, which goes on when memory runs out.

    Arrays are streamed a batch at a time. A step that does not fit is undone and run again in
    pieces. If nothing fits, the back end's error is raised with a diagnosis, and the model is intact.

    Args:
        model: A compiled Keras 3 model.
        x, y, batch_size, ...: The arguments of `model.fit`.
        on_oom, lr_scaling, min_batch_size, memory_limit: See `MemoryGuard`.

    Returns:
        Keras's `History`, with the `Report` as `history.memguard`.

    Example:

    ```python
    history = safe_fit(model, x, y, batch_size=256, epochs=10)
    print(history.memguard)
    ```
    """


@_runs(safe.evaluate)
def safe_evaluate(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Callbacks | None = None,
    return_dict: bool = False,
    *,
    on_oom: str = "halve",
    min_batch_size: int | None = None,
    memory_limit: int | str | None = None,
) -> Any:
    """`model.evaluate(...)`, with arrays streamed and batches split if they do not fit.

    Args:
        model: A compiled Keras 3 model.
        x, y, batch_size, ...: The arguments of `model.evaluate`.
        on_oom, min_batch_size, memory_limit: See `MemoryGuard`. Any `on_oom` but `"raise"` splits.

    Returns:
        What `model.evaluate` returns.
    """


@_runs(safe.predict)
def safe_predict(
    model: keras.Model,
    x: Any,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    steps: int | None = None,
    callbacks: Callbacks | None = None,
    *,
    out: Any = None,
    on_oom: str = "halve",
    min_batch_size: int | None = None,
    memory_limit: int | str | None = None,
) -> Any:
    """`model.predict(...)`, with arrays streamed, batches split, and outputs gathered on the host.

    With no `batch_size`, `steps` or `callbacks`, a light model made of Keras's own layers runs on
    larger batches than Keras's 32, where that changes nothing but rounding.

    Args:
        model: A Keras 3 model.
        x, batch_size, ...: The arguments of `model.predict`.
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
