"""The base of this package's callbacks."""

from typing import Any

import keras

from keras_memguard.keras_internals import anatomy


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

    @property
    def epochs(self) -> int:
        return int((self.params or {}).get("epochs") or 1)
