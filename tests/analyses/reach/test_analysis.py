from fractions import Fraction

import numpy as np
import pytest
from scipy.spatial import ConvexHull, HalfspaceIntersection

import lyapcert
from lyapcert.analyses.reach import refinement
from lyapcert.analyses.reach.analysis import reach
from lyapcert.analyses.reach.safety import narrowed
from lyapcert.analyses.reach.system import ReachProblem
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.network import Network
from lyapcert.encoders.trajectories import UnsafeSet
from tests.support.tangles import perceptron, probes, tangle

UNIT = {"lower": 0, "upper": 1}


@pytest.fixture(autouse=True)
def little_work(monkeypatch):
    monkeypatch.setattr("lyapcert.analyses.reach.refinement._DEFAULT_WORK", 3e6)
    monkeypatch.setattr("lyapcert.analyses.reach.stepwise._MOST_BOXES", 256)


def problem(*modes, **keys):
    keys = {"initial": UNIT, "steps": 3} | keys
    return lyapcert.Problem(time="discrete", modes=list(modes) or None, **keys)


def random_problem(seed):
    """One to three states, under a controller or learned dynamics, with modes and disturbances."""
    rng, n = np.random.default_rng(seed), 1 + seed % 3
    centre, radius = rng.normal(size=n), rng.choice([0.0, 0.1, 1.0, 1.0], n)
    keys = {"initial": {"lower": centre - radius, "upper": centre + radius}}
    if seed % 2:
        keys["disturbance"] = {"lower": -0.1 * rng.random(n), "upper": 0.1 * rng.random(n)}
    if seed % 4 == 0:
        return problem(dynamics=Network(tangle(rng, n, 2, 3, n)), **keys)
    wall, offset = rng.normal(size=(1, n)), rng.normal(size=1)
    domains = [{"P": wall, "q": offset + 0.2 * (seed % 5 == 0)}, {"P": -wall, "q": -offset}]
    modes = [
        {"A": 0.6 * rng.normal(size=(n, n)), "B": rng.normal(size=(n, 1)), "c": rng.normal(size=n)}
        | ({} if seed % 4 == 1 else domain)
        for domain in domains
    ]
    controller = {"onnx": Network(perceptron(rng, n, 4, 1)), "lower": -0.5, "upper": 1}
    return problem(*modes, controller=controller, **keys)


def clouds(system, count=1500):
    """The states of each step under every mode that may act, simulated without the product."""
    rng = np.random.default_rng(1)
    x = probes(rng, system.initial, count)
    for _ in range(system.steps):
        if system.dynamics is not None:
            x = system.dynamics.graph(x)
        else:
            u = np.empty((len(x), 0))
            if (law := system.controller) is not None:
                u = law.network.graph(x).clip(law.lower, law.upper)
            images = ((x @ m.A.T + u @ m.B.T + m.c)[m.domain.contains(x)] for m in system.modes)
            x = np.vstack(list(images))
        if system.disturbance is not None:
            x = x + rng.permutation(probes(rng, system.disturbance, len(x)))
        yield x


@pytest.mark.parametrize(
    ("method", "seed"),
    [("search", seed) for seed in range(12)]
    + [("sdp", seed) for seed in (0, 1, 2, 4, 7)]
    + [("lipschitz", seed) for seed in (0, 3, 4, 6)],
)
def test_no_simulated_trajectory_leaves_a_set(method, seed):
    system = random_problem(seed)
    result = reach(system, Budget(), method)
    assert result.verdict == "proved"
    for polytope, x in zip(result.sets, clouds(system), strict=True):
        assert (x @ polytope.P.T <= polytope.q).all()


