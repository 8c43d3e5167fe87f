import numpy as np
import pytest

import lyapcert
from benchmarks.paper_systems import SYSTEMS
from lyapcert.analyses.training.loss import Weights
from lyapcert.analyses.training.published import descend, pre_train, train_as_published
from lyapcert.core.budget import Budget
from lyapcert.inputs import load_problem
from tests.support.training import controlled, policy, switched


@pytest.mark.parametrize("number", [24, 26])
def test_the_published_method_writes_a_network_that_verifies(number, tmp_path):
    path = tmp_path / "V.onnx"
    result = lyapcert.synthesize(SYSTEMS[number], method="paper", widths=(8, 4), output=path)
    assert (result.verdict, result.units) == ("proved", 12)
    assert lyapcert.verify(SYSTEMS[number], path).verdict == "proved"


@pytest.mark.parametrize("weights", [Weights(1, 1, 0, 0), Weights(0, 0, 1, 1)])
def test_counterexamples_alone_and_costs_alone_both_repair_a_network(weights):
    problem, budget = load_problem(SYSTEMS[23]), Budget()
    start = pre_train(problem, (4, 4), np.random.default_rng(1), budget)
    assert lyapcert.verify(problem, start).verdict == "refuted"
    run = descend(problem, start, budget, weights, iterations=300)
    assert lyapcert.verify(problem, run.trained.network).verdict == "proved"


def test_an_impossible_rate_ends_unproved_with_its_violation():
    problem, budget = load_problem(switched("discrete", eps2=0.9)), Budget()
    start = pre_train(problem, (4,), np.random.default_rng(0), budget.within(0))
    run = descend(problem, start, budget, iterations=5)
    assert (run.iterations, run.trained.proved) == (5, False)
    assert 0 < run.trained.violation < np.inf


def test_a_spent_budget_still_returns_a_network():
    trained = train_as_published(load_problem(switched("discrete")), None, Budget().within(0))
    assert not trained.proved
    assert trained.network.graph.inputs == 2


def test_what_the_paper_does_not_cover_is_refused():
    with pytest.raises(lyapcert.InputError, match="default method"):
        lyapcert.synthesize(controlled("discrete", policy([-1, -1.5])), method="paper")
