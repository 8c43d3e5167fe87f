from functools import cache

import numpy as np
import pytest

from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.query import Query
from lyapcert.core.rational import evaluate_exactly
from lyapcert.core.sets import Box
from lyapcert.engines.bounds.propagation import relax
from lyapcert.engines.pwl import milp
from lyapcert.engines.pwl.branching import decide, driver, leaves
from lyapcert.engines.pwl.exact import best_vertex
from tests.support.optima import at_most, exact_maximum
from tests.support.relaxed_lp import lp_optimum
from tests.support.tangles import perceptron, random_box, tangle


@pytest.fixture
def no_attack(monkeypatch):
    """Leave counterexamples to the tree, so that a node closed wrongly shows as a false proof."""
    monkeypatch.setattr(driver, "attack_group", lambda *_: None)


@pytest.mark.usefixtures("no_attack")
@pytest.mark.parametrize("seed", range(8))
def test_the_verdict_flips_at_the_exact_maximum(seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** (6 * seed - 18)
    graph, box = tangle(rng, inputs=2, stages=3, scale=scale), random_box(rng, 2, 2 * scale)
    # Every other case has a constraint, which the centre meets.
    rows, limits = np.eye(2)[: 1 + seed % 2], [graph(box.centre)[1] + 1e-3 * scale][: seed % 2]
    peak = float(best_vertex(at_most(graph, box, rows, [0, *limits]).graph, box, Budget()).value)
    above, below = (at_most(graph, box, rows, [peak + d * scale, *limits]) for d in (1e-4, -1e-4))
    assert decide([above], Budget()).verdict == "proved"
    refuted = decide([above, below], Budget())
    assert (refuted.verdict, refuted.index) == ("refuted", 1)
    objective, *constraints = evaluate_exactly(below.graph, refuted.witness.x)
    assert objective > 0 and all(value <= 0 for value in constraints)


@cache
def wide_problem():
    rng = np.random.default_rng(0)
    graph, box = perceptron(rng, 30, 10, 10, 1), random_box(rng, 30, 0.3)
    return graph, box, milp.maximize([Query(graph, box)], Budget(), bounds="interval").value


def test_many_inputs_agree_with_a_milp():
    graph, box, peak = wide_problem()
    proof = decide([at_most(graph, box, [1], [peak + 1e-3])], Budget())
    assert proof.verdict == "proved" and proof.nodes > 1
    assert decide([at_most(graph, box, [1], [peak - 1e-3])], Budget()).verdict == "refuted"


def test_an_interrupt_keeps_a_bracket_on_the_maximum():
    graph, box, peak = wide_problem()
    budget = Budget(progress=lambda line: "nodes" in line and budget.interrupt.set())
    decision = decide([at_most(graph, box, [1], [peak + 1e-6])], budget)
    assert (decision.verdict, decision.reason) == ("unknown", "it was interrupted")
    assert -np.inf < decision.lower <= -1e-6 + 1e-9 < decision.upper < np.inf


def test_an_expired_budget_proves_nothing():
    graph, box, peak = wide_problem()
    decision = decide([at_most(graph, box, [1], [peak - 1])], Budget(deadline=0.0))
    assert (decision.verdict, decision.reason) == ("unknown", "the time ran out")


def test_a_tie_is_refuted_if_strict_and_otherwise_left_unknown():
    builder = Builder(20)
    total = builder.affine(builder.input, np.ones((1, 20)), left=0.0)
    graph, box = builder.finish(total), Box(-np.ones(20), np.ones(20))
    assert decide([at_most(graph, box, [1], [20], strict=True)], Budget()).witness.value == 0
    tie = decide([at_most(graph, box, [1], [20])], Budget())
    assert tie.verdict == "unknown" and "rounding" in tie.reason


@pytest.mark.usefixtures("no_attack")
def test_an_lp_solver_that_lies_closes_no_leaf(monkeypatch):
    solve = leaves.solve_lp
    monkeypatch.setattr(leaves, "solve_lp", lambda c, a, b, **more: solve(c, a, b - 9, **more))
    graph, box = perceptron(np.random.default_rng(3), 2, 6, 1), Box(-np.ones(2), np.ones(2))
    level = -float(exact_maximum(graph, box, [-1])) + 1e-6
    assert decide([at_most(graph, box, [-1], [-level])], Budget()).verdict != "proved"


def test_admm_closes_what_the_descent_just_misses(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(driver, "_ADMM_UNITS", 0)
    monkeypatch.setattr(driver, "_TIGHTENING_WEIGHTS", 0)
    rng = np.random.default_rng(1)
    graph, box = perceptron(rng, 10, 30, 30, 30, 1), random_box(rng, 10, 0.5)
    relaxation = relax(graph, box, Budget())
    optimum = lp_optimum(graph, box, relaxation.known, np.ones(1))
    level = (optimum + driver.optimised(relaxation.layers, np.eye(1), Budget())[0]) / 2
    decision = decide([at_most(graph, box, [1], [level])], Budget())
    assert (decision.verdict, decision.nodes) == ("proved", 0)
