from dataclasses import replace
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from scipy.sparse import diags_array

from lyapcert.analyses.lipschitz.analysis import lipschitz
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder, affine_graph, compose
from lyapcert.core.errors import InputError
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.rational import evaluate_exactly, rationals
from lyapcert.core.sets import Box
from lyapcert.core.units import Smooth
from tests.support.tangles import curved, perceptron, random_box, tangle

METHODS = ("neuron", "layer", "closed-form", "norms")
NORMS = (1, 2, np.inf)


@pytest.fixture(autouse=True)
def short_climb(monkeypatch):
    monkeypatch.setattr("lyapcert.analyses.lipschitz.lower._WORK", 5e5)


def sampled_slope(graph, norm, box, rng, count=3000):
    """The largest norm of a Jacobian by finite differences, on the box's free coordinates."""
    x = box.centre + 0.999 * (box.sample(rng, count) - box.centre)
    steps = 1e-6 * np.diag(box.upper - box.lower)[box.lower < box.upper]
    rises = np.stack([(graph(x + step) - graph(x)) / step.sum() for step in steps], -1)
    second = np.stack([(graph(x) - graph(x - step)) / step.sum() for step in steps], -1)
    unbroken = np.abs(rises - second).max((1, 2)) < 1e-4 * np.abs(rises).max()
    return np.linalg.norm(rises[unbroken], norm, (1, 2)).max()


def smoothed(graph, kind):
    hidden = (replace(s, unit=Smooth(FUNCTIONS[kind])) for s in graph.stages[:-1])
    return replace(graph, stages=(*hidden, graph.stages[-1]))


@pytest.mark.parametrize("seed", range(8))
def test_no_sampled_slope_exceeds_any_bound(seed):
    rng = np.random.default_rng(seed)
    plain = perceptron(rng, 3, 6, 5, 2)
    graph = [tangle(rng), tangle(rng), smoothed(plain, "tanh"), smoothed(plain, "sigmoid")][
        seed % 4
    ]
    norm, box = NORMS[seed % 3], random_box(rng, 3, rng.choice([0.1, 2.0]))
    slope = sampled_slope(graph, norm, box, rng)
    for method, region in [*product(METHODS, [box]), ("auto", None)]:
        found = lipschitz(graph, Budget(), norm, region, method).lipschitz
        assert max(found.lower, slope * (1 - 1e-5)) <= found.upper < np.inf


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_sampled_slope_of_any_function_or_product_exceeds_its_bound(name):
    rng = np.random.default_rng(1)
    graph, centre = curved(rng, name), rng.normal(size=3)
    for method, radius in (("norms", 1.0), ("closed-form", 1.0), ("neuron", 1e-3)):
        box = Box(centre - radius, centre + radius)
        slope = sampled_slope(graph, 2, box, rng, 500)
        found = lipschitz(graph, Budget(), 2, box, method).lipschitz
        assert max(found.lower, slope * (1 - 1e-4)) <= found.upper < np.inf
    assert found.upper < 1.05 * found.lower


@pytest.mark.parametrize(
    ("name", "constant"),
    [("sin", 1), ("atan", 1), ("softplus", 1), ("erf", 2 / np.sqrt(np.pi)), ("exp", np.inf)],
)
def test_a_function_has_its_global_constant_or_none(name, constant):
    result = lipschitz(smoothed(compose(*[affine_graph(np.eye(1))] * 2), name), Budget())
    assert constant <= result.lipschitz.upper <= 1.0001 * constant
    assert ("slope of exp" in result.summary) == (name == "exp") == (result.verdict == "unknown")


@pytest.mark.parametrize("seed", range(4))
def test_the_lower_bound_is_attained_exactly_by_the_two_points(seed):
    rng = np.random.default_rng(seed)
    graph, box = tangle(rng), random_box(rng, 3)
    result = lipschitz(graph, Budget(), 2, box, "norms")
    x, y = rationals(result.points)
    rise = evaluate_exactly(graph, x) - evaluate_exactly(graph, y)
    assert box.contains(result.points).all()
    assert rise.dot(rise) >= Fraction(result.lipschitz.lower) ** 2 * (x - y).dot(x - y) > 0
    assert result.lipschitz.lower > 0.8 * sampled_slope(graph, 2, box, rng)


