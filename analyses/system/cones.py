"""The system next to its equilibrium, as linear maps on cones."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from lyapcert.core.arrays import Bools, Floats, Rationals
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph, piecewise_linear
from lyapcert.core.rational import integer_product, integers, rationals
from lyapcert.core.sets import Directions
from lyapcert.core.units import Sloped
from lyapcert.encoders.dynamics import Flow
from lyapcert.encoders.transforms.localise import localise

_PROBES, _MOST_PIECES = 512, 32
"""How many random directions look for the linear pieces of a flow, and how many pieces are kept."""
_ON_BOUNDARY = 1e-9
"""The angle by which a direction may miss a cone through rounding."""


@dataclass(frozen=True, eq=False)
class ConicPiece:
    """For small d with guard @ d <= 0, `mode` may give x* + d the motion matrix @ d.

    The motion is the derivative in continuous time, and the successor minus x* in discrete time.
    Both arrays hold fractions; `A` and `P` are their float64 forms, the latter with unit rows.
    """

    mode: int
    matrix: Rationals
    guard: Rationals

    @cached_property
    def A(self) -> Floats:
        return self.matrix.astype(float)

    @cached_property
    def P(self) -> Floats:
        rows = (self.guard / np.abs(self.guard).max(1, keepdims=True)).astype(float)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    def holds(self, d: Floats) -> Bools:
        """Test the directions (..., n), counting those that miss by rounding alone."""
        slack = _ON_BOUNDARY * np.linalg.norm(d, axis=-1, keepdims=True)
        return np.asarray((d @ self.P.T <= slack).all(-1))

    def holds_either_way(self, d: Floats) -> Bools:
        """Test whether each of the unit directions (batch, n), or its opposite, is held."""
        heights = self.P @ d.T
        return np.asarray((heights <= _ON_BOUNDARY).all(0) | (heights >= -_ON_BOUNDARY).all(0))

    def transformed(self, basis: Floats) -> ConicPiece:
        """Return the cone in the coordinates basis @ d, rounded."""
        inverse = np.linalg.inv(basis)
        return ConicPiece(self.mode, basis @ self.A @ inverse, self.P @ inverse)


@dataclass(frozen=True, eq=False)
class LocalSystem:
    """What the flows do next to x*.

    Attributes:
        flows: Positively homogeneous flows of d = x - x*, which the true ones equal for small d.
        cones: Their linear pieces. Where a network bends at x*, some may be missing.
        everywhere: The flows are the true ones for every d.
    """

    flows: tuple[Flow, ...]
    cones: tuple[ConicPiece, ...]
    everywhere: bool


def local_system(flows: tuple[Flow, ...], equilibrium: Floats) -> LocalSystem:
    """Localise flows that fix `equilibrium` exactly."""
    found, everywhere = [], True
    for flow in flows:
        builder = Builder(len(equilibrium))
        field = builder.call(flow.field, builder.input)
        joint = builder.finish(field, builder.call(flow.guard, builder.input))
        field, guard = np.split(joint.outputs, [len(field)])
        local = localise(replace(joint, outputs=np.append(field[0], guard)), equilibrium)
        everywhere &= local.radius == np.inf
        if local.cone is not None:
            boundaries = replace(local.cone, outputs=local.cone.outputs[1:])
            found.append(Flow(flow.mode, replace(local.cone, outputs=field), boundaries))
    cones = tuple(cone for flow in found for cone in _pieces(flow))
    return LocalSystem(tuple(found), cones, everywhere)


def _pieces(flow: Flow) -> list[ConicPiece]:
    """Return the pieces of a localised flow that random directions hit most often."""
    graph = piecewise_linear(flow.field)
    directions = Directions(graph.inputs).sample(np.random.default_rng(0), _PROBES)
    bends = graph.bends
    below = (graph.trace(directions)[0] < 0).T & bends
    patterns, counts = (
        np.unique(below, axis=0, return_counts=True) if bends.any() else ([bends], [1])
    )
    cones = []
    for index in np.argsort(-np.array(counts), kind="stable")[:_MOST_PIECES]:
        inputs, values = _jacobians(graph, patterns[index])
        walls = np.where(patterns[index][:, None], inputs, -inputs)[bends]
        guard = np.vstack([values[flow.guard.outputs], walls])
        cones.append(ConicPiece(flow.mode, values[graph.outputs], guard[(guard != 0).any(1)]))
    return cones


def _jacobians(graph: Graph[Sloped], below: Bools) -> tuple[Rationals, Rationals]:
    """Return each signal's input and value as an exact row, with the units `below` bent left."""
    inputs = np.empty((graph.signals, graph.inputs), object)
    values = np.empty_like(inputs)
    inputs[: graph.inputs] = values[: graph.inputs] = rationals(np.eye(graph.inputs))
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        operand, scale = integers(values[stage.reads])
        product, denominator = integer_product(stage, operand)
        inputs[span] = product * Fraction(1, scale * denominator)
        slopes = rationals(np.where(below[span], stage.unit.left, stage.unit.right))
        values[span] = inputs[span] * slopes[:, None]
    return inputs, values
