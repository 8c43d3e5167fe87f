from fractions import Fraction

import numpy as np
import pytest

import lyapcert
from lyapcert.analyses.verification import analysis
from tests.support.loops import random_loop
from tests.support.models import mlp_model, norm_model

TIMES = ["discrete", "continuous"]


def distance_from(x):
    return mlp_model([[[1.0], [-1.0]], [[1.0, 1.0]]], [[-x, x], None])


def around(x, time, **keys):
    region = {"lower": x - 1, "upper": x + 1}
    return lyapcert.Problem(time=time, equilibrium=[x], region=region, **{"eps1": 1.0} | keys)


@pytest.mark.parametrize("time", TIMES)
def test_the_level_is_close_under_the_lowest_state_that_leaves(time):
    """x1 pushes x2 over the lower wall: from (-0.75, 0) in a step, or from (-0.75, -0.75)."""
    matrix = np.array([[0, 0], [1, 0]]) - (time == "continuous") * np.eye(2)
    region = {"lower": [-2, -0.75], "upper": [3, 4]}
    problem = lyapcert.Problem(time=time, modes=[{"A": matrix}], region=region)
    result = lyapcert.verify(problem, norm_model(np.diag([2, 1])))
    highest = 1.5 if time == "discrete" else 2.25
    assert 0.96 * highest < result.level < highest and f"V(x) <= {result.level} " in result.summary
    assert {"residual", "radius"}.isdisjoint(result.to_json())
    assert lyapcert.verify(problem.replace(region=None), norm_model(np.diag([2, 1]))).level is None


def test_the_radius_is_zero_if_only_v_was_recentred():
    model = mlp_model([[[0.3], [-0.3]], [[4.0, 4.0]]], [[-0.21, 0.21], None], dtype=np.float32)
    problem = around(0.7, "discrete", modes=[{"A": [[0.5]], "c": [0.35]}])
    answer = lyapcert.verify(problem, model).to_json()
    assert answer["residual"] > 0 and answer["radius"] == 0


@pytest.mark.parametrize("time", TIMES)
def test_the_radius_is_at_most_twice_the_true_offset(time):
    a = 0.875 if time == "discrete" else -0.125
    c = 0.7 / 8 * (1 + 2.0**-51)
    problem = around(0.7, time, modes=[{"A": [[a]], "c": [c]}], eps2=0.125)
    offset = abs(8 * Fraction(c) - Fraction(0.7))
    for network in (distance_from(0.7), None):
        result = lyapcert.verify(problem, network) if network else lyapcert.synthesize(problem)
        assert 0 < offset <= result.radius and result.residual == offset / 8
    assert lyapcert.verify(problem, distance_from(0.7)).radius < 2.001 * offset


@pytest.mark.parametrize("time", TIMES)
def test_the_radius_covers_a_moved_kink_of_the_controller(time):
    """Both kinks lie at 1 + 2**-22, so the motion at x* = 1 is zero once they are moved."""
    kink = 1 + 2.0**-22
    policy = mlp_model([[[1.0], [-1.0]], [[-0.5, 0.5]]], [[-kink, kink], None], dtype=np.float32)
    mode = {"A": [[float(time == "discrete")]], "B": [[1.0]]}
    problem = around(1.0, time, modes=[mode], controller={"onnx": policy}, eps2=0.5)
    assert kink - 1 <= lyapcert.verify(problem, distance_from(1.0)).radius < 5 * (kink - 1)


def test_the_radius_covers_a_mode_that_reaches_past_the_equilibrium():
    """Mode 1 fixes x* and holds up to x* + gap, from where it throws the state 1,000 gaps back."""
    gap = 2.0**-51
    steep = [[1, 0], [-1000, 0.5]]
    modes = [
        {"A": 0.5 * np.eye(2), "c": [0.5, 0.5]},
        {"A": np.multiply(steep, [[0.5], [1]]), "c": [0.5, 1000.5], "P": [[1, 0], [-1, 0]]},
    ]
    modes[1]["q"] = [1 + gap, -1]
    model = mlp_model([np.vstack([np.eye(2), -np.eye(2)]), np.ones((1, 4))], [[-1, -1, 1, 1], None])
    problem = lyapcert.Problem(time="discrete", modes=modes, equilibrium=[1, 1], eps1=1, eps2=0.25)
    result = lyapcert.verify(problem, model)
    assert result.residual == gap and 1000 * gap <= result.radius < 1e-5


