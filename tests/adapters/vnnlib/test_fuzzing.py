"""Damaged and swollen files are read or refused, within a cap on memory and on time.

LYAPCERT_FUZZ=100 runs a hundred times as many.
"""

import os
import re
import tracemalloc

import numpy as np
import pytest

from lyapcert.adapters.vnnlib import assertions, read_property, reader
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from tests.support.properties import boxed

ROUNDS = 300 * int(os.environ.get("LYAPCERT_FUZZ", "1"))
SEEDS = [
    boxed(2, 2, "(or (and (<= Y_0 Y_1) (>= X_0 0)) (> (/ Y_0 2) (* 3 (- X_1 1e-3))))"),
    boxed(1, 2, "(=> (not (= Y_0 0.5)) (distinct Y_1 (+ X_0 Y_0)))", "(< 0 X_0 Y_0 1)"),
    """(vnnlib-version <2.0>) ; two inputs
    (declare-network f (declare-input A float32 [2, 3]) (declare-input B real [])
      (declare-output Y real [1]))
    (assert (or (< B Y[0]) (!= A[1,2] 0)))""",
]
PIECES = [
    *'()[],;"_0 -e.\n\0é٣',
    "",
    "(and",
    "(or",
    "(not",
    "1e999",
    "9" * 5000,
    "X_0",
    "[999999999]",
]


def damaged(rng, text):
    """Replace a few characters, or repeat a few of them or a whole bracket many times."""
    at = int(rng.integers(len(text)))
    match rng.integers(4):
        case 0:
            return text[:at] + text[at : at + rng.integers(1, 5)] * 500 + text[at:]
        case 1 if found := re.compile(r"\((?:[^()]|\([^()]*\))*\)").search(text, at, at + 100):
            return text[: found.start()] + found[0] * rng.integers(2, 40) + text[found.end() :]
    return text[:at] + PIECES[rng.integers(len(PIECES))] + text[at + rng.integers(4) :]


def is_read(path, text):
    path.write_text(text, "utf-8")
    tracemalloc.start()
    try:
        with Budget().within(20).applied():
            read_property(path)
    except InputError as error:
        assert str(error).startswith(str(path)) and len(str(error)) < len(str(path)) + 250
        return False
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 5e6 + 10 * len(text)
    return True


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(assertions, "MAX_STEPS", 2**15)
    monkeypatch.setattr(reader, "MAX_TERMS", 2**13)


def test_a_damaged_file_is_read_or_refused(tmp_path):
    rng, count = np.random.default_rng(0), 0
    for index in range(ROUNDS):
        text = SEEDS[index % len(SEEDS)]
        for _ in range(rng.integers(1, 3)):
            text = damaged(rng, text)
        count += is_read(tmp_path / "p.vnnlib", text)
    assert ROUNDS / 20 < count < ROUNDS / 2


@pytest.mark.parametrize(
    ("piece", "readable"),
    [(" ", True), ("[ ", False), ("a[", False), ('"', False), ("(())", False), ("9", False)],
)
def test_a_long_run_of_one_piece_takes_linear_work(tmp_path, piece, readable):
    text = boxed(1, 1, f"(<= Y_0 1 {piece * 300_000})")
    assert is_read(tmp_path / "p.vnnlib", text) == readable


def test_disjunctions_that_are_each_within_the_limit_cannot_add_up(tmp_path):
    product = f"(and {'(or (< Y_0 0) (> Y_0 1))' * 8})"
    assert is_read(tmp_path / "p.vnnlib", boxed(1, 1, product))
    assert not is_read(tmp_path / "p.vnnlib", boxed(1, 1, *[product] * 200))
