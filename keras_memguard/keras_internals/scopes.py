"""The scopes that Keras keeps for each thread, which an error in the wrong place leaves open.

A layer call that stays open passes its `training=True` on to every later call. Within a stateless
scope, no assignment reaches a variable.
"""

import contextlib
from collections.abc import Iterator

from keras.src.backend.common import global_state

NAMES = (
    "autocast_scope",
    "current_call_ctx",
    "in_tf_graph_scope",
    "name_scope_stack",
    "stateless_scope",
    "symbolic_scope",
    "torch_device",
    "tracking_on",
)


@contextlib.contextmanager
def restored() -> Iterator[None]:
    before = {name: global_state.get_global_attribute(name) for name in NAMES}
    before["name_scope_stack"] = list(before["name_scope_stack"] or [])
    try:
        yield
    finally:
        for name, value in before.items():
            global_state.set_global_attribute(name, value)
