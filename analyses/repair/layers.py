"""Networks made here, not read from a file."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lyapcert.core.arrays import Floats, entries
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network, Tensor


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
            numbers = entries(getattr(stage, name))
            span = slice(start, start + len(numbers))
            origin[name] = np.arange(span.start, span.stop)
            tensors.append(Tensor(f"{name}{index}", numbers.shape, numbers.dtype, span))
            values.append(numbers)
            start = span.stop
        stages.append(replace(stage, origin=origin, exact={}))
    graph = replace(graph, stages=tuple(stages))
    return Network(graph, parameters=np.concatenate(values), tensors=tuple(tensors))
