import numpy as np
import pytest
from scipy.sparse import csr_array

from lyapcert.core.budget import Budget
from lyapcert.core.rational import evaluate_exactly, rationals
from lyapcert.core.sets import Box
from lyapcert.engines.bounds.crown import condensed, crown, dual_bound
from lyapcert.engines.bounds.propagation import relax
from tests.support.optima import exact_maximum
from tests.support.tangles import convolutional, random_box, tangle

BOTH_WAYS = np.vstack([np.eye(2), -np.eye(2)])


@pytest.mark.parametrize("seed", range(4))
def test_arbitrary_multipliers_give_a_valid_bound(seed):
    rng = np.random.default_rng(seed)
    graph, box = tangle(rng, inputs=2, stages=3), random_box(rng, 2)
    layers = relax(graph, box, Budget()).layers
    objective = np.tile([1.0, 0.0], (500, 1))
    noise = 10 ** rng.uniform(-3, 1, (500, 1))

    def rule(index, a):
        return a * layers[index].chord + noise * rng.normal(size=a.shape)

    assert dual_bound(layers, objective, rule).upper.min() >= exact_maximum(graph, box, [1, 0])


@pytest.mark.parametrize("corrupt", [np.nan, np.inf, -1e308])
def test_corrupt_multipliers_give_no_small_bound(corrupt):
    rng = np.random.default_rng(0)
    layers = relax(tangle(rng), random_box(rng, 3), Budget()).layers
    assert (
        dual_bound(layers, BOTH_WAYS, lambda _, a: np.full(a.shape, corrupt)).upper > 1e99
    ).all()


@pytest.mark.parametrize("scale", [1e-315, 1e-9, 1.0, 1e9])
def test_rounding_is_included_where_the_relaxation_is_exact(scale):
    rng = np.random.default_rng(1)
    for _ in range(8):
        graph, x = tangle(rng, scale=scale), scale * rng.normal(size=3)
        layers = relax(graph, Box(x, x), Budget()).layers
        exact = rationals(BOTH_WAYS).dot(evaluate_exactly(graph, x))
        for form in (layers, condensed(layers, Budget())):
            upper = crown(form, BOTH_WAYS, Budget())
            assert (exact <= upper).all()
            assert (upper - exact < 1e-8 * scale + 1e-130).all()


def test_sparse_objectives_get_the_bounds_of_dense_ones():
    rng = np.random.default_rng(2)
    graph = convolutional(rng, 12, [(4, 3, 1), (4, 3, 1), (4, 3, 1)], (2,))
    layers = relax(graph, random_box(rng, graph.inputs, 0.1), Budget()).layers[:-1]
    picks = np.eye(layers[-1].size)[::7]
    sparse = crown(layers, csr_array(picks), Budget())
    np.testing.assert_allclose(sparse, crown(layers, picks, Budget()), atol=1e-10)
