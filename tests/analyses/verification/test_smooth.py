"""Claims about smooth and uncertain loops, against answers that are known in closed form."""

import math

import numpy as np
import pytest

import lyapcert
from tests.support.models import mlp_model

ENERGY = "1.5*x^2 + x*y + y^2"


def loop(time, width=1.0, **keys):
    dynamics = {name: keys.pop(name) for name in ("x", "y") if name in keys}
    region = None if width is None else {"lower": -width, "upper": width}
    return lyapcert.Problem(time=time, dynamics=dynamics, region=region, **keys)


def verify(*arguments, **options):
    return lyapcert.verify(*arguments, threads=1, **options)


@pytest.mark.parametrize(("network", "degree"), [("abs(x)", 1), ("x^2", 2), ("1 - cos(x)", 2)])
def test_the_verdict_changes_where_the_region_passes_another_equilibrium(network, degree):
    inside = verify(loop("discrete", 3.14, x="x - 0.5*sin(x)"), network)
    assert (inside.verdict, inside.degree, inside.radius) == ("proved", degree, None)
    assert (inside.extent["x"].lower, inside.extent["x"].upper) == pytest.approx((-3.14, 3.14))
    assert verify(loop("discrete", 3.15, x="x - 0.5*sin(x)"), network).verdict != "proved"


def test_the_best_rate_brackets_the_true_one():
    rate = verify(loop("continuous", x="-sin(x)"), "x^2", best_rate=True).rate
    assert rate.lower <= 2 * math.sin(1) <= rate.upper <= 1.001 * rate.lower


def test_an_instability_that_no_sample_sees_is_found():
    found = verify(loop("discrete", x="1.000001*x - 0.5*x^3"), "x^2").counterexample
    assert 0 < found.x[0] ** 2 < 2e-6 and found.violation > 0


@pytest.mark.parametrize(("time", "x"), [("continuous", "-x^3"), ("discrete", "x - 0.1*x^3")])
def test_convergence_that_is_not_exponential_is_explained(time, x):
    for verb in (lyapcert.verify, lyapcert.attraction):
        result = verb(loop(time, x=x), "x^2")
        assert result.verdict == "unknown" and "not converge exponentially" in result.summary


def test_a_level_leaves_out_the_states_where_the_conditions_fail():
    problem = loop("continuous", 2.0, x="-x + x^3")
    assert verify(problem, "x^2", level=0.99).level == 0.99
    assert 1 <= verify(problem, "x^2", level=1.01).counterexample.x[0] ** 2 <= 1.01
    result = lyapcert.attraction(problem, "x^2")
    assert result.level < 1 <= result.upper <= 1.01 * result.level


@pytest.mark.parametrize("time", ["discrete", "continuous"])
def test_a_set_may_touch_a_wall_until_a_state_leaves(time):
    """y follows 2 sin(x), which passes the wall at x = pi / 6."""
    field = {"x": "0", "y": "2*sin(x)"} if time == "discrete" else {"x": "-x", "y": "2*sin(x) - y"}
    problem, highest = loop(time, **field), 16 * (math.pi / 6) ** 2 + (time == "continuous")
    inside = verify(problem, "16*x^2 + y^2", level=0.99 * highest)
    assert inside.verdict == "proved" and inside.extent["y"].upper == 1
    found = verify(problem, "16*x^2 + y^2", level=1.01 * highest).counterexample
    assert found.condition == "invariance" and abs(2 * math.sin(found.x[0])) > 1


@pytest.mark.parametrize("level", [0, -1.0, math.inf, math.nan, "1", True])
def test_a_level_must_be_a_positive_number(level):
    with pytest.raises(lyapcert.InputError, match="level must be"):
        verify(loop("discrete", x="0.5*x"), "x^2", level=level)


def test_a_formula_must_be_defined_on_the_set_and_only_there():
    problem = loop("continuous", 2.0, x="-x*sqrt(1 + x)")
    with pytest.raises(lyapcert.InputError, match=r"sqrt in dynamics\.x is undefined"):
        verify(problem, "x^2")
    assert verify(problem, "x^2", level=0.5).verdict == "proved"
    assert 0.98 < lyapcert.attraction(problem, "x^2").level < 1


