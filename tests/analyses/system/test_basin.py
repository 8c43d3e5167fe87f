import math

import numpy as np
import pytest

import lyapcert
from lyapcert.analyses.system.basin import simulated_basin
from lyapcert.core.budget import Budget
from lyapcert.inputs import STABILITY, load_problem


def volume(time, size, **keys):
    """The volume of the basin of a loop in which the radius falls inside the unit circle."""
    factor = "(x^2 + y^2 - 1)" if time == "continuous" else "(x^2 + y^2 + 1)/2"
    dynamics = {name: f"{name}*{factor}" for name in "xy"}
    source = lyapcert.Problem(
        time=time, dynamics=dynamics, region={"lower": -size, "upper": size}, **keys
    )
    problem = load_problem(source, STABILITY | {"avoid"})
    return simulated_basin(
        problem, problem.region, lambda x: np.hypot(*x.T) < 0.05, 5000, Budget()
    ).volume


@pytest.mark.parametrize(("time", "size"), [("discrete", 2), ("discrete", 1000), ("continuous", 2)])
def test_the_basin_is_measured_however_small_it_is_in_the_region(time, size):
    assert volume(time, size) == pytest.approx(math.pi, rel=0.05)


def test_an_obstacle_casts_its_shadow():
    # It hides the quarter of the disc beyond the segment x + y = 1/2.
    obstacle = {"P": [[-1, 0], [0, -1], [-1, -1], [1, 1]], "q": [0, 0, -0.5, 0.7]}
    assert volume("continuous", 2, avoid=[obstacle]) == pytest.approx(
        0.75 * math.pi + 0.125, rel=0.05
    )
