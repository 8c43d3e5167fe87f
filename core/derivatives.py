"""Derivatives in float64, in inputs and in parameters. They guide searches, and prove nothing."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from lyapcert.core.arrays import Bools, Floats, Ints, Matrix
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


def jacobian_at(graph: Graph, point: Floats) -> Floats:
    """Return the Jacobian at one point, (outputs, inputs)."""
    return Linearisation(graph, point[None]).forward(np.eye(len(point)))[1]


def pull_back(stage: Stage, on_z: Floats, gradient: Floats) -> None:
    """Add to `gradient`, (signals, batch), what weights on the z of `stage` give its operands."""
    poll(stage)
    if stage.reads_once:
        gradient[stage.reads] += stage.weight.T @ on_z
    else:
        np.add.at(gradient, stage.reads, stage.weight.T @ on_z)


class Trace(NamedTuple):
    """Each signal's z, value and slope, and whether it takes its left slope: (signals, batch)."""

    before: Floats
    values: Floats
    slopes: Floats
    negative: Bools


def weighted_gradient(
    graph: Graph, x: Floats, weights: Floats, count: int, *, summed: bool = True
) -> Floats:
    """Return the gradient, in `count` parameters, of the outputs at the rows `x` times `weights`.

    `weights` is (batch, outputs). Unless it is `summed`, there is a gradient for each row.
    """
    at = Linearisation(graph, x)
    negative = at.before < 0
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        if isinstance(stage.unit, Gated):
            negative[span] = negative[stage.unit.gates]
    on_values, on_inputs = np.zeros((2, *at.values.shape))
    np.add.at(on_values, graph.outputs, weights.T)
    trace = Trace(at.before, at.values, at.slopes, negative)
    return reverse_mode(graph, trace, on_values, on_inputs, count, summed=summed)


def output_gradients(graph: Graph, x: Floats, count: int) -> Floats:
    """Return the gradient of each output at the one state `x`, (outputs, count)."""
    batch = len(graph.outputs)
    return weighted_gradient(graph, np.tile(x, (batch, 1)), np.eye(batch), count, summed=False)


def reverse_mode(
    graph: Graph, trace: Trace, on_values: Floats, on_inputs: Floats, count: int, *, summed: bool
) -> Floats:
    """Differentiate a weighted sum of values and of z in the parameters that origins name.

    It overwrites `on_values`, and returns (batch, count) gradients or their sum.
    """
    terms: list[tuple[Ints, Floats]] = []
    for stage, span in zip(graph.stages[::-1], graph.spans[::-1], strict=True):
        on_z = on_inputs[span] + on_values[span] * trace.slopes[span]
        if isinstance(stage.unit, Product):
            np.add.at(on_values, stage.unit.factors, trace.before[span] * on_values[span])
        pull_back(stage, on_z, on_values)
        for name, origin in stage.origin.items():
            free = np.flatnonzero(origin >= 0)
            if not len(free):
                continue
            if name == "weight" and summed and isinstance(stage.weight, np.ndarray):
                term = (on_z @ trace.values[stage.reads].T).reshape(-1, 1)[free]
            elif name == "weight":
                rows, columns = _places(stage.weight, free)
                term = on_z[rows] * trace.values[stage.reads[columns]]
            elif name == "bias":
                term = on_z[free]
            else:
                taken = trace.negative[span] == (name == "left")
                term = (on_values[span] * trace.before[span] * taken)[free]
            terms.append((origin[free], term.sum(1, keepdims=True) if summed else term))
    gradients = _gathered(terms, count, 1 if summed else on_values.shape[1])
    return gradients[0] if summed else gradients


def _places(weight: Matrix, positions: Ints) -> tuple[Ints, Ints]:
    """Return the rows and columns of some of the `entries` of `weight`."""
    if isinstance(weight, np.ndarray):
        return np.divmod(positions, max(weight.shape[1], 1))
    return np.searchsorted(weight.indptr, positions, "right") - 1, weight.indices[positions]


def _gathered(terms: list[tuple[Ints, Floats]], count: int, batch: int) -> Floats:
    """Add up the terms of each parameter, which tied weights and copies of a network repeat."""
    if not terms:
        return np.zeros((batch, count))
    origins, products = (np.concatenate(part) for part in zip(*terms, strict=True))
    if batch == 1:
        return np.bincount(origins, products[:, 0], count)[None].astype(float, copy=False)
    size = len(origins)
    gather = csc_array((np.ones(size), origins, np.arange(size + 1)), shape=(count, size))
    return np.asarray(gather @ products).T
