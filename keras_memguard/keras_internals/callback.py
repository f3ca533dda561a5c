"""The base of this package's callbacks."""

from typing import Any

import keras

from keras_memguard.keras_internals import anatomy, feed, keras_call


class Watcher(keras.callbacks.Callback):
    _UNPICKLED: tuple[str, ...] = ()  # The attributes that belong to a running call.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_model", *self._UNPICKLED))

    def set_model(self, model: Any) -> None:
        anatomy.check_model(model)
        super().set_model(model)

    @property
    def watched(self) -> Any:
        """`self.model` without its side effect on JAX, which writes the whole state back into the variables."""
        return self._model

    def suspects(self) -> tuple[Any, list[Any], list[Any]]:
        """What may hold on to memory in the present `fit`: the model, the other callbacks and the loaders."""
        others = [x for x in keras_call.callbacks() if not isinstance(x, Watcher)]
        return self.watched, others, feed.loaders_among(keras_call.arguments())

    @property
    def epochs(self) -> int:
        return int((self.params or {}).get("epochs") or 1)
