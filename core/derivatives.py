"""Derivatives of a graph in its input, in float64. They guide searches, and prove nothing."""

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.propagate import poll
from lyapcert.core.units import Gated, Product, Secant, Smooth, TwoSlope


class Linearisation:
    """The Jacobians of a graph at the rows of `x`. Vectors are columns, one for each row.

    Attributes:
        before, values: As `Graph.trace` returns them.
        slopes: (signals, batch), the derivative of each value in its own z.
    """

    def __init__(self, graph: Graph, x: Floats) -> None:
        self.graph = graph
        self.before, self.values = graph.trace(x)
        self.outputs = self.values[graph.outputs]
        self.slopes = np.ones_like(self.values)
        for stage, span in zip(graph.stages, graph.spans, strict=True):
            z = self.before[span]
            match unit := stage.unit:
                case TwoSlope() | Gated():
                    side = z if unit.gates is None else self.before[unit.gates]
                    self.slopes[span] = np.where(side < 0, unit.left[:, None], unit.right[:, None])
                case Smooth():
                    self.slopes[span] = unit.function.slope(z, self.values[span])
                case Product():
                    self.slopes[span] = self.values[unit.factors]
                case Secant():
                    raise TypeError("Differentiate the plain graph, not its secant form.")

    def forward(self, dx: Floats) -> tuple[Floats, Floats]:
        """Return the changes of every unit's input, and of the outputs."""
        graph = self.graph
        dz, change = np.zeros((2, graph.signals, dx.shape[1]))
        change[: graph.inputs] = dx
        for stage, span in zip(graph.stages, graph.spans, strict=True):
            poll(stage)
            dz[span] = stage.weight @ change[stage.reads]
            change[span] = self.slopes[span] * dz[span]
            if isinstance(stage.unit, Product):
                change[span] += self.before[span] * change[stage.unit.factors]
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
            if isinstance(stage.unit, Product):
                on_factors = self.before[span] * gradient[span]
                for factor, row in zip(stage.unit.factors, on_factors, strict=True):
                    gradient[factor] += row
            pull_back(stage, on_z, gradient)
        return gradient


def pull_back(stage: Stage, on_z: Floats, gradient: Floats) -> None:
    """Add to `gradient`, (signals, batch), what weights on the z of `stage` give its operands."""
    poll(stage)
    if stage.reads_once:
        gradient[stage.reads] += stage.weight.T @ on_z
    else:
        np.add.at(gradient, stage.reads, stage.weight.T @ on_z)
