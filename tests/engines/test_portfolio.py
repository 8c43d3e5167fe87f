import numpy as np
import pytest

from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.folding import without_zeros
from lyapcert.core.sets import Box
from lyapcert.encoders.transforms.tail import cut_tail
from lyapcert.engines import portfolio
from tests.support.optima import at_most
from tests.support.tangles import perceptron, random_box, tangle


@pytest.fixture(autouse=True)
def no_attack(monkeypatch):
    """Leave counterexamples to the bounds, so that a box closed wrongly shows as a false proof."""
    monkeypatch.setattr(portfolio, "attack_group", lambda *_: None)


def test_a_wide_network_of_mostly_zeros_flips_at_its_maximum():
    """The least of 512 planes, by a tree of minima. Its maximum is 1, at the origin."""
    turns = np.linspace(0, 2 * np.pi, 512, endpoint=False)
    builder = Builder(2)
    values = builder.affine(builder.input, np.column_stack([np.cos(turns), np.sin(turns)]), 1.0)
    while half := len(values) // 2:
        excess = builder.affine(values, np.hstack([np.eye(half), -np.eye(half)]), left=0.0)
        weight = np.hstack([np.eye(half), -np.eye(half)])
        values = builder.affine(np.append(values[:half], excess), weight)
    graph, box = without_zeros(builder.finish(values)), Box(np.full(2, -0.7), np.full(2, 1.1))
    above, below = (at_most(graph, box, [1], [level]) for level in (1.01, 0.99))
    assert portfolio.for_search(above).sparse
    assert portfolio.decide([above], Budget()).verdict == "proved"
    refuted = portfolio.decide([above, below], Budget())
    assert refuted.index == 1 and graph(refuted.witness.x.astype(float))[0] > 0.99


@pytest.mark.parametrize("seed", range(9))
def test_a_tail_after_its_head_is_the_same_function(seed):
    rng, builder = np.random.default_rng(seed), Builder(5)
    hidden = builder.call(perceptron(rng, 5, 8, 2), builder.input)
    graph = builder.finish(builder.call(tangle(rng, 2, 2, width=1, outputs=1), hidden))
    cut, x = cut_tail(graph), random_box(rng, 5).sample(rng, 50)
    if cut is None:
        assert graph.kinks == 8
    else:
        np.testing.assert_allclose(cut.tail(cut.head(x)), graph(x), atol=1e-12)
