"""Keep a call's data on the host, while its steps run where the user has put them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import tensorflow as tf
from tensorflow.python.eager import context

_outside: ContextVar[str | None] = ContextVar("outside", default=None)  # The user's scope; "" for none.


@contextlib.contextmanager
def data_on_host() -> Iterator[None]:
    with users_device(), _outside.set(context.context().device_name), tf.device("/CPU:0"):
        yield


def users_device() -> contextlib.AbstractContextManager[None]:
    """Leaves `data_on_host` for a while."""
    return contextlib.nullcontext() if (name := _outside.get()) is None else _only_in(name)


@contextlib.contextmanager
def _only_in(name: str) -> Iterator[None]:
    with tf.device(None), tf.device(name):  # A scope merges with the one around it, unless it is None.
        yield
