import numpy as np
import pytest

from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.sets import Box, Polytope
from lyapcert.engines.pwl.sdp import bounds
from lyapcert.engines.pwl.sdp.bounds import sdp_bounds
from tests.support.optima import exact_maximum
from tests.support.relaxed_lp import lp_optimum
from tests.support.tangles import perceptron, probes

BOX, ONE = Box(-np.ones(2), np.ones(2)), np.eye(1)
GRAPH = perceptron(np.random.default_rng(3), 2, 6, 6, 1)


def test_the_bound_lies_between_the_maximum_and_the_lp():
    known = bounds.relax(GRAPH, BOX, Budget()).known
    (upper,) = sdp_bounds(GRAPH, BOX, ONE, Budget())
    assert exact_maximum(GRAPH, BOX, [1]) <= upper < lp_optimum(GRAPH, BOX, known, ONE[0]) - 1e-3


def test_a_polytope_tightens_the_bound_and_stays_enclosed():
    diamond = Polytope(np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]), np.full(4, 0.8))
    x, rows = probes(np.random.default_rng(0), BOX, 20000), np.array([[1.0], [-1.0]])
    upper = sdp_bounds(GRAPH, BOX, rows, Budget(), diamond)
    assert (GRAPH(x[diamond.contains(x)]) @ rows.T <= upper).all()
    assert upper.sum() < 0.9 * sdp_bounds(GRAPH, BOX, rows, Budget()).sum()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: None,
        lambda y: 0 * y,
        lambda y: -y,
        lambda y: 1e300 * y,
        lambda y: np.append(y[:-1], y[-1] - 1),
    ],
)
def test_a_solver_that_misbehaves_cannot_make_a_bound_wrong(spoil, monkeypatch):
    solve = bounds.solve_lmi
    monkeypatch.setattr(bounds, "solve_lmi", lambda *arguments: spoil(solve(*arguments)))
    assert sdp_bounds(GRAPH, BOX, ONE, Budget())[0] >= exact_maximum(GRAPH, BOX, [1])


def test_a_program_past_the_limit_is_refused():
    graph = perceptron(np.random.default_rng(0), 2, 400, 1)
    with pytest.raises(InputError, match="limit is"):
        sdp_bounds(graph, BOX, ONE, Budget())
