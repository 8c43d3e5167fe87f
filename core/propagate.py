"""The one forward traversal of a graph, in any arithmetic: abstract interpretation.

A *domain* says what each kind of unit does to its own kind of number, be that a float, a fraction,
a ball, an interval or a zonotope.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.budget import checkpoint
from lyapcert.core.units import Gated, Product, Secant, Smooth, TwoSlope

if TYPE_CHECKING:
    from lyapcert.core.graph import Graph, Stage

_QUICK_WEIGHTS = 2**20
"""A pass over a stage of up to this size is so quick that it may run after the budget ends."""


class Domain[V](ABC):
    """An arithmetic. A `V` holds a vector of signals, and is indexed by signal like an array.

    The rules that are given here suit every `V` with elementwise operators.
    """

    @abstractmethod
    def allocate(self, signals: int, x: V) -> V:
        """Return room for `signals` entries like those of `x`."""

    @abstractmethod
    def affine(self, stage: Stage, operand: V) -> V:
        """Return the z of `stage`, given the signals that it reads."""

    @abstractmethod
    def gated(self, unit: TwoSlope | Gated | Secant, z: V, gate: V) -> V:
        """Return z times the slope that the sign of `gate` chooses."""

    @abstractmethod
    def smooth(self, unit: Smooth, z: V) -> V:
        """Return the unit's function of z."""

    def two_slope(self, unit: TwoSlope | Secant, z: V) -> V:
        return self.gated(unit, z, z)

    def secant(self, unit: Secant, z: Any, gate: Any) -> V:
        after: Any = self.two_slope(unit, gate + z)
        return after - self.two_slope(unit, gate)

    def product(self, z: Any, factor: Any) -> V:
        return z * factor


def propagate[V](
    graph: Graph, domain: Domain[V], x: V, refine: Callable[[slice, V], V] | None = None
) -> tuple[V, V]:
    """Return every signal's input z and its value, given the graph's inputs `x`.

    Args:
        refine: Takes the signals of a stage and their z, and returns the z to go on with.
    """
    before: Any = domain.allocate(graph.signals, x)
    values: Any = domain.allocate(graph.signals, x)
    before[: graph.inputs] = values[: graph.inputs] = x
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        poll(stage)
        z = domain.affine(stage, values[stage.reads])
        before[span] = z = z if refine is None else refine(span, z)
        match unit := stage.unit:
            case TwoSlope():
                value = domain.two_slope(unit, z)
            case Gated():
                value = domain.gated(unit, z, before[unit.gates])
            case Secant():
                value = domain.secant(unit, z, before[unit.gates])
            case Smooth():
                value = domain.smooth(unit, z)
            case Product():
                value = domain.product(z, values[unit.factors])
        values[span] = value
    return before, values


def poll(stage: Stage) -> None:
    """Raise `OutOfTime` before a pass over a large stage, if the applied budget has ended."""
    if stage.weight.size > _QUICK_WEIGHTS:
        checkpoint("working through a large layer")


class FloatDomain(Domain[Floats]):
    """float64, with arrays of shape (signals, batch)."""

    def allocate(self, signals: int, x: Floats) -> Floats:
        return np.empty((signals, x.shape[1]))

    def affine(self, stage: Stage, operand: Floats) -> Floats:
        z = stage.weight @ operand
        z += stage.bias[:, None]
        return z

    def two_slope(self, unit: TwoSlope | Secant, z: Floats) -> Floats:
        left, right = unit.left[:, None], unit.right[:, None]
        if isinstance(unit, TwoSlope) and unit.is_identity:
            return z
        if unit.is_leaky:
            return np.fmax(lower := z * left, z, out=lower)
        if not unit.bends.any():
            return z * right
        # One term is zero, and this is thrice as quick as `where`.
        return np.minimum(z, 0.0) * left + np.maximum(z, 0.0) * right

    def gated(self, unit: TwoSlope | Gated | Secant, z: Floats, gate: Floats) -> Floats:
        return z * np.where(gate < 0, unit.left[:, None], unit.right[:, None])

    def smooth(self, unit: Smooth, z: Floats) -> Floats:
        return unit.function(z)
