import math
from fractions import Fraction

import numpy as np
import pytest

from lyapcert.core.builder import Builder, affine_graph
from lyapcert.core.rational import evaluate_exactly, rationals
from lyapcert.encoders.transforms.localise import localise


@pytest.mark.parametrize("seed", range(8))
def test_the_cone_equals_the_graph_exactly_out_to_the_radius(seed):
    rng, builder = np.random.default_rng(seed), Builder(2)
    x, signals = rng.integers(-8, 9, 2) / 4, builder.input
    for width in (6, 4):
        weight = rng.integers(-8, 9, (width, len(signals))) / 4
        through = -weight @ builder.finish(signals)(x)
        signals = builder.affine(signals, weight, through + rng.integers(-1, 2, width), left=0.25)
    graph = builder.finish(builder.affine(signals, rng.normal(size=(1, 4))))
    shape = rng.uniform(0.1, 10, 2)
    local = localise(graph, x, shape)
    assert 0 < local.radius < math.inf
    for d in [*rng.uniform(-1, 1, (6, 2)), [1, 1], [1, -1], [-1, 1], [-1, -1]]:
        d = rationals(d) * rationals(shape) * Fraction(local.radius)
        change = evaluate_exactly(graph, rationals(x) + d) - evaluate_exactly(graph, x)
        assert evaluate_exactly(local.cone, d) == change


def test_terms_that_cancel_do_not_shrink_the_radius():
    builder = Builder(2)
    wide = builder.affine(builder.input, np.array([[1000.0, 1], [1000, 0]]), 1e6, left=0.0)
    graph = builder.finish(builder.affine(wide, np.array([[1.0, -1]]), -3, left=0.0))
    assert 5.99 < localise(graph, np.zeros(2), np.array([1, 0.5])).radius < 6


def test_tight_constraints_stay_and_the_others_set_the_radius():
    rows = np.array([[1.0, 0], [0, 1], [1, 1]])
    slack = localise(affine_graph(rows, [0, 0, -1]), np.zeros(2))
    assert len(slack.cone.outputs) == 2 and 0.499 < slack.radius < 0.5
    failing = localise(affine_graph(rows, [0, 0, 3]), np.zeros(2))
    assert failing.cone is None and 1.499 < failing.radius < 1.5


@pytest.mark.parametrize(("weight", "bias"), [(1e-200, 1e200), (1e-320, 1.0)])
def test_a_kink_too_far_for_float64_is_still_a_kink(weight, bias):
    builder = Builder(1)
    graph = builder.finish(builder.affine(builder.input, np.array([[weight]]), -bias, left=0.0))
    assert 1e100 < localise(graph, np.zeros(1)).radius < math.inf
