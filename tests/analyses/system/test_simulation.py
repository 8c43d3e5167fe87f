import numpy as np
import pytest
from scipy.linalg import expm

from lyapcert import Problem
from lyapcert.analyses.system.simulation import simulate, time_step
from lyapcert.core.sets import Box
from lyapcert.encoders.dynamics import closed_loop


def flows(*modes):
    return closed_loop(Problem(time="discrete", modes=modes))


def test_a_continuous_run_follows_the_matrix_exponential():
    A, starts = np.array([[-2.0, -4], [20, -2]]), np.eye(2)
    dt = time_step(flows({"A": A}), starts, np.zeros(2))
    final = simulate(flows({"A": A}), starts, 100, dt=dt).states[-1]
    assert final == pytest.approx(expm(100 * dt * A).T, abs=1e-6)


def test_a_mode_acts_only_in_its_domain():
    system = flows({"A": [[-2]], "P": [[1]]}, {"A": [[-0.25]], "P": [[-1]]})
    runs = simulate(system, np.array([[1.0]]), 3)
    assert runs.states.ravel().tolist() == [1, -0.25, 0.5, -0.125]
    assert runs.modes.ravel().tolist() == [1, 0, 1]


def test_overlapping_modes_are_chosen_at_random_unless_one_is_wished_for():
    system, starts = flows({"A": [[0.5]]}, {"A": [[2]]}), np.ones((50, 1))
    assert set(simulate(system, starts, 1).states[1].ravel()) == {0.5, 2}
    wishes = np.ones((3, 50), int)
    assert set(simulate(system, starts, 3, wishes=wishes).states[3].ravel()) == {8}


@pytest.mark.parametrize("mode", [{"A": [[1e200]]}, {"A": [[2]], "P": [[1]], "q": [1]}])
def test_a_run_ends_when_it_overflows_or_has_no_mode(mode):
    runs = simulate(flows(mode), np.array([[1.0], [0.0]]), 3)
    assert runs.modes.T.tolist() == [[0, -1, -1], [0, 0, 0]]
    assert np.isnan(runs.states[2:, 0]).all()


def test_the_recorded_disturbances_reproduce_the_run():
    noise = Box(np.array([0.1]), np.array([0.2]))
    problem = Problem(time="discrete", modes=[{"A": [[0.5]]}], disturbance=noise)
    runs = simulate(closed_loop(problem), np.ones((4, 1)), 5)
    assert noise.contains(runs.w).all()
    assert (runs.states[1:] == 0.5 * runs.states[:-1] + runs.w).all()