def test_a_planar_set_is_close_to_the_hull_of_simulations():
    rng = np.random.default_rng(2)
    controller = {"onnx": Network(perceptron(rng, 2, 10, 5, 1)), "lower": -1, "upper": 1}
    mode = {"A": [[0.8, 0.5], [-0.5, 0.8]], "B": [[0.2], [0.5]]}
    system = problem(mode, controller=controller, steps=6)
    last, x = reach(system, Budget(), tolerance=0.005).sets[-1], list(clouds(system, 20000))[-1]
    corners = HalfspaceIntersection(np.c_[last.P, -last.q], x.mean(0)).intersections
    assert 1 <= ConvexHull(corners).volume / ConvexHull(x).volume < 1.05


def test_errors_do_not_pile_up_in_a_long_rotation():
    turn = np.array([[0.6, -0.8], [0.8, 0.6]])
    system = problem({"A": turn}, steps=100, disturbance={"lower": -0.01, "upper": 0.01})
    powers = [np.abs(np.linalg.matrix_power(turn, k)).sum(1) for k in range(101)]
    last = reach(system, Budget()).boxes[-1]
    assert last.upper - last.lower == pytest.approx(powers[-1] + 0.02 * sum(powers[:-1]), rel=0.1)


def test_segments_keep_a_disturbed_loop_bounded_until_a_set_is_invariant(monkeypatch):
    # x' = 0.2 - 0.5 |x| + w, written so that the errors of its units grow from step to step.
    builder = Builder(1)
    units = builder.affine(builder.input, np.ones((2, 1)), left=-1.0)
    fold = Network(builder.finish(builder.affine(units, np.array([[1.5, -2.0]]), 0.2)))
    system = problem(dynamics=fold, steps=300, disturbance={"lower": -0.3, "upper": 0.3})
    segments, segment = [], refinement._segment
    monkeypatch.setattr(refinement, "_segment", lambda *given: segments.append(segment(*given)))
    result = reach(system, Budget())
    for polytope, x in zip(result.sets, clouds(system, 300), strict=True):
        assert polytope.contains(x).all()
    assert 0.5 <= result.boxes[-1].upper[0] < 0.6 and len(segments) < 40


@pytest.mark.parametrize("method", ["search", "sdp", "lipschitz"])
def test_rounding_is_enclosed_from_a_single_state(method):
    system = problem({"A": [[0.1]], "c": [0.7]}, initial={"lower": 0.3, "upper": 0.3})
    x = Fraction(0.3)
    for box in reach(system, Budget(), method).boxes:
        x = Fraction(0.1) * x + Fraction(0.7)
        assert box.lower[0] <= x <= box.upper[0] < box.lower[0] + 1e-9


def test_an_obstacle_between_two_bundles_is_avoided_although_the_set_covers_it():
    modes = {"A": [[1]], "c": [2], "P": [[-1]], "q": [-0.5]}, {"A": [[1]], "P": [[1]], "q": [0.5]}
    result = reach(problem(*modes, steps=1, avoid=[{"lower": 1.1, "upper": 2.4}]), Budget())
    assert result.verdict == "proved" and result.sets[0].contains(np.array([2.0]))


def test_a_needle_of_an_obstacle_is_hit_with_an_exact_trajectory():
    needle = {"lower": [3.3, 0.7], "upper": [3.3 + 1e-9, 0.7 + 1e-9]}
    mode = {"A": [[1, 0.1], [0, 1]], "c": [1, 0]}
    system = problem(
        mode, avoid=[{"lower": 50}, needle], disturbance={"lower": 0, "upper": [0.01, 0]}
    )
    found = reach(system, Budget()).counterexample
    x = found.x_exact
    for push in found.disturbances_exact:
        assert system.disturbance.contains(push)
        x = np.array([x[0] + Fraction(0.1) * x[1] + 1, x[1]]) + push
    assert (found.condition, found.obstacle, found.step) == ("avoid", 1, 3)
    assert system.initial.contains(found.x_exact)
    assert (needle["lower"] <= x).all() and (x <= needle["upper"]).all()


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        ({"goal": {"lower": 0, "upper": 0.125}}, "proved"),
        ({"goal": {"lower": 0, "upper": np.nextafter(0.125, 0)}}, "refuted"),
        ({"avoid": [{"upper": -1e-30}]}, "proved"),
        ({"avoid": [{"upper": 0}]}, "refuted"),
        ({"avoid": [{"lower": 0.9}]}, "refuted"),
        ({"avoid": [{"P": [[3], [-3]], "q": [1, -1]}]}, "refuted"),
    ],
)
def test_sets_that_just_touch_are_decided_exactly(keys, verdict):
    assert reach(problem({"A": [[0.5]]}, **keys), Budget()).verdict == verdict