def test_the_radius_holds_the_state_at_which_a_rounded_loop_rests():
    """The float32 policy misses its trim, so x rests at ten times that miss."""
    policy = mlp_model([[[0.0]]], [[0.1]], dtype=np.float32)
    keys = {"inputs": ["u"], "controller": {"onnx": policy}}
    result = verify(loop("continuous", x="-0.1*sin(x) + u - 0.1", **keys), "x^2")
    rest = 10 * (float(np.float32(0.1)) - 0.1)
    assert 0 < rest <= result.radius < 1e-5 and "converges" not in result.summary
    assert (
        verify(loop("continuous", 50 * rest, x="-0.1*sin(x) + u - 0.1", **keys), "x^2").verdict
        != "proved"
    )


def test_a_homogeneous_loop_needs_no_region():
    ranged = {"parameters": {"p": {"lower": 1, "upper": 2}}}
    result = verify(loop("continuous", None, x="0.3*abs(y) - p*x", y="-y", **ranged), np.eye(2))
    assert result.verdict == "proved" and "globally" in result.summary
    assert verify(loop("continuous", None, x="3*y - x", y="-y"), np.eye(2)).verdict == "refuted"


@pytest.mark.parametrize(
    ("x", "network"),
    [
        ("-x + 1e-9*x^3", "x^2"),
        ("-x + 2*max(x - 1e6, 0)", "x^2"),
        ("-x*(1 + 1e-9*x)", "x^2"),
        ("-sin(x)", "x^2"),
        ("-x", "x^2 - 1e-9*x^4"),
    ],
)
def test_a_loop_that_fails_only_far_away_gets_no_global_claim(x, network):
    with pytest.raises(lyapcert.InputError, match="Add a `region`"):
        verify(loop("continuous", None, x=x), network)


def test_every_value_of_a_range_counts_and_the_counterexample_gives_it():
    def problem(peak):
        ranged = {"p": {"lower": 0, "upper": 1}}
        return loop("discrete", x=f"x*(0.5 + {peak}*p*(1 - p))", parameters=ranged)

    assert verify(problem(1.9), "abs(x)").floor is None
    p = verify(problem(2.1), "abs(x)").to_json()["counterexample"]["parameters"]["p"]
    assert 0.5 + 2.1 * p * (1 - p) >= 1


@pytest.mark.parametrize("verb", [lyapcert.verify, lyapcert.attraction])
@pytest.mark.parametrize(("time", "x"), [("discrete", "0.5*x"), ("continuous", "-0.5*x")])
@pytest.mark.parametrize("network", ["abs(x)", "x^2"])
def test_the_floor_is_close_above_where_a_constant_push_rests(verb, time, x, network):
    push = {"lower": -0.1, "upper": 0.1}
    for problem in (
        loop(time, x=x, disturbance=push),
        loop(time, x=f"{x} + p", parameters={"p": push}),
    ):
        result = verb(problem, network, threads=1)
        ends = result.floor_extent["x"]
        assert -0.206 < ends.lower <= -0.2 and 0.2 <= ends.upper < 0.206
        assert 1 <= result.floor / (0.2**result.degree) < 1.03 and "converges" not in result.summary


def test_no_disturbed_run_leaves_the_set_or_stays_above_the_floor():
    gusts = {"lower": [0, -0.01], "upper": [0, 0.01]}
    problem = loop("discrete", 2.0, x="x + 0.1*y", y="y - 0.1*(sin(x) + y)", disturbance=gusts)
    result, rng = lyapcert.attraction(problem, ENERGY, threads=1), np.random.default_rng(0)

    def value(x, y):
        return 1.5 * x**2 + x * y + y**2

    x, y = rng.uniform(-2, 2, (2, 4000))
    x, y = (z[value(x, y) <= result.level] for z in (x, y))
    for step in range(400):
        # The push that raises V the most.
        x, y = x + 0.1 * y, y - 0.1 * (np.sin(x) + y)
        y += 0.01 * np.sign(x + 2 * y)
        assert np.abs([x, y]).max() <= 2
        assert value(x, y).max() <= (result.level if step < 300 else result.floor)
    assert result.share > 0.5 and result.floor < 0.05 * result.level


@pytest.mark.parametrize("disturbance", [None, {"lower": -0.01, "upper": 0.01}])
def test_a_minimum_of_v_that_rounding_moves_off_the_equilibrium_refutes_nothing(disturbance):
    problem = loop("discrete", x="0.5*x", disturbance=disturbance)
    rows = np.float32([[0.3], [-0.3]])
    model = mlp_model(
        [rows, [[1.0, 1.0]]],
        [[0.7, np.nextafter(np.float32(0.7), 1)], None],
        activation="Softplus",
        dtype=np.float32,
    )
    assert verify(problem, model).verdict == "proved"


