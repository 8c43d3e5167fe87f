"""Random leaky-ReLU networks that are already bowl-shaped, to start training from."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lyapcert.analyses.repair.attack import sample
from lyapcert.analyses.repair.layers import perceptron
from lyapcert.core.arrays import Floats
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Directions

_CANDIDATES_PER_UNIT = 30
_SAMPLES_PER_STATE = 500
_HEADROOM = 20.0
"""How far above eps1 |x - x*|_1 a start typically lies."""


def random_start(
    problem: Problem, widths: Sequence[int], slope: float, frame: Floats, rng: np.random.Generator
) -> Graph:
    """Return a network with its kinks through x*, evenly spread in the coordinates `frame @ x`."""
    weights = [_spread(problem.states, widths[0], slope != -1, rng) @ frame]
    for inputs, units in itertools.pairwise(widths):
        weights.append((1 + rng.normal(size=(units, inputs))) / inputs)
    weights.append(np.full((1, widths[-1]), 1 / widths[-1]))
    slopes = [slope] * len(widths)
    offsets = Directions(problem.states).sample(rng, 256)
    heights = np.abs(perceptron(weights, slopes)(offsets)[:, 0]) / np.abs(offsets).sum(1)
    weights[-1] *= max(1.0, _HEADROOM * (problem.eps1 or 0.0) / np.quantile(heights, 0.05))
    graph = perceptron(weights, slopes)
    first = replace(graph.stages[0], bias=0.0 - weights[0] @ problem.equilibrium)
    return replace(graph, stages=(first, *graph.stages[1:]))


def teacher_frame(problem: Problem, teacher: Graph, rng: np.random.Generator) -> Floats:
    """Return coordinates in which the level sets of `teacher` are about round."""
    centre, frame = problem.equilibrium, np.eye(problem.states)
    reach = np.abs(sample(problem, rng, _SAMPLES_PER_STATE * problem.states) - centre).max(1)
    for _ in range(8):
        offsets = np.linalg.solve(frame, rng.normal(size=(problem.states, len(reach)))).T
        offsets *= (0.3 * reach / np.abs(offsets).max(1))[:, None]
        values = teacher(centre + offsets)
        if not (values > 0).all():
            break
        level = offsets / values
        variances, axes = np.linalg.eigh(level.T @ level / len(level))
        frame = axes.T / np.sqrt(variances.clip(1e-16 * variances.max()))[:, None]
    return frame / np.linalg.norm(frame, 2)


def _spread(size: int, count: int, paired: bool, rng: np.random.Generator) -> Floats:
    """Return unit normals of planes that lie far apart. `paired` ones come nearly opposite too."""
    candidates = rng.normal(size=(_CANDIDATES_PER_UNIT * count, size))
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    nearness, normals = np.zeros(len(candidates)), []
    while len(normals) < count:
        normals.append(candidates[nearness.argmin()])
        nearness = np.maximum(nearness, np.abs(candidates @ normals[-1]))
        if paired:
            normals.append(0.1 * rng.normal(size=size) - normals[-1])
    return np.array(normals[:count])
