"""Arrays never go to the device whole, and are never copied whole on the host."""

import children
import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import zoo
from children import MIB, Child, in_child
from keras import layers
from models import assert_close, assert_same_model, mlp, table

from keras_memguard import ArraySequence, MemoryLogger, safe_evaluate, safe_fit, safe_predict
from keras_memguard.data import rows

only, capped = pytest.mark.only, pytest.mark.capped
QUIET = {"shuffle": False, "verbose": 0}
DEVICE_MB = 24


def images(count, dtype="float32"):
    return np.random.default_rng(0).random((count, 32, 32, 16), "float32").astype(dtype)  # 64 KiB each.


def classifier():
    stack = [
        layers.Conv2D(2, 1, 4, activation="relu"),
        layers.Conv2D(2, 3),
        layers.Flatten(),
        layers.Dense(20, "softmax"),
    ]
    return zoo.compiled(
        lambda: keras.Sequential(stack), "adam", "sparse_categorical_crossentropy", jit_compile=False
    )


def large_arrays():
    return classifier(), {"x": images(800), "y": np.arange(800) % 20, "batch_size": 2}


def unet():
    def make():
        inputs = keras.Input((32, 32, 16))
        skip = layers.BatchNormalization()(layers.Conv2D(2, 1, 2, use_bias=False)(inputs))
        deep = layers.UpSampling2D()(layers.Conv2D(2, 1, activation="relu")(layers.MaxPooling2D()(skip)))
        return keras.Model(inputs, layers.Conv2D(1, 1)(layers.Concatenate()([skip, deep])))

    x = images(500, "float64")
    callbacks = [
        keras.callbacks.EarlyStopping("loss", min_delta=1e9, patience=1),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
    ]
    arguments = {"x": x, "y": x[:, ::2, ::2, :1], "batch_size": 25, "epochs": 9, "callbacks": callbacks}
    return zoo.compiled(make, "sgd", "mse", jit_compile=False), arguments


def clicks():
    """Half of a table that is twice too large."""
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 9, (800_000, 12))).add_prefix("c")

    def make():
        inputs = {name: keras.Input((1,), dtype="int64", name=name) for name in frame}
        with keras.device("cpu"):  # The small device cannot update an embedding.
            tables = [layers.Embedding(9, 1)(column) for column in inputs.values()]
        joined = layers.Concatenate()(tables)
        return keras.Model(inputs, layers.Dense(1)(layers.Flatten()(joined)))

    half = frame.iloc[:400_000]
    arguments = {"x": {name: half[name] for name in half}, "y": half["c0"] / 9, "batch_size": 4000}
    return zoo.compiled(make, "sgd", "mse", jit_compile=False), arguments


def large_validation_data():
    x, y = images(800), np.arange(800) % 20
    return classifier(), {"x": x[:32], "y": y[:32], "validation_data": (x, y)}


def large_validation_split():
    return classifier(), {"x": images(800), "y": np.arange(800) % 20, "validation_split": 0.96}


def own_fit_with_validation():
    model, arguments = large_validation_data()
    model.__class__ = type("Own", (keras.Sequential,), {"fit": lambda self, **kw: keras.Sequential.fit(self, **kw)})
    return model, arguments


def run_case(case, library, guarded):
    if library:
        children.use_small_device(library, DEVICE_MB)
    keras.utils.set_random_seed(0)
    model, arguments = case()
    try:
        history = safe_fit(model, **arguments, **QUIET) if guarded else model.fit(**arguments, **QUIET)
    except Exception as error:
        return str(error)
    return model.get_weights(), history.history, getattr(history, "memguard", None)


@capped
@only("tensorflow")
@pytest.mark.parametrize(
    "case",
    [large_arrays, unet, clicks, large_validation_data, large_validation_split, own_fit_with_validation],
)
def test_arrays_larger_than_the_device(case, small_device):
    plain, guarded = (Child(run_case, case, small_device, guarded) for guarded in (False, True))
    expected = run_case(case, None, False)[:2]
    *results, report = guarded.result()
    assert_close(results, expected)
    assert report.events == []
    assert (report.batch_size, report.learning_rate_scale) == (report.requested_batch_size, 1)
    assert "Dst tensor is not initialized" in plain.result()


