from fractions import Fraction

import numpy as np
import pytest

from lyapcert.adapters.formulas import Scope
from lyapcert.core.balls import evaluate_in_balls, lower_end
from lyapcert.core.builder import affine_graph
from lyapcert.core.rational import evaluate_exactly, rationals
from lyapcert.core.sets import Box
from lyapcert.engines.bounds.zonotopes import Zonotopes, image, join
from tests.support.tangles import perceptron, probes, random_box, tangle

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


enclosure = Zonotopes.of_box


def supports(zonotopes, directions):
    return zonotopes.mapped(directions).range[1][:, 0]


@pytest.mark.parametrize("seed", range(30))
def test_exact_outputs_lie_in_the_enclosure_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.integers(-9, 10)
    graph = tangle(rng, scale=scale)
    box = random_box(rng, 3, scale * rng.choice([1, 1e-3, 1e-17]))
    directions = rng.normal(size=(12, 2))
    upper = supports(image(graph, enclosure(box), 3)[0], directions)
    for x in probes(rng, box, 10):
        assert (rationals(directions).dot(evaluate_exactly(graph, x)) <= upper).all()


def test_units_beyond_the_generators_are_still_enclosed():
    rng = np.random.default_rng(0)
    graph, box = perceptron(rng, 2, 100, 1), random_box(rng, 2, 5.0)
    lower, upper = image(graph, enclosure(box), 2)[0].range
    values = graph(probes(rng, box, 2000))
    assert lower[0, 0] <= values.min() and values.max() <= upper[0, 0]


def test_cancellation_does_not_hide_a_term():
    graph = affine_graph(np.ones((1, 3)))
    points = Zonotopes.of_points(np.array([[1e20], [1.0], [-1e20]]))
    lower, upper = image(graph, points, 0)[0].range
    assert lower[0, 0] <= Fraction(1) <= upper[0, 0]


def test_an_overflow_gives_an_infinite_range():
    image = Zonotopes.of_points(np.array([[1e200], [1e200]])).mapped(np.array([[1e200, -1e200]]))
    assert np.ravel(image.range).tolist() == [-np.inf, np.inf]


def test_reduction_only_grows_a_set_and_keeps_a_thin_one_thin():
    rng = np.random.default_rng(0)
    along, across = np.array([0.6, 0.8]), np.array([0.8, -0.6])
    terms = np.outer(along, rng.normal(size=30)) + 1e-6 * np.outer(across, rng.normal(size=30))
    full = Zonotopes(terms[..., None], np.full((2, 1), 1e-7))
    small = full.reduced(kept=2, spare=3)
    directions = np.vstack([across, rng.normal(size=(50, 2))])
    assert small.width == 1 + 2 + 3 + 2
    assert (
        supports(small, directions)
        >= np.abs(directions @ terms[:, 1:]).sum(1) + directions @ terms[:, 0]
    ).all()
    assert supports(small, directions)[0] < 1e-4


def test_a_join_holds_each_alternative():
    rng = np.random.default_rng(0)
    parts = [Zonotopes(rng.normal(size=(2, width, 1)), rng.random((2, 1))) for width in (3, 5)]
    both = join([(np.array([True]), part) for part in parts])
    directions = rng.normal(size=(50, 2))
    for part in parts:
        assert (supports(both, directions) >= supports(part, directions) - 1e-12).all()


def formula(text):
    return Scope(["x", "y"], [], [], {}).lower({"f": text})


@pytest.mark.parametrize(
    "text",
    [
        "x*y - (x + y)*(x - 3*y)",
        "sin(3*x)*cos(x*y) + x^3",
        "exp(x)/(1 + y^2) - tanh(x*abs(y))",
        "sqrt(x^2 + y^2) + log(2 + sin(x)) - atan(y)*sigmoid(x)",
    ],
)
def test_a_smooth_function_is_enclosed_with_its_dependence_on_the_inputs(text):
    rng, graph = np.random.default_rng(0), formula(text)
    for scale in (3, 0.3, 1e-3, 1e-12):
        centre = rng.normal(size=2)
        found, _ = image(graph, enclosure(Box(centre - scale, centre + scale)), 2)
        inputs = enclosure(Box(centre - scale, centre + scale)).terms[..., 0]
        spare = np.abs(found.terms[0, 3:]).sum() + found.slack[0, 0]
        assert spare < 200 * scale**2 + 1e-10
        for e in rng.uniform(-1.5, 1.5, (40, 2)).clip(-1, 1):
            place = rationals([1, *e])
            (value,) = evaluate_in_balls(graph, rationals(inputs).dot(place))
            assert abs(lower_end(value) - rationals(found.terms[0, :3, 0]).dot(place)) <= spare


@pytest.mark.parametrize("text", ["tanh(1/x)", "y + 0*log(x)", "sin(sqrt(x))", "max(tan(2*x), 0)"])
def test_no_later_unit_hides_one_that_may_be_undefined(text):
    found, _ = image(formula(text), enclosure(Box(-np.ones(2), np.ones(2))))
    assert np.ravel(found.range).tolist() == [-np.inf, np.inf]
