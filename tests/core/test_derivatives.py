import numpy as np
import pytest

from lyapcert.core.builder import Builder
from lyapcert.core.derivatives import Linearisation


@pytest.mark.parametrize("seed", range(3))
def test_both_passes_match_central_differences_when_signals_are_read_twice(seed):
    rng, builder = np.random.default_rng(seed), Builder(3)
    hidden = builder.affine(builder.input, rng.normal(size=(5, 3)), rng.normal(size=5), left=0.1)
    reads = np.concatenate([hidden, builder.input, hidden[:2]])
    last = builder.affine(reads, rng.normal(size=(2, 10)), left=-1.0)
    graph = builder.finish(last, last[:1])
    x, dx, weights = rng.normal(size=(3, 7, 3))
    change = (graph(x + 1e-6 * dx) - graph(x - 1e-6 * dx)) / 2e-6

    linear = Linearisation(graph, x)
    _, forward = linear.forward(dx.T)
    assert forward.transpose() == pytest.approx(change, abs=1e-7)
    gradient = linear.backward(weights.T)[:3].T
    assert (gradient * dx).sum(1) == pytest.approx((weights * change).sum(1), abs=1e-7)
