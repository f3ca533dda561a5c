"""With no batch size, predictions equal Keras's, also where its own layers mix rows."""

import faults
import keras
import numpy as np
import pytest
from keras import layers
from models import assert_close, mlp, table

from keras_memguard import safe_predict
from keras_memguard.keras_internals import row_wise

X = table(301)[0]
MIXING = {
    "attention": lambda x: layers.Attention()([x, x]),
    "additive attention": lambda x: layers.AdditiveAttention()([x, x]),
    "softmax over everything": lambda x: layers.Softmax(axis=None)(x),
    "softmax of one score a row": lambda x: layers.Activation("softmax")(layers.Reshape(())(layers.Dense(1)(x))),
}


def mixing(name):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4,))
    return keras.Model(inputs, MIXING[name](inputs))


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("listed", [False, True], ids=["known", "taken for harmless"])
def test_layers_that_mix_rows_are_neither_widened_nor_split(name, listed, monkeypatch):
    if listed:
        monkeypatch.setattr(row_wise, "_is_row_wise", lambda layer: True)
    model = mixing(name)
    for x in (X, X * 30, np.ones_like(X)):
        assert_close(safe_predict(model, x, verbose=0), model.predict(x, verbose=0))
    with faults.above(8), pytest.raises(RuntimeError, match="affect each other"):
        safe_predict(model, X, 16, verbose=0)


def test_a_model_whose_rows_are_apart_is_widened():
    model, sizes = mlp(), []
    with faults.failing(lambda mode, batch: sizes.append(batch.rows)):
        actual = safe_predict(model, X, verbose=0)
    assert set(sizes) == {len(X)}
    assert_close(actual, model.predict(X, verbose=0))
