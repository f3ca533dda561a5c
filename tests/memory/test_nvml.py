"""NVML readings, through the real `pynvml` and a stand-in for the driver's library."""

import ctypes
import json
import os

import pytest
from children import MIB, in_child
from models import mlp, table

from keras_memguard import MemoryLogger, safe_fit
from keras_memguard.memory import nvml

pytestmark = pytest.mark.once
# NVML's order is not the bus's, and the second card is split in two.
CARDS = "T4,GPU-t4,7,15,1;A100,GPU-a100,9,0,0;A100 3g,MIG-one,9,20,2;A100 3g,MIG-two,9,20,3;P4,GPU-p4,2,8,4"


def use_cards(library, cards):
    os.environ["FAKE_CARDS"] = cards
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    ctypes.CDLL(str(library))


def matches(library, cases):
    use_cards(library, CARDS)
    found = []
    for visible, names in cases:
        if visible is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
        found.append([card.uuid for card in nvml.cards(names).values()])
    return found


def test_cards_are_matched_as_cuda_counts_them(fake_nvml):
    cases = [
        (None, {}, ["GPU-p4", "GPU-t4", "MIG-one"]),
        ("1, 0", {}, ["GPU-t4", "GPU-p4"]),
        ("0,1", {0: "T4", 1: "P4"}, ["GPU-t4", "GPU-p4"]),  # Fastest first.
        ("0,1", {1: "T4"}, ["GPU-t4"]),  # The model is on that one alone.
        ("GPU-t,GPU-p4", {}, ["GPU-t4", "GPU-p4"]),
        ("MIG-two", {}, ["MIG-two"]),
        ("0,7,1", {}, ["GPU-p4"]),
        ("GPU-", {}, []),
        ("-1", {}, []),
        ("", {}, []),
    ]
    assert in_child(matches, fake_nvml, [case[:2] for case in cases]) == [case[2] for case in cases]


def logged(library, cards, path):
    use_cards(library, cards.format(pid=os.getpid()))
    report = safe_fit(mlp(), *table(), verbose=0, callbacks=[MemoryLogger(path)]).memguard
    row = json.loads(path.read_text().splitlines()[-1])
    assert row.get("nvml") == report.memory[-1].get("nvml")
    return [[card[f"{key}_mb"] for key in ("reserved", "others", "total")] for card in row.get("nvml", [])], list(
        nvml.cards({}).values()
    )


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        pytest.param("T4,GPU-a,1,1000,700,{pid}:200,1:450", [[200, 500, 1000]], id="all known"),
        pytest.param("T4,GPU-a,1,1000,700,{pid}:0;T4,GPU-b,2,0,0", [[None, None, 1000], [None] * 3], id="withheld"),
        pytest.param("", [], id="no driver"),
    ],
)
def test_the_report_and_the_log_hold_what_nvml_gives(fake_nvml, tmp_path, cards, expected):
    figures, read = in_child(logged, fake_nvml, cards, tmp_path / "log.jsonl")
    assert figures == expected
    assert [holder.used for card in read for holder in card.holders] == [450 * MIB] * (":450" in cards)
