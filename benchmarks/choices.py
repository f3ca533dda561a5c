"""How closely each choice follows the loss curve of the batch size that was asked for.

The figure is the mean |log ratio| of the training loss after each epoch to that of an unsplit run,
averaged over three seeds; 0 is identical. The data sets ship with scikit-learn.

KERAS_BACKEND=torch python benchmarks/choices.py
"""

import logging

import keras
import numpy as np
from contenders import only_fitting
from sklearn import datasets, preprocessing

from keras_memguard import safe_fit

REQUESTED, FITS, EPOCHS = 128, 16, 6
DATA = {
    "digits": datasets.load_digits,
    "breast cancer": datasets.load_breast_cancer,
    "diabetes": datasets.load_diabetes,
}
OPTIMIZERS = {"SGD": lambda: keras.optimizers.SGD(0.05), "Adam": lambda: keras.optimizers.Adam(0.003)}
CHOICES = [{"lr_scaling": "none"}, {"lr_scaling": "linear"}, {"lr_scaling": "sqrt"}, {"on_oom": "accumulate"}]


def curve(x, y, optimizer, seed, choice=None):
    keras.utils.set_random_seed(seed)
    classes = y.dtype.kind == "i"
    last = keras.layers.Dense(int(y.max()) + 1, "softmax") if classes else keras.layers.Dense(1)
    model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(64, "relu"), last])
    model.compile(optimizer(), "sparse_categorical_crossentropy" if classes else "mse")
    losses, most = [], FITS if choice else REQUESTED

    def note(epoch, logs):
        losses.append(float(keras.ops.convert_to_numpy(model.compute_loss(x, y, model(x)))))

    with only_fitting(most):
        safe_fit(
            model, x, y, REQUESTED, EPOCHS, 0, [keras.callbacks.LambdaCallback(on_epoch_end=note)], **choice or {}
        )
    return np.log(losses)


logging.getLogger("keras_memguard").setLevel(logging.ERROR)
print("| Data | Optimizer | No rescale | Linear | Square root | Accumulate |\n" + "| --- " * 6 + "|")
for name, load in DATA.items():
    x, y = load(return_X_y=True)
    x, y = preprocessing.scale(x).astype("float32"), y if y.dtype.kind == "i" else preprocessing.scale(y)
    for kind, optimizer in OPTIMIZERS.items():
        gaps = []
        for seed in range(3):
            original = curve(x, y, optimizer, seed)
            gaps.append([np.abs(curve(x, y, optimizer, seed, choice) - original).mean() for choice in CHOICES])
        print(f"| {name} | {kind} | " + " | ".join(f"{gap:.3f}" for gap in np.mean(gaps, 0)) + " |", flush=True)
