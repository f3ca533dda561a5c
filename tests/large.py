"""Models whose activations dwarf their weights. Each function gives a compiled model and one batch."""

import children
import deep
import keras
import numpy as np
from keras import layers
from models import BACKEND, values

from keras_memguard import safe_fit


def transformer(blocks=12, length=256, width=64, rows=8):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(500, width)(tokens)
    for _ in range(blocks):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, width // 4, dropout=0.1)(normed, normed)
        hidden = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dropout(0.1)(layers.Dense(width)(hidden))
    model = keras.Model(tokens, layers.Dense(500)(layers.LayerNormalization()(x)))
    model.compile(keras.optimizers.SGD(0.01, 0.9), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    ids = np.random.default_rng(0).integers(500, size=(rows, length + 1), dtype="int32")
    return model, ids[:, :-1], ids[:, 1:]


def unet(side=48, filters=16, levels=3, rows=1, **options):
    def block(x, count):
        for _ in range(2):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv3D(count, 3, padding="same")(x)))
        return x

    keras.utils.set_random_seed(0)
    x = volume = keras.Input((side, side, side, 1))
    skips = []
    for level in range(levels):
        skips.append(block(x, filters << level))
        x = layers.MaxPooling3D()(skips[-1])
    x = block(x, filters << levels)
    for level in reversed(range(levels)):
        x = block(
            layers.Concatenate()([layers.Conv3DTranspose(filters << level, 2, 2)(x), skips[level]]),
            filters << level,
        )
    model = keras.Model(volume, layers.Conv3D(1, 1, activation="sigmoid")(x))
    model.compile(keras.optimizers.SGD(0.01, 0.9), "binary_crossentropy", **options)
    voxels = np.random.default_rng(0).normal(size=(rows, side, side, side, 1)).astype("float32")
    return model, voxels, (voxels > 0.5).astype("float32")


def resnet(side=224, rows=16):
    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50(weights=None, input_shape=(side, side, 3), classes=10)
    model.compile(keras.optimizers.SGD(0.001, 0.9), "sparse_categorical_crossentropy")
    rng = np.random.default_rng(0)
    return model, rng.random((rows, side, side, 3), "float32"), rng.integers(10, size=rows, dtype="int32")


def stateful(rows=64, length=96):
    x = np.random.default_rng(0).normal(size=(rows, length * 4)).astype("float32")
    return deep.stateful(rows, length, width=4, units=128, depth=6), x, x[:, :1]


def backbone(rows=8, length=256):
    from keras_hub import models

    keras.utils.set_random_seed(0)
    sizes = {"hidden_dim": 64, "intermediate_dim": 256, "max_sequence_length": length}
    bert = models.BertBackbone(500, num_layers=8, num_heads=4, **sizes)
    model = keras.Model(bert.input, layers.Dense(1)(bert(bert.input)["pooled_output"]))
    model.compile(keras.optimizers.SGD(0.01), "mse")
    ids = np.random.default_rng(0).integers(500, size=(rows, length), dtype="int32")
    return (
        model,
        {"token_ids": ids, "segment_ids": ids * 0, "padding_mask": (ids > 50).astype("int32")},
        ids[:, 0] / 500,
    )


def cap_between(least, plain):
    """Under an rlimit, XLA's compiler takes its memory from the same cap, and keeps much of it."""
    return 0.9 * plain if BACKEND == "jax" else (least * plain) ** 0.5


def cap_for(piece):
    """Under it, a step on one piece fits, and one on two does not. JAX's compiler needs room beside it."""
    return round(piece * 1.6) + (64 if BACKEND == "jax" else 0)


def rows_of(x):
    return len(keras.tree.flatten(x)[0])


def train(job, cap=None, guarded=False, **options):
    """In a child: the variables after two steps, and the report. `cap` is in MiB, with the weights."""
    if cap and BACKEND == "tensorflow":
        children.cap(cap)
    model, x, y = job()
    if cap and BACKEND != "tensorflow":  # What importing and building take is not part of it.
        children.cap(cap - sum(weight.nbytes for weight in values(model.weights)) // children.MIB)
    keras.utils.set_random_seed(0)
    history = (safe_fit if guarded else keras.Model.fit)(
        model, x, y, rows_of(x), 2, verbose=0, shuffle=False, **options
    )
    return values(model.variables), history.memguard if guarded else None


def fails(child):
    """Whether a child that runs plain Keras has run out of memory."""
    try:
        child.result()
    except ChildProcessError:
        return True
    except AssertionError as error:
        return any(words in str(error).lower() for words in ("oom when", "memory", "allocat", "ynnpack"))
    return False