def sequence_in_plain_fit(library):
    children.use_small_device(library, DEVICE_MB)
    model, arguments = unet()
    sequence = ArraySequence(arguments.pop("x"), arguments.pop("y"), batch_size=arguments.pop("batch_size"))
    arguments["callbacks"].append(MemoryLogger())
    history = model.fit(sequence, **arguments, **QUIET).history
    return model.get_weights(), history


@capped
@only("tensorflow")
def test_an_array_sequence_replaces_from_tensor_slices(small_device):
    child = Child(sequence_in_plain_fit, small_device)
    expected = run_case(unet, None, False)[0]
    weights, history = child.result()
    assert_close(weights, expected)
    assert 0 < history["gpu_mem_mb"][-1] <= history["gpu_peak_mb"][-1] < DEVICE_MB


def predict_much(predict, folder=None):
    """Each batch fits; 150 MiB of outputs, and their joined copy, do not."""
    children.cap(64 if children.BACKEND == "tensorflow" else 260)  # JAX may start up to 50 MiB of threads.
    model = zoo.compiled(lambda: keras.Sequential([keras.Input((4,)), layers.Dense(2**13)]), "sgd", "mse")
    x = table(4800)[0]
    expected = model.predict(x[::97], verbose=0)
    if folder is None:
        return np.allclose(predict(model, x, 64, verbose=0)[::97], expected, atol=1e-5)
    with h5py.File(folder / "out.h5", "w") as file:
        out = file.create_dataset("out", (4800, 2**13), "float32")
        return predict(model, x, 64, verbose=0, out=out) is out and np.allclose(out[::97], expected, atol=1e-5)


@capped
def test_outputs_that_overflow_only_together(tmp_path):
    plain = Child(predict_much, keras.Model.predict)
    assert in_child(predict_much, safe_predict)
    assert in_child(predict_much, safe_predict, tmp_path)
    with pytest.raises((AssertionError, ChildProcessError), match=r"(?i)allocat|OOM|died"):
        plain.result()


def test_out_is_checked():
    model, x = zoo.two_heads(), {"a": table()[0], "b": table(columns=2)[0]}
    out = [np.zeros((50, 1)), np.zeros((50, 3), "float16")]
    safe_predict(model, x, verbose=0, out=out)
    assert_close(out, model.predict(x, verbose=0), 1e-3)
    for wrong in ([out[0][:49], out[1]], [out[0], out[1].astype(int)], [out[0], out[0]]):
        with pytest.raises(ValueError, match="Expected `out` to hold 50 rows"):
            safe_predict(model, x, verbose=0, out=wrong)
    batches = (({name: rows[i : i + 7] for name, rows in x.items()},) for i in range(0, 50, 7))
    assert_close(safe_predict(model, batches, verbose=0), model.predict(x, verbose=0))


COLUMNS = 4096


def write(path, count, dtype):
    block = np.random.default_rng(0).random((1024, COLUMNS)).astype(dtype)
    with h5py.File(path, "w") as file:
        data = file.create_dataset("x", (count, COLUMNS), dtype)
        for start in range(0, count, 1024):
            data[start : start + 1024] = block
        return data.id.get_offset()


def extra_memory(kind, path, offset, count, dtype, limit=None):
    """The kernel's figure for what a shuffled, validated epoch adds to the process."""
    mapped = np.memmap(path, dtype, "r", offset, (count, COLUMNS))
    x = {
        "array": lambda: np.fromfile(path, dtype, count * COLUMNS, offset=offset).reshape(count, -1),
        "frame": lambda: pd.DataFrame(np.asarray(mapped), copy=True),
        "memmap": lambda: mapped,
        "hdf5": lambda: h5py.File(path)["x"],
        "hdf5, open for writing": lambda: h5py.File(path, "r+")["x"],
    }[kind]()
    model = zoo.compiled(
        lambda: keras.Sequential([keras.Input((COLUMNS,)), layers.Dense(1)]), keras.optimizers.SGD(1e-5), "mse"
    )
    y = np.ones(count)
    safe_fit(model, np.ones((2560, COLUMNS)), y[:2560], 256, validation_split=0.2, verbose=0)
    if limit:
        children.limit_data(limit)
        with pytest.raises(MemoryError):
            model.fit(x, y, 256, verbose=0)
    before = children.reset_high_water()
    history = safe_fit(model, x, y, 256, validation_split=0.25, verbose=0)
    assert np.isfinite(history.history["val_loss"][0])
    return children.high_water() - before


