import threading

import numpy as np
import pytest

from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError, LyapcertError
from lyapcert.core.sets import Box
from lyapcert.encoders.milp.blocks import network
from lyapcert.encoders.milp.builder import ProgramBuilder
from lyapcert.encoders.milp.program import Status
from lyapcert.engines.pwl.milp.optimum import solve
from tests.support.programs import SOLVERS, needs_gurobi, norm_network
from tests.support.tangles import perceptron


def maximum_of(graph, floor=-np.inf):
    builder = ProgramBuilder()
    x = builder.variables(Box(-np.ones(graph.inputs), np.ones(graph.inputs)))
    output = network(builder, graph, x)
    builder.constrain((1.0, output), lower=floor)
    return builder.finish(output)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_optimum_is_found_at_any_scale(solver, scale):
    graph = norm_network([[1, 1], [1, -2]], scale).graph
    found = solve(maximum_of(graph), solver, Budget())
    assert found.status == Status.OPTIMAL
    assert [found.value / scale, found.bound / scale] == pytest.approx([3, 3])
    beyond = solve(maximum_of(graph, 3.1 * scale), solver, Budget())
    assert (beyond.status, beyond.x, beyond.bound) == (Status.INFEASIBLE, None, -np.inf)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("ending", ["timeout", "interrupt"])
def test_a_solve_that_is_stopped_keeps_a_bound(solver, ending):
    graph = perceptron(np.random.default_rng(0), 8, 60, 60, 60, 1)
    budget = Budget().within(0.1 if ending == "timeout" else 600)
    if ending == "interrupt":
        threading.Timer(0.1, budget.interrupt.set).start()
    found = solve(maximum_of(graph), solver, budget)
    assert found.status == Status.STOPPED
    assert found.bound >= graph(np.random.default_rng(1).uniform(-1, 1, (500, 8))).max()


@needs_gurobi
def test_a_model_past_gurobis_limit_names_the_limit_and_the_way_out(monkeypatch):
    import gurobipy

    def refuse(*_):
        raise gurobipy.GurobiError(gurobipy.GRB.Error.SIZE_LIMIT_EXCEEDED, "Model too large")

    monkeypatch.setattr(gurobipy, "Model", type("Limited", (gurobipy.Model,), {"optimize": refuse}))
    with pytest.raises(LyapcertError, match=r"2,000.*--solver highs"):
        solve(maximum_of(norm_network(np.eye(2)).graph), "gurobi", Budget())


def test_an_unknown_solver_is_refused():
    with pytest.raises(InputError, match="highs, gurobi"):
        solve(maximum_of(norm_network(np.eye(2)).graph), "cplex", Budget())
