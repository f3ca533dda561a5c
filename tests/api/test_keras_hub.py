"""Real keras-hub tasks, built from a config. They override `fit`, and order its arguments in their own way."""

import children
import keras
import numpy as np
import pytest
from children import BACKEND, Child, in_child
from data.test_streaming import images, run_case
from keras.optimizers import SGD
from models import assert_close, assert_same_history, assert_same_model
from needs import room_for

from keras_memguard import is_out_of_memory, safe_evaluate, safe_fit, safe_predict

pytestmark = pytest.mark.slow
QUIET = {"shuffle": False, "verbose": 0}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]


def bert(rate=0.04, length=8, width=8, preprocess=False):
    from keras_hub import models

    keras.utils.set_random_seed(0)
    sizes = {"hidden_dim": 8, "intermediate_dim": width, "max_sequence_length": length}
    backbone = models.BertBackbone.from_config(
        {"vocabulary_size": len(WORDS), "num_layers": 1, "num_heads": 2, "dropout": 0.0, **sizes}
    )
    preprocessor = None
    if preprocess:
        preprocessor = models.BertTextClassifierPreprocessor(models.BertTokenizer(WORDS), sequence_length=length)
    task = models.BertTextClassifier(backbone, 2, preprocessor, dropout=0.0)
    task.compile(SGD(rate), jit_compile=BACKEND == "jax")
    return task


def tokens(rows, length):
    ids = np.random.default_rng(0).integers(5, len(WORDS), (rows, length), "int32")
    return {"token_ids": ids, "segment_ids": ids * 0, "padding_mask": ids * 0 + 1}, ids[:, 0] % 2


def test_a_text_classifier_equals_plain_keras_on_raw_strings():
    x, y = ["good film", "bad film", "good", "bad bad film"] * 6, np.array([1, 0, 1, 0] * 6)
    weights = np.linspace(0.5, 2, len(y))
    model, plain = bert(preprocess=True), bert(preprocess=True)
    # The task takes its sample weights where Keras takes `epochs` and `verbose`.
    history = safe_fit(model, x, y, 8, weights, (x, y), epochs=2, **QUIET)
    assert_same_history(history, plain.fit(x, y, 8, weights, (x, y), epochs=2, **QUIET))
    assert_same_model(model, plain)
    assert history.memguard.events == []
    assert_close(safe_evaluate(model, x, y, 8, weights, verbose=0), plain.evaluate(x, y, 8, weights, verbose=0))
    assert_close(safe_predict(model, x, verbose=0), plain.predict(x, verbose=0))


def bert_job():
    return bert(length=32, width=4096), *tokens(64, 32)


def fit_wide_bert(fit, **options):
    room = room_for(96, bert_job)
    if BACKEND != "tensorflow":
        bert().fit(*tokens(2, 8), **QUIET)  # TensorFlow feeds the task, and its threads cannot start under the cap.
    children.cap(room)
    model = bert(length=32, width=4096)
    try:
        history = fit(model, *tokens(512, 32), batch_size=512, **QUIET, **options)
        return model.get_weights(), history.memguard.batch_size
    except Exception as error:
        return is_out_of_memory(error) or "YNNPACK" in str(error) or repr(error)


@pytest.mark.capped
@pytest.mark.parametrize("on_oom", ["halve", "accumulate"])
def test_a_text_classifier_is_rescued_under_a_real_cap(on_oom):
    plain = Child(fit_wide_bert, keras.Model.fit)
    weights, size = in_child(fit_wide_bert, safe_fit, on_oom=on_oom)
    assert size < 512
    size = size if on_oom == "halve" else 512
    expected = bert(0.04 * size / 512, 32, 4096)
    expected.fit(*tokens(512, 32), batch_size=size, **QUIET)
    assert_close(weights, expected.get_weights())
    assert plain.result() is True


def resnet():
    from keras_hub import models
    from keras_hub.src.utils import pipeline_model

    pipeline_model.grain = None  # Where Grain is not installed, a task copies its arrays whole.
    stacks = {"stackwise_num_filters": [64], "stackwise_num_blocks": [1], "stackwise_num_strides": [1]}
    stem = {"input_conv_filters": [2], "input_conv_kernel_sizes": [1], "image_shape": (32, 32, 16)}
    backbone = models.ResNetBackbone.from_config({**stem, **stacks, "block_type": "basic_block_vd"})
    task = models.ResNetImageClassifier(backbone, 20)
    task.compile(SGD(0.01), jit_compile=False)
    return task, {"x": images(800), "y": np.arange(800) % 20}


@pytest.mark.capped
@pytest.mark.only("tensorflow")
def test_an_image_classifier_whose_arrays_are_larger_than_the_device(small_device):
    plain, guarded = (Child(run_case, resnet, small_device, guarded) for guarded in (False, True))
    expected = run_case(resnet, None, False)[:2]
    *results, report = guarded.result()
    assert_close(results, expected)
    assert [event.kind for event in report.events] == ["transfer"]
    assert (report.batch_size, report.learning_rate_scale) == (report.requested_batch_size, 1)
    assert "Dst tensor is not initialized" in plain.result()
