"""Assembling graphs: adding stages, and calling one graph from another."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.core.arrays import Floats, Ints, Matrix, Rationals, diagonals
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.units import TwoSlope, renumbered


class Builder:
    """Collects stages. Every method takes and returns vectors of signal numbers."""

    def __init__(self, inputs: int) -> None:
        self.input: Ints = np.arange(inputs)
        self._stages: list[Stage] = []
        self._signals = inputs

    def add(self, stage: Stage) -> Ints:
        """Append `stage` as it is."""
        self._stages.append(stage)
        self._signals += stage.size
        return np.arange(self._signals - stage.size, self._signals)

    def affine(
        self,
        reads: Ints,
        weight: Matrix,
        bias: ArrayLike = 0.0,
        left: ArrayLike = 1.0,
        right: ArrayLike = 1.0,
    ) -> Ints:
        """Add `weight @ reads + bias`, bent by the slopes. The bias may hold fractions."""
        size = weight.shape[0]
        offset = np.asarray(bias)
        exact = {"bias": np.broadcast_to(offset, size)} if offset.dtype == object else {}
        offset, left, right = (np.full(size, np.asarray(v, float)) for v in (offset, left, right))
        return self.add(Stage(reads, weight, offset, TwoSlope(left, right), exact))

    def combine(
        self,
        *terms: tuple[ArrayLike, Ints],
        bias: ArrayLike = 0.0,
        left: ArrayLike = 1.0,
        right: ArrayLike = 1.0,
    ) -> Ints:
        """Add the elementwise sum of `coefficient * signals` over `terms`, as in `affine`."""
        blocks = np.array([np.full(len(signals), factor, float) for factor, signals in terms])
        reads = np.concatenate([signals for _, signals in terms])
        return self.affine(reads, diagonals(blocks), bias, left, right)

    def extreme(self, signals: Ints, sign: float) -> Ints:
        """Add the largest of `signals` or, with a sign of -1, the smallest."""
        while (half := len(signals) // 2) > 0:
            first, second, odd = np.split(signals, [half, 2 * half])
            gain = self.combine((sign, second), (-sign, first), left=0.0)
            signals = np.concatenate([self.combine((1.0, first), (sign, gain)), odd])
        return signals

    def constant(self, values: Floats | Rationals) -> Ints:
        """Add signals that depend on no input."""
        return self.affine(np.empty(0, np.int64), np.empty((len(values), 0)), values)

    def inline(self, graph: Graph, arguments: Ints) -> Ints:
        """Append the stages of `graph` and return the new number of each of its signals."""
        fresh = self._signals + np.arange(graph.signals - graph.inputs)
        numbers = np.concatenate([arguments, fresh])
        for stage in graph.stages:
            self.add(_renumbered(stage, numbers))
        return numbers

    def call(self, graph: Graph, arguments: Ints) -> Ints:
        """Add `graph(arguments)`."""
        return self.inline(graph, arguments)[graph.outputs]

    def finish(self, *outputs: Ints) -> Graph:
        """Return the graph of the joined `outputs`, without the stages that they do not need."""
        graph = Graph(len(self.input), tuple(self._stages), np.concatenate(outputs))
        kept, stages = graph.needed(np.append(self.input, graph.outputs)), []
        for stage, span in zip(graph.stages, graph.spans, strict=True):
            if kept[span].any():
                kept[span] = True
                stages.append(stage)
        if len(stages) == len(graph.stages):
            return graph
        numbers = np.cumsum(kept) - 1
        renumbered = tuple(_renumbered(stage, numbers) for stage in stages)
        return Graph(graph.inputs, renumbered, numbers[graph.outputs])


def compose(*graphs: Graph) -> Graph:
    """Return the graph that applies `graphs` from first to last."""
    builder = Builder(graphs[0].inputs)
    signals = builder.input
    for graph in graphs:
        signals = builder.call(graph, signals)
    return builder.finish(signals)


def affine_graph(weight: Matrix, bias: ArrayLike = 0.0) -> Graph:
    """Return the graph of `weight @ x + bias`."""
    builder = Builder(weight.shape[1])
    return builder.finish(builder.affine(builder.input, weight, bias))


def _renumbered(stage: Stage, numbers: Ints) -> Stage:
    return replace(stage, reads=numbers[stage.reads], unit=renumbered(stage.unit, numbers))
