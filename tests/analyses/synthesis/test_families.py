import numpy as np
import pytest
from scipy.linalg import block_diag, companion

from lyapcert.analyses.synthesis import norms
from lyapcert.analyses.synthesis.candidates import RateGoal
from lyapcert.analyses.synthesis.fan import fans
from lyapcert.analyses.synthesis.norms import modal_norms
from lyapcert.analyses.synthesis.polytope import maximum_network, polytope_norms
from lyapcert.core.budget import Budget
from tests.support.switching import contracting, problem, rotation, sampled_rate, system

GOAL = RateGoal(0.01, 0.2, 0.1)
FAMILIES = {
    "fan": (2, lambda view: fans(view, GOAL, Budget(), [32])),
    "modal": (3, lambda view: modal_norms(view, GOAL, Budget())),
    "fitted": (
        3,
        lambda view: norms.fitted_norms(view, GOAL, Budget(), np.random.default_rng(0)),
    ),
    "polytope": (3, lambda view: polytope_norms(view, GOAL, Budget())),
}


@pytest.mark.parametrize("time", ["discrete", "continuous"])
@pytest.mark.parametrize("family", FAMILIES)
def test_no_sample_undercuts_a_candidates_rate_or_floor(family, time):
    states, candidates = FAMILIES[family]
    plant = contracting(time, states, seed=1)
    candidate = next(candidates(system(plant)))
    lyapunov = candidate.lyapunov(plant)
    assert sampled_rate(plant, lyapunov) >= candidate.rate - 1e-5
    assert family == "modal" or candidate.rate > GOAL.needed
    x = np.random.default_rng(0).normal(size=(1000, states))
    assert (lyapunov(x)[:, 0] >= np.abs(x).sum(1)).all()


def test_a_regular_polygon_has_the_rate_that_geometry_gives():
    view = system(problem("continuous", [[[-1, 2], [-2, -1]]]))
    (candidate,) = fans(view, RateGoal(0.01, 1.0, 1e-4), Budget(), [16])
    assert candidate.rate == pytest.approx(1 - 2 * np.tan(np.pi / 16), rel=1e-3)


@pytest.mark.parametrize(
    ("time", "matrix"),
    [
        ("continuous", companion(np.poly([-1, -1, -2, -2, -3, -3]))),
        ("continuous", block_diag([[-0.3, 2], [-2, -0.3]], [[-1, 5], [0, -1]])),
        ("discrete", block_diag(0.95 * rotation(0.7), [[0.9, 1], [0, 0.9]])),
    ],
)
def test_a_stable_matrix_has_a_modal_norm(time, matrix):
    mixer = np.linalg.qr(np.random.default_rng(0).normal(size=matrix.shape))[0]
    plant = problem(time, [mixer @ matrix @ mixer.T])
    best = max(modal_norms(system(plant), GOAL, Budget()), key=lambda found: found.rate)
    assert GOAL.needed < best.rate <= sampled_rate(plant, best.lyapunov(plant)) + 1e-4


@pytest.mark.parametrize("split", [-1e-16, 1e-16, -1e-10])
def test_a_repeated_eigenvalue_has_a_modal_norm_whichever_way_rounding_splits_it(split):
    matrix = block_diag(0.95 * rotation(0.7), [[0.9, 1], [split, 0.9]])
    mixer = np.linalg.qr(np.random.default_rng(1).normal(size=matrix.shape))[0]
    found = modal_norms(system(problem("discrete", [mixer @ matrix @ mixer.T])), GOAL, Budget())
    assert any(candidate.rate > GOAL.needed for candidate in found)


@pytest.mark.parametrize("time", ["discrete", "continuous"])
def test_the_gradient_of_the_rate_follows_the_moving_vertex(time, monkeypatch):
    monkeypatch.setattr(norms, "_WORST_KEPT", 1)
    view, rng = system(contracting(time, 3, seed=2)), np.random.default_rng(0)
    rows, nudge = rng.normal(size=(2, 5, 3))
    walls, far = norms._walls(view), (np.empty((0, 3)),) * 2
    vertices, _, _ = norms._worst(view, rows, walls, far)
    below, above = (norms._worst(view, rows + h * nudge, walls, far)[2] for h in (-1e-6, 1e-6))
    slope = norms._gradient(view.discrete, rows, walls, vertices, far)
    assert (slope * nudge).sum() == pytest.approx((below - above) / 2e-6, rel=1e-5)


@pytest.mark.parametrize("count", [2, 5, 16, 23])
def test_the_tournament_is_the_maximum_of_its_rows(count):
    rng = np.random.default_rng(count)
    rows, x = rng.normal(size=(count, 3)), rng.normal(size=(100, 3))
    assert maximum_network(rows)(x)[:, 0] == pytest.approx((x @ rows.T).max(1))
