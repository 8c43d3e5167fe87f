import numpy as np
import pytest

from lyapcert.core.builder import Builder
from lyapcert.encoders.transforms.tangent import call_with_secant, call_with_tangent
from tests.support.tangles import smooth_tangle


@pytest.mark.parametrize("seed", range(30))
def test_changes_agree_with_finite_differences(seed):
    rng = np.random.default_rng(seed)
    graph, (x, dx) = smooth_tangle(rng), rng.normal(size=(2, 20, 3)) / 3

    def change(call):
        builder = Builder(6)
        _, changes = call(builder, graph, *np.split(builder.input, 2))
        return builder.finish(changes)(np.hstack([x, dx]))

    np.testing.assert_allclose(change(call_with_secant), graph(x + dx) - graph(x), 1e-8, 1e-11)
    slopes = (graph(x + 1e-7 * dx) - graph(x - 1e-7 * dx)) / 2e-7
    np.testing.assert_allclose(change(call_with_tangent), slopes, 1e-5, 1e-6)
