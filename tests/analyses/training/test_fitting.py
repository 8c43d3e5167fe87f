import numpy as np
import pytest

from lyapcert.analyses.training.fitting import (
    fit,
    imitate,
    perceptron,
    random_start,
    trainable,
    whitening,
)
from lyapcert.core.budget import Budget
from lyapcert.inputs import load_problem
from tests.support import switching
from tests.support.switching import halves, rotation, sampled_rate


def problem(*arguments):
    return load_problem(switching.problem(*arguments))


LOPSIDED = problem("continuous", [[[-5, -4], [-1, -2]], [[-2, -4], [20, -2]]], halves(2))
"""Equation 27 of Dai et al. (2020), which has no small symmetric V."""


@pytest.mark.parametrize("seed", [0, 1])
def test_a_network_of_exactly_the_given_widths_is_proved(seed):
    trained = fit(LOPSIDED, (4, 2), Budget(), seed=seed, attempts=10)
    assert trained.proved
    assert [stage.size for stage in trained.network.graph.stages] == [4, 2, 1]
    assert sampled_rate(LOPSIDED, trained.network.graph) >= LOPSIDED.eps2


def test_the_best_rate_comes_near_that_of_the_slowest_eigenvalue():
    system = problem("discrete", [[[0.7, 0.4], [0.0, 0.5]]])
    trained = fit(system, (4,), Budget(), best_rate=True, attempts=1)
    assert 0.28 < trained.rate <= sampled_rate(system, trained.network.graph) <= 0.3 + 1e-3


def test_an_unstable_system_gets_its_true_violation_and_no_proof():
    system = problem("discrete", [1.2 * rotation(np.pi / 2)])
    trained = fit(system, (2,), Budget(), attempts=1)
    assert not trained.proved
    assert trained.violation == pytest.approx(0.21, abs=0.01)


def test_imitation_recovers_a_badly_scaled_norm():
    rng, system = np.random.default_rng(0), problem("discrete", [np.eye(3) / 2])
    matrix = rng.normal(size=(3, 3)) * [100, 1, 0.1]
    teacher = perceptron([matrix, np.ones((1, 3))], [-1.0])
    start = trainable(random_start(system, (6,), -1.0, whitening(system, teacher, rng), rng))
    x = np.linalg.solve(matrix, rng.normal(size=(3, 200))).T
    ratios = imitate(system, start, teacher, rng, Budget()).graph(x) / teacher(x)
    assert ratios.max() < 1.05 * ratios.min()
