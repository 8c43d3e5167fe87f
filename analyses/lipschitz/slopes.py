"""What the upper bounds know of a network: its weights, and a range for each unit's slope."""

from dataclasses import dataclass, replace

import numpy as np

from lyapcert.core.arrays import Floats, diagonals
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.intervals import interval_bounds, part
from lyapcert.core.rounding import growth, magnitude
from lyapcert.core.sets import Box
from lyapcert.core.units import Smooth, TwoSlope
from lyapcert.engines.bounds.propagation import relax

_SMOOTH_PADDING = 1e-5
"""Far above rounding. A narrower range of slopes would only make LipSDP ill-conditioned."""


@dataclass(frozen=True, eq=False)
class Slopes:
    """A stand-in for a network, in which `left` and `right` bound each unit's secant slopes."""

    graph: Graph

    @classmethod
    def on_box(cls, graph: Graph, box: Box | None, budget: Budget) -> Slopes:
        """Narrow the slopes to those taken on `box`, whose fixed coordinates then drop out."""
        if box is None:
            everywhere = (Box(*np.outer([-np.inf, np.inf], np.ones(s.size))) for s in graph.stages)
            return cls(
                replace(graph, stages=tuple(map(_narrowed, graph.stages, everywhere, strict=True)))
            )
        if graph.smooth:
            inputs = interval_bounds(graph, box).before
        else:
            inputs = relax(graph, box, budget).known
        stages = zip(graph.stages, graph.spans, strict=True)
        graph = replace(graph, stages=tuple(_narrowed(s, part(inputs, at)) for s, at in stages))
        free = (box.lower < box.upper).astype(float)
        return cls(graph if free.all() else compose(affine_graph(diagonals(free[None])), graph))

    def along(self, directions: Floats) -> Slopes:
        """Return the stand-in for one or several linear functions of the outputs."""
        return Slopes(compose(self.graph, affine_graph(np.atleast_2d(directions))))


def middle_and_radius(stage: Stage) -> tuple[Floats, Floats]:
    """Return m and r such that each slope is within r of m. A linear unit has r = 0."""
    middle = np.where(stage.bends, 0.5 * stage.unit.left + 0.5 * stage.unit.right, stage.unit.left)
    radius = 0.5 * np.abs(stage.unit.right - stage.unit.left) + growth(0) * magnitude(
        stage.unit.steepest
    )
    return middle, np.where(stage.bends, radius, 0.0)


def _narrowed(stage: Stage, z: Box) -> Stage:
    if not isinstance(stage.unit, Smooth):
        left = np.where(z.lower >= 0, stage.unit.right, stage.unit.left)
        return stage.with_numbers(left=left, right=np.where(z.upper <= 0, left, stage.unit.right))
    rate = 1.0 if stage.unit.function.name == "tanh" else 0.5
    farthest, nearest = np.maximum(-z.lower, z.upper), np.clip(0.0, z.lower, z.upper)
    least, most = (rate / np.cosh(np.minimum(rate * np.abs([farthest, nearest]), 100.0))) ** 2
    left = np.where(rate * farthest < 100, least * (1 - _SMOOTH_PADDING), 0.0)
    return replace(stage, unit=TwoSlope(left, np.minimum(most * (1 + _SMOOTH_PADDING), rate**2)))
