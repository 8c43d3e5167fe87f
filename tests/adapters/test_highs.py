import highspy
import numpy as np
import pytest
from scipy.optimize import linprog

from lyapcert.adapters import highs
from lyapcert.core.budget import Budget
from lyapcert.encoders.milp.builder import ProgramBuilder
from lyapcert.encoders.milp.graph import add_graph
from lyapcert.encoders.milp.program import Status
from tests.support.tangles import probes, random_box, tangle


def test_duals_are_the_derivatives_of_the_optimum():
    rng = np.random.default_rng(0)
    objective, matrix, limits = rng.normal(size=3), rng.normal(size=(12, 3)), rng.uniform(1, 2, 12)
    found = highs.solve_lp(objective, matrix, limits)
    moved = [highs.solve_lp(objective, matrix, limits + step).value for step in 1e-5 * np.eye(12)]
    assert found.value == pytest.approx(objective @ found.x)
    assert found.duals == pytest.approx((np.array(moved) - found.value) / 1e-5, abs=1e-6)


@pytest.mark.parametrize(
    ("matrix", "status", "bound"),
    [
        ([[1, 0], [-1, 0]], Status.INFEASIBLE, -np.inf),
        ([[1, 0], [1, 0]], Status.UNBOUNDED, np.inf),
        ([[1e30, 0], [0, 1]], Status.FAILED, np.inf),
    ],
)
def test_an_lp_without_an_optimum_says_why(matrix, status, bound):
    found = highs.solve_lp([1, 1], np.array(matrix, float), -1.0)
    assert (found.status, found.bound, found.duals) == (status, bound, None)


def test_our_solves_and_a_callers_may_differ_in_threads():
    for _ in range(2):
        theirs = highspy.Highs()
        theirs.silent()
        theirs.setOptionValue("threads", 2)
        theirs.maximize(theirs.addVariable(0, 3))
        assert theirs.getObjectiveValue() == 3
        assert highs.solve_lp([1], np.ones((1, 1)), 2.0).value == 2


@pytest.mark.parametrize("seed", range(3))
def test_ranges_are_the_optima_of_the_relaxation_and_hold_every_sample(seed):
    rng = np.random.default_rng(seed)
    graph, box, builder = tangle(rng), random_box(rng, 3), ProgramBuilder()
    outputs = add_graph(builder, graph, builder.variables(box)).outputs
    program = builder.finish(outputs[:1])
    found = highs.ranges(program, outputs, Budget())
    rows = np.vstack([program.matrix.toarray(), -program.matrix.toarray()])
    limits = np.append(program.row_upper, -program.row_lower).clip(max=1e9)
    reference = linprog(
        -program.objective, rows, limits, bounds=np.c_[program.lower, program.upper]
    )
    values = graph(probes(rng, box, 500))
    assert found.upper[0] == pytest.approx(-reference.fun)
    assert ((found.lower - 1e-12 <= values) & (values <= found.upper + 1e-12)).all()
    unimproved = highs.ranges(program, outputs, Budget(deadline=0))
    assert (unimproved.upper == program.upper[outputs]).all()
