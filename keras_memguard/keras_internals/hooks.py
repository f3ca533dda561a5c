"""Attributes that are put on a Keras object for a while, past its tracking of variables."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

_MISSING = object()


class _Patches(threading.local):
    def __init__(self) -> None:
        self.active: list[tuple[Any, dict[str, Any], dict[str, Any]]] = []  # Target, before, now.


_patches = _Patches()


def _set(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if value is _MISSING:
            vars(target).pop(name, None)
        else:
            vars(target)[name] = value


@contextlib.contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(target).get(name, _MISSING) for name in attributes}
    depth = len(_patches.active)
    try:
        _patches.active.append((target, before, attributes))
        _set(target, attributes)
        yield
    finally:
        _set(target, before)
        del _patches.active[depth:]


def _call_name(layer: Any) -> str:
    return "quantized_call" if layer.quantization_mode else "call"


def call_of(layer: Any) -> Callable[..., Any]:
    return getattr(layer, _call_name(layer))


def around_call(layer: Any, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Within this, the layer runs `wrapper(layer, call, args, kwargs)` in place of its `call`."""
    call = call_of(layer)
    wrapped = functools.wraps(call)(lambda *args, **kwargs: wrapper(layer, call, args, kwargs))
    return patched(layer, **{_call_name(layer): wrapped})


def handing_over(call: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`call(function, ...)`, during which other threads run. Only `function` sees this thread's patches."""
    patches = _patches.active[:]

    def with_patches(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for target, _, now in patches:
                stack.enter_context(patched(target, **now))
            return function(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for target, before, _ in reversed(patches):
            stack.enter_context(patched(target, **before))
        return call(with_patches, *args, **kwargs)


class Hook:
    """Stands in for a method or function of one object, in this thread, until it is removed. Hooks stack."""

    lock = threading.RLock()  # Held by whoever changes an attribute that may have hooks.

    def __init__(self, target: Any, name: str, function: Callable[..., Any]) -> None:
        self._target, self._name, self._function = target, name, function
        self._thread = threading.get_ident()
        with self.lock:
            self.replaces = vars(target).get(name)
            vars(target)[name] = self

    def is_this_threads(self) -> bool:
        return threading.get_ident() == self._thread

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_this_threads():
            return self._function(*args, **kwargs)
        cls = type(self._target)
        return (self.replaces or getattr(cls, self._name).__get__(self._target, cls))(*args, **kwargs)

    def remove(self) -> None:
        own = vars(self._target)
        with self.lock:
            above = own.get(self._name)
            if above is self and self.replaces is None:
                del own[self._name]
            elif above is self:
                own[self._name] = self.replaces
            while isinstance(above, Hook):
                if above.replaces is self:
                    above.replaces = self.replaces
                above = above.replaces
