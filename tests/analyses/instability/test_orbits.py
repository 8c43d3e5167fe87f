from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import block_diag, expm

from lyapcert.analyses.instability.orbits import Leg, Orbit, check
from lyapcert.analyses.instability.slowest import expands, slowest_motion
from lyapcert.analyses.synthesis.norms import one_norm
from lyapcert.core.budget import Budget
from tests.support.switching import contracting, halves, localised, problem, quadrants, rotation

WIDE, TALL = np.array([[-0.1, 4], [-1, -0.1]]), np.array([[-0.1, 1], [-4, -0.1]])
SLIDING = [[[-2, 2], [-4, 1]], [[-2, -2], [4, 1]]]


def slowest(plant):
    starts = np.random.default_rng(0).normal(size=(64, plant.states))
    basis = np.eye(plant.states)
    return slowest_motion(localised(plant), plant.discrete, starts, basis, Budget()).checked


def skewed(matrices, domains):
    """Add a fast stable state, and mix all three by an integer matrix with an integer inverse."""
    mixer = np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1]])
    inverse = np.linalg.inv(mixer).round()
    lifted = [mixer @ block_diag(A, -3) @ inverse for A in matrices]
    return problem("continuous", lifted, [rows @ inverse for rows in domains])


def test_a_spiral_across_boundaries_has_the_exponent_of_its_quarter_turns():
    plant = skewed([WIDE, TALL, TALL, WIDE], quadrants(3))
    evidence = slowest(plant)
    assert (evidence.kind, evidence.arithmetic) == ("orbit", "interval")
    assert evidence.exponent == pytest.approx(np.log(2) / (np.pi / 4) - 0.1, rel=1e-9)
    for index, (mode, duration) in enumerate(zip(evidence.modes, evidence.durations, strict=True)):
        reached = expm(duration * plant.modes[mode].A) @ evidence.states[index]
        assert reached == pytest.approx(evidence.states[index + 1], abs=1e-9)


def test_sliding_between_stable_modes_is_found_in_three_states():
    evidence = slowest(skewed(SLIDING, halves(3)))
    assert evidence.kind == "sliding"
    assert evidence.shares == pytest.approx((0.5, 0.5))
    assert 1 - 1e-12 < evidence.exponent <= 1


def test_free_switching_between_nilpotent_maps_grows_with_their_product():
    evidence = slowest(problem("discrete", [[[0, 2], [0, 0]], [[0, 0], [0.6, 0]]]))
    assert evidence.kind == "switching"
    assert 0 <= np.log(1.2) / 2 - evidence.exponent < 1e-9


def test_free_switching_between_stable_spirals_grows():
    evidence = slowest(problem("continuous", [block_diag(A, -1) for A in (WIDE, TALL)]))
    assert evidence.kind == "switching"
    assert evidence.exponent > 0.77


def test_a_ray_along_a_boundary_is_settled_in_fractions():
    evidence = slowest(problem("discrete", [np.diag([0.5, 1.25]), np.eye(2) / 2], halves(2)))
    assert (evidence.arithmetic, evidence.modes) == ("exact", (0,))
    assert evidence.exponent == pytest.approx(np.log(1.25))


@pytest.mark.parametrize("time", ["discrete", "continuous"])
@pytest.mark.parametrize("guarded", [True, False])
def test_checked_motion_is_never_slower_than_a_known_lyapunov_function_allows(time, guarded):
    found = [slowest(contracting(time, states, states, guarded)) for states in (2, 3)]
    rates = [evidence.rate(time == "discrete") for evidence in found if evidence]
    assert rates
    assert min(rates) >= 0.3 - 1e-9


@pytest.mark.parametrize(("slack", "accepted"), [(1e-13, True), (-1e-13, False)])
def test_an_eigenvector_counts_only_inside_its_cone(slack, accepted):
    golden = (1 + np.sqrt(5)) / 2
    (cone,) = localised(problem("discrete", [[[1, 1], [1, 0]]], [[[1, -golden - slack]]])).cones
    guess = Orbit("steps", (Leg(cone),), np.array([1.6, 1.0]), 1.6, 0.5)
    assert (check(guess) is not None) == accepted


def test_an_arc_that_leaves_its_cone_and_returns_is_rejected():
    cones = localised(problem("continuous", 2 * [[[0.1, 1], [-1, 0.1]]], halves(2))).cones
    legs = tuple(Leg(cone, np.pi, 0) for cone in cones)
    guess = Orbit("arcs", legs, np.array([0.0, -1.0]), np.exp(0.2 * np.pi), 0.1)
    assert check(guess).exponent == pytest.approx(0.1)
    longer = replace(guess, legs=(replace(legs[0], amount=3 * np.pi), legs[1]), factor=3.5)
    assert check(longer) is None


def test_a_mixture_with_a_negative_share_is_not_sliding():
    matrices = [[[-2, 2], [-4, 1]], [[-2, 4], [4, 1]]]
    first, second = localised(problem("continuous", matrices, halves(2))).cones
    guess = Orbit("ray", (Leg(first, -1.0, 0, second),), np.array([0.0, 1.0]), 1.0, 1.0)
    assert check(guess) is None


@pytest.mark.parametrize(("growth", "holds"), [(0.05, True), (0.07, False)])
def test_expansion_is_proved_only_up_to_the_true_growth(growth, holds):
    local = localised(problem("discrete", [1.5 * rotation(np.pi / 4)]))
    size = one_norm(np.eye(2), np.eye(2), 0.0).graph
    assert expands(local, True, size, growth, Budget()) == holds
