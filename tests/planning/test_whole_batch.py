"""Under a real cap that is an eighth of what the batch needs, the weights are those of an uncapped plain run."""

import functools

import children
import coupled
import large
import pytest
from models import assert_close
from needs import need

only = pytest.mark.only
WIDTH = 1024


def capped(job, rows, guarded):
    sized = functools.update_wrapper(functools.partial(job, rows, WIDTH), job)  # `need` goes by the name.
    cap = large.cap_for(need(rows // 8, sized))
    return large.train(sized, cap, guarded, **{"on_oom": "accumulate"} if guarded else {})


@pytest.mark.capped
@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [  # `benchmarks/pieces.py` runs each on any back end.
        pytest.param(coupled.contrastive, marks=only("tensorflow", "torch")),
        pytest.param(coupled.dice_unet, marks=only("jax")),
        pytest.param(coupled.vae, marks=only("jax", "torch")),
        pytest.param(coupled.gan, marks=only("tensorflow", "torch")),
        pytest.param(coupled.distiller, marks=only("torch")),
    ],
)
def test_a_batch_eight_times_too_large(job):
    rows = 256 if job is coupled.gan else 512
    actual, report = children.in_child(capped, job, rows, True)
    plain = children.Child(capped, job, rows, False)
    assert report.batch_size <= rows // 8 and {event.kind for event in report.events} == {"accumulate"}
    assert_close(actual, children.in_child(large.train, functools.partial(job, rows, WIDTH))[0])
    assert large.fails(plain)
