from dataclasses import replace
from itertools import count, islice

import flint
import numpy as np
import onnxruntime
import pytest

import lyapcert
from benchmarks.campaign.exact import routes as exact
from benchmarks.campaign.exact.truth import exact as fractions
from benchmarks.campaign.exact.truth import forward
from benchmarks.campaign.faults import FAULTS
from benchmarks.campaign.loops import routes as loops
from benchmarks.campaign.loops.generation import generate
from benchmarks.campaign.loops.stored import BITS, Stored, balls, network
from benchmarks.campaign.runs import Wrong, run_routes
from lyapcert.analyses.verification.analysis import verify
from lyapcert.engines.search.linear import entry

SECONDS = 0.5
SMALL = "2 states", "not disturbance", "not no region"


@pytest.fixture(scope="module", autouse=True)
def compiled():
    """Compile both searches, which no run has the time for."""
    for plant, V in ("0.5*sin(x)", "x^2"), ("0.5*x", "abs(x)"):
        region = {"lower": -1, "upper": 1}
        lyapcert.attraction(
            lyapcert.Problem(time="discrete", dynamics={"x": plant}, region=region), V
        )


def always(routes, *names):
    return {name: (routes[name][0], 1) for name in names or routes}


def small_trials(seed):
    """Yield the exact problems with up to two states and no knee, none of which takes long."""
    trials = (exact.Trial.draw(seed, index, SECONDS) for index in count())
    return (t for t in trials if t.problem.states <= 2 and "knee" not in t.case.features)


def exact_runs(trial, *names):
    return run_routes(always(exact.ROUTES, *names), trial, 0, trial.case.features)


def test_a_share_of_the_exact_problems_is_right_on_every_route():
    trials = list(islice(small_trials(0), 80))
    runs = [run for trial in trials[:8] for run in exact_runs(trial)]
    runs += [run for trial in trials[8:] for run in exact_runs(trial, "search")]
    assert [run for run in runs if run.detail] == []
    assert np.mean([run.outcome == "unknown" for run in runs]) < 0.1
    assert {run.route for run in runs} == set(exact.ROUTES)
    assert 0.3 < np.mean([run.outcome == "proved" for run in runs]) < 0.7


def test_the_stored_network_is_the_function_that_the_truth_is_about():
    rng = np.random.default_rng(0)
    trials = (exact.Trial.draw(1, index, SECONDS) for index in range(30))
    for trial in (trial for trial in trials if not trial.case.equilibrium.any()):
        V, offset = trial.case.V, forward(trial.layers, fractions(trial.case.equilibrium))[0]
        for d in [fractions(rng.normal(size=len(V.rays))) @ V.rays, *V.extreme_rays]:
            assert forward(trial.layers, d)[0] - offset == V(d)


def test_a_search_without_its_rounding_bound_is_caught(monkeypatch):
    monkeypatch.setattr(entry, "ROUNDOFF", 0.0)
    runs = (run for trial in islice(small_trials(0), 300) for run in exact_runs(trial, "search"))
    assert any(run.detail == "the verdict is proved" for run in runs)


def test_an_exact_counterexample_that_violates_nothing_is_caught():
    trial = next(t for t in small_trials(2) if {"needle", "eps2 one ulp over"} <= t.case.features)
    result = verify(*trial.arguments)
    assert exact.judge(trial, result) == "refuted"
    mirrored = 2 * fractions(trial.case.equilibrium) - result.counterexample.x_exact
    forged = replace(result, counterexample=replace(result.counterexample, x_exact=mirrored))
    with pytest.raises(Wrong, match="no violation"):
        exact.judge(trial, forged)


def test_a_share_of_the_loops_is_right():
    routes = always(loops.ROUTES, "verify --level")
    runs = [run for index in range(12) for run in loops.runs(0, index, SECONDS, routes=routes)]
    routes = always(
        loops.ROUTES, "attraction", "check", "check, forged claim", "equilibrium", "reach"
    )
    wanted = *SMALL, "no needle", "not continuous", "not ranges"
    runs += [run for i in range(2) for run in loops.runs(0, i, 2 * SECONDS, *wanted, routes=routes)]
    assert [run for run in runs if run.detail] == []
    assert {"proved", "refuted"} <= {run.outcome for run in runs}
    assert {run.route for run in runs} > set(routes)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_is_put_in_is_caught(name):
    fault = FAULTS[name]
    routes = always(loops.ROUTES, fault.route)

    def is_wrong(index):
        runs = loops.runs(0, index, SECONDS, "2 states", *fault.wanted, routes=routes)
        return any(run.outcome == "wrong" for run in runs)

    with fault.injected():
        first = next(filter(is_wrong, range(40)))
    assert not is_wrong(first)


def test_a_counterexample_beside_the_needle_is_caught(tmp_path):
    for seed in count():
        rng = np.random.default_rng(seed)
        trial = loops.Trial(generate(rng, tmp_path, *SMALL, "needle in plant"), rng, SECONDS)
        result = trial.ask(lyapcert.verify, *trial.loop.files)
        if result.counterexample and np.allclose(
            result.counterexample.x, trial.loop.needles[0, :2], 0.1
        ):
            break
    assert trial.judge(result) == "refuted"
    halfway = (fractions(trial.loop.centre) + result.counterexample.x_exact) / 2
    with pytest.raises(Wrong):
        trial.judge(replace(result, counterexample=replace(result.counterexample, x_exact=halfway)))


@pytest.mark.parametrize("seed", range(8))
def test_the_oracle_agrees_with_onnxruntime_in_floats_and_in_balls(seed, tmp_path):
    rng = np.random.default_rng(seed)
    wanted = "float32", "policy", "learned plant", "V smooth network", "not far equilibrium"
    loop = generate(rng, tmp_path, *wanted)
    for path in tmp_path.glob("*.onnx"):
        session = onnxruntime.InferenceSession(path)
        x = rng.normal(size=session.get_inputs()[0].shape)
        x[0, : len(loop.units)] *= loop.units
        (expected,) = session.run(None, {"x": (x := x.astype(np.float32))})
        assert network(path)(x.astype(float)) == pytest.approx(expected, rel=1e-3)
        assert network(path)(balls(x)).astype(float) == pytest.approx(expected, rel=1e-3)
    with flint.ctx.workprec(BITS):
        stored = Stored(loop.problem, loop.lyapunov)
        x, velocity = loop.units * rng.normal(size=(2, 3, len(loop.units)))
        in_balls = stored.slope(balls(x), balls(velocity)).astype(float)
    assert stored.slope(x, velocity) == pytest.approx(in_balls)
