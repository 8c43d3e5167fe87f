"""Lyapunov networks of one hidden layer, with their systems."""

import numpy as np
from scipy.linalg import block_diag

import lyapcert
from lyapcert.analyses.system.centring import centre
from lyapcert.analyses.verification.obligations import obligations
from lyapcert.inputs import load_network, load_problem
from tests.support.enumeration import largest_constants
from tests.support.models import mlp_model


def one_layer(seed):
    """Return a problem without eps, a V, and the best constants. Odd seeds are full of ties."""
    rng, discrete = np.random.default_rng(seed), seed % 4 < 2

    def draw(*shape):
        return rng.integers(-1, 2, shape).astype(float) if seed % 2 else rng.normal(size=shape)

    rows = np.vstack([np.eye(3) + 0.25 * draw(3, 3), draw(rng.integers(3), 3)])
    heights = np.append(np.ones(3), rng.choice([0.5, 0.25, -0.0625], len(rows) - 3))
    lean = 1 + rng.integers(2) * draw(2 * len(rows)) / 32
    scale = 2.0 ** rng.integers(-200, 200) if seed % 3 else 1.0
    weights = [scale * np.vstack([rows, -rows]), (np.tile(heights, 2) * lean)[None]]
    wall = draw(1, 3)
    domains = [[], [], [wall, -wall], [wall, -wall, np.vstack([wall, -wall])]][rng.integers(4)]
    modes = [
        (draw(3, 3) / 16 - (not discrete) * np.eye(3), domain)
        for domain in domains or [np.empty((0, 3))]
    ]
    problem = lyapcert.Problem(
        time="discrete" if discrete else "continuous",
        modes=[{"A": A} | ({"P": P} if len(P) else {}) for A, P in modes],
    )
    model = mlp_model(weights, activation="LeakyRelu", slope=0.25)
    return problem, model, largest_constants(weights, 0.25, modes, discrete)


def rotations(pairs, sides=8, **keys):
    """Skewed planes that each turn at speed 1 and shrink at 0.5, with a polygon for each.

    Return the problem, V, and its rate, which the rounding of the files moves a little.
    """
    rng, size = np.random.default_rng(pairs), 2 * pairs
    skew = np.eye(size) + 0.2 * rng.normal(size=(size, size)) / pairs**0.5
    flow = np.linalg.solve(skew, np.kron(np.eye(pairs), [[-0.5, -1], [1, -0.5]]) @ skew)
    angles = np.pi * np.arange(sides) / sides
    rows = block_diag(*[np.c_[np.cos(angles), np.sin(angles)]] * pairs) @ skew
    model = mlp_model([rows, np.ones((1, len(rows)))], activation="LeakyRelu", slope=-1)
    keys = {"time": "continuous", "modes": [{"A": flow}], "eps1": 0.1, "eps2": 0.25} | keys
    return lyapcert.Problem(**keys), model, 0.5 - np.tan(np.pi / (2 * sides))


def queries(problem, model, eps1, eps2):
    """Return the query of positivity, and then that of each mode."""
    centred = centre(load_problem(problem), load_network(model))
    return [obligation.query for obligation in obligations(centred, eps1, eps2)]
