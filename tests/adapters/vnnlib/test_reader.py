import gzip
import operator
from fractions import Fraction

import numpy as np
import pytest

from lyapcert.adapters.vnnlib import read_instances, read_property, reader, table_text
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError, OutOfTime
from tests.support.properties import boxed, declared

COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
COMPARE |= {"=": operator.eq, "!=": operator.ne}
VERSION_2 = """(vnnlib-version <2.1>)
(declare-network f (declare-input A float32 [2, 3]) (declare-input B real [])
  (declare-output Y real [1]))
"""


def read(tmp_path, content, name="p.vnnlib"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_property(tmp_path / name)


def plain(asked):
    return asked.sizes, [(dict(case.limits), case.rows) for case in asked.cases]


def satisfied(asked, values):
    def within(case):
        gaps = [
            (s * values[i] - limit.value, limit.strict) for (i, s), limit in case.limits.items()
        ]
        return all(gap > 0 or (gap == 0 and not strict) for gap, strict in gaps)

    return any(within(c) and all(row.holds(values) for row in c.rows) for c in asked.cases)


def random_term(rng):
    index, factor = rng.integers(3), int(rng.integers(-2, 3))
    name = ("X_0", "X_1", "Y_0")[index]
    return [
        (name, lambda v: v[index]),
        (f"{factor}e0", lambda v: factor),
        (f"(* {name} {factor})", lambda v: factor * v[index]),
        (f"(- (/ {name} 2) 0.5 X_0)", lambda v: Fraction(v[index] - 1, 2) - v[0]),
    ][rng.integers(4)]


def random_formula(rng, depth):
    if depth == 0:
        word, (a, left), (b, right) = rng.choice(list(COMPARE)), random_term(rng), random_term(rng)
        return f"({word} {a} {b})", lambda v: COMPARE[word](left(v), right(v))
    (a, left), (b, right) = random_formula(rng, depth - 1), random_formula(rng, rng.integers(depth))
    return [
        (f"(and {a} {b})", lambda v: left(v) and right(v)),
        (f"(or {a} {b})", lambda v: left(v) or right(v)),
        (f"(=> {a} {b})", lambda v: not left(v) or right(v)),
        (f"(not {a})", lambda v: not left(v)),
    ][rng.integers(4)]


def test_the_cases_mean_what_the_formula_does(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(150):
        text, holds = random_formula(rng, 3)
        asked = read(tmp_path, f"{declared(2, 1)}(assert {text})")
        for values in rng.integers(-2, 3, (20, 3)).tolist():
            assert satisfied(asked, values) == holds(values), text


def test_only_the_tightest_of_parallel_comparisons_is_kept(tmp_path):
    rows = ["(>= Y_0 1)", "(> (* 2 Y_0) 6)", "(>= Y_0 3)", "(<= Y_0 9)", "(< Y_0 10)"]
    (case,) = read(tmp_path, boxed(1, 1, *rows)).cases
    assert case.rows == (({1: 2}, -6, True), ({1: -1}, 9, False))


def test_decimals_are_exact(tmp_path):
    (case,) = read(tmp_path, boxed(1, 1, "(<= Y_0 0.1)", lower="(- 1e-3)")).cases
    assert case.limits[0, 1].value == Fraction(-1, 1000) and case.rows[0].constant == Fraction(
        1, 10
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", " ; note (\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", ";\r").encode("utf-16"),
        lambda text: ("; caf\xe9\n" + text.replace(" ", "\t")).encode("latin-1"),
        lambda text: ("(set-logic QF_LRA)" + text.replace("\n", "") + "(check-sat)").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, save):
    text = boxed(2, 2, "(or (<= Y_0 Y_1) (> Y_0 3))")
    expected = plain(read(tmp_path, text))
    assert plain(read(tmp_path, save(text))) == expected
    assert plain(read(tmp_path, gzip.compress(save(text)), "p.vnnlib.gz")) == expected


def test_tensors_are_numbered_row_by_row_in_the_order_declared(tmp_path):
    asked = read(tmp_path, VERSION_2 + "(assert (<= (+ A[1,0] (* 2 B)) Y [0]))")
    assert (asked.network, asked.sizes) == ("f", (7, 1))
    assert asked.cases[0].rows[0].terms == {3: -1, 6: -2, 7: 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (boxed(1, 1, "(<= (* X_0 Y_0) 1)"), "line 4: it is nonlinear"),
        (boxed(1, 1, "(<= Y_1 1)"), "'Y_1' is neither"),
        (boxed(1, 1, "(<= Y_0 1,5)"), "'1,5' is neither"),
        (boxed(1, 1, "(<= Y_0 9e999)"), "beyond 1e300"),
        (boxed(1, 1)[:-3], "never closed"),
        (boxed(1, 1) + ")", "outside any command"),
        (declared(3, 1).replace("X_1", "X_5"), "X_1 is not declared"),
        (declared(2, 1) + "(declare-const X_01 Real)", "'X_01' is declared twice"),
        (declared(1, 1) + "(declare-const X_0_0 Real)", "'X_0_0' is declared twice, or numbered"),
        ("", "declares no inputs"),
        ("(" * 10**6, "nests deeper"),
        (boxed(1, 1, *["(or (<= Y_0 0) (>= Y_0 1))"] * 200), "limit of 20,000 cases"),
        (VERSION_2 + "(assert (<= A[2,0] 1))", r"not an element of A, of shape \[2, 3\]"),
        (VERSION_2 + "(declare-network g)", "second network"),
        (VERSION_2.replace("float32", "int8"), "A has type 'int8'"),
        (VERSION_2.replace("[1])", '[1]) (declare-hidden H real [1] "h")'), "declare-hidden"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"p\.vnnlib.*{cause}"):
        read(tmp_path, text)


def test_a_compressed_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BYTES", 2**22)
    with pytest.raises(InputError, match="limit of 4 MiB"):
        read(tmp_path, gzip.compress(b" " * 2**20) * 4096, "p.vnnlib.gz")


@pytest.mark.parametrize("piece", ["(assert (<= Y_0 1))", "(assert (or (< Y_0 1) (> Y_0 2)))"])
def test_a_long_reading_stops_with_the_budget(tmp_path, piece):
    text = boxed(1, 1) + piece * (14 if "or" in piece else 10_000)
    with Budget(deadline=0).applied(), pytest.raises(OutOfTime, match=r"reading .*p\.vnnlib"):
        read(tmp_path, text)


def test_instances_are_found_beside_their_list_even_gzipped(tmp_path):
    (tmp_path / "b.vnnlib.gz").touch()
    (tmp_path / "i.csv").write_text(
        "\ufeffonnx,vnnlib,timeout\r\n\r\nnets/a.onnx, b.vnnlib ,1.5,\r\n"
    )
    (found,) = read_instances(tmp_path / "i.csv")
    assert (found.network, found.property, found.timeout) == (
        tmp_path / "nets/a.onnx",
        tmp_path / "b.vnnlib.gz",
        1.5,
    )
    (tmp_path / "i.csv").write_text(
        "sep=;\nRun 7\nnet;property;seconds;note\na.onnx;b.vnnlib;2,5\n"
    )
    assert [instance.timeout for instance in read_instances(tmp_path / "i.csv")] == [2.5]
    (tmp_path / "i.csv").write_text("a.onnx;b.vnnlib;3\na.onnx;b.vnnlib\n")
    with pytest.raises(InputError, match=r"line 2: .* separated by commas"):
        read_instances(tmp_path / "i.csv")


def test_a_table_holds_no_formula():
    assert table_text([["=1+1", "a,b", 2]]) == '\'=1+1,"a,b",2\n'
