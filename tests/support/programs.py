"""Small closed loops, and reading values off a program whose inputs are fixed."""

from importlib.util import find_spec

import numpy as np
import pytest

import lyapcert
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.network import Network
from lyapcert.core.sets import Box
from lyapcert.encoders.milp.program import Status
from lyapcert.engines.pwl.milp.optimum import solve
from tests.support.tangles import perceptron

needs_gurobi = pytest.mark.skipif(not find_spec("gurobipy"), reason="needs gurobipy")
needs_lirpa = pytest.mark.skipif(not find_spec("auto_LiRPA"), reason="needs auto_LiRPA")
SOLVERS = ["highs", pytest.param("gurobi", marks=needs_gurobi)]
SQUARE = Box(-np.ones(2), np.ones(2))


def extremes(builder, x, state, variable):
    """The least and greatest value of `variable` that the program allows where x = state."""
    program, found = builder.finish(), []
    program.lower[x] = program.upper[x] = state
    for sign in (-1.0, 1.0):
        program.objective[variable] = sign
        solution = solve(program, "highs", Budget())
        assert solution.status == Status.OPTIMAL
        found.append(sign * solution.value)
    return found


def norm_network(rows, scale=1.0, centre=None):
    """V(x) = scale |rows @ (x - centre)|_1."""
    rows = np.array(rows, float)
    builder = Builder(rows.shape[1])
    bias = 0.0 if centre is None else -rows @ centre
    sizes = builder.affine(builder.input, rows, bias, left=-1.0)
    return Network(builder.finish(builder.affine(sizes, np.full((1, len(rows)), scale))))


def halves(rng, time, **keys):
    """Two noisy contractions, one on each side of x1 = 0."""
    stable = 0.5 * np.eye(2) if time == "discrete" else -np.eye(2)
    modes = [{"A": stable + 0.3 * rng.normal(size=(2, 2)), "P": [[s, 0]]} for s in (1, -1)]
    return lyapcert.Problem(time=time, modes=modes, eps1=0.01, eps2=0.05, **keys)


def closed_loop(rng, time, learned=False):
    """A saturated neural controller on a region, with an affine outer mode or a learned plant."""
    policy = perceptron(rng, 2, 3, 1)
    builder = Builder(2)
    u = builder.combine((1.0, builder.call(policy, builder.input)), bias=-policy(np.zeros(2)))
    controller = {"onnx": Network(builder.finish(u)), "lower": [-0.2], "upper": [0.3]}
    A = (0.4 if time == "discrete" else -1.0) * np.eye(2) + 0.15 * rng.normal(size=(2, 2))
    B = 0.3 * rng.normal(size=(2, 1))
    if learned:
        builder = Builder(3)
        bent = builder.affine(builder.input, rng.normal(size=(1, 3)), -0.3, left=0.0)
        weight = np.hstack([A, B, 0.1 * rng.normal(size=(2, 1))])
        step = builder.affine(np.append(builder.input, bent), weight)
        plant = {"dynamics": Network(builder.finish(step))}
    else:
        outer = {"A": A, "B": B, "c": 0.05 * rng.normal(size=2), "P": [[-1, 0]], "q": [-0.5]}
        plant = {"modes": [{"A": A, "B": B, "P": [[1, 0]], "q": [0.5]}, outer]}
    region = {"lower": [-1, -1], "upper": [1.5, 1]}
    return lyapcert.Problem(
        time=time, controller=controller, region=region, eps1=0.01, eps2=0.05, **plant
    )
