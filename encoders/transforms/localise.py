"""The positively homogeneous function that a piecewise linear graph equals next to a state.

It is the one-sided directional derivative there, and is exact within a radius that is proved.
"""

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from lyapcert.core.arrays import Floats, Ints, Rationals
from lyapcert.core.graph import Graph, Stage, piecewise_linear
from lyapcert.core.rational import exact_trace
from lyapcert.core.rounding import magnitude, stage_magnitudes
from lyapcert.core.units import Secant, Sloped

type _Bent = Sloped | Secant

_SAFETY = 1 - 2.0**-20
"""Covers the rounding of the sums of positive numbers behind a radius."""
_CANCELLATION = 2.0**-28
"""Covers the rounding of signed sums with up to 2**24 terms in all, relative to their sizes."""


@dataclass(frozen=True, eq=False)
class Localised:
    """Wherever each |d_i| <= radius * shape_i, the query graph at x + d is `cone` at d.

    Constraints that are slack throughout are dropped. `cone` is None if one fails throughout.
    The radius is infinite only if that holds for every d.
    """

    cone: Graph | None
    radius: float


def localise(graph: Graph, x: Floats, shape: Floats | None = None) -> Localised:
    """Localise at `x` a query graph whose objective is zero there, if `x` is feasible.

    Units that bend at `x` stay, and the others keep the slope that they have there. That is right
    until the first of them changes sign, which bounds on their changes put a floor under.

    Args:
        shape: The proportions of the box about `x`; a cube by default.
    """
    if graph.smooth:
        piecewise_linear(graph)
    # That view would refuse a secant form too, whose units settle like any other.
    return _localised(cast(Graph[_Bent], graph), x, shape)


def _localised(graph: Graph[_Bent], x: Floats, shape: Floats | None) -> Localised:
    if not x.any() and not graph.biased:
        return Localised(graph, math.inf)
    before, values = exact_trace(graph, x)
    signs = np.sign([z.numerator for z in before]).astype(int)
    stages = tuple(
        _settled(stage, signs[span if stage.unit.gates is None else stage.unit.gates])
        for stage, span in zip(graph.stages, graph.spans, strict=True)
    )
    shape = np.ones(len(x)) if shape is None else shape
    input_rates, rates = _rates(replace(graph, stages=stages), shape)
    settled = graph.kink_signals[signs[graph.kink_signals] != 0]

    def unbent(signal: int) -> float:
        """The distance within which the units up to `signal` keep their slopes."""
        earlier = settled[settled <= signal]
        return _reach(before[earlier], input_rates[earlier])

    constraints = graph.outputs[1:]
    failing = constraints[values[constraints] > 0]
    if len(failing):
        clearances = (min(unbent(row), _reach(values[[row]], rates[[row]])) for row in failing)
        return Localised(None, max(clearances))
    slack = constraints[values[constraints] < 0]
    outputs = np.append(graph.outputs[0], constraints[values[constraints] == 0])
    radius = min(unbent(graph.signals), _reach(values[slack], rates[slack]))
    return Localised(Graph(graph.inputs, stages, outputs), radius)


def _settled(stage: Stage[_Bent], sides: Ints) -> Stage[_Bent]:
    """Drop the bias, and keep one slope of each unit whose side is not zero."""
    return stage.unbiased.with_numbers(
        left=np.where(sides > 0, stage.unit.right, stage.unit.left),
        right=np.where(sides < 0, stage.unit.left, stage.unit.right),
        origin={},
    )


@np.errstate(over="ignore", invalid="ignore")
def _rates(graph: Graph[_Bent], shape: Floats) -> tuple[Floats, Floats]:
    """Bound each signal's input and value, in a graph without biases, where |d| <= `shape`.

    A signal is `linear` @ d, plus what came through kinks. Column 0 of `sizes` bounds the latter,
    and column 1 the sum of all terms, which covers the rounding of `linear`. Overflow may give NaN.
    """
    linear, sizes = np.zeros((graph.signals, graph.inputs)), np.zeros((graph.signals, 2))
    linear[: graph.inputs], sizes[: graph.inputs, 1] = np.diag(shape), magnitude(shape)
    inputs = sizes[:, 1].copy()
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        straight = stage.weight @ linear[stage.reads]
        size = stage_magnitudes(stage)[0] @ sizes[stage.reads]
        inputs[span] = _total(straight, size)
        size[:, 0] = np.where(stage.bends, inputs[span], size[:, 0])
        linear[span] = straight * np.where(stage.bends, 0.0, stage.unit.right)[:, None]
        sizes[span] = magnitude(magnitude(size) * magnitude(stage.unit.steepest)[:, None])
    return inputs, _total(linear, sizes)


def _total(linear: Floats, sizes: Floats) -> Floats:
    return np.abs(linear).sum(1) + sizes[:, 0] + _CANCELLATION * sizes[:, 1]


@np.errstate(over="ignore")
def _reach(values: Rationals, rates: Floats) -> float:
    """Return a distance within which no value, changing at its rate, gets to zero."""
    moving = rates != 0
    if not moving.any():
        return math.inf
    distances = np.abs(values[moving].astype(float)) / rates[moving]
    return float(np.nan_to_num(distances.min(), nan=0.0)) * _SAFETY
