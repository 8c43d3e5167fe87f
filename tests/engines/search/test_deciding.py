from fractions import Fraction

import numpy as np
import pytest

from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder, affine_graph, compose
from lyapcert.core.errors import InputError
from lyapcert.core.query import Query
from lyapcert.core.rational import evaluate_exactly
from lyapcert.core.sets import Box
from lyapcert.engines.exact import best_vertex
from lyapcert.engines.search import decide, maximize
from lyapcert.engines.search.linear import packing
from lyapcert.engines.search.walks import CLOSED, SPLIT, STALLED
from tests.support.tangles import perceptron, random_box, tangle


def lowered(graph, amount):
    shift = np.array([-amount] + [0] * (len(graph.outputs) - 1), object)
    return compose(graph, affine_graph(np.eye(len(shift)), shift))


@pytest.mark.parametrize("seed", range(40))
def test_both_questions_agree_with_the_exact_maximum(seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.integers(-9, 10)
    graph, box = tangle(rng, outputs=1 + seed % 3, scale=scale), random_box(rng, 3, scale)
    top = best_vertex(graph, box, Budget())
    found = maximize([Query(graph, box)], Budget(), relative=1e-6)
    if top is None:
        assert found.upper == -np.inf and decide([Query(graph, box)], Budget()).verdict == "proved"
        return
    assert top.value <= found.upper <= top.value + abs(top.value) * Fraction(1, 10**5)
    assert found.lower == pytest.approx(float(top.value), rel=1e-5)
    tied = lowered(graph, top.value)
    assert decide([Query(tied, box)], Budget()).verdict == "proved"
    assert decide([Query(tied, box, strict=True)], Budget()).witness.value == 0
    broken = lowered(graph, top.value - abs(top.value) / 2**80)
    witness = decide([Query(broken, box)], Budget()).witness
    objective, *constraints = evaluate_exactly(broken, witness.x)
    assert objective == witness.value > 0 and all(value <= 0 for value in constraints)


def test_a_signal_read_three_times_does_not_cancel_by_rounding():
    builder = Builder(1)
    total = builder.affine(np.zeros(3, int), np.array([[1e20, 1.0, -1e20]]), -0.5)
    query = Query(builder.finish(total), Box(np.zeros(1), np.ones(1)))
    assert decide([query], Budget()).verdict == "refuted"


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_underflow_and_overflow_hide_no_violation(size):
    gain = affine_graph(np.array([[size]]))
    graph = lowered(
        compose(gain, gain, *[affine_graph(np.array([[1 / size]]))] * 2), Fraction(1, 2)
    )
    assert decide([Query(graph, Box(np.zeros(1), np.ones(1)))], Budget()).verdict == "refuted"


@pytest.fixture(scope="module")
def hard():
    graph, box = perceptron(np.random.default_rng(1), 5, 40, 40, 1), Box(-np.ones(5), np.ones(5))
    return graph, box, maximize([Query(graph, box)], Budget(), relative=1e-4)


def test_the_answer_does_not_depend_on_the_threads(hard):
    graph, box, found = hard
    again = maximize([Query(graph, box)], Budget(threads=3), relative=1e-4)
    assert (again.nodes, again.upper, *again.x) == (found.nodes, found.upper, *found.x)


def test_a_recorded_proof_is_a_whole_tree(hard):
    graph, box, found = hard
    query = Query(lowered(graph, Fraction(found.upper + 1e-3)), box)
    decision = decide([query], Budget(threads=2), record=True)
    kinds = decision.proofs[0].trees[0] & 7
    waiting = 1 + np.cumsum((kinds == SPLIT).astype(int) - np.isin(kinds, (CLOSED, STALLED)))
    assert (waiting[:-1] > 0).all() and waiting[-1] == 0


def test_a_spent_budget_proves_nothing(hard):
    graph, box, _ = hard
    query = Query(lowered(graph, Fraction(10**6)), box)
    assert decide([query], Budget().within(0)).verdict == "unknown"
    assert maximize([query], Budget().within(0)).upper == np.inf


def test_nothing_is_sought_below_the_floor(hard):
    graph, box, found = hard
    floored = maximize([Query(graph, box)], Budget(), floor=found.upper + 1)
    assert floored.x is None and floored.nodes < found.nodes


def test_a_graph_past_the_size_limit_is_refused(hard, monkeypatch):
    monkeypatch.setattr(packing, "MAX_WEIGHTS", 1000)
    with pytest.raises(InputError, match="limit is 1,000"):
        decide([Query(*hard[:2])], Budget())
