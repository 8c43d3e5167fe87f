import json
import math
import threading
from dataclasses import replace

import numpy as np
import pytest

import lyapcert
from lyapcert.adapters.onnx import read_network
from lyapcert.analyses.attraction import levels
from lyapcert.analyses.attraction.analysis import attraction
from lyapcert.core.budget import Budget
from lyapcert.engines import search
from lyapcert.inputs import load_problem
from tests.support.loops import line_model, random_loop
from tests.support.models import mlp_model, norm_model

L1, ABS = norm_model(np.eye(2)), norm_model([[1.0]])
HALF = [{"A": 0.5 * np.eye(2)}]


def solve(model, time="discrete", width=4.0, **keys):
    region = None if width is None else {"lower": -width, "upper": width}
    return lyapcert.attraction(lyapcert.Problem(time=time, region=region, **keys), model, threads=1)


def assert_brackets(result, level):
    assert result.verdict == "proved"
    assert result.level <= level <= result.upper <= 1.01 * result.level


def saturated(time, a):
    """x' = a x + clip(-x, -1, 1)."""
    controller = {"onnx": mlp_model([[[-1.0]]]), "lower": -1, "upper": 1}
    return {"time": time, "modes": [{"A": [[a]], "B": [[1.0]]}], "controller": controller}


