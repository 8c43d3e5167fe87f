from dataclasses import replace

import numpy as np
import pytest

from lyapcert.core.budget import Budget
from lyapcert.core.query import Query
from lyapcert.core.sets import Directions
from lyapcert.encoders.conditions.lyapunov import decrease
from lyapcert.encoders.dynamics import closed_loop
from lyapcert.engines import search
from lyapcert.engines.pwl.milp.presolve import WarmSolver
from tests.support.programs import halves, needs_gurobi, needs_lirpa
from tests.support.tangles import perceptron


def moved(graph, rng):
    def shaken(stage):
        return stage.with_numbers(weight=stage.weight + 0.05 * rng.normal(size=stage.weight.shape))

    return replace(graph, stages=tuple(map(shaken, graph.stages)))


@pytest.mark.parametrize("time", ["discrete", "continuous"])
@pytest.mark.parametrize(
    ("solver", "bounds", "gap"),
    [
        ("highs", "auto", 1e-7),
        ("highs", "lp", 0.05),
        pytest.param("gurobi", "auto", 1e-7, marks=needs_gurobi),
        pytest.param("highs", "crown", 1e-7, marks=needs_lirpa),
    ],
)
def test_each_warm_optimum_is_the_searchs_to_within_the_gap(time, solver, bounds, gap):
    rng = np.random.default_rng(3)
    problem, V, warm = halves(rng, time), perceptron(rng, 2, 8, 6, 1), WarmSolver(solver, bounds)
    for _ in range(5):
        V = moved(V, rng)
        graphs = [decrease(V, flow, problem.discrete, 0.05) for flow in closed_loop(problem)]
        queries = [Query(graph, face) for graph in graphs for face in Directions(2).faces()]
        true = search.maximize(queries, Budget(), 0.0, 1e-8).lower
        found = warm.maximize(queries, Budget(), 0.0, gap, -np.inf)
        assert true - gap * abs(true) - 1e-6 <= found.value <= true + 1e-6
        assert 0 < found.programs < len(queries) / 2
    assert warm.maximize(queries, Budget(), 0.0, gap, true + 1e-3).x is None
