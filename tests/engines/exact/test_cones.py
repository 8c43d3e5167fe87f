import numpy as np
import pytest

from lyapcert.core.budget import Budget
from lyapcert.core.sets import Box, Polytope
from lyapcert.engines.exact import uncovered_state
from lyapcert.engines.exact.cones import space
from tests.support.enumeration import exact, rays


@pytest.mark.parametrize("seed", range(30))
def test_cuts_leave_exactly_the_extreme_rays(seed):
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.vstack([np.eye(3, dtype=int), rng.integers(-1, 3, (4, 3))]))
    cone = space(3, 3)
    for row in rows.tolist():
        cone = cone.halves(tuple(row))[1]
    found = sorted(tuple(exact(ray) / max(map(abs, ray))) for ray in cone.rays)
    assert not cone.lines and found == sorted(map(tuple, rays(list(exact(rows)), 3)))


def halves(gap):
    return [
        Polytope(np.array([[1.0, 1]]), np.ones(1)),
        Polytope(-np.ones((1, 2)), np.array([-1 - gap])),
    ]


def test_a_gap_of_one_rounding_is_found_where_it_meets_the_region():
    assert uncovered_state(halves(0.0), None, Budget()) is None
    assert 1 < uncovered_state(halves(2.0**-52), None, Budget()).sum() < 1 + 2.0**-52
    assert uncovered_state(halves(0.5), Box(-np.ones(2), np.full(2, 0.5)), Budget()) is None


@pytest.mark.parametrize("seed", range(20))
def test_coverage_agrees_with_a_grid(seed):
    rng = np.random.default_rng(seed)
    domains = [
        Polytope(1.0 * rng.integers(-1, 2, (2, 2)), 1.0 * rng.integers(0, 2, 2)) for _ in range(4)
    ]
    grid = np.stack(np.meshgrid(*[np.arange(-16, 17) / 8] * 2), -1)
    state = uncovered_state(domains, Box(np.full(2, -2.0), np.full(2, 2.0)), Budget())
    assert (state is None) == np.any([domain.contains(grid) for domain in domains], 0).all()
    if state is not None:
        assert max(abs(state)) < 2 and all((exact(d.P) @ state > d.q).any() for d in domains)
