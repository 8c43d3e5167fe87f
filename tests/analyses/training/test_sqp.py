import numpy as np
import pytest
from scipy.optimize import LinearConstraint, minimize

from lyapcert.analyses.training.sqp import Inequalities, shortest_step


@pytest.mark.parametrize("seed", range(5))
def test_a_step_that_fits_the_radius_is_the_shortest_feasible_one(seed):
    rng = np.random.default_rng(seed)
    rows = Inequalities(rng.normal(size=(8, 12)), rng.normal(size=8))
    feasible = LinearConstraint(rows.gradients, ub=-rows.excess)
    expected = minimize(lambda s: s @ s, np.zeros(12), constraints=feasible, tol=1e-12).x
    assert shortest_step(rows, np.inf)[0] == pytest.approx(expected, abs=1e-4)


def test_conflicting_rows_share_what_remains():
    rows = Inequalities(np.array([[1.0], [-1.0]]), np.array([3.0, 1.0]))
    assert rows.after(shortest_step(rows, 10.0)[0]).excess == pytest.approx([2, 2], abs=1e-3)


def test_a_step_keeps_to_its_radius():
    step, _ = shortest_step(Inequalities(np.array([[3.0, 4.0]]), np.array([50.0])), 1.0)
    assert 0.2 < np.linalg.norm(step) <= 1
    assert step / np.linalg.norm(step) == pytest.approx([-0.6, -0.8])
