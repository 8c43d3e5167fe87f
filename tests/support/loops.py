"""Random closed loops with a known local Lyapunov function, and their runs in plain NumPy."""

from dataclasses import dataclass

import numpy as np

import lyapcert
from tests.support.models import mlp_model

LIMIT = 0.4


def evaluate(layers, x):
    for weight, bias in layers[:-1]:
        x = np.maximum(x @ weight.T + bias, 0)
    return x @ layers[-1][0].T + layers[-1][1]


@dataclass
class Loop:
    """A problem, and the numbers of its networks as they are stored."""

    problem: lyapcert.Problem
    model: object
    lyapunov: list
    policy: list

    def value(self, x):
        return (evaluate(self.lyapunov, x) - evaluate(self.lyapunov, self.problem.equilibrium))[
            :, 0
        ]

    def step(self, x, dt=0.01):
        """One step of the map, or of Euler's method."""
        u, result = evaluate(self.policy, x).clip(-LIMIT, LIMIT), np.zeros_like(x)
        for mode in self.problem.modes:
            acts = (x @ mode.domain.P.T <= mode.domain.q).all(1)
            result[acts] = (x @ mode.A.T + u @ mode.B.T + mode.c)[acts]
        return result if self.problem.discrete else x + dt * result


def random_loop(seed, states=2, time="discrete", *, bends=4, width=2.0, dtype=np.float64, modes=1):
    """Return a plant, often unstable, under a saturated ReLU policy, resting away from the origin.

    Near x* the loop contracts V = |T (x - x*)|_1. Further out the policy saturates, and both it and
    V have `bends` random kinks. With two `modes`, a plane through x* divides the plant.
    """
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, states).round(3)
    basis = np.eye(states) + 0.3 * rng.normal(size=(states, states)) / np.sqrt(states)
    gain, inputs = rng.normal(size=(1, states)), rng.normal(size=(states, 1))
    dt = 0.3 if time == "discrete" else 1.0

    def network(rows, outer, strength):
        normals = rng.normal(size=(bends, states)) / np.sqrt(states)
        first = np.vstack([rows, -rows, normals])
        bias = -first @ x - np.append(np.zeros(2 * len(rows)), rng.uniform(0.3, 1.5, bends))
        last = np.append(outer, strength * rng.normal(size=bends) / np.sqrt(bends))[None]
        layers = [(first, bias), (last, np.zeros(1))]
        return [tuple(array.astype(dtype).astype(float) for array in layer) for layer in layers]

    def mode(**domain):
        spin = rng.uniform(-0.6, 0.6, (states, states)) / states
        closed = np.linalg.solve(basis, (spin - np.eye(states)) @ basis)
        drift = dt * (closed - inputs @ gain)
        matrix = drift + np.eye(states) * (time == "discrete")
        return {"A": matrix, "B": dt * inputs, "c": -drift @ x, **domain}

    policy, lyapunov = network(gain, [1, -1], 0.6), network(basis, np.ones(2 * states), 1.0)
    cut = rng.normal(size=(1, states))
    sides = [{}] if modes == 1 else [{"P": side * cut, "q": side * cut @ x} for side in (1, -1)]
    problem = lyapcert.Problem(
        time=time,
        modes=[mode(**side) for side in sides],
        controller={
            "onnx": mlp_model(*zip(*policy, strict=True), dtype=dtype),
            "lower": -LIMIT,
            "upper": LIMIT,
        },
        equilibrium=x,
        region={"lower": x - width, "upper": x + width},
        eps1=0.05,
        eps2=0.05,
    )
    return Loop(problem, mlp_model(*zip(*lyapunov, strict=True), dtype=dtype), lyapunov, policy)


def line_model(points, heights):
    """Return the function of one state through the given points, straight beyond the ends."""
    points, slopes = np.array(points, float), np.diff(heights) / np.diff(points)
    first = np.append(-1.0, np.ones(len(slopes)))[:, None]
    last = np.append(-slopes[0], np.diff(slopes, prepend=0.0))[None]
    return mlp_model([first, last], [np.append(points[0], -points[:-1]), [heights[0]]])
