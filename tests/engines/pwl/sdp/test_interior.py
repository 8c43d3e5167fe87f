import numpy as np
import pytest

from lyapcert.adapters.sdp import solve_lmi
from lyapcert.analyses.lipschitz.slopes import Slopes
from lyapcert.analyses.lipschitz.upper import least_shift
from lyapcert.core.budget import Budget
from lyapcert.encoders.sdp.lipsdp import lipsdp
from tests.support.tangles import perceptron, tangle


@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_the_optimum_is_that_of_a_general_conic_solver(seed, by_layer):
    rng = np.random.default_rng(seed)
    graph = tangle(rng) if seed % 2 else perceptron(rng, 9, 4, 5, 2)
    reference = solve_lmi(lipsdp(graph, by_layer=by_layer).lmi, Budget())
    ours = least_shift(Slopes(graph), Budget(), by_layer=by_layer)
    assert ours == pytest.approx(reference[0], rel=1e-4)


def test_a_deep_network_converges_without_wandering():
    lines = []
    graph = perceptron(np.random.default_rng(0), 4, *[8] * 14, 2)
    least_shift(Slopes(graph), Budget(progress=lines.append))
    objectives = [float(line.split()[-1]) for line in lines]
    assert len(objectives) < 45 and max(objectives) < 10 * objectives[0]
