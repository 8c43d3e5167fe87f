import numpy as np
import pytest

from lyapcert.adapters.formulas import Scope
from lyapcert.analyses.local.derivatives import Derivatives, Interval, hessians
from lyapcert.analyses.local.expansion import SCALES, Expansion, Frame
from lyapcert.analyses.local.point import Point
from lyapcert.analyses.local.sectors import lure_form
from lyapcert.core.sets import NO_AXES, Box

SMOOTH = [
    "sin(x*y) + cos(x - 2*y)/(2 + x)",
    "tanh(3*x - y)^2*exp(y) - log(2 + x*x) + sqrt(1.5 + y)",
    "atan(x + y)*sigmoid(2*x) + tan(y)",
]
BENT = [
    "abs(sin(x - 0.25) + y - 0.5)*exp(x) + max(y - 0.52, 0)",
    "abs(abs(x - 0.25) - tanh(y - 0.5))",
]
CENTRE = np.array([0.25, 0.5])


def graph_of(formula, ranged=()):
    return Scope(["x", "y"], [], list(ranged), {}).lower({"f": formula})


def offsets(reach):
    return reach * np.random.default_rng(0).uniform(-1.5, 1.5, (200, 2)).clip(-1, 1)


@pytest.mark.parametrize("formula", SMOOTH)
def test_gradients_and_hessians_hold_finite_differences(formula):
    graph, reach, step = graph_of(formula), np.array([[0.05, 0.02], [1e-3, 1e-3]]), 1e-4 * np.eye(2)
    gradients = Derivatives(graph, Interval.exact(CENTRE), reach).jacobian
    second = hessians(graph, Interval.exact(CENTRE), reach)

    def gradient(x):
        return (graph(x[..., None, :] + step) - graph(x[..., None, :] - step))[..., 0] / 2e-4

    for box, x in enumerate(CENTRE + offsets(r) for r in reach):
        hessian = (gradient(x[:, None] + step) - gradient(x[:, None] - step)) / 2e-4
        assert (np.abs(gradient(x) - gradients.mid[box]) <= gradients.rad[box] + 1e-6).all()
        assert (np.abs(hessian - second.mid[box]) <= second.rad[box] + 1e-5).all()
    assert second.rad[1].max() < 0.1 * np.abs(second.mid[1]).max()


@pytest.mark.parametrize("formula", SMOOTH + BENT)
def test_the_remainder_covers_what_the_first_order_term_misses(formula):
    graph, shape = graph_of(formula), np.array([1.0, 0.5])
    model = Expansion(graph, Frame(CENTRE, shape, 2.0**-53), NO_AXES).first_order
    for i in np.flatnonzero((SCALES < 0.3) & (SCALES > 1e-4)):
        y = offsets(SCALES[i])
        error = graph(CENTRE + y * shape) - graph(CENTRE) - model.derivative(y)
        assert (np.abs(error[:, 0]) <= model.slope_error[0, i] * np.abs(y).max(1) + 1e-15).all()
    assert model.slope_error[0, i] < 0.01 and not model.offset[:, i].any()


@pytest.mark.parametrize("formula", SMOOTH + BENT)
def test_channels_within_their_sectors_reach_every_change(formula):
    graph = graph_of(formula)
    near = Expansion(graph, Frame(CENTRE, np.ones(2), 2.0**-53), NO_AXES)
    lure = lure_form(near.ranges, i := np.searchsorted(-SCALES, -0.07), near.varying)
    for d in offsets(SCALES[i]):
        sizes = np.zeros(len(lure.inputs.mid))
        for k, row in enumerate(lure.inputs.mid):
            sizes[k] = abs(row[:2] @ d) + np.abs(row[2:]) @ sizes
        error = graph(CENTRE + d) - graph(CENTRE) - lure.outputs.mid[:, :2] @ d
        assert abs(error) <= np.abs(lure.outputs.mid[:, 2:]) @ sizes + 1e-14


@pytest.mark.parametrize(
    ("formula", "zero"),
    [
        ("tanh(x/3 + exp(y)) - tanh(exp(2*x) + y/6)", True),
        ("sin(tanh(x) - tanh(y/2))*p + cos(max(exp(x) - exp(y/2), 0)) - 1", True),
        ("3*(x/(y + 1)) - y", True),
        ("p*exp(x) - exp(y/2)*p", True),
        ("tanh(x + 1e-100) - tanh(y/2)", False),
        ("sin(x)*exp(y) - sin(x)*exp(y + 1e-100*p)", False),
        ("p - 1.5", False),
    ],
)
def test_only_what_cancels_exactly_is_zero(formula, zero):
    graph = graph_of(formula, ["p"])
    point = Point(graph, CENTRE, Box(np.array([1.0]), np.array([2.0])))
    assert (point.miss(graph.outputs)[0] == 0) == zero