def test_a_disturbance_that_leaves_no_room_refutes():
    problem = loop("discrete", x="0.5*x", disturbance={"lower": -0.1, "upper": 0.1})
    found = verify(problem, "abs(x)", level=0.15).counterexample
    assert abs(found.x[0]) <= 0.15 and abs(0.5 * found.x[0] + found.disturbance[0]) > abs(
        found.x[0]
    )
    for verb in (lyapcert.verify, lyapcert.attraction):
        found = verb(
            problem.replace(disturbance={"lower": 0, "upper": 10}), "abs(x)"
        ).counterexample
        assert found.condition == "invariance" and 0.5 * found.x[0] + found.disturbance[0] > 1


def test_the_milp_engine_names_the_smooth_unit():
    with pytest.raises(lyapcert.InputError, match=r"sin in dynamics\.x"):
        verify(loop("continuous", x="-sin(x)"), "abs(x)", engine="milp")


def test_a_velocity_along_a_wall_refutes_nothing():
    # The square is invariant: x' = 0 only at two corners, where y' points inwards.
    problem = loop("continuous", x="y - x", y="-y - y^3")
    result = verify(problem, "x^2 + y^2", level=3)
    assert result.verdict == "unknown" and "runs along" in result.reason
    assert verify(problem, "x^2 + y^2", level=1.99).verdict == "proved"
    region = lyapcert.attraction(problem, "x^2 + y^2", threads=1)
    assert region.level > 1.98 and region.obstacle is None


@pytest.mark.parametrize(("A", "condition"), [([[0, -1], [0, -1]], "invariance"), (0, "decrease")])
def test_a_velocity_along_a_wall_hides_no_real_failure(A, condition):
    modes = [{"A": [[-1, 1], [0, -1]]}, {"A": A or [[-1, 0], [0, 0]]}]
    problem = lyapcert.Problem(time="continuous", modes=modes, region={"lower": -1, "upper": 1})
    found = verify(problem, "abs(x1) + 2*abs(x2)", level=5).counterexample
    assert found.condition == condition and found.mode == 1


@pytest.mark.parametrize("term", ["0.1*sqrt(x^2 - 0.0001)", "0.0001/(x - 0.01)"])
def test_a_formula_must_have_a_value_under_the_floor_too(term):
    problem = loop("continuous", x=f"{term} - x", disturbance={"lower": -0.1, "upper": 0.1})
    for verb in (lyapcert.verify, lyapcert.attraction):
        with pytest.raises(lyapcert.InputError, match=r"state \[[^,]*\] with disturbance of x ="):
            verb(problem, "x^2", threads=1)


def test_a_global_claim_does_not_overlook_an_undefined_term_that_cancels():
    with pytest.raises(lyapcert.InputError, match="region"):
        verify(loop("discrete", None, x="0.5*x + 0*log(x + 5)"), "x^2")


@pytest.mark.parametrize(("network", "degree"), [("abs(x)", 1), ("x^2", 2)])
def test_a_counterexample_lies_under_the_level_without_a_region_too(network, degree):
    found = verify(loop("discrete", None, x="2*x"), network, level=1e-3).counterexample
    height = abs(found.x[0]) ** degree
    assert 0 < height <= 1e-3 and found.violation == pytest.approx((2**degree - 1) * height)


@pytest.mark.parametrize(("time", "x"), [("discrete", "0.5*x"), ("continuous", "-0.5*x")])
def test_a_level_is_refuted_only_under_the_least_floor(time, x):
    problem = loop(time, x=x, disturbance={"lower": -0.1, "upper": 0.1})
    assert 0.2 < verify(problem, "abs(x)", level=0.2002).floor < 0.2002
    assert verify(problem, "abs(x)", level=0.1998).verdict == "refuted"


def test_a_parameter_may_move_the_equilibrium_in_the_middle_of_its_range_alone():
    bump = "0.5*x + max(0.01 - abs(p), 0)"
    problem = loop("discrete", x=bump, parameters={"p": {"lower": -1, "upper": 1}})
    assert 0.02 < verify(problem, "abs(x)").floor < 0.021


def test_an_initial_state_outside_the_set_is_reported():
    start = {"lower": 0.9, "upper": 0.9}
    problem = loop("discrete", x="2*x^3 + 0.1*x", y="0.5*y", initial=start)
    assert lyapcert.attraction(problem, "x^2 + y^2", threads=1).covers_initial is False
