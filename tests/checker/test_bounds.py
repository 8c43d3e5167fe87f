from fractions import Fraction

import numpy as np
import pytest

import lyapcert
from lyapcert.checker.bounds import Bounds
from lyapcert.checker.claims import Claim
from lyapcert.checker.programs import Program
from lyapcert.checker.system import System
from lyapcert.core.sets import Box
from lyapcert.inputs import load_network
from tests.support.certificates import forged
from tests.support.models import random_mlp

STEP = np.array([[0.9, 0.3], [-0.2, 0.8]])


def violations(graph, time, x):
    """dV + V / 8, from V's values alone."""
    value, move = graph(x)[:, 0] - graph(np.zeros(2)), x @ STEP.T
    if time == "discrete":
        return graph(move)[:, 0] - graph(x)[:, 0] + value / 8
    return (graph(x + 1e-9 * move) - graph(x))[:, 0] / 1e-9 + value / 8


@pytest.mark.parametrize("slope", [0.1, -1, 3])
@pytest.mark.parametrize(
    ("time", "secant"), [("discrete", False), ("discrete", True), ("continuous", False)]
)
def test_planes_lie_above_the_function_and_close_in_on_it(time, secant, slope):
    rng = np.random.default_rng(0)
    problem = lyapcert.Problem(time=time, modes=[{"A": STEP}])
    network = load_network(random_mlp([2, 6, 5, 1], activation="LeakyRelu", slope=slope))
    claim = Claim(
        System(problem, network, frozenset()), forged(problem, 1, 0.125), None, "decrease", 0
    )
    violation = claim.violation(secant=secant)
    program = Program(violation)
    factor = Fraction(str(program._whole(violation.rows[0])[1]))
    for centre in rng.normal(size=(4, 2)):
        bounds = None
        for radius in 2.0 * 3.0 ** -np.arange(9):
            box = Box(centre - radius, centre + radius)
            bounds, x = Bounds(program, box, bounds), box.sample(rng, 300)
            offset, *slopes = bounds.planes[0] / factor
            plane = float(offset / bounds.scale) + x @ np.array(slopes, float)
            gaps = plane - violations(network.graph, time, x)
            assert gaps.min() > -1e-4
        assert secant or gaps.max() < 1e-2  # Secants stay loose where a step crosses a kink.