def test_the_methods_rank_from_neuron_to_norms():
    graph = perceptron(np.random.default_rng(0), 5, 12, 12, 12, 3)
    upper = {m: lipschitz(graph, Budget(), method=m).lipschitz.upper for m in ("auto", *METHODS)}
    product_of_norms = np.prod([np.linalg.norm(stage.weight, 2) for stage in graph.stages])
    assert upper["auto"] == upper["neuron"] < min(upper["layer"], upper["closed-form"])
    assert max(upper["layer"], upper["closed-form"]) < upper["norms"]
    assert upper["norms"] == pytest.approx(product_of_norms)


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_units_are_not_coupled(scale):
    builder = Builder(1)
    units = builder.affine(builder.input, np.full((2, 1), scale), [1, -1], left=0.0)
    graph = builder.finish(builder.affine(units, np.array([[1.0, -1.0]])))
    assert scale <= lipschitz(graph, Budget()).lipschitz.upper <= 1.00001 * scale


@pytest.mark.parametrize("norm", NORMS)
def test_a_linear_map_gets_its_norm(norm):
    weight = np.random.default_rng(0).normal(size=(2, 3))
    found = lipschitz(affine_graph(weight), Budget(), norm).lipschitz
    assert (found.lower, found.upper) == pytest.approx((np.linalg.norm(weight, norm),) * 2)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("outputs", [1, 2])
def test_local_constants_are_exact_with_few_inputs(norm, outputs):
    rng = np.random.default_rng(3)
    graph, box = perceptron(rng, 3, 8, 8, outputs), Box(np.r_[-1, 0.3, -1], np.r_[1, 0.3, 1])
    result = lipschitz(graph, Budget(), norm, box)
    assert result.method == "search"
    assert sampled_slope(graph, norm, box, rng) <= result.lipschitz.upper * (1 + 1e-6)
    assert result.lipschitz.lower <= result.lipschitz.upper <= 1.002 * result.lipschitz.lower


def test_the_search_closes_the_gap_on_a_smooth_network():
    rng = np.random.default_rng(0)
    graph, box = curved(rng, "sin", inputs=2), random_box(rng, 2)
    result = lipschitz(graph, Budget(), np.inf, box, "search")
    assert sampled_slope(graph, np.inf, box, rng) <= result.lipschitz.upper * (1 + 1e-5)
    assert result.lipschitz.upper <= 1.002 * result.lipschitz.lower


def test_the_search_finds_a_steep_sliver_that_samples_miss():
    builder = Builder(1)
    units = builder.affine(builder.input, np.ones((3, 1)), [-0.3, -0.30001, 5], left=0.0)
    graph = builder.finish(builder.affine(units, np.array([[50.0, -50.0, 1.0]])))
    found = lipschitz(graph, Budget(), 1, Box(np.zeros(1), np.ones(1))).lipschitz
    assert 50.9 < found.lower <= 51 <= found.upper < 51.1


def test_a_wide_convolution_stays_sparse():
    size = 5000
    builder = Builder(size)
    kernel = diags_array([0.25, 0.5, 0.25], offsets=[-1, 0, 1], shape=(size, size), format="csr")
    result = lipschitz(builder.finish(builder.affine(builder.input, kernel, left=0.0)), Budget())
    assert result.method == "norms"
    assert result.lipschitz.lower > 0.5 and 0.9999 < result.lipschitz.upper < 1.01
    with pytest.raises(InputError, match="at most 4096"):
        lipschitz(affine_graph(kernel), Budget(), method="neuron")


def test_a_deep_wide_network_keeps_its_lower_bound_through_the_rounding():
    graph = perceptron(np.random.default_rng(0), 10, *[60] * 25, 2)
    result = lipschitz(graph, Budget(), method="norms")
    run, rise = (np.linalg.norm(np.subtract(*p)) for p in (result.points, graph(result.points)))
    assert 0.99 * rise / run < result.lipschitz.lower <= rise / run


def test_a_constant_network_has_a_constant_of_nearly_zero():
    graph = compose(perceptron(np.random.default_rng(0), 2, 3, 2), affine_graph(np.zeros((1, 2))))
    found = lipschitz(graph, Budget()).lipschitz
    assert found.lower == 0 <= found.upper < 1e-100


def test_an_expired_budget_still_gives_a_bound():
    graph = perceptron(np.random.default_rng(0), 3, 8, 1)
    hurried = lipschitz(graph, Budget(deadline=0.0))
    assert hurried.verdict == "proved"
    assert hurried.lipschitz.upper >= lipschitz(graph, Budget()).lipschitz.upper


def test_a_program_too_large_for_the_time_left_is_not_begun():
    graph = perceptron(np.random.default_rng(0), 4, 3000, 1)
    result = lipschitz(graph, Budget().within(3), method="neuron")
    assert (result.verdict, result.method) == ("proved", "norms")


def test_an_overflow_is_unknown():
    huge = affine_graph(np.full((1, 1), 1e200))
    assert lipschitz(compose(huge, huge), Budget()).verdict == "unknown"