@capped
@pytest.mark.once
@pytest.mark.slow
def test_extra_memory_is_a_few_batches_whatever_the_rows(tmp_path):
    count, path = 40 * 1024, tmp_path / "x.h5"  # 1.25 GiB.
    offset = write(path, count, "float64")
    small = in_child(extra_memory, "array", path, offset, count // 10, "float64")
    for kind in ("array", "frame", "memmap", "hdf5", "hdf5, open for writing"):
        extra = in_child(extra_memory, kind, path, offset, count, "float64")
        assert extra < 0.1 * count * COLUMNS * 8, kind
        assert kind != "array" or extra < small + 16 * MIB
    path.unlink()


@capped
@pytest.mark.parametrize("kind", ["memmap", "hdf5"])
def test_a_float16_file_larger_than_memory(kind, tmp_path):
    count, path = 32 * 1024, tmp_path / "x.h5"  # 256 MiB.
    assert (
        in_child(extra_memory, kind, path, write(path, count, "float16"), count, "float16", limit=160) < 128 * MIB
    )
    path.unlink()


def test_shuffled_files_give_the_same_run_as_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_SMALL_FILE", 0)
    x = table(200)[0]
    np.save(tmp_path / "x.npy", x.astype(">f8"))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["plain"] = x
        file.create_dataset("packed", data=x, compression="gzip")
    file, changed = h5py.File(tmp_path / "x.h5"), np.load(tmp_path / "x.npy", mmap_mode="c")
    changed *= 2
    sources = [np.load(tmp_path / "x.npy", mmap_mode="r"), file["plain"], file["packed"], np.asfortranarray(x)]
    sources += [pd.DataFrame(x, index=range(200, 0, -1)).astype({0: "Float64"}), np.asmatrix(x)]
    for source, expected in [*((source, x) for source in sources), (changed, x * 2)]:
        keras.utils.set_random_seed(1)
        sequence = ArraySequence(source, np.arange(200), batch_size=64, shuffle=True)
        for batch, numbers in [*sequence, *sequence]:
            assert batch.dtype == "float32"
            assert_close(batch, expected[numbers], 0)


def test_shuffling_is_fresh_each_epoch_and_follows_the_seed():
    def orders(seed, shuffle=True):
        keras.utils.set_random_seed(seed)
        sequence, found = ArraySequence(np.arange(20), batch_size=8, shuffle=shuffle, rows=range(2, 20)), []
        for _ in range(2):
            found.append([batch[0].tolist() for batch in sequence])
            sequence.on_epoch_end()
        return found

    first, second = orders(0)
    assert first != second
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(2, 20))
    assert orders(0) == [first, second] != orders(1)
    within = orders(0, "batch")[0]
    assert within != list(map(sorted, within)) == orders(0, False)[0]


def test_a_shuffled_fit_follows_the_seed_and_differs_between_epochs():
    x, y = table()

    def run(seed):
        model, losses = mlp(keras.optimizers.SGD(0.0)), []
        keras.utils.set_random_seed(seed)
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda step, logs: step or losses.append(logs["loss"])
        )
        safe_fit(model, x, y, 8, 2, 0, [note])
        return losses

    first = run(0)
    assert first[0] != first[1]
    assert run(0) == first != run(1)


@only("tensorflow")
def test_string_and_mixed_columns():
    x, y = table()
    frame = pd.DataFrame(
        {"word": np.where(x[:, 0] > 0, "ja", "nö"), "flag": x[:, 1] > 0, "count": np.arange(50) % 3}
    )

    def make():
        word, numbers = keras.Input((1,), dtype="string"), keras.Input((2,))
        encoded = layers.StringLookup(vocabulary=["ja", "nö"], output_mode="multi_hot")(word)
        return keras.Model(
            [word, numbers], layers.Dense(1)(layers.Concatenate(dtype="float32")([encoded, numbers]))
        )

    clean = [
        keras.ops.convert_to_tensor(frame[["word"]].to_numpy(object), "string"),
        frame[["flag", "count"]].to_numpy("float32"),
    ]
    held = [frame["word"], frame[["flag", "count"]]]
    model, other, plain = (zoo.compiled(make, "sgd", "mse") for _ in range(3))
    plain.fit(clean, y, **QUIET)
    safe_fit(model, held, y, **QUIET)
    other.fit(ArraySequence(held, y), **QUIET)
    assert_same_model(model, plain)
    assert_same_model(other, plain)
    assert_close(safe_evaluate(model, held, y, verbose=0), plain.evaluate(clean, y, verbose=0))
