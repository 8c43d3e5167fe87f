from fractions import Fraction

import numpy as np
import pytest

import lyapcert
from lyapcert.analyses.system.centring import centre
from lyapcert.analyses.verification.obligations import decrease_conditions, positivity_conditions
from lyapcert.core.balls import evaluate_in_balls
from lyapcert.core.budget import Budget
from lyapcert.inputs import load_lyapunov

UNIT = {"lower": -1, "upper": 1}
SPIRAL = {"x": "-x + 2*sin(y)", "y": "-2*x - y + x*y"}


def near(dynamics, V, eps=None, time="continuous", name="decrease", **keys):
    keys |= {"modes" if isinstance(dynamics, list) else "dynamics": dynamics}
    problem = lyapcert.Problem(time=time, **{"region": UNIT, **keys}).plain
    loop = centre(problem, load_lyapunov(V, problem))
    make = decrease_conditions if name == "decrease" else positivity_conditions
    conditions = make(loop, problem.region, eps)
    return loop, [(c, loop.near.prove(c, problem.region, Budget())) for c in conditions]


def verdicts(*arguments, **keys):
    """Return the verdicts, having held each against samples or ball arithmetic."""
    loop, answers = near(*arguments, **keys)
    rng, x = np.random.default_rng(0), loop.problem.equilibrium
    for condition, found in answers:
        if found.verdict == "proved":
            sides = rng.uniform(-2, 2, (600, len(x))).clip(-1, 1)
            sides /= np.abs(sides).max(1, keepdims=True)
            sizes = np.append(np.ones(200), max(found.core, 1e-3) ** rng.random(400))
            states = x + sizes[:, None] * sides * found.reach
            rows = condition.graph(np.hstack([states, condition.uncertainty.sample(rng, 600)]))
            assert (rows[(rows[:, 1:] <= 0).all(1), 0] < 0).all()
        if found.verdict == "refuted":
            violation, *rows = evaluate_in_balls(condition.graph, found.witness.x)
            assert violation > 0 and all(row <= 0 for row in rows)
    return {str(found.verdict) for _, found in answers}


@pytest.mark.parametrize(
    ("dynamics", "V", "time", "rate"),
    [
        (SPIRAL, "x^2 + y^2", "continuous", 2),
        (SPIRAL, "2 - cos(x) - cos(y)", "continuous", 2),
        (SPIRAL, "x - log(1 + x) + y^2/2", "continuous", 2),
        (SPIRAL, "(tanh(x + 0.3) - tanh(0.3))^2 + (tanh(y - 0.3) + tanh(0.3))^2", "continuous", 2),
        ({"x": "-0.9*sin(x) + x*y", "y": "0.5*y"}, "x^2 + y^2", "discrete", 0.19),
        ({"x": "0.5*sin(y)", "y": "0.8*atan(x)"}, "abs(x) + abs(y)", "discrete", 0.2),
        ({"x": "0.5*tanh(y) - x", "y": "x^2 - y"}, "abs(x) + abs(y)", "continuous", 0.5),
        ({"x": "0.5*abs(sin(y))", "y": "0.8*max(x, 0)"}, "x^2 + y^2", "discrete", 0.36),
        ({"x": "0.5*tanh(x)"}, "max(x, 0)^2 + 3*min(x, 0)^2", "discrete", 0.75),
        ({"x": "-sin(x)"}, "max(x, 0)^2 + 3*min(x, 0)^2", "continuous", 2),
    ],
)
def test_the_verdict_turns_at_the_rate_of_the_linearisation(dynamics, V, time, rate):
    assert verdicts(dynamics, V, 0.99 * rate, time) == {"proved"}
    assert verdicts(dynamics, V, 1.01 * rate, time) == {"refuted"}


def test_positivity_turns_at_the_least_ratio_to_the_squared_norm():
    # The least of (x^2 + 3 y^2) / (|x| + |y|)^2 is 1 / (1 + 1/3).
    arguments = SPIRAL, "sin(x)^2 + 3*y^2"
    assert verdicts(*arguments, 0.74, name="positivity") == {"proved"}
    assert verdicts(*arguments, 0.76, name="positivity") == {"refuted"}


