"""Networks made here, not read from a file."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lyapcert.core.arrays import Floats, entries
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network, Tensor
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Directions

_CANDIDATES_PER_UNIT = 30
_HEADROOM = 20.0
"""How far above eps1 |x - x*|_1 a random start lies in most directions."""


def perceptron(weights: Sequence[Floats], slopes: Sequence[float]) -> Graph:
    """Return the bias-free network with a leaky ReLU after each of `weights` but the last."""
    builder = Builder(weights[0].shape[1])
    signals = builder.input
    for weight, slope in zip(weights, [*slopes, 1.0], strict=True):
        signals = builder.affine(signals, weight, left=slope)
    return builder.finish(signals)


def trainable(graph: Graph) -> Network:
    """Return a network whose parameters are the weights and biases of `graph`.

    A stage whose biases are all zero keeps them so.
    """
    stages, tensors, values, start = [], [], [], 0
    for index, stage in enumerate(graph.stages):
        origin = {}
        for name in ("weight", "bias") if stage.bias.any() else ("weight",):
            numbers = entries(stage.numbers(name))
            span = slice(start, start + len(numbers))
            origin[name] = np.arange(span.start, span.stop)
            tensors.append(Tensor(f"{name}{index}", numbers.shape, numbers.dtype, span))
            values.append(numbers)
            start = span.stop
        stages.append(replace(stage, origin=origin, exact={}))
    graph = replace(graph, stages=tuple(stages))
    return Network(graph, parameters=np.concatenate(values), tensors=tuple(tensors))


def random_bowl(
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


def _spread(size: int, count: int, paired: bool, rng: np.random.Generator) -> Floats:
    """Return unit normals of planes that lie far apart. `paired` ones come nearly opposite too."""
    candidates = rng.normal(size=(_CANDIDATES_PER_UNIT * count, size))
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    nearness = np.zeros(len(candidates))
    normals: list[Floats] = []
    while len(normals) < count:
        normals.append(candidates[nearness.argmin()])
        nearness = np.maximum(nearness, np.abs(candidates @ normals[-1]))
        if paired:
            normals.append(0.1 * rng.normal(size=size) - normals[-1])
    return np.array(normals[:count])
