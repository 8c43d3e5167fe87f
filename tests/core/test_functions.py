import math

import numpy as np
import pytest
from flint import arb, arb_series, ctx

from lyapcert.core.functions import FUNCTIONS, UNDERFLOW, VALUE_ERROR, ByName, Function

pytestmark = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)

SERIES = {
    "tanh": lambda z: 1 - 2 / ((2 * z).exp() + 1),
    "softplus": lambda z: (1 + z.exp()).log(),
}


def derivative(function, z, order):
    series = SERIES.get(function.name, function.ball)(arb_series([arb(z), 1], prec=order + 1))
    return float([*series.coeffs(), *[0] * 6][order] * math.factorial(order))


def intervals(function, count=150):
    """Intervals of many widths inside the domain, with states across each."""
    rng = np.random.default_rng(0)
    lower = rng.normal(size=count) * rng.choice([0.3, 3, 12], count)
    upper = lower + 10 ** rng.uniform(-6, 1.3, count)
    inside = function.defined(lower, upper)
    return lower[inside], upper[inside], np.linspace(lower[inside], upper[inside], 200)


def test_values_are_within_their_stated_error(function):
    rng = np.random.default_rng(0)
    z = np.append(rng.uniform(-30, 30, 300), rng.normal(size=300) * 10 ** rng.uniform(-30, 2, 300))
    z = z[function.defined(z, z)]
    with ctx.workprec(200):
        for point, value in zip(z, function(z), strict=True):
            true = function.ball(arb(point))
            assert abs(true - value) < VALUE_ERROR * abs(true) / 2 + UNDERFLOW


def test_the_derivative_and_the_bound_on_the_fifth_agree_with_arb(function):
    lower, upper, z = intervals(function)
    grid = np.linspace(-8, 8, 800)
    grid = grid[function.defined(grid, grid)]
    lower, upper = np.append(lower, grid), np.append(upper, grid)
    fifths = np.broadcast_to(function.fifth(np, lower, upper), lower.shape)
    with ctx.workprec(200):
        for points, fifth in zip([*z[::33].T, *grid[:, None]], fifths, strict=True):
            assert max(abs(derivative(function, x, 5)) for x in points) <= fifth * (1 + 1e-12)
            slope = derivative(function, points[0], 1)
            assert function.slope(points[0]) == pytest.approx(slope, rel=1e-13, abs=1e-14)


def test_ranges_and_lines_enclose_the_function_closely(function):
    lower, upper, z = intervals(function)
    for values, (least, most) in (
        (function(z), function.enclose(lower, upper)),
        (function.slope(z), function.slopes(lower, upper)),
    ):
        assert (least <= values).all() and (values <= most).all()
        assert np.median((most - least) / (np.ptp(values, axis=0) + 1e-9)) < 1.01
    for given in (None, function.slope(z[60])):
        slope, below, above = function.relax(lower, upper, given)
        rest = function(z) - slope * z
        assert (below <= rest).all() and (rest <= above).all()
        assert np.median((above - below) / (np.ptp(rest, axis=0) + 1e-9)) < 1.05


def test_an_interval_with_an_undefined_point_has_no_bounds(function):
    ends = np.array([[-2.0], [2.0]])
    assert np.isinf(function.enclose(*ends)).all() == function.partial


def test_the_difference_formula_is_the_difference(function):
    if function.difference is not None:
        z, end = intervals(function)[2][[0, -1]]
        found = function.difference(ByName(Function.__call__), z, end - z, function(z))
        np.testing.assert_allclose(found, function(end) - function(z), 1e-6, 1e-12)
