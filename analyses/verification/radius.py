"""The ball that the stored system converges to, when the proof is about the recentred one.

The recentred V serves both. A stored field differs from the recentred one by at most a constant,
which adds at most a constant D to dV. So dV <= -rate V + D, and V ends up at or below D / rate.

A stored mode may also act just outside its recentred domain. Beyond a small core about x*, that
sliver lies in the domain widened by a small angle, on which the decrease is proved again at half
the rate. Intervals bound how high V gets from inside the core.
"""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from lyapcert.analyses.system.centring import Centred
from lyapcert.analyses.system.snapping import SnappedFlow
from lyapcert.analyses.verification.invariance import ball_around
from lyapcert.analyses.verification.trials import Trials
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import output_range
from lyapcert.core.rational import round_up
from lyapcert.core.result import Verdict
from lyapcert.core.rounding import growth, longest_row, magnitude, shortened, stage_magnitudes
from lyapcert.encoders.conditions.sublevel import widened

_CORES = (2.0**7, 2.0**20, 2.0**33)
"""The radii of the cores to try, as multiples of the farthest that a boundary was moved."""


def convergence_radius(
    centred: Centred, eps1: float, eps2: float, level: float, budget: Budget
) -> float:
    """Bound the 1-norm distance from x* that the stored system ends up within; inf if unproved.

    The states with V <= `level` must meet both conditions, lie inside the region, and not jump out
    of it under the stored flows. The bound is for trajectories that start among them.
    """
    pushes = [_spread(centred.lyapunov, _drift(flow))[0] for flow in centred.originals]
    push = float(np.max(pushes))
    if not math.isfinite(push):
        return math.inf
    floor = Fraction(push) / Fraction(eps2)
    if any((flow.offsets < 0).any() for flow in centred.originals):
        height = _height_over_core(centred, eps2 / 2, level, budget)
        if height == math.inf:
            return math.inf
        floor = max(Fraction(push) / Fraction(eps2 / 2), Fraction(height) + Fraction(push))
    return round_up(floor / Fraction(eps1)) if floor < level or not floor else math.inf


def describe_radius(radius: float) -> str:
    """Say what `convergence_radius` found."""
    if radius == 0:
        return "The stored system converges to x* itself (radius 0)."
    if radius == math.inf:
        return "No ball was proved that the stored system converges to."
    shown = shortened(radius, 3, up=True)
    return f"The stored system converges to within {shown} of x*, in the 1-norm."


def _drift(flow: SnappedFlow) -> Floats:
    """Bound each entry of the stored field minus the recentred one, at every state."""
    graph = flow.field.graph
    kinks = _spread(graph, np.zeros(graph.inputs), _sizes(flow.field.shifts))
    return (kinks + _sizes(flow.motion)) * (1 + growth(1))


@np.errstate(over="ignore", invalid="ignore")
def _spread(graph: Graph, inputs: Floats, shifts: Floats | None = None) -> Floats:
    """Bound the change of each output, if inputs and units' biases change by at most so much."""
    changes = np.zeros(graph.signals) if shifts is None else shifts.copy()
    changes[: graph.inputs] = inputs
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        z = stage_magnitudes(stage)[0] @ magnitude(changes[stage.reads]) + changes[span]
        safety = 1 + growth(longest_row(stage.weight))
        changes[span] = magnitude(z) * magnitude(stage.unit.steepest) * safety
    return changes[graph.outputs]


def _sizes(amounts: Rationals) -> Floats:
    return magnitude([round_up(abs(amount)) for amount in amounts])


def _height_over_core(centred: Centred, rate: float, level: float, budget: Budget) -> float:
    """Find a core outside which V decreases at `rate` on the stored domains, and bound V in it."""
    problem = centred.problem
    slivers = [_sizes(np.minimum(flow.offsets, 0)) for flow in centred.originals]
    lengths = [np.abs(mode.domain.P).max(1, initial=0.0) for mode in problem.modes]
    moved = max(
        (sliver[sliver > 0] / length[sliver > 0]).max(initial=0.0)
        for sliver, length in zip(slivers, lengths, strict=True)
    )
    for core in moved * np.array(_CORES):
        flows = tuple(
            widened(flow, problem.equilibrium, magnitude(sliver / core) * (1 + growth(1)))
            for flow, sliver in zip(centred.flows, slivers, strict=True)
            if sliver.any()
        )
        trials = Trials(replace(centred, flows=flows), budget, level=level)
        if trials.decide("decrease", rate)[1].verdict == Verdict.PROVED:
            return _height(centred, core)
    return math.inf


def _height(centred: Centred, core: float) -> float:
    """Bound V within `core` of x*, and at the recentred successors of those states."""
    x = centred.problem.equilibrium
    boxes = [ball := ball_around(x, core)]
    if centred.problem.discrete:
        for flow, original in zip(centred.flows, centred.originals, strict=True):
            if original.stored.may_act_in(ball):
                boxes.append(output_range(flow.field, ball))
    return float(max(output_range(centred.lyapunov, box).upper[0] for box in boxes))
