import numpy as np
import pytest

from lyapcert.core.rational import evaluate_exactly
from lyapcert.encoders.transforms.narrowing import narrowed, narrowing_error
from tests.support.tangles import probes, random_box, tangle


@pytest.mark.parametrize("seed", range(10))
def test_rounding_moves_no_output_further_than_its_bound(seed):
    rng = np.random.default_rng(seed)
    graph, box = tangle(rng), random_box(rng, 3)
    bound, single = narrowing_error(graph, box), narrowed(graph)
    moves = [evaluate_exactly(single, x) - evaluate_exactly(graph, x) for x in probes(rng, box, 6)]
    assert (np.abs(moves) <= bound).all() and (bound < 1e-3).all()
