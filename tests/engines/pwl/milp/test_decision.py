from fractions import Fraction

import numpy as np

from lyapcert.core.builder import Builder, affine_graph
from lyapcert.core.query import Query
from lyapcert.encoders.transforms.tangent import call_with_tangent
from lyapcert.engines.exact import replay
from lyapcert.engines.pwl.milp.decision import witness_near
from tests.support.programs import SQUARE, norm_network


def polished(graph, x, sides=None):
    query, x = Query(graph, SQUARE), np.array(x, float)
    assert replay(query, x) is None
    return witness_near(query, SQUARE, x, np.ones(graph.signals) if sides is None else sides)


def test_a_state_just_outside_its_mode_is_moved_in():
    witness = polished(affine_graph(np.array([[0.0, 1], [1, -0.3]])), [0.3 + 1e-9, 1])
    assert witness.x[0] <= Fraction(0.3) * witness.x[1]
    assert witness.value > 0.99


def test_a_state_just_outside_its_piece_is_moved_in():
    builder = Builder(2)
    along = builder.constant(np.array([1.0, 0]))
    _, slope = call_with_tangent(builder, norm_network([[1, -0.3]]).graph, builder.input, along)
    assert polished(builder.finish(slope), [0.3 - 1e-9, 1]).value == 1


def test_a_mode_without_interior_is_met_by_a_simple_fraction():
    graph = affine_graph(np.array([[0.0, 1], [3, -1], [-3, 1], [0, -1]]), [0, 0, 0, 1])
    assert polished(graph, [1 / 3, 1]).x.tolist() == [Fraction(1, 3), 1]


def test_a_query_that_holds_has_no_witness():
    assert polished(affine_graph(np.array([[0.0, 1]]), -1.0), [0, 1]) is None
