"""The positively homogeneous function that a graph equals next to a state."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lyapcert.core.arrays import Floats, Matrix, diagonals
from lyapcert.core.graph import Graph
from lyapcert.core.rational import exact_trace

_SAFETY = 1 - 2.0**-20
"""Covers the rounding of the sums of positive numbers behind a radius."""
_HUGE = 1e300


@dataclass(frozen=True, eq=False)
class Localised:
    """For |d|_inf <= radius, the query graph at x + d is `cone` at d.

    Constraints that are slack throughout are dropped. `cone` is None if one fails throughout.
    """

    cone: Graph | None
    radius: float


def localise(graph: Graph, x: Floats) -> Localised:
    """Localise at `x` a query graph whose objective is zero there, if `x` is feasible.

    Units that bend at `x` stay, and the others keep the slope that they have there. That is right
    until the first of them changes sign, which their Lipschitz constants put a floor under.
    """
    if not x.any() and not graph.biased:
        return Localised(graph, math.inf)
    before, values = exact_trace(graph, x)
    signs = np.sign(before).astype(int)
    rates = np.ones(graph.signals)
    stages, radius = [], math.inf
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        side = signs[span if stage.gates is None else stage.gates]
        rate = _rate(abs(stage.weight), rates[stage.reads])
        if stage.gates is None:
            settled = stage.bends & (side != 0)
            radius = min(radius, _reach(before[span][settled], rate[settled]))
        local = replace(
            stage,
            bias=np.zeros(stage.size),
            left=np.where(side > 0, stage.right, stage.left),
            right=np.where(side < 0, stage.left, stage.right),
            exact={name: array for name, array in stage.exact.items() if name != "bias"},
            origin={},
        )
        rates[span] = _rate(diagonals(local.steepest[None]), rate)
        stages.append(local)
    constraints = graph.outputs[1:]
    failing = constraints[values[constraints] > 0]
    if len(failing):
        clearance = max(_reach(values[[row]], rates[[row]]) for row in failing)
        return Localised(None, min(radius, clearance))
    slack = constraints[values[constraints] < 0]
    outputs = np.append(graph.outputs[0], constraints[values[constraints] == 0])
    radius = min(radius, _reach(values[slack], rates[slack]))
    return Localised(Graph(graph.inputs, tuple(stages), outputs), radius)


def _rate(gains: Matrix, rates: Floats) -> Floats:
    """Return `gains @ rates`, kept from underflowing and from meeting infinity with zero."""
    with np.errstate(over="ignore"):
        product = gains @ np.minimum(rates, _HUGE)
    product[gains @ (rates > _HUGE) > 0] = np.inf
    return np.where(gains @ (rates > 0) > 0, np.maximum(product, 1 / _HUGE), 0.0)


def _reach(values: np.ndarray, rates: Floats) -> float:
    """Return a distance within which no value, changing at its rate, gets to zero."""
    moving = rates != 0
    return (
        float((np.abs(values[moving].astype(float)) / rates[moving]).min(initial=np.inf)) * _SAFETY
    )
