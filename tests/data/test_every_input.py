"""Whatever plain Keras trains on, `safe_fit` trains on, whole and in pieces."""

import faults
import keras
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from models import assert_close, assert_same_history, mlp, table

from keras_memguard import safe_fit, safe_predict

QUIET = {"shuffle": False, "verbose": 0}
X, Y = table(16)
NUMBERS = np.abs(X * 3).round()
DTYPES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float64 longdouble complex64 object >f4 >i4"
)
ARRAYS = {name: NUMBERS.astype(name) for name in DTYPES.split()} | {
    "bfloat16": NUMBERS.astype(ml_dtypes.bfloat16),
    "float8": NUMBERS.astype(ml_dtypes.float8_e4m3fn),
    "mixed columns": pd.DataFrame(NUMBERS).astype({0: "int8", 1: "uint64", 2: "float16"}),
}


def plainly(call):
    try:
        return call()
    except Exception:
        pytest.skip("plain Keras does not take it on this back end")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARRAYS)
def test_dtypes(name):
    x, plain, model = ARRAYS[name], mlp(), mlp()
    expected = plainly(lambda: plain.fit(x, Y, 8, **QUIET))
    assert_same_history(safe_fit(model, x, Y, 8, **QUIET), expected)
    with faults.above(4):
        assert_close(safe_predict(model, x, 8, verbose=0), plain.predict(x, verbose=0))


def grain_rows():
    return pytest.importorskip("grain").MapDataset.source(list(zip(X, Y, strict=True)))


def grain_loader():
    grain = pytest.importorskip("grain")
    sampler = grain.samplers.IndexSampler(len(X), num_epochs=1)
    return grain.DataLoader(data_source=grain_rows(), sampler=sampler, operations=[grain.transforms.Batch(8)])


def loader_with_no_length():
    from torch.utils.data import DataLoader, IterableDataset

    class Rows(IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    return DataLoader(Rows(), batch_size=8)


LOADERS = {
    "Grain's MapDataset": lambda: grain_rows().batch(8),
    "Grain's IterDataset": lambda: grain_rows().to_iter_dataset().batch(8),
    "Grain's DataLoader": grain_loader,
    "torch's DataLoader with no length": loader_with_no_length,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LOADERS)
def test_loaders(name):
    make, plain, model = LOADERS[name], mlp(), mlp()
    expected = plain.fit(make(), validation_data=make(), epochs=2, **QUIET)
    assert_same_history(safe_fit(model, make(), validation_data=make(), epochs=2, **QUIET), expected)
    assert_close(safe_predict(model, make(), verbose=0), plain.predict(X, verbose=0))
    with faults.above(4):
        assert safe_fit(model, make(), validation_data=make(), **QUIET).memguard.batch_size == 4
    plain.optimizer.learning_rate = keras.ops.convert_to_numpy(plain.optimizer.learning_rate) / 2
    plain.fit(X, Y, 4, **QUIET)
    assert_close(model.get_weights(), plain.get_weights())