def test_a_long_trajectory_is_confirmed_by_enclosures_but_not_by_its_rounding():
    drift = problem({"A": [[1]], "c": [0.1]}, initial={"lower": 0, "upper": 0}, steps=70)
    found = reach(drift.replace(goal={"upper": 6.9}), Budget()).counterexample
    assert (found.step, found.exact) == (70, False)
    # Summed in float64, the steps fall short of 7. Their true sum does not.
    assert np.cumsum([0.1] * 70)[-1] < 7 < 70 * Fraction(0.1)
    assert reach(drift.replace(goal={"lower": 7}), Budget()).verdict == "proved"


def test_a_mode_that_acts_only_on_a_boundary_counts():
    rare = {"A": [[0]], "c": [9], "P": [[3], [-3]], "q": [1, -1]}
    result = reach(problem({"A": [[1]]}, rare, steps=1, goal=UNIT), Budget())
    assert result.boxes[0].upper[0] >= 9
    assert result.counterexample.x_exact.tolist() == [Fraction(1, 3)]


def test_a_gap_is_bad_input_only_if_a_trajectory_reaches_it():
    positive = {"A": [[0.5]], "P": [[-1]]}
    assert reach(problem(positive), Budget()).verdict == "proved"
    with pytest.raises(lyapcert.InputError, match=r"at step 1, where no mode acts"):
        reach(problem(positive | {"c": [-0.1]}), Budget())


def test_an_overflow_keeps_the_earlier_sets():
    result = reach(problem({"A": [[1e100]]}, steps=5), Budget())
    assert (result.verdict, len(result.sets)) == ("unknown", 3)


@pytest.mark.parametrize("method", ["search", "sdp", "lipschitz"])
def test_an_expired_budget_is_unknown(method):
    result = reach(problem({"A": [[0.5]]}, goal=UNIT), Budget(deadline=0.0), method)
    assert result.verdict == "unknown" and "the time ran out" in result.summary


def pendulum(**keys):
    """A damped pendulum under a saturated gain, whose mass is known to a fifth."""
    formulas = {"a": "a + 0.1*v", "v": "v + 0.1*(sin(a) + (u - 0.5*v)/m)"}
    keys = {
        "initial": ([0.4, -0.2], [0.8, 0.2]),
        "steps": 12,
        "parameters": {"m": (0.9, 1.1)},
    } | keys
    controller = {"gain": [4, 3], "lower": -2, "upper": 2}
    return problem(dynamics=formulas, inputs="u", controller=controller, **keys)


def swing(x, m, push=0.0):
    a, v = x.T
    u = np.clip(-4 * a - 3 * v, -2, 2)
    return np.stack([a + 0.1 * v, v + 0.1 * (np.sin(a) + (u - 0.5 * v) / m) + push], -1)


def assert_swings_inside(result, system, gust=0.0):
    rng = np.random.default_rng(3)
    x = probes(rng, system.initial, 400)
    masses, pushes = rng.choice([0.9, 1.1], len(x)), rng.choice([-gust, gust], len(x))
    for polytope in result.sets:
        for values, ends in ((masses, [0.9, 1.1]), (pushes, [-gust, gust])):
            values[:40] = rng.choice(ends, 40)
            rng.shuffle(values[20:80])
        x = swing(x, masses, pushes)
        assert polytope.contains(x).all()
    return x


def test_a_smooth_loop_is_enclosed_for_a_mass_that_changes_at_every_step():
    result = reach(system := pendulum(), Budget())
    x = assert_swings_inside(result, system)
    assert (2 * result.boxes[-1].radius < 1.5 * np.ptp(x, axis=0)).all()
    assert result.verdict == "proved" and "nothing about safety" in result.summary


