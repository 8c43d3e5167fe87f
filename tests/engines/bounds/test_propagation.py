import numpy as np
import pytest

from lyapcert.core.balls import evaluate_in_balls
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.expressions import Expression, functions
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.intervals import interval_bounds, output_range
from lyapcert.core.sets import Box
from lyapcert.encoders.relaxation import count_unstable
from lyapcert.encoders.transforms.tangent import call_with_secant, call_with_tangent
from lyapcert.engines.bounds.alpha_crown import optimised
from lyapcert.engines.bounds.crown import condensed, crown, interval
from lyapcert.engines.bounds.propagation import relax, tightened
from tests.support.relaxed_lp import lp_optimum
from tests.support.tangles import convolutional, curved, perceptron, probes, random_box, tangle


def small_cnn(rng):
    return convolutional(rng, 8, [(6, 3, 1), (6, 3, 1), (4, 4, 2)], (10, 2))


@pytest.mark.parametrize("make", [tangle, small_cnn])
def test_every_unit_stays_within_its_bounds(make):
    rng = np.random.default_rng(0)
    graph = make(rng)
    box = random_box(rng, graph.inputs, 0.3)
    known = relax(graph, box, Budget()).known
    before, _ = graph.trace(probes(rng, box, 400))
    assert known.contains(before.T).all()


def test_crown_gives_the_textbook_bound_on_an_absolute_value():
    builder = Builder(1)
    arms = builder.affine(builder.input, np.array([[1.0], [-1.0]]), left=0.0)
    graph = builder.finish(builder.affine(arms, np.ones((1, 2))))
    layers = relax(graph, Box(np.array([-1.0]), np.array([3.0])), Budget()).layers
    assert crown(layers, np.array([[1.0], [-1.0]]), Budget()) == pytest.approx([3, 1])


@pytest.mark.parametrize("make", [lambda rng: tangle(rng, width=8), small_cnn])
def test_condensing_keeps_the_bounds_and_only_the_unstable_units(make):
    rng = np.random.default_rng(1)
    graph = make(rng)
    layers = relax(graph, random_box(rng, graph.inputs, 0.5), Budget()).layers
    lean = condensed(layers, Budget())
    assert sum(layer.size for layer in lean[1:-1]) == count_unstable(layers) > 0
    np.testing.assert_allclose(*(crown(form, np.eye(2), Budget()) for form in (lean, layers)), 1e-6)


def test_optimised_slopes_approach_the_lp_and_tightening_passes_it():
    rng = np.random.default_rng(2)
    graph, box, one = perceptron(rng, 6, 20, 20, 20, 1), random_box(rng, 6, 0.5), np.eye(1)
    relaxation = relax(graph, box, Budget())
    optimum = lp_optimum(graph, box, relaxation.known, one[0])
    plain, better = (method(relaxation.layers, one, Budget())[0] for method in (crown, optimised))
    assert 0 <= better - optimum < 0.05 * (plain - optimum)
    assert optimised(tightened(relaxation.layers, optimised, Budget()), one, Budget()) < optimum


def test_an_expired_budget_leaves_interval_bounds():
    rng = np.random.default_rng(3)
    graph, box = perceptron(rng, 3, 8, 8, 1), random_box(rng, 3)
    known = relax(graph, box, Budget(deadline=0.0)).known
    np.testing.assert_allclose(known.upper[3:-1], interval_bounds(graph, box).before.upper[3:-1])


BOTH_WAYS = np.vstack([np.eye(2), -np.eye(2)])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_and_a_product_stay_within_bounds_that_beat_intervals(name):
    rng = np.random.default_rng(5)
    graph, centre = curved(rng, name), rng.normal(size=3)
    for radius in (2.0, 0.01):
        box = Box(centre - radius, centre + radius)
        upper = crown(relax(graph, box, Budget()).layers, BOTH_WAYS, Budget())
        seen = (graph(probes(rng, box, 2000)) @ BOTH_WAYS.T).max(0)
        assert (seen <= upper).all() and np.isfinite(upper).all()
    assert upper.sum() < min(1.2 * seen.sum(), 2 * output_range(graph, box).radius.sum())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_at_a_point_the_bounds_enclose_the_value_that_arb_gives(name):
    rng = np.random.default_rng(6)
    graph, x = curved(rng, name), rng.normal(size=3)
    upper = crown(relax(graph, Box(x, x), Budget()).layers, BOTH_WAYS, Budget()).tolist()
    for ball, most, against in zip(evaluate_in_balls(graph, x), upper[:2], upper[2:], strict=True):
        assert -against < ball < most < 1e-8 - against


@pytest.mark.parametrize("call", [call_with_tangent, call_with_secant])
def test_gated_and_secant_units_stay_within_their_bounds(call):
    rng, builder = np.random.default_rng(7), Builder(3)
    graph = builder.finish(call(builder, tangle(rng), builder.input, builder.input[::-1])[1])
    box = random_box(rng, 3)
    upper = crown(relax(graph, box, Budget()).layers, BOTH_WAYS, Budget())
    assert (graph(probes(rng, box, 2000)) @ BOTH_WAYS.T <= upper).all() and (upper < np.inf).all()


def test_dividing_by_a_large_number_costs_no_accuracy():
    builder = Builder(1)
    x = Expression.of(builder, builder.input)
    graph = builder.finish((x * functions().reciprocal(x)).signals)
    layers = relax(graph, Box(np.array([1e9]), np.array([1.01e9])), Budget()).layers
    assert 1 <= crown(layers, np.eye(1), Budget())[0] < 1.0001


def test_a_bounded_function_does_not_hide_an_undefined_one():
    builder, f = Builder(1), functions()
    graph = builder.finish(f.tanh(f.log(Expression.of(builder, builder.input))).signals)
    layers = relax(graph, Box(-np.ones(1), np.ones(1)), Budget()).layers
    assert interval(layers, np.eye(1), Budget())[0] == np.inf
