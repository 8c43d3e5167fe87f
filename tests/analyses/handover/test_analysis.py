import numpy as np
import pytest

import lyapcert
from lyapcert.analyses.handover.divergence import instability
from lyapcert.encoders.dynamics import closed_loop
from lyapcert.inputs import load_lyapunov

UNIT = {"lower": -1, "upper": 1}


def problem(time, dynamics, **keys):
    keys |= {"modes" if isinstance(dynamics, list) else "dynamics": dynamics}
    return lyapcert.Problem(time=time, **{"region": UNIT, **keys})


def assert_converges(system, V, result, steps, dt=None):
    """Simulate from the proved set, and check the containment on the way."""
    lyapunov, flows = load_lyapunov(V, system).graph, closed_loop(system)
    x = result.box.sample(np.random.default_rng(0), 200)
    x = x[(lyapunov(x) - lyapunov(system.equilibrium))[:, 0] <= result.level]
    assert len(x) > 20
    for _ in range(steps):
        acting = [(flow.guard(x) <= 0).all(1, keepdims=True) for flow in flows]
        field = np.select(acting, [flow.field(x) for flow in flows])
        x = field if dt is None else x + dt * field
        values = (lyapunov(x) - lyapunov(system.equilibrium))[:, 0]
        assert result.box.contains(x).all() and (values <= result.level).all()
        inner = result.inner.claim
        assert (inner.loop.lyapunov(x[values <= result.inner_level]) <= inner.level).all()
    assert np.abs(x - system.equilibrium).max() < 1e-3


def test_a_minimum_beside_the_equilibrium_is_closed_and_certified(tmp_path):
    system = problem("discrete", {"x": "0.7*sin(x) + 0.2*y", "y": "0.6*y - 0.2*x"})
    V = "(x - 0.01)^2 + y^2"
    refutation = lyapcert.verify(system, V)
    assert refutation.verdict == "refuted" and "attraction" in str(refutation)
    result = lyapcert.attraction(system, V, certificate=tmp_path / "proof")
    assert result.verdict == "proved" and 0 < result.inner_level < result.level / 5
    assert "not a Lyapunov function" in result.summary and "linearised" in result.summary
    assert np.abs(result.defect.x).max() < 0.1 and "inner" not in result.to_json()
    assert_converges(system, V, result, 40)
    assert lyapcert.check(system, V, tmp_path / "proof").verdict == "proved"


def test_a_stiff_saturated_loop_gets_a_fitted_function():
    system = problem("continuous", {"x": "y", "y": "x - 4*tanh(100*(x + y))"})
    V = "(x + 0.02)^2 + 4*(x + y)^2"
    result = lyapcert.attraction(system, V)
    assert result.verdict == "proved" and "fitted" in result.summary
    assert_converges(system, V, result, 2000, dt=0.004)


def test_a_piecewise_linear_V_with_a_stated_eps1_hands_over():
    system = problem("discrete", [{"A": [[0.5, 0.2], [0, 0.6]]}], eps1=0.5, eps2=0.1)
    V = "abs(x1 - 0.01) + abs(x2)"
    result = lyapcert.attraction(system, V)
    assert (result.verdict, result.eps1, result.eps2) == ("proved", 0.5, 0.1)
    assert_converges(system, V, result, 30)


def test_a_curved_inner_set_gets_a_quartic(tmp_path):
    region = {"lower": [-1, -2], "upper": [1, 10]}
    system = problem("continuous", {"x": "-x", "y": "-y - 8*x^2"}, region=region)
    V = "(x - 0.2)^2 + (y - 8*x^2)^2"
    result = lyapcert.attraction(system, V, certificate=tmp_path / "proof")
    assert result.verdict == "proved" and "quartic" in result.summary
    assert lyapcert.check(system, V, tmp_path / "proof").verdict == "proved"


def test_modes_with_no_common_quadratic_get_a_synthesised_network(tmp_path):
    # No quadratic serves both modes beyond a factor of 1 / sqrt(2).
    first, second = 0.75 * np.array([[[1, 0], [1, 0]], [[0, 1], [0, -1]]])
    system = problem("discrete", [{"A": first}, {"A": second}])
    V = "max(abs(x1 - 0.001), abs(x2))"
    result = lyapcert.attraction(system, V, certificate=tmp_path / "proof")
    assert result.verdict == "proved" and "synthesised" in result.summary
    assert lyapcert.check(system, V, tmp_path / "proof").verdict == "proved"


def test_a_valid_V_needs_no_second_function():
    result = lyapcert.attraction(problem("discrete", {"x": "0.5*sin(x)"}), "x^2")
    assert result.verdict == "proved" and result.inner_level is None


def test_a_far_dip_under_the_inner_level_is_cut_off():
    system = problem("discrete", {"x": "0.5*x + 0.5*x^3/0.81"})
    V = "(x - 0.001)^2*((x - 0.9)^2 + 0.0001)"
    result = lyapcert.attraction(system, V)
    assert result.verdict == "proved" and result.inner_level and result.box.upper[0] < 0.9


def test_an_unstable_equilibrium_is_never_proved_and_its_fate_is_told(tmp_path):
    system = problem("discrete", {"x": "1.005*x - 0.5*x^3"})
    result = lyapcert.attraction(system, "x^2", certificate=tmp_path / "proof")
    assert result.verdict == "refuted" and not (tmp_path / "proof").exists()
    # The other equilibria lie at +-0.1.
    assert 0.01 <= result.inner_level < 0.0105 and result.level >= 1
    assert "unstable" in result.summary and "1.005 a step" in result.summary
    assert "another equilibrium at x = [" in result.summary


def test_instability_is_shown_whatever_the_units_of_the_states():
    # The poles are 0.8 +- 0.3.
    system = problem("discrete", {"x": "0.8*x + 3e5*y", "y": "3e-7*x + 0.8*y"})
    assert instability(system) == pytest.approx(1.1)


def test_a_second_function_takes_over_whatever_the_units_of_the_states():
    region = {"lower": [-1e3, -1e-3], "upper": [1e3, 1e-3]}
    system = problem("discrete", {"x": "0.5*x + 2e5*y", "y": "0.5*y - 2e-7*x"}, region=region)
    result = lyapcert.attraction(system, "(x/1000 - 0.001)^2 + (1000*y)^2")
    assert result.verdict == "proved" and result.inner_level and result.level > 1.9


def test_a_small_limit_cycle_is_reached_but_not_called_convergence():
    pull = "(0.01 - x^2 - y^2)"
    system = problem("continuous", {"x": f"y + x*{pull}", "y": f"-x + y*{pull}"})
    result = lyapcert.attraction(system, "x^2 + y^2")
    assert result.verdict == "refuted" and 0.01 <= result.inner_level < 0.0105
    assert "exp(0.01 t)" in result.summary and "another equilibrium" not in result.summary


def test_a_second_equilibrium_next_to_a_stable_one_limits_the_level():
    # x* is stable, and so is 0.04, with an unstable equilibrium at 0.02 between them.
    system = problem("continuous", {"x": "-x*(x - 0.02)*(x - 0.04)"})
    result = lyapcert.attraction(system, "x^2")
    assert result.verdict == "proved" and result.level < 0.02**2 and result.inner_level is None
    shifted = lyapcert.attraction(system, "(x - 0.025)^2 + x^2")
    assert shifted.verdict == "refuted" and "another equilibrium" in shifted.summary


def test_slow_convergence_is_not_proved():
    result = lyapcert.attraction(problem("continuous", {"x": "-x^3"}), "x^2", timeout=20)
    assert result.verdict == "unknown" and "exponentially" in result.summary
