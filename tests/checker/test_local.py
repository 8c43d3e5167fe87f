"""The blow-up must enclose the violation itself, and prove no more than holds next to x*."""

from dataclasses import replace

import numpy as np
import pytest

import lyapcert
from lyapcert.checker import claims
from lyapcert.checker.bounds import ForwardPass
from lyapcert.checker.folding import FloatCircuit
from lyapcert.checker.local import BlowUp
from lyapcert.checker.system import System
from lyapcert.core.certificate import Certificate, Cover, NeighbourhoodHint, Sublevel
from lyapcert.core.sets import Box
from lyapcert.encoders.dynamics import closed_loop
from lyapcert.inputs import load_lyapunov
from tests.support.certificates import rejection

SQUARES = "(a - 1)^2 + (tanh(b + 0.4) - tanh(0.4))^2 + max(a - 1 + b, 0)^2"
CURVED = "a - 1 - log(a) + 1 - cos(b)"
KINKED = "abs(a - 1) + abs(sin(b)) + 0.3*max(a - 3, 0)"
RATES = "-(a - 1)/p + sin(p*b) + {miss}", "-b*cos(a + p) + abs(a - 1)/4 + exp(b) - 1 - b"


@pytest.mark.parametrize("miss", [0, 1e-5])
@pytest.mark.parametrize(("formula", "degree"), [(SQUARES, 2), (CURVED, 2), (KINKED, 1)])
@pytest.mark.parametrize(
    ("time", "secant"), [("discrete", False), ("discrete", True), ("continuous", False)]
)
def test_the_blow_up_encloses_the_violation_over_r(time, secant, formula, degree, miss):
    rates = {name: rate.format(miss=miss) for name, rate in zip("ab", RATES, strict=True)}
    if time == "discrete":
        rates = {name: f"{name} + 0.25*({rate})" for name, rate in rates.items()}
    ranges, centre = {"p": {"lower": 0.75, "upper": 1.25}}, np.array([1.0, 0.0])
    problem = lyapcert.Problem(time=time, dynamics=rates, parameters=ranges, equilibrium=centre)
    network = load_lyapunov(formula, problem)
    system, rng = System(problem, network, None, 0.0), np.random.default_rng(0)
    violation = claims.decrease(system, None, 0, *system.flows, 0.125, 0, degree).violation(secant)
    hole, core = Box(centre - 0.1, centre + 0.1).times(problem.ranges), 0.01 * bool(miss)
    blow_up = BlowUp(violation, system.centre, np.eye(2) / 10, hole, problem.ranges, (core, core))
    local = blow_up.violation(degree)
    y, p = rng.uniform(-1, 1, (200, 2)), problem.ranges.sample(rng, 200)
    r = 10 ** rng.uniform(-2, 0, 200)
    inputs = np.column_stack([y, p, r]).T
    (lower,), (upper,) = ForwardPass(
        FloatCircuit(local.circuit, local.rows), inputs, inputs
    ).ranges()

    def value(x):
        return network.graph(x)[:, 0] - network.graph(centre)

    x = centre + r[:, None] * y / 10
    move = closed_loop(problem)[0].field(np.column_stack([x, p]))
    change = value(move) - value(x)
    if time == "continuous":
        change = (value(x + 1e-5 * move) - value(x - 1e-5 * move)) / 2e-5
    true = (change + value(x) / 8) / r**degree
    assert (lower - 1e-6 <= true).all() and (true <= upper + 1e-6).all()
    assert (upper - lower).max() < (1.5 if formula == CURVED else 0.2) * np.abs(true).max()


def bare(eps1, eps2, degree=2, **keys):
    """A claim on the whole region, or everywhere, without any hint."""
    return Certificate("", "", eps1, eps2, None, None, (), degree, **{"radius": 0.0} | keys)


def scalar(rate, time="continuous", **keys):
    keys = {"region": {"lower": -0.5, "upper": 0.5}} | keys
    return lyapcert.Problem(time=time, dynamics={"x": rate}, **keys)


@pytest.mark.parametrize(
    ("rate", "formula", "degree", "eps2"),
    [
        ("-x - x^3", "x^2", 2, 2.0),
        ("-tan(x)", "abs(x)", 1, 1.0),
        ("-x - x^3 + max(x, 0)/2", "x^2", 2, 1.0),
    ],
)
def test_a_rate_that_fails_only_next_to_the_equilibrium_is_rejected(rate, formula, degree, eps2):
    problem = scalar(rate)
    assert rejection(problem, formula, bare(0.5, 0.999 * eps2, degree)) is None
    assert "decrease" in rejection(problem, formula, bare(0.5, 1.0001 * eps2, degree))


@pytest.mark.parametrize(
    ("rate", "formula", "degree", "fault"),
    [
        ("-x^3", "x^2", 2, "decrease"),
        ("-x", "x^2", 1, "positivity"),
        ("-x", "x^4", 2, "positivity"),
        ("-x", "x^2 + 1e-30*x", 2, "first order"),
        ("-x + 1e-30", "x^2", 2, "first order"),
        ("-x + sin(1) - 0.8414709848078965", "abs(x)", 1, "does not vanish"),
        ("-x + 1e-9*x*log(x + 0.25)", "x^2", 2, "decrease"),
    ],
)
def test_a_false_claim_has_no_hole_to_hide_in(rate, formula, degree, fault):
    problem = scalar(rate)
    assert fault in rejection(problem, formula, bare(1e-6, 1e-6, degree))


def test_a_core_needs_its_floor_and_the_floor_its_radius():
    problem = scalar("x/2 + 1e-9", "discrete")
    near = Cover("decrease", 0, None, neighbourhood=NeighbourhoodHint(np.ones(1), 1e-8))
    claim = replace(bare(0.5, 0.5, floor=4e-17, radius=1e-8), covers=(near,))
    claim = replace(claim, sublevel=Sublevel(problem.region, 0.2))
    assert rejection(problem, "x^2", claim) is None
    assert "decrease" in rejection(problem, "x^2", replace(claim, floor=3e-18))
    assert "end only within" in rejection(problem, "x^2", replace(claim, radius=8e-9))
    smaller = replace(near, neighbourhood=NeighbourhoodHint(np.ones(1), 3e-9))
    assert "decrease" in rejection(problem, "x^2", replace(claim, covers=(smaller,)))


@pytest.mark.parametrize(
    ("rate", "holds"),
    [("-x", True), ("-x*p + abs(x)/2", True), ("-x + x^3/1e9", False), ("-tanh(x)", False)],
)
def test_a_smooth_claim_without_a_region_must_scale(rate, holds):
    ranges = {"parameters": {"p": {"lower": 1, "upper": 2}}} if "p" in rate else {}
    problem = scalar(rate, region=None, **ranges)
    assert (rejection(problem, "x^2", bare(0.5, 0.9)) is None) == holds
    assert rejection(problem, "x^2", bare(0.5, 2.1))
