"""Derivatives of a graph in its input, in float64. They guide searches, and prove nothing."""

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.graph import Graph, Stage


class Linearisation:
    """The Jacobians of a graph without gates at the rows of `x`. Vectors are columns, one a row."""

    def __init__(self, graph: Graph, x: Floats) -> None:
        self.graph = graph
        self.before, values = graph.trace(x)
        self.outputs = values[graph.outputs]
        self.slopes = np.ones_like(values)
        for stage, span in zip(graph.stages, graph.spans, strict=True):
            value, negative = values[span], self.before[span] < 0
            if stage.smooth is None:
                self.slopes[span] = np.where(negative, stage.left[:, None], stage.right[:, None])
            else:
                self.slopes[span] = 1 - value**2 if stage.smooth == "tanh" else value * (1 - value)

    def forward(self, dx: Floats) -> tuple[Floats, Floats]:
        """Return the changes of every unit's input, and of the outputs."""
        graph = self.graph
        dz, change = np.zeros((2, graph.signals, dx.shape[1]))
        change[: graph.inputs] = dx
        for stage, span in zip(graph.stages, graph.spans, strict=True):
            dz[span] = stage.weight @ change[stage.reads]
            change[span] = self.slopes[span] * dz[span]
        return dz, change[graph.outputs]

    def backward(self, on_outputs: Floats, on_inputs: Floats | None = None) -> Floats:
        """Return the gradient in each signal of a weighted sum of outputs and units' inputs."""
        graph = self.graph
        gradient = np.zeros_like(self.slopes)
        np.add.at(gradient, graph.outputs, on_outputs)
        for stage, span in zip(graph.stages[::-1], graph.spans[::-1], strict=True):
            on_z = self.slopes[span] * gradient[span]
            if on_inputs is not None:
                on_z += on_inputs[span]
            pull_back(stage, on_z, gradient)
        return gradient


def pull_back(stage: Stage, on_z: Floats, gradient: Floats) -> None:
    """Add to `gradient`, (signals, batch), what weights on the z of `stage` give its operands."""
    if stage.reads_once:
        gradient[stage.reads] += stage.weight.T @ on_z
    else:
        np.add.at(gradient, stage.reads, stage.weight.T @ on_z)
