from functools import cache
from unittest import mock

import numpy as np
import pytest

from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.folding import fold
from lyapcert.core.query import Query
from lyapcert.core.rational import evaluate_exactly
from lyapcert.core.sets import Box
from lyapcert.engines.bounds.crown import crown
from lyapcert.engines.bounds.propagation import relax
from lyapcert.engines.exact import best_vertex
from lyapcert.engines.pwl import milp
from lyapcert.engines.pwl.branching import decide, driver, simplex, tightening
from tests.support.optima import at_most
from tests.support.relaxed_lp import lp_optimum
from tests.support.tangles import perceptron, probes, random_box, tangle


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
def wide_problem(inputs=30, width=10):
    rng = np.random.default_rng(0)
    graph, box = perceptron(rng, inputs, width, width, 1), random_box(rng, inputs, 9 / inputs)
    return graph, box, milp.maximize([Query(graph, box)], Budget(), bounds="interval").value


@pytest.mark.parametrize("tableau", [2**19, 0], ids=["simplex", "beta-crown"])
def test_many_inputs_agree_with_a_milp(tableau, monkeypatch):
    monkeypatch.setattr(driver, "_SIMPLEX_ENTRIES", tableau)
    graph, box, peak = wide_problem()
    proof = decide([at_most(graph, box, [1], [peak + 1e-2])], Budget())
    assert proof.verdict == "proved" and proof.nodes > 1
    assert decide([at_most(graph, box, [1], [peak - 1e-3])], Budget()).verdict == "refuted"


def test_an_interrupt_keeps_a_bracket_on_the_maximum(monkeypatch):
    monkeypatch.setattr(tightening, "_WALK_PIVOTS", 1)
    graph, box, peak = wide_problem(12, 14)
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


@pytest.mark.parametrize("seed", [0, 1, 4, 5])
def test_no_row_of_multipliers_cuts_off_a_state_that_meets_the_conditions(seed):
    rng = np.random.default_rng(seed)
    graph, box = tangle(rng, inputs=2, stages=3), random_box(rng, 2)
    x = probes(rng, box, 3000)
    graph = at_most(graph, box, [1, 0], [np.quantile(graph(x)[:, 0], 0.9)]).graph
    layers = relax(graph, box, Budget()).layers
    net, root = tightening.dense_network(layers, np.eye(1), crown(layers, np.eye(1), Budget()))
    z = fold(graph).graph.trace(x[graph(x)[:, 0] >= 0])[0][: net.hidden - 1]
    lp, n = simplex.allocate(net, np.zeros(1, np.int64)), len(net.bias)
    walk = tightening.Walk(*[None] * 2, *np.zeros((5, n)))
    lp.lower[:], lp.upper[:], lp.owner[:], lp.on_q[:] = *root, np.arange(n), 1.0
    with mock.patch.object(tightening, "_bracket_slopes", tightening._bracket_slopes.py_func):
        for noise in [*10 ** rng.uniform(-3, 1, 200), np.inf, np.nan, 1e308]:
            with np.errstate(all="ignore"):
                lp.row[:] = noise * rng.normal(size=n) * (rng.random(n) < 0.5)
                lp.row[-1] = -1
                assert not tightening.apply_row.py_func(net, lp, walk)
    units = slice(1, net.hidden)
    assert (lp.lower[units] <= z.min(1)).all() and (z.max(1) <= lp.upper[units]).all()
    assert (lp.upper - lp.lower).sum() < (root[1] - root[0]).sum()


@pytest.mark.usefixtures("no_attack")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_tree_that_needs_tightening_and_several_walks_flips_at_the_milps_maximum(
    threads, monkeypatch
):
    monkeypatch.setattr(tightening, "_WALK_PIVOTS", 30)
    graph, box, peak = wide_problem(12, 14)
    above, below = (at_most(graph, box, [1], [peak + d]) for d in (1e-5, -1e-5))
    assert decide([above], Budget(threads=threads)).verdict == "proved"
    assert decide([below], Budget(threads=threads)).verdict == "refuted"


def test_admm_closes_what_the_descent_just_misses(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(driver, "_ADMM_UNITS", 0)
    monkeypatch.setattr(driver, "_SIMPLEX_ENTRIES", 0)
    monkeypatch.setattr(driver, "_TIGHTENING_WEIGHTS", 0)
    rng = np.random.default_rng(1)
    graph, box = perceptron(rng, 10, 30, 30, 30, 1), random_box(rng, 10, 0.5)
    relaxation = relax(graph, box, Budget())
    optimum = lp_optimum(graph, box, relaxation.known, np.ones(1))
    level = (optimum + driver.optimised(relaxation.layers, np.eye(1), Budget())[0]) / 2
    decision = decide([at_most(graph, box, [1], [level])], Budget())
    assert (decision.verdict, decision.nodes) == ("proved", 0)
