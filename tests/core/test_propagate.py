"""Every kind of unit in every domain: what holds a set must hold the true values at its states."""

from dataclasses import replace

import numpy as np
import pytest

from lyapcert.analyses.verification.resuming import digest
from lyapcert.core.balls import ball_trace
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.errors import InputError
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.graph import Stage, piecewise_linear
from lyapcert.core.intervals import output_range
from lyapcert.core.query import Query
from lyapcert.core.rational import evaluate_exactly
from lyapcert.core.sets import Box
from lyapcert.core.units import Gated, Product, Secant, Smooth, TwoSlope
from lyapcert.engines.bounds.zonotopes import Zonotopes, image
from lyapcert.engines.exact import best_vertex, replay
from lyapcert.engines.search import maximize
from lyapcert.engines.search.linear.packing import pack
from tests.support.tangles import probes

SLOPES = np.array([0.0, -1.0]), np.array([1.0, 0.5])
UNITS = {
    "two-slope": TwoSlope(*SLOPES),
    "gated": Gated(*SLOPES, np.array([2, 3])),
    "secant": Secant(*SLOPES, np.array([2, 3])),
    "product": Product(np.array([3, 0])),
    **{name: Smooth(function) for name, function in FUNCTIONS.items()},
}
CURVED = [name for name, unit in UNITS.items() if isinstance(unit, Smooth | Product)]
BOX = Box(np.array([-0.5, -0.25]), np.array([0.5, 0.75]))


def one_stage(kind):
    """A stage of that kind behind two kinks, with inputs from 0.1 to 1.5 if it needs them so."""
    builder, unit = Builder(2), UNITS[kind]
    kinks = builder.affine(builder.input, np.array([[1, 0.5], [-0.5, 1]]), 0.0, *SLOPES)
    bias = 0.8 if isinstance(unit, Smooth) and unit.function.partial else 0.05
    weight = np.array([[0.3, -0.2, 0.1, 0.2], [-0.4, 0.1, 0.2, -0.3]])
    y = builder.add(Stage(np.append(builder.input, kinks), weight, np.full(2, bias), unit))
    return builder.finish(builder.affine(y, np.array([[1.0, -0.7]])))


def by_intervals(graph):
    return output_range(graph, BOX).upper[0]


def by_zonotopes(graph):
    return image(graph, Zonotopes.of_box(BOX))[0].range[1].item()


def by_the_search(graph):
    return maximize([Query(graph, BOX)], Budget(), 1e-3).upper


@pytest.mark.parametrize("kind", UNITS)
def test_every_enclosure_holds_the_true_values(kind):
    graph = one_stage(kind)
    x = probes(np.random.default_rng(0), BOX, 300)
    values = graph(x)[:, 0]
    (highest,) = ball_trace(graph, x[values.argmax()])[1][graph.outputs]
    assert float(highest) == pytest.approx(values.max(), 1e-12)
    methods = {"gated": [by_the_search], "secant": []}.get(kind, [by_zonotopes, by_the_search])
    for method in (by_intervals, *methods):
        assert highest <= method(graph) < highest + 30


@pytest.mark.parametrize("kind", ["two-slope", "gated", "secant", "product"])
def test_fractions_agree_with_floats(kind):
    graph, x = one_stage(kind), [0.3, -0.2]
    assert float(evaluate_exactly(graph, x)[0]) == pytest.approx(graph(x)[0], 1e-12)


@pytest.mark.parametrize("kind", CURVED)
def test_code_for_two_slopes_refuses_the_rest_by_name(kind):
    graph, x = one_stage(kind), BOX.centre
    methods = [
        piecewise_linear,
        lambda graph: pack(graph, 2),
        lambda graph: best_vertex(graph, BOX, Budget()),
        lambda graph: replay(Query(graph, BOX), x),
    ]
    for method in methods + [lambda graph: evaluate_exactly(graph, x)] * (kind != "product"):
        with pytest.raises(InputError, match=str(UNITS[kind])):
            method(graph)


def test_no_two_kinds_share_a_digest():
    graph = one_stage("two-slope")
    first, middle, last = graph.stages
    graphs = [replace(graph, stages=(first, replace(middle, unit=u), last)) for u in UNITS.values()]
    assert len({digest([Query(graph, BOX)]) for graph in graphs}) == len(UNITS)
