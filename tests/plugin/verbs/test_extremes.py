"""Numbers at the ends of float64, and misses next to them."""

import numpy as np
import pytest

import lyapcert
from lyapcert.adapters.onnx import read_network
from lyapcert.analyses.system.centring import centre
from tests.support.certificates import certified, rejection
from tests.support.models import mlp_model, norm_model

HALVING = {"time": "discrete", "modes": [{"A": [[0.5]]}]}


def scaled_norm(first, second, at=0.0):
    rows = first * np.array([[1.0], [-1.0]])
    return mlp_model([rows, [[second, second]]], [-rows[:, 0] * at, None])


def test_a_kink_whose_distance_underflows_is_not_moved_onto_the_equilibrium():
    """V = |x| + 2 relu(1 - x) - 2 is negative on (0, 1]. One layer holds 1e-400 (1 - x)."""
    weights = [
        [[1], [-1], [0]],
        [[1, 1, 0], [1e-200, 0, 0], [0, 0, 1e-200]],
        [[1, 0, 0], [0, -1e-200, 1e-200]],
        [[1, 0], [0, 1e200]],
        [[1, 2e200]],
    ]
    model = mlp_model(weights, [[0, 0, 1], None, None, None, None])
    assert not centre(lyapcert.Problem(**HALVING), read_network(model)).misses


def test_a_v_outside_float64_is_proved_only_if_float64_holds_an_eps():
    with pytest.raises(lyapcert.InputError, match="5e-324"):
        lyapcert.verify(lyapcert.Problem(**HALVING), scaled_norm(1e-300, 1e-300))
    assert lyapcert.verify(lyapcert.Problem(**HALVING), scaled_norm(1e300, 1e300)).eps1 == 1


@pytest.mark.parametrize(("weight", "at"), [(1e300, 0.3), (1e-300, 0.3), (1.0, 1e300)])
def test_recentring_survives_squares_that_overflow(weight, at):
    modes = [{"A": [[0.5]], "c": [at / 2]}]
    problem = lyapcert.Problem(time="discrete", modes=modes, equilibrium=[at])
    assert lyapcert.verify(problem, scaled_norm(weight, 1 / weight, at)).verdict == "proved"


def test_a_counterexample_lies_in_a_region_of_any_proportions():
    upper = np.array([1e-300, 1e300])
    region = {"lower": -upper, "upper": upper}
    problem = lyapcert.Problem(time="discrete", modes=[{"A": 2 * np.eye(2)}], region=region)
    x = lyapcert.verify(problem, norm_model(np.eye(2))).counterexample.x_exact
    assert x.any() and (abs(x) <= upper).all()


@pytest.mark.parametrize("factor", [0.1, 1.1])
def test_a_far_mode_may_fix_the_equilibrium_but_for_rounding(factor):
    far = {"A": [[factor]], "c": [0.3 - factor * 0.3], "P": [[-1]], "q": [-0.8]}
    problem = lyapcert.Problem(
        time="discrete",
        modes=[{"A": [[0.5]], "c": [0.15]}, far],
        equilibrium=[0.3],
        region={"lower": [-1], "upper": [1]},
    )
    model = scaled_norm(1.0, 1.0, 0.3)
    if factor < 1:
        assert rejection(problem, model, certified(problem, model)[1]) is None
    else:
        assert lyapcert.verify(problem, model).counterexample.x[0] >= 0.8
