import numpy as np
import pytest

import lyapcert
from lyapcert.adapters.formulas import Scope
from lyapcert.checker import claims
from lyapcert.checker.bounds import ForwardPass, QuadraticBound
from lyapcert.checker.circuits import Circuit
from lyapcert.checker.duality import excluded
from lyapcert.checker.folding import FloatCircuit
from lyapcert.checker.system import System
from lyapcert.inputs import load_network
from tests.support.models import random_mlp

SWING = {"a": "0.9*a + 0.3*sin(b)", "b": "0.8*b - 0.2*a*cos(a)/(2 + b^2)"}


def violations(graph, time, x):
    """dV + V / 8, from V's values alone."""
    a, b = x.T
    move = np.column_stack([0.9 * a + 0.3 * np.sin(b), 0.8 * b - 0.2 * a * np.cos(a) / (2 + b**2)])
    value = graph(x)[:, 0] - graph(np.zeros(2))
    if time == "discrete":
        return graph(move)[:, 0] - graph(x)[:, 0] + value / 8
    return (graph(x + 1e-7 * move) - graph(x - 1e-7 * move))[:, 0] / 2e-7 + value / 8


def heights(bound, box, t):
    curvature = 0 if bound.curvature is None else ((t @ bound.curvature[..., box]) * t).sum(1)
    return bound.constant[box] + t @ bound.slopes[:, box] + curvature


@pytest.mark.parametrize(
    "options", [{"slope": 0.1}, {"slope": -1}, {"slope": 3}, {"activation": "Tanh"}]
)
@pytest.mark.parametrize(
    ("time", "secant"), [("discrete", False), ("discrete", True), ("continuous", False)]
)
def test_the_bound_lies_above_the_function_and_closes_in_on_it(time, secant, options):
    rng = np.random.default_rng(0)
    network = load_network(random_mlp([2, 6, 5, 3, 1], **{"activation": "LeakyRelu"} | options))
    system = System(lyapcert.Problem(time=time, dynamics=SWING), network, None, 0.0)
    violation = claims.decrease(system, None, 0, *system.flows, 0.125, 0.0, 1).violation(secant)
    radii = np.tile(3.0 ** -np.arange(7), 12)
    centres = np.repeat(rng.normal(size=(12, 2)), 7, 0)
    folded = FloatCircuit(violation.circuit, violation.rows)
    bound = ForwardPass(folded, centres.T - radii, centres.T + radii).quadratics()[0]
    t, gaps = rng.uniform(-1.3, 1.3, (300, 2)).clip(-1, 1), []
    for box, (centre, radius) in enumerate(zip(centres, radii, strict=True)):
        gaps.append(heights(bound, box, t) - violations(network.graph, time, centre + radius * t))
    assert np.min(gaps) > -1e-6  # The noise of the finite differences.
    assert np.median(np.max(gaps, 1)[6::7]) < 1e-6


def random_formula(rng, depth):
    if not depth:
        return f"({rng.normal():.2f}*a + {rng.normal():.2f}*b + {rng.normal():.2f})"
    shape = rng.choice(
        ["tanh({})", "sin({})", "({})^2", "{}*{}", "({} - {})", "abs({})", "exp({}/4)"]
    )
    return shape.format(*(random_formula(rng, depth - 1 - rng.integers(depth) * k) for k in (0, 1)))


@pytest.mark.parametrize("seed", range(18))
def test_short_formulas_whose_bounds_are_nearly_attained_are_never_undercut(seed):
    rng = np.random.default_rng(seed)
    graph = Scope(["a", "b"], [], [], {}).lower({"f": random_formula(rng, 2 + seed % 3)})
    function, circuit = Circuit(2), Circuit(2)
    function.outputs = function.call_graph(graph, function.inputs, "f")
    step = circuit.affine(circuit.inputs, np.array([[0.125, 0], [0.25, -0.125]]))
    values = np.concatenate(circuit.call_with_change(function, circuit.inputs, step, finite=True))
    rows = np.concatenate([values, circuit.sum((-1.0, values))])
    centres, radii = rng.normal(size=(2, 60)), 10 ** rng.uniform([[-2], [-4]], 0, (2, 60))
    bounds = ForwardPass(FloatCircuit(circuit, rows), centres - radii, centres + radii)
    t = np.dstack(np.meshgrid(*[np.linspace(-1, 1, 21)] * 2)).reshape(-1, 2)
    x = centres.T[:, None] + radii.T[:, None] * t
    value = graph(x)[..., 0]
    change = graph(x + x @ [[0.125, 0.25], [0, -0.125]])[..., 0] - value
    noise, (lower, upper) = 1e-13 * (1 + abs(value) + abs(change)), bounds.ranges()
    for row, (true, bound) in enumerate(
        zip([value, change, -value, -change], bounds.quadratics(), strict=True)
    ):
        assert (np.array([heights(bound, box, t) for box in range(60)]) >= true - noise).all()
        assert not (
            (true - noise > upper[row, :, None]) | (true + noise < lower[row, :, None])
        ).any()


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_rounding_is_included(scale):
    """The sum is scale * x, and zero in float64."""
    circuit = Circuit(1)
    terms = circuit.affine(circuit.inputs, scale * np.array([[2.0**60], [1.0], [-(2.0**60)]]))
    total = circuit.sum((1.0, circuit.affine(terms[:2], np.ones((1, 2)))), (1.0, terms[2:]))
    bounds = ForwardPass(FloatCircuit(circuit, total), np.ones((1, 1)), np.ones((1, 1)))
    assert bounds.ranges()[1] >= scale and bounds.quadratics()[0].constant >= scale


@pytest.mark.parametrize("curved", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_no_box_with_a_violation_is_closed_and_most_others_are(count, curved):
    rng, boxes = np.random.default_rng(count), 400
    t = rng.uniform(-1.5, 1.5, (3000, 3)).clip(-1, 1)
    rows, lowest = [], np.inf
    for _ in range(count):
        factor = rng.normal(size=(3, 3, boxes))
        curvature = (
            0.2 * rng.normal(size=factor.shape) - np.einsum("ikb,jkb->ijb", factor, factor) / 3
        )
        slopes, constant = rng.normal(size=(3, boxes)), rng.normal(size=boxes) - 1
        rows.append(QuadraticBound(constant, slopes, curvature if curved else None, 0 * slopes))
        bend = np.einsum("pij,ijb->pb", t[:, :, None] * t[:, None], curvature, optimize=True)
        lowest = np.minimum(lowest, constant + t @ slopes + curved * bend)
    closed = excluded(rows)[0]
    assert lowest.max(0)[closed].max() < 0
    assert closed[lowest.max(0) < -0.2].mean() > 0.85
