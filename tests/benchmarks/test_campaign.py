from dataclasses import replace
from itertools import count, islice

import numpy as np
import pytest

from benchmarks.campaign.disguises import perceptron
from benchmarks.campaign.judging import ROUTES, Trial, Wrong, judge, run_routes
from benchmarks.campaign.truth import exact
from lyapcert.analyses.verification.analysis import verify
from lyapcert.core.rational import evaluate_exactly
from lyapcert.engines.search import entry


def small_trials(seed):
    """Yield the problems with up to two states and no knee, none of which takes long."""
    trials = (Trial.draw(seed, index, 60) for index in count())
    return (t for t in trials if t.problem.states <= 2 and "knee" not in t.case.features)


def test_a_slice_of_the_campaign_is_right_on_every_route():
    runs = [
        run
        for position, trial in enumerate(islice(small_trials(0), 150))
        for run in run_routes(trial, every_route=position < 12)
    ]
    assert [run for run in runs if run.outcome in ("wrong", "crashed")] == []
    assert {run.route for run in runs if run.outcome == "unknown"} <= {"MILP"}
    assert {run.route for run in runs} == set(ROUTES)
    assert 0.3 < np.mean([run.outcome == "proved" for run in runs]) < 0.7


def test_the_stored_network_is_the_function_that_the_truth_is_about():
    rng = np.random.default_rng(0)
    trials = (Trial.draw(1, index, 60) for index in range(60))
    for trial in (trial for trial in trials if not trial.case.equilibrium.any()):
        V, graph = trial.case.V, perceptron(trial.layers).graph
        offset = evaluate_exactly(graph, trial.case.equilibrium)[0]
        for d in [*exact(rng.normal(size=(2, len(V.rays)))) @ V.rays, *V.extreme_rays]:
            assert evaluate_exactly(graph, d)[0] - offset == V(d)


def test_a_search_without_its_rounding_bound_is_caught(monkeypatch):
    monkeypatch.setattr(entry, "ROUNDOFF", 0.0)
    runs = (run for trial in islice(small_trials(0), 300) for run in run_routes(trial))
    assert any(run.detail == "the verdict is proved" for run in runs)


def test_a_counterexample_that_violates_nothing_is_caught():
    trial = next(t for t in small_trials(2) if {"needle", "eps2 one ulp over"} <= t.case.features)
    result = verify(*trial.arguments)
    assert judge(trial.case, result) == "refuted"
    mirrored = 2 * exact(trial.case.equilibrium) - result.counterexample.x_exact
    forged = replace(result, counterexample=replace(result.counterexample, x_exact=mirrored))
    with pytest.raises(Wrong, match="no violation"):
        judge(trial.case, forged)
