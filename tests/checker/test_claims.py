"""Each part of a statement is checked: it holds as written, and fails once it is overstated."""

from dataclasses import replace

import numpy as np
import pytest

import lyapcert
from lyapcert.core.certificate import LEAF, Certificate, Cover, Slab, Sublevel
from lyapcert.core.sets import Box
from tests.support.certificates import at_level, rejection, written

PENDULUM = {"theta": "omega", "omega": "-sin(theta) - omega"}
BOWL = "1.5*theta^2 + theta*omega + omega^2"


def pendulum(time="continuous", rates=PENDULUM, **keys):
    if time == "discrete":
        rates = {name: f"{name} + 0.05*({rate})" for name, rate in rates.items()}
    return lyapcert.Problem(
        time=time, dynamics=rates, **{"region": {"lower": -4, "upper": 4}} | keys
    )


@pytest.mark.parametrize("time", ["discrete", "continuous"])
@pytest.mark.parametrize("formula", [BOWL, f"tanh(({BOWL})/8)"])
def test_a_smooth_claim_holds_and_no_larger_one(time, formula, tmp_path):
    problem = pendulum(time)
    result, certificate = written(lyapcert.attraction, problem, formula, tmp_path)
    checked = lyapcert.check(problem, formula, result.certificate)
    assert (checked.verdict, checked.level, checked.degree) == ("proved", result.level, 2)
    assert rejection(problem, formula, replace(certificate, covers=())) is None
    for changed, fault in (
        (at_level(certificate, 1.02 * result.upper), "decrease"),
        (replace(certificate, eps2=1.0), "decrease"),
        (replace(certificate, eps1=1.0), "positivity"),
        (replace(certificate, degree=1), "positivity"),
        (replace(certificate, misses=frozenset()), "only a piecewise linear loop"),
    ):
        assert fault in rejection(problem, formula, changed)


@pytest.mark.parametrize(
    ("time", "rate", "lowest"), [("discrete", "x/2", 0.2), ("continuous", "-x", 0.1)]
)
def test_a_floor_holds_and_no_lower_one(time, rate, lowest, tmp_path):
    keys = {"region": {"lower": -1, "upper": 1}, "disturbance": {"lower": -0.05, "upper": 0.1}}
    problem = lyapcert.Problem(time=time, dynamics={"x": rate}, **keys)
    result, certificate = written(lyapcert.attraction, problem, "abs(x)", tmp_path)
    checked = lyapcert.check(problem, "abs(x)", result.certificate)
    assert (checked.verdict, checked.floor, checked.radius) == ("proved", result.floor, None)
    assert "decrease" in rejection(problem, "abs(x)", replace(certificate, floor=0.999 * lowest))
    assert "stay under" in rejection(problem, "abs(x)", at_level(certificate, result.floor))
    assert rejection(problem, "abs(x)", replace(certificate, floor=0.0, eps1=0.5, covers=()))


@pytest.mark.parametrize(("shift", "holds"), [(0.01, True), (-0.0001, False)])
def test_a_formula_must_have_a_value_under_the_floor_too(shift, holds):
    keys = {"region": {"lower": -1, "upper": 1}, "disturbance": {"lower": -0.1, "upper": 0.1}}
    rates = {"x": f"-x + log(x^2 + {shift})/1000"}
    problem = lyapcert.Problem(time="continuous", dynamics=rates, **keys)
    claim = Certificate("", "", None, 0.1, Sublevel(problem.region, 0.5), None, (), 2, floor=0.1)
    fault = rejection(problem, "x^2", claim)
    assert fault is None if holds else fault.startswith("defined")


def test_every_value_of_a_parameter_counts(tmp_path):
    def problem(dip):
        rates = {"x": f"-x + {dip}*x*exp(-100*(p - 0.3)^2)"}
        keys = {"parameters": {"p": {"lower": 0, "upper": 1}}, "region": {"lower": -1, "upper": 1}}
        return lyapcert.Problem(time="continuous", dynamics=rates, **keys)

    _, certificate = written(lyapcert.verify, problem(0.5), "x^2", tmp_path)
    assert rejection(problem(0.5), "x^2", certificate) is None
    assert "decrease" in rejection(problem(1.01), "x^2", certificate)


def test_avoid_and_initial_are_checked_against_the_problem(tmp_path):
    def problem(wall=1.0, start=0.25):
        hazard = {"lower": [wall, -1], "upper": [2, 1]}
        return pendulum(avoid=[hazard], initial={"lower": -start, "upper": start})

    result, certificate = written(lyapcert.attraction, problem(), BOWL, tmp_path)
    summary = lyapcert.check(problem(), BOWL, result.certificate).summary
    assert "never enter" in summary and "all of `initial`" in summary
    assert rejection(problem(wall=0.98), BOWL, certificate).startswith("avoid[0]")
    assert rejection(problem(start=0.7), BOWL, certificate).startswith("initial")
    assert "`initial`" in rejection(problem(start=5), BOWL, certificate)


def test_both_parts_of_a_handover_are_checked(tmp_path):
    problem, formula = pendulum(), f"{BOWL} + 0.02*theta"
    result, certificate = written(lyapcert.attraction, problem, formula, tmp_path)
    checked = lyapcert.check(problem, formula, result.certificate)
    assert (checked.verdict, checked.level) == ("proved", result.level)
    assert checked.inner_level == result.inner_level > 0
    inner = certificate.inner.certificate

    def with_inner(second):
        return replace(certificate, inner=replace(certificate.inner, certificate=second))

    small = replace(inner.sublevel, box=Box(-np.full(2, 3.9), np.full(2, 3.9)))
    for changed, fault in (
        (replace(certificate, floor=1e-6), "decrease"),
        (replace(certificate, floor=0.99 * result.level), "containment"),
        (with_inner(at_level(inner, inner.sublevel.level / 100)), "containment"),
        (with_inner(at_level(inner, inner.sublevel.level * 1e6)), "the inner function: "),
        (with_inner(replace(inner, eps2=5.0)), "the inner function: decrease"),
        (replace(certificate, inner=None, eps1=None), "stops at a floor"),
        (with_inner(replace(inner, sublevel=small, covers=())), "does not hold its own"),
    ):
        assert fault in rejection(problem, formula, changed)


def test_a_slab_in_other_coordinates_is_covered_whole_and_no_further():
    def claim(corner, basis):
        """V falls only under x + y = 2, and only the slab's far corner can pass that."""
        region = {"lower": -0.5, "upper": corner}
        rates = {"x": "x*(x + y - 2)", "y": "y*(x + y - 2)"}
        problem = lyapcert.Problem(time="continuous", dynamics=rates, region=region)
        slab = Slab(Box(np.array([0.25, -0.5]), np.full(2, corner)), LEAF, np.array(basis))
        covers = (Cover("decrease", 0, None, slabs=(slab,)),)
        certificate = Certificate("", "", 0.25, 0.001, None, None, covers, 2, radius=0.0)
        return rejection(problem, "x^2 + y^2", certificate)

    for basis in ([[1.0, 0], [-0.7, 1]], [[1.0, 0], [3, 1]], [[0, -2.0], [3, 0]]):
        assert claim(0.99, basis) is None
        assert "decrease" in claim(1.001, basis)
    assert "singular" in claim(0.99, np.ones((2, 2)))
