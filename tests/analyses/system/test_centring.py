from fractions import Fraction

import numpy as np
import pytest

import lyapcert
from lyapcert.adapters.onnx import read_network
from lyapcert.analyses.system.centring import centre
from lyapcert.core.rational import evaluate_exactly, rationals
from tests.support.loops import random_loop
from tests.support.models import mlp_model


@pytest.mark.parametrize("time", ["discrete", "continuous"])
@pytest.mark.parametrize(("dtype", "largest"), [(np.float32, 1e-6), (np.float64, 1e-15)])
def test_recentring_is_exact_at_the_equilibrium_and_slight_elsewhere(time, dtype, largest):
    loop = random_loop(1, 3, time, dtype=dtype, modes=2)
    centred, x = centre(loop.problem, read_network(loop.model)), loop.problem.equilibrium
    assert 0 < centred.residual < largest and evaluate_exactly(centred.lyapunov, x) == [0]
    states = loop.problem.region.sample(np.random.default_rng(0), 50)
    assert centred.lyapunov(states)[:, 0] == pytest.approx(loop.value(states), abs=20 * largest)
    for flow in centred.flows:
        assert evaluate_exactly(flow.guard, x) == [0]
        assert (evaluate_exactly(flow.field, x) == rationals(x) * (time == "discrete")).all()


@pytest.mark.parametrize(
    ("dtype", "gap", "moved"),
    [(np.float32, 2**-22, True), (np.float32, 2**-16, False), (np.float64, 2**-22, False)],
)
def test_a_kink_moves_only_as_far_as_its_dtype_explains(dtype, gap, moved):
    problem = lyapcert.Problem(time="discrete", modes=[{"A": [[0.5]], "c": [0.5]}], equilibrium=[1])
    model = mlp_model([[[1.0], [-1.0]], [[1.0, 1.0]]], [[gap - 1, 1], None], dtype=dtype)
    assert centre(problem, read_network(model)).misses == ({Fraction(gap)} if moved else set())


def test_a_mode_that_does_not_hold_the_equilibrium_may_move_it():
    modes = [{"A": [[0.5]]}, {"A": [[0.5]], "c": [-1.0], "P": [[-1.0]], "q": [-1e-12]}]
    network = read_network(mlp_model([[[1.0]]]))
    assert centre(lyapcert.Problem(time="discrete", modes=modes), network).residual == 0
    modes[1]["q"] = [0.0]
    with pytest.raises(lyapcert.InputError, match="mode 1 moves it by 1,"):
        centre(lyapcert.Problem(time="discrete", modes=modes), network)


def test_huge_terms_that_cancel_do_not_excuse_a_drift():
    # x' = (x + 1e6) / 2 - 499999.75 rests at 0.5, yet misses 0 by under eight roundings.
    step = mlp_model([[[1.0]], [[0.5]]], [[1e6], [-499999.75]], dtype=np.float32)
    problem = lyapcert.Problem(time="discrete", dynamics=step, region={"lower": -1, "upper": 1})
    with pytest.raises(lyapcert.InputError, match=r"equilibrium: \[0\.5\]"):
        lyapcert.verify(problem, mlp_model([[[1.0], [-1.0]], [[1.0, 1.0]]]))


def test_a_float64_plant_does_not_borrow_the_allowance_of_a_float32_controller():
    """x2 rests at 1004, and misses 1000 by less than a float32 rounding."""
    mode = {"A": np.diag([0.5, 0.9999]), "B": [[1], [0]], "c": [0, 0.1004]}
    controller = {"onnx": mlp_model([[[-0.1, 0.0]]], dtype=np.float32)}
    keys = {"modes": [mode], "controller": controller, "equilibrium": [0, 1000]}
    with pytest.raises(lyapcert.InputError, match="not an equilibrium"):
        centre(lyapcert.Problem(time="discrete", **keys), read_network(mlp_model([[[1.0, 1.0]]])))


@pytest.mark.parametrize(("inner", "verdict"), [(2.0, "refuted"), (0.5, "proved")])
def test_kinks_outside_the_region_stay_where_they_are(inner, verdict):
    """Both lie a few float32 roundings from x*, and between them x - x* grows by `inner`."""
    x, gap, bend = 101325.0, 0.0625, 2.5 - 2 * inner
    first = [[1.0], [-1.0], [1.0], [-1.0]], [-x, x, -x - gap, x - gap]
    step = mlp_model([first[0], [[inner, -inner, bend, -bend]]], [first[1], [x]], dtype=np.float32)
    region = {"lower": x - 0.05, "upper": x + 0.05}
    problem = lyapcert.Problem(time="discrete", dynamics=step, equilibrium=[x], region=region)
    result = lyapcert.verify(problem, f"abs(x1 - {x})")
    assert (result.verdict, result.residual) == (verdict, None)


@pytest.mark.parametrize("width", [1e-2, 1e-12])
@pytest.mark.parametrize("height", [0.1, -0.1])
def test_the_tail_of_a_distant_gaussian_leaves_a_tiny_radius(height, width):
    dynamics = {"x": f"-x + {height}*exp(-(x - 0.9)^2/{width})"}
    problem = lyapcert.Problem(
        time="continuous", dynamics=dynamics, region={"lower": -1, "upper": 1}
    )
    result = lyapcert.verify(problem, "x^2")
    # The true equilibrium is about height * exp(-0.81 / width).
    assert result.verdict == "proved" and 0.1 * np.exp(-0.81 / width) < result.radius < 1e-15


def test_a_violation_beyond_float64_is_refuted():
    dynamics, region = {"x": "-x + x*exp(1e12*(x - 0.9))"}, {"lower": -1, "upper": 1}
    problem = lyapcert.Problem(time="continuous", dynamics=dynamics, region=region)
    found = lyapcert.verify(problem, "x^2").counterexample
    assert found.x[0] >= 0.9 and 0 <= found.violation < np.inf