def test_no_radius_is_claimed_where_the_stored_mode_breaks_the_decrease():
    """Mode 1 expands a thin wedge, which recentring shrinks to x* alone."""
    gap, split = 2.0**-51, np.vstack([np.eye(2), -np.eye(2)])
    wedge = {"P": [[1, 0], [-1, 2.0**-60], [0, -1]], "q": [1 + gap, -1, -1]}
    modes = [{"A": 0.5 * np.eye(2), "c": [0.5, 0.5]}, {"A": np.diag([1, 2]), "c": [0, -1], **wedge}]
    model = mlp_model([split, np.ones((1, 4))], [[-1, -1, 1, 1], None])
    problem = lyapcert.Problem(time="discrete", modes=modes, equilibrium=[1, 1], eps1=1, eps2=0.25)
    result = lyapcert.verify(problem, model)
    assert (result.verdict, result.radius) == ("unknown", None) and "no ball" in result.summary


@pytest.mark.parametrize("time", TIMES)
def test_small_random_loops_get_one_verdict_from_both_engines(time):
    verdicts = []
    for seed in range(4):
        loop = random_loop(seed, 2, time, bends=2, width=(0.4, 2.0)[seed % 2], modes=1 + seed // 2)
        search, milp = (
            lyapcert.verify(loop.problem, loop.model, engine=engine, threads=1, **options)
            for engine, options in (("search", {}), ("milp", {"bounds": "interval"}))
        )
        assert search.verdict == milp.verdict
        assert (milp.milp[-1].value > 0) == (search.verdict == "refuted")
        verdicts.append(search.verdict)
    assert set(verdicts) == {"proved", "refuted"}


@pytest.mark.parametrize("time", TIMES)
def test_a_level_that_is_cut_short_is_still_positive_and_true(time, monkeypatch):
    monkeypatch.setattr(analysis, "_LEVEL_SECONDS", -1.0)
    matrix = np.array([[0, 0], [64, 0]]) - (time == "continuous") * np.eye(2)
    region = {"lower": -1, "upper": 1}
    problem = lyapcert.Problem(time=time, modes=[{"A": matrix}], region=region, eps1=1)
    result = lyapcert.verify(problem, norm_model(np.diag([128, 1])))
    # V is 1 on a wall. In discrete time (1 / 64, 0) jumps to one, and eps1 allows it V = 1 / 64.
    highest = 1 / 64 if time == "discrete" else 1
    assert highest / 4 < result.level < highest and "cut short" in result.summary


@pytest.mark.parametrize(("width", "verdict"), [(0.1, "unknown"), (100.0, "proved")])
def test_the_ball_must_be_small_next_to_the_set(width, verdict):
    """A float32 plant that rests 2**-8 from the stated x*."""
    step = mlp_model([[[1 - 2.0**-4]]], [[62.5 + 2.0**-12]], dtype=np.float32)
    region = {"lower": 1000 - width, "upper": 1000 + width}
    problem = lyapcert.Problem(time="discrete", dynamics=step, equilibrium=[1000], region=region)
    for verb in (lyapcert.verify, lyapcert.attraction):
        result = verb(problem.replace(eps1=1e-6, eps2=1e-6), distance_from(1000.0))
        assert result.verdict == verdict and "converges" not in result.summary
        assert result.radius >= 2.0**-8 if verdict == "proved" else "1%" in result.reason


@pytest.mark.parametrize(("gain", "verdict"), [(0.5, "proved"), (4096.0, "unknown")])
def test_the_level_is_that_of_the_stored_v(gain, verdict):
    """Two kinks that cancel once they are moved lower the stored V by up to `gain` / 4096."""
    first = [[1.0], [-1.0], [1.0], [1.0]], [-1000, 1000, -1000, -1000 - 2.0**-12]
    model = mlp_model([first[0], [[1, 1, -gain, gain]]], [first[1], None], dtype=np.float32)
    modes = [{"A": [[-0.5]], "c": [1500]}]
    region = {"lower": 999.75, "upper": 1001}
    problem = lyapcert.Problem(time="discrete", modes=modes, equilibrium=[1000], region=region)
    result = lyapcert.verify(problem, model)
    # x = 1000.5 is the last state that stays.
    assert result.verdict == verdict
    assert result.level is None or 0.48 < result.level <= 0.5 - gain / 4096
