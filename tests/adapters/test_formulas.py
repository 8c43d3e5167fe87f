import os
import random
from fractions import Fraction

import numpy as np
import pytest
from flint import arb, ctx

from lyapcert import InputError
from lyapcert.adapters.formulas import Scope
from lyapcert.core.balls import PRECISION, Undefined, evaluate_in_balls
from lyapcert.core.rational import evaluate_exactly, rationals
from tests.support.formulas import NAMES, damaged, random_formula

ROUNDS = int(os.environ.get("LYAPCERT_FUZZ_ROUNDS", "100"))


def lowered(*texts, **parameters):
    return Scope(NAMES, [], [], parameters).lower({f"f{i}": text for i, text in enumerate(texts)})


def test_random_formulas_have_the_value_that_arb_gives_their_tree():
    compared = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        texts, functions = zip(*(random_formula(rng, rng.randint(1, 4)) for _ in "ab"), strict=True)
        point = [rng.uniform(-0.5, 2) for _ in NAMES]
        with ctx.workprec(PRECISION):
            expected = [f(dict(zip(NAMES, map(arb, point), strict=True))) for f in functions]
        if not all(value.is_finite() for value in expected):
            continue
        try:
            found = evaluate_in_balls(lowered(*texts), point)
        except InputError as error:
            # 0^0.3 has a value, but its logarithm has none.
            assert "0.3" in "".join(texts) or "constant" in str(error) or "sqrt" in str(error), (
                texts
            )
            continue
        for value, truth in zip(found, expected, strict=True):
            assert value.overlaps(truth), texts
            compared += bool(value.rad() < 1e-40)
    assert compared > ROUNDS


def test_damaged_text_gives_a_graph_or_a_short_message():
    refused = 0
    for seed in range(2 * ROUNDS):
        rng = random.Random(seed)
        try:
            lowered(damaged(rng, random_formula(rng, 3)[0]))
        except InputError as error:
            assert str(error).startswith("f0") and len(str(error).encode()) < 1000
            refused += 1
    assert ROUNDS < refused < 2 * ROUNDS


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-x^2", -9),
        ("2^-1*x", Fraction(3, 2)),
        ("2^3^2 + 0*x", 512),
        ("x/2/3", Fraction(1, 2)),
        ("x - 1 - 1", 1),
        ("0.1*3*x/7", Fraction(0.1) * 9 / 7),
        ("\u2212x\u00b72", -6),
        ("max(x, 5, -1) + clip(x, 0, k)", 5 + Fraction(1, 3)),
    ],
)
def test_operators_bind_as_in_mathematics_and_constants_stay_exact(text, value):
    graph, point = lowered(text, k="1/3"), [3.0, 0, 0, 0]
    if graph.smooth:
        assert graph(point)[0] == value
    else:
        assert evaluate_exactly(graph, rationals(point))[0] == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2*lamda", r"f0, character 3: unknown name 'lamda'\. Did you mean 'lambda'"),
        ("1 + arctan(x)", "character 5: unknown function 'arctan'. Did you mean 'a?tan'"),
        ("2 x", r"character 3: unexpected 'x'\. Write \*"),
        ("0,5*x", "decimal mark"),
        ("sin(x", "character 4: this bracket is never closed"),
        ("x +", "ends where"),
        ("2^x", "exponent must be constant"),
        ("x/(1 - 1)", "division by 0"),
        ("clip(x, 1)", "takes 3"),
        ("__import__('os')", "unexpected"),
        ("9^9^9", "1,000 at most"),
        ("1e999", "float64"),
        ("1e200*1e200*x", "float64"),
        pytest.param("(" * 101 + "x" + ")" * 101, "100 deep", id="deep"),
        pytest.param("x+" * 5000 + "x", "10,000 characters", id="long"),
    ],
)
def test_a_bad_formula_gets_its_key_its_place_and_a_remedy(text, message):
    with pytest.raises(InputError, match=message):
        lowered(text)


def test_what_is_just_within_the_limits_is_read():
    texts = "-" * 9998 + "x", "(" * 100 + "x" + ")" * 100, "x+" * 4999 + "x"
    assert lowered(*texts)([1.0, 0, 0, 0]).tolist() == [1, 1, 5000]


def test_a_repeated_term_is_one_unit_and_parallel_units_share_a_stage():
    graph = lowered("2*sin(x)*I + sin(θ)", "1 - 3*I*sin(x)")
    assert [stage.size for stage in graph.stages] == [2, 1, 2]


def test_an_undefined_term_is_named_even_where_it_cancels():
    with pytest.raises(Undefined, match="division in f1"):
        evaluate_in_balls(lowered("1/I", "1/x - 1/x"), np.array([0.0, 1, 1, 1]))