@pytest.mark.parametrize("seed", range(12))
def test_no_run_from_the_set_leaves_it_or_fails_to_converge(seed):
    time, dtype = ("discrete", "continuous")[seed % 2], (np.float64, np.float32)[seed // 2 % 2]
    loop = random_loop(seed, 2 + (seed % 5 == 0), time, dtype=dtype, modes=1 + seed // 6)
    problem = loop.problem if seed % 3 else loop.problem.replace(eps1=None, eps2=None)
    result = lyapcert.attraction(problem, loop.model, threads=1)
    assert result.verdict == "proved"
    assert result.share == 1 if result.upper is None else result.upper <= 1.01 * result.level
    x = problem.region.sample(np.random.default_rng(seed), 20_000)
    x = x[result.box.contains(x) & (loop.value(x) <= result.level)]
    assert len(x) / 20_000 == pytest.approx(result.share, abs=0.02)
    x = x[np.argsort(-loop.value(x))[:100]]
    for _ in range(300 if problem.discrete else 1200):
        x = loop.step(x)
        assert (result.box.contains(x) & (loop.value(x) <= 1.001 * result.level)).all()
    distance = np.abs(x - problem.equilibrium).sum(1).max()
    assert distance <= (result.radius + 1e-14 if problem.discrete else 2e-2)
    assert result.radius < 1e-2


def test_the_set_is_the_whole_region_if_nothing_leaves():
    result = solve(L1, modes=HALF, width=2.0)
    assert 4 <= result.level < 4.2 and result.upper is None
    assert result.share == 1 and "sampling" in result.summary


def test_the_set_touches_the_walls_up_to_where_the_flow_turns_outwards():
    """On the wall x2 = 2 the velocity is 4 x1 - 2, so (0.5, 2) is the lowest way out."""
    result = solve(
        norm_model(np.diag([8, 1])), "continuous", 2.0, modes=[{"A": [[-1, 0], [4, -1]]}]
    )
    assert_brackets(result, 6)
    assert result.obstacle.condition == "invariance" and abs(result.obstacle.x[1]) == 2
    assert result.extent["x2"].upper == 2


def test_the_share_of_a_tiny_set_is_measured_too():
    result = solve(ABS, width=2e5, **saturated("continuous", 0.5))
    assert result.share == pytest.approx(1e-5, rel=0.03)


@pytest.mark.parametrize("width", [4.0, None])
@pytest.mark.parametrize(
    ("time", "a", "eps2", "level"),
    [("discrete", 1.5, None, 2), ("discrete", 1.5, 0.25, 4 / 3), ("continuous", 0.5, None, 2)],
)
def test_the_set_stops_where_the_saturated_input_loses_hold(time, a, eps2, level, width):
    result = solve(ABS, width=width, eps2=eps2, **saturated(time, a))
    assert_brackets(result, level)
    assert result.obstacle.condition == "decrease" and 0 < result.eps2 <= 0.5


def test_the_set_stops_where_positivity_fails():
    model = line_model([-4, 0, 1, 4], [4, 0, 1, 1.75])
    result = solve(model, modes=[{"A": [[0.25]]}], eps1=0.5)
    assert_brackets(result, 1.5)
    assert result.obstacle.condition == "positivity"


@pytest.mark.parametrize("beyond", [0.0, -5.0])
def test_a_jump_into_a_dip_beyond_the_region_is_caught(beyond):
    model = line_model([-4, 0, 4, 10], [4, 0, 4, beyond])
    leap = {"A": [[0.0]], "c": [10], "P": [[-1]], "q": [-1.5]}
    problem = lyapcert.Problem(
        time="discrete", modes=[{"A": [[0.5]]}, leap], region={"lower": -4, "upper": 4}
    )
    result, proof = lyapcert.attraction(problem, model), lyapcert.verify(problem, model)
    assert_brackets(result, 1.5)
    assert (result.obstacle.condition, result.obstacle.mode) == ("invariance", 1)
    assert proof.verdict == "proved" and 1.4 < proof.level < 1.5


@pytest.mark.parametrize("dip", [0.2, 0.0, -1.0])
def test_a_far_dip_of_v_inside_the_region_is_fenced_off(dip):
    model = line_model([-4, 0, 2, 3, 4], [4, 0, 2, dip, 4])
    result = solve(model, "continuous", modes=[{"A": [[-1.0]]}])
    assert 1.95 < result.level < 2 and result.box.upper[0] < 3
    assert "the box from" in result.summary


def test_a_v_that_turns_negative_all_around_still_gives_a_set():
    split = np.vstack([np.eye(2), -np.eye(2)])
    model = mlp_model([split, np.ones((2, 4)), [[1.0, -1.5]]], [None, [0, -2], None])
    result = solve(model, "continuous", 8.0, modes=[{"A": -np.eye(2)}])
    assert 1.4 < result.level < 2 and (result.box.upper < 2).all()


def test_a_thin_fault_that_samples_miss_limits_the_level():
    sliver = {"A": 1.1 * np.eye(2), "P": [[1, 0], [-1, 0]], "q": [0.7 + 1e-11, -0.7]}
    assert_brackets(solve(L1, modes=[*HALF, sliver]), 0.7)


def test_a_fault_next_to_the_equilibrium_refutes():
    inner = {"A": [[1.5]], "P": [[1], [-1]], "q": [1e-9, 0]}
    result = solve(ABS, modes=[{"A": [[0.5]]}, inner])
    assert result.verdict == "refuted" and 0 < result.counterexample.x[0] <= 1e-9


def test_a_homogeneous_problem_without_a_region_is_all_or_nothing():
    result = solve(L1, width=None, modes=HALF)
    assert (result.verdict, result.level, result.box) == ("proved", math.inf, None)
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["level"] is None
    assert solve(L1, width=None, modes=[{"A": np.eye(2)}]).verdict == "refuted"


def test_without_a_region_the_box_grows_to_the_set():
    assert_brackets(solve(ABS, width=None, **saturated("continuous", 1 / 512)), 512)


def test_the_claim_holds_at_the_level_and_fails_at_the_upper_one():
    loop = random_loop(0)
    result = lyapcert.attraction(loop.problem, loop.model)
    claims = result.claim, replace(result.claim, level=1.001 * result.upper)
    verdicts = [search.decide([o.query for o in c.obligations()], Budget()).verdict for c in claims]
    assert verdicts == ["proved", "refuted"]


@pytest.mark.parametrize("patience", [0.0, 15.0])
def test_an_interrupt_keeps_a_level(patience, monkeypatch):
    """With no patience the proof goes shell by shell. Otherwise a low level is salvaged."""
    monkeypatch.setattr(levels, "_DIRECT_SECONDS", patience)
    interrupt = threading.Event()

    def progress(line):
        proved = float(line.split()[1]) if line.startswith("level") else 0.0
        if "trying" in line and (patience or proved > 0.5):
            interrupt.set()

    problem = lyapcert.Problem(region={"lower": -4, "upper": 4}, **saturated("discrete", 1.5))
    budget = Budget(progress=progress, interrupt=interrupt)
    result = attraction(load_problem(problem), read_network(ABS), budget)
    assert result.verdict == "proved" and 0 < result.level < 1.9 and result.eps2 > 0
    assert "interrupted" in result.summary and (patience or result.level > 0.5)


def test_the_set_keeps_clear_of_an_obstacle_and_says_what_it_covers():
    obstacle = {"lower": [1, 0.5], "upper": [2, 1]}
    for size, covers in ((0.7, True), (0.8, False), (5.0, False)):
        result = solve(L1, modes=HALF, avoid=[obstacle], initial={"lower": -size, "upper": size})
        assert_brackets(result, 1.5)
        assert (result.obstacle.condition, result.covers_initial) == ("avoid", covers)
    around = solve(L1, modes=HALF, avoid=[obstacle, {"lower": -0.1, "upper": 0.1}])
    assert around.verdict == "refuted" and "avoid[1]" in around.summary


@pytest.mark.parametrize("seed", range(4))
def test_the_level_is_never_below_that_of_verify(seed):
    loop = random_loop(seed, 2 + seed // 2, ("discrete", "continuous")[seed % 2], width=0.1)
    region = loop.problem.region
    problem = loop.problem.replace(
        region=(region.lower, region.upper - [0.095, *[0] * (len(region.lower) - 1)])
    )
    proof = lyapcert.verify(problem, loop.model, threads=1)
    assert 0 < proof.level <= lyapcert.attraction(problem, loop.model, threads=1).level


def test_an_obstacle_that_holds_every_state_is_refused():
    keys = {"time": "discrete", "modes": [{"A": [[0.5]]}], "region": {"lower": -1, "upper": 1}}
    with pytest.raises(lyapcert.InputError, match=r"avoid\[0\] holds every state"):
        lyapcert.attraction(lyapcert.Problem(**keys, avoid=[{"lower": -np.inf}]), "x1^2")
