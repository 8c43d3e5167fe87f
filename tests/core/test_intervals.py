from dataclasses import replace

import numpy as np
import pytest

from lyapcert.core.builder import Builder, affine_graph
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.intervals import interval_bounds
from lyapcert.core.rational import exact_trace
from lyapcert.core.sets import Box
from lyapcert.core.units import Smooth
from lyapcert.encoders.transforms.tangent import call_with_tangent
from tests.support.tangles import perceptron, probes, random_box, tangle


def assert_encloses(graph, box, states):
    bounds = interval_bounds(graph, box)
    for x in states:
        for exact, ends in zip(exact_trace(graph, x), (bounds.before, bounds.values), strict=True):
            assert (ends.lower <= exact).all() and (exact <= ends.upper).all()


@pytest.mark.parametrize("scale", [1e-320, 1e-9, 1.0, 1e9])
def test_exact_signals_lie_inside_even_for_a_single_state(scale):
    rng = np.random.default_rng(0)
    for _ in range(5):
        graph, box = tangle(rng, scale=scale), random_box(rng, 3, scale)
        assert_encloses(graph, box, probes(rng, box, 4))
        assert_encloses(graph, Box(box.lower, box.lower), [box.lower])


def test_gated_signals_lie_inside():
    rng = np.random.default_rng(1)
    for radius in (0.01, 1.0):
        builder = Builder(3)
        graph = builder.finish(*call_with_tangent(builder, tangle(rng), *[builder.input] * 2))
        box = random_box(rng, 3, radius)
        assert_encloses(graph, box, probes(rng, box, 10))


@pytest.mark.parametrize("smooth", ["tanh", "sigmoid"])
def test_one_smooth_stage_is_enclosed_tightly(smooth):
    graph = affine_graph(np.array([[2.0]]), 0.5)
    graph = replace(graph, stages=(replace(graph.stages[0], unit=Smooth(FUNCTIONS[smooth])),))
    values = interval_bounds(graph, Box(np.array([-1.0]), np.array([1.0]))).values
    low, high = graph([[-1.0], [1.0]])[:, 0]
    assert low - 1e-12 < values.lower[1] < low and high < values.upper[1] < high + 1e-12


def test_a_sum_of_relus_keeps_its_lower_end_of_zero():
    builder = Builder(2)
    relus = builder.combine((0.3, builder.input), left=0.0)
    graph = builder.finish(builder.affine(relus, np.array([[0.1, 0.7]])))
    assert interval_bounds(graph, Box(-np.ones(2), np.ones(2))).before.lower[-1] == 0


def test_known_bounds_tighten_later_stages():
    graph, box = perceptron(np.random.default_rng(2), 2, 5, 1), Box(-np.ones(2), np.ones(2))
    known = Box(np.full(8, -np.inf), np.array([np.inf] * 2 + [0.01] * 5 + [np.inf]))
    values = interval_bounds(graph, box, known).values
    assert values.upper[-1] - values.lower[-1] < 0.1


def test_overflow_gives_infinite_bounds():
    graph = affine_graph(np.array([[1e300, -1e300]]))
    values = interval_bounds(graph, Box(np.full(2, 1e300), np.full(2, 2e300))).values
    assert (values.lower[-1], values.upper[-1]) == (-np.inf, np.inf)