@pytest.mark.parametrize("V", ["x^2", "abs(x)"])
def test_the_worst_parameter_may_lie_inside_its_range(V):
    keys = {"time": "discrete", "parameters": {"p": {"lower": 0, "upper": 1}}}
    for gain, verdict in ((0.99, "proved"), (1.01, "refuted")):
        dynamics = {"x": f"{gain}*(sin(x + 4*p - 1) - sin(4*p - 1))"}
        assert verdicts(dynamics, V, **keys) == {verdict}


def test_each_mode_is_asked_only_about_its_side():
    modes = [
        {"dynamics": {"x": "-sin(x) + 3*y", "y": "-y"}, "P": [[1, 0], [0, -1]], "q": [0, 0]},
        {"dynamics": {"x": "-x", "y": "-y"}, "P": [[-1, 0]], "q": [0]},
        {"dynamics": {"x": "-x", "y": "-y"}, "P": [[0, 1]], "q": [0]},
        {"dynamics": {"x": "1", "y": "1"}, "P": [[-1, 0]], "q": [-0.5]},
    ]
    assert verdicts(modes, "x^2 + y^2", 1.0) == {"proved"}
    modes[0]["P"] = [[-1, 0], [0, -1]]
    assert verdicts(modes, "x^2 + y^2", 1.0) == {"proved", "refuted"}


@pytest.mark.parametrize("V", ["(x - pi)^2", "1 + cos(x)", "abs(x - pi)"])
def test_a_miss_by_rounding_leaves_a_core_that_holds_the_true_equilibrium(V):
    keys = {"equilibrium": [np.pi], "region": {"lower": 2, "upper": 4}}
    arguments = {"x": "x + 0.5*sin(x) + 1e-16"}, V, 0.1, "discrete"
    _, [(_, found)] = near(*arguments, **keys)
    # The true pi lies 1.2e-16 above the float, and the constant moves the equilibrium 2e-16 more.
    assert 3.2e-16 < found.core * found.reach[0] <= found.radius < 1e-11 and found.floor > 0


def test_a_slope_of_V_that_rounding_does_not_explain_is_refuted():
    _, [(_, found)] = near({"x": "-x"}, "x^2 + x/2^30", name="positivity")
    assert -Fraction(1, 2**30) < found.witness.x[0] < 0


@pytest.mark.parametrize(
    ("dynamics", "V", "words"),
    [
        ({"x": "-x^3"}, "x^2", "eigenvalue of real part 0"),
        ({"x": "y", "y": "-sin(x) - y"}, "1 - cos(x) + y^2/2", "exponential rate"),
        ({"x": "-x", "y": "-y"}, "sqrt(x^2 + y^2)", "no derivative"),
        ({"x": "-x"}, "abs(tanh(x + 0.1) - tanh(0.1))", "follow no smooth unit"),
    ],
)
def test_what_cannot_be_decided_is_given_its_reason(dynamics, V, words):
    _, [(_, found)] = near(dynamics, V)
    assert found.verdict == "unknown" and words in found.reason


@pytest.mark.parametrize("seed", range(12))
def test_no_sample_of_a_proved_box_fails_in_a_random_loop(seed):
    a, b, c, d = np.random.default_rng(seed).uniform(-1, 1, 4).round(2)
    dynamics = {
        "x": f"0.4*sin({a}*x + {b}*y) + {3 * c}*x*y + max(y - 0.05, 0)",
        "y": f"0.4*(tanh({c}*x + {d}) - tanh({d})) + {a}*abs(x)*exp(y)/4 + {5 * b}*x^2",
    }
    V = ("x^2 + y^2 + x*y*sin(3*x)", "abs(x) + abs(sin(y))")[seed % 2]
    assert verdicts(dynamics, V, 0.05, "discrete") == {"proved"}