def test_the_sets_of_a_contracting_loop_settle():
    system = pendulum(steps=100, disturbance=([0, -0.02], [0, 0.02]), goal=(-0.15, 0.15))
    result = reach(system, Budget())
    assert_swings_inside(result, system, 0.02)
    assert result.verdict == "proved"


def test_a_counterexample_gives_the_parameter_and_leaves_the_other_claim_proved():
    result = reach(pendulum(avoid=[{"lower": [1, -9]}], goal=(-0.3, 0.3)), Budget())
    assert (result.verdict, result.avoid, result.goal) == ("refuted", "proved", "refuted")
    found = result.counterexample
    assert swing(found.states[:-1], found.parameters["m"]) == pytest.approx(found.states[1:])
    assert np.abs(found.states[-1]).max() > 0.3 and not found.exact


@pytest.mark.parametrize(("share", "verdict"), [(0.99, "refuted"), (1.01, "proved")])
def test_the_worst_disturbance_of_a_long_run_decides_the_goal(share, verdict):
    turn = 0.97 * np.array([[0.6, -0.8], [0.8, 0.6]])
    worst = sum(abs(np.linalg.matrix_power(turn, k)[0, 1]) for k in range(150))
    goal = {"P": [[1, 0]], "q": [share * worst]}
    keys = {"initial": (0, 0), "steps": 150, "disturbance": ([0, -1], [0, 1]), "goal": goal}
    assert reach(problem({"A": turn}, **keys), Budget()).goal == verdict


@pytest.mark.parametrize(("gap", "left"), [(1e-6, []), (0.0, [1]), (-1e-6, [1])])
def test_a_slanted_set_clears_an_obstacle_only_if_they_are_apart(gap, left):
    system = ReachProblem.of(problem({"A": np.eye(2)}, steps=1))
    triangle = lyapcert.Polytope(
        np.vstack([system.initial.polytope.P, [1, 1]]), np.r_[1, 1, 0, 0, 1.0]
    )
    corner = lyapcert.Box(np.full(2, 0.5 + gap), np.full(2, 2.0)).polytope
    unsafe = UnsafeSet("avoid", (corner,), np.array([1]))
    assert narrowed(unsafe, system, [triangle], Budget()).steps.tolist() == left


def test_a_reachable_state_without_a_value_is_never_passed_over():
    with pytest.raises(lyapcert.InputError, match=r"sqrt in dynamics\.x is undefined"):
        reach(problem(dynamics={"x": "sqrt(x) - 0.5"}), Budget())
    result = reach(problem(dynamics={"x": "tanh(1/(3*x - 1))"}), Budget())
    assert result.verdict == "unknown" and "division in dynamics.x may be" in result.summary


def test_the_one_step_methods_refuse_what_they_cannot_obey():
    with pytest.raises(lyapcert.InputError, match=r"parameters\.m: only the method `search`"):
        reach(pendulum(), Budget(), "lipschitz")
    with pytest.raises(lyapcert.InputError, match="piecewise linear"):
        reach(pendulum(parameters={"m": 1}), Budget(), "sdp")
    result = reach(pendulum(parameters={"m": 1}, steps=2), Budget(), "lipschitz")
    x = probes(np.random.default_rng(0), pendulum().initial, 500)
    assert result.sets[1].contains(swing(swing(x, 1), 1)).all()


def test_a_gap_as_thin_as_a_rounding_is_closed_but_no_wider_one():
    def halves(gap):
        low, high = {"P": [[1]], "q": [0.3]}, {"P": [[-1], [1]], "q": [-0.3 - gap, 2]}
        return problem({"A": [[0.5]]} | low, {"A": [[0.9]]} | high)

    assert reach(halves(1e-16), Budget()).verdict == "proved"
    with pytest.raises(lyapcert.InputError, match="no mode acts"):
        reach(halves(1e-8), Budget())
