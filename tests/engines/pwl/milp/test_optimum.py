import numpy as np
import pytest

from lyapcert.analyses.system.centring import centre
from lyapcert.analyses.verification.obligations import decrease_obligations
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph
from lyapcert.core.network import Network
from lyapcert.core.query import Query
from lyapcert.encoders.milp.program import Status
from lyapcert.engines import search
from lyapcert.engines.pwl.milp import maximize
from lyapcert.engines.pwl.pieces import climb
from tests.support.programs import SOLVERS, SQUARE, closed_loop, halves, needs_lirpa, norm_network
from tests.support.tangles import perceptron, random_box, tangle


def queries_of(problem, network):
    return [o.query for o in decrease_obligations(centre(problem, network), problem.eps2)]


def assert_agrees_with_the_search(queries, **options):
    found, reference = (
        maximize(queries, Budget(), **options),
        search.maximize(queries, Budget(), 1e-4, 0),
    )
    assert found.finished
    assert reference.lower - 1e-6 <= found.value <= found.bound <= reference.upper + 1e-5
    return found


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("seed", range(6))
def test_the_optimum_of_a_constrained_graph_is_the_searchs(solver, seed):
    rng = np.random.default_rng(seed)
    assert_agrees_with_the_search([Query(tangle(rng), random_box(rng, 3))], solver=solver)


@pytest.mark.parametrize("bounds", ["interval", "lp", pytest.param("crown+lp", marks=needs_lirpa)])
@pytest.mark.parametrize("time", ["discrete", "continuous"])
def test_the_worst_direction_is_the_searchs_and_the_best_of_its_piece(time, bounds):
    rng = np.random.default_rng(3)
    queries = queries_of(halves(rng, time), norm_network(rng.normal(size=(5, 2))))
    found = assert_agrees_with_the_search(queries, bounds=bounds)
    graph, box = queries[found.index].graph, found.box
    piece = climb(graph, found.x[None], box.lower, box.upper, found.sides[:, None])
    assert (found.bounds, piece.value[0]) == (bounds, pytest.approx(found.value))


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("time", ["discrete", "continuous"])
def test_the_worst_state_of_a_closed_loop_is_the_searchs(time, learned):
    rng = np.random.default_rng(2)
    problem = closed_loop(rng, time, learned)
    assert_agrees_with_the_search(queries_of(problem, Network(perceptron(rng, 2, 4, 3, 1))))


def test_a_query_with_no_feasible_state_is_infeasible():
    found = maximize([Query(affine_graph(np.eye(2), [0, 2]), SQUARE)], Budget())
    assert (found.status, found.x, found.bound) == (Status.INFEASIBLE, None, -np.inf)


def test_parts_that_the_time_does_not_reach_still_count_in_the_bound():
    found = maximize([Query(norm_network(np.eye(2)).graph, SQUARE)], Budget(deadline=0))
    assert (found.status, found.message) == (Status.STOPPED, "the time ran out")
    assert found.bound == pytest.approx(2)
