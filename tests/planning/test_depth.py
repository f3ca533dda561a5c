"""Recomputing under real caps, against plain Keras without one. `benchmarks/recomputing.py` runs more of this."""

import re

import children
import large
import pytest
from children import BACKEND, MIB, Child, in_child
from models import assert_close
from needs import need

from keras_memguard import estimate_memory, safe_fit

pytestmark = [pytest.mark.capped, pytest.mark.slow]
only = pytest.mark.only


def one_long_text():
    return large.transformer(blocks=6, length=1024, width=32, rows=1)


def stateful():
    return large.stateful(rows=768, length=8)


def capped(job, rows, share, **options):
    return large.train(job, round(need(rows, job) * share), **options)


def compare(job, rows, share, **options):
    plain = Child(capped, job, rows, share)
    expected = in_child(large.train, job)[0]
    assert large.fails(plain)
    actual, report = in_child(capped, job, rows, share, guarded=True, **options)
    assert_close(actual, expected)
    assert [event.kind for event in report.events] == ["recompute"] and report.batch_size == rows
    return report


def test_one_sample_that_is_too_large_is_recomputed_no_more_than_needed():
    report = compare(one_long_text, 1, 0.9 if BACKEND == "jax" else 0.7)  # XLA compiles within the same cap.
    assert report.recomputed < 1


@only("tensorflow")
def test_a_stateful_rnn():
    compare(stateful, 768, 0.8)


@only("torch")
def test_a_unet_on_one_volume():
    compare(large.unet, 1, 0.85)


@only("torch")
def test_a_keras_hub_backbone_keeps_its_batch():
    compare(large.backbone, 8, 0.4, on_oom="recompute")


def estimated_and_diagnosed():
    children.return_freed_memory()
    model, x, y = one_long_text()
    estimate = estimate_memory(model, x, y, 1)
    with pytest.raises(MemoryError) as caught:
        safe_fit(model, x, y, 1, verbose=0, memory_limit=children.reset_high_water() + 32 * MIB)
    return estimate, caught.value.__notes__[-1]


@only("torch")
def test_the_estimate_and_the_diagnosis_give_the_need_with_it():
    estimate, note = in_child(estimated_and_diagnosed)
    assert estimate.peak_recomputed < estimate.peak / 2.5 and "Peak with recomputing" in repr(estimate)
    said = float(re.search(r"with recomputing, a step needs about ([\d.]+) MiB", note)[1])
    assert said == pytest.approx(estimate.peak_recomputed / MIB, rel=0.25)
