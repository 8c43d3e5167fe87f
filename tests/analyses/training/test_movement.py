import numpy as np

import lyapcert
from lyapcert.adapters.networks import load_network
from lyapcert.analyses.training.design import movement
from tests.support.models import mlp_model


def test_a_network_of_another_size_counts_as_replaced():
    problem = lyapcert.Problem(time="discrete", modes=[{"A": [[0.5]]}])
    before, after = (load_network(mlp_model([np.ones((n, 1)), np.ones((1, n))])) for n in (2, 3))
    moved = movement(problem, before, after)
    assert "replaced" in moved.describe("The controller") and 0.9 < moved.largest_output <= 1
