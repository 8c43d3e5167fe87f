"""Setting to zero what misses a state by no more than rounding explains."""

from dataclasses import dataclass, replace

import numpy as np

from lyapcert.core.arrays import ROUNDOFF, Bools, Floats, Rationals
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem
from lyapcert.core.rational import exact_bias, rationals, round_up, stage_input, stage_output
from lyapcert.encoders.dynamics import Flow

_ROUNDINGS = 8
"""How many roundings of a sum's terms may explain a miss."""
_SLIGHT = 1 / 16
"""Terms that cancel could explain any drift, so it must also be this slight next to the motion."""


@dataclass(frozen=True, eq=False)
class Snapped:
    """A graph whose nearby kinks were moved onto a state.

    Attributes:
        shifts: (signals,) what was taken off each unit's bias.
        outputs, tolerance: Its outputs at that state, and how far rounding may have moved them.
    """

    graph: Graph
    shifts: Rationals
    outputs: Rationals
    tolerance: Floats

    def explains(self, miss: Rationals) -> Bools:
        """Which outputs rounding may have moved by `miss`."""
        return _explained(miss, self.tolerance)


@dataclass(frozen=True, eq=False)
class SnappedFlow:
    """A stored flow, and how it misses a state x.

    Attributes:
        offsets: What is taken off each row of the guard, to make it pass through x.
        holds: Whether x is then in the flow's domain.
        motion: If so, how the flow moves x once its kinks are snapped. Otherwise zero.
        moves: Whether that is more than rounding explains.
    """

    stored: Flow
    field: Snapped
    offsets: Rationals
    holds: bool
    motion: Rationals
    moves: bool

    @property
    def misses(self) -> Rationals:
        """The nonzero amounts that recentring sets to zero."""
        amounts = np.concatenate([self.field.shifts, self.offsets, self.motion])
        return amounts[amounts != 0]

    @property
    def residual(self) -> float:
        """The largest of the `misses`."""
        return round_up(abs(self.misses).max(initial=0))

    def recentred(self) -> Flow:
        """Return the flow with all of its misses set to zero."""
        field = lowered(self.field.graph, self.motion)
        return Flow(self.stored.mode, field, lowered(self.stored.guard, self.offsets))


def snap_flow(problem: Problem, flow: Flow, x: Floats) -> SnappedFlow:
    """Measure how a flow of `problem` misses the state `x`."""
    networks = [problem.dynamics, problem.controller and problem.controller.network]
    roundoff = max([ROUNDOFF] + [network.roundoff for network in networks if network])
    guard, field = snap_kinks(flow.guard, x, ROUNDOFF), snap_kinks(flow.field, x, roundoff)
    offsets = np.where(guard.explains(guard.outputs), guard.outputs, 0)
    holds, motion = bool((guard.outputs <= offsets).all()), np.zeros(len(x), object)
    if holds:
        motion = field.outputs - rationals(x) if problem.discrete else field.outputs
    moves = motion.any() and not (
        field.explains(motion).all() and _slight(problem, flow, x, motion)
    )
    return SnappedFlow(flow, field, offsets, holds, motion, bool(moves))


@np.errstate(all="ignore")
def _slight(problem: Problem, flow: Flow, x: Floats, motion: Rationals) -> bool:
    """Whether `motion` is small next to that of states half the region's width from `x`."""
    if problem.region is None:
        return True
    steps = np.diag(problem.region.upper - problem.region.lower) / 2
    states = x + np.vstack([steps, -steps])
    typical = np.abs(flow.field(states) - problem.discrete * states).max()
    return not abs(motion).max() > _SLIGHT * typical > 0


@np.errstate(over="ignore", invalid="ignore")
def snap_kinks(graph: Graph, x: Floats, roundoff: float) -> Snapped:
    """Move onto `x` each kink that misses it by no more than rounding explains.

    Errors of different signals add in squares. Adding their magnitudes would grow so fast with
    depth that a float32 network could explain any miss.
    """
    shifts = np.zeros(graph.signals, object)
    if not x.any() and not graph.biased:
        count = len(graph.outputs)
        return Snapped(graph, shifts, rationals(np.zeros(count)), np.zeros(count))
    values, errors = np.empty(graph.signals, object), np.empty(graph.signals)
    values[: graph.inputs], errors[: graph.inputs] = rationals(x), roundoff * np.abs(x)
    stages = []
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        z = stage_input(stage, values)
        sizes, passed = abs(stage.weight), errors[stage.reads]
        terms = sizes @ np.abs(values[stage.reads].astype(float)) + np.abs(stage.bias)
        # The plain sum is the smaller only where the squares overflow.
        inherited = np.fmin(np.sqrt(sizes**2 @ passed**2), sizes @ passed)
        tolerance = np.hypot(inherited, _ROUNDINGS * roundoff * terms)
        miss = shifts[span] = np.where(stage.bends & _explained(z, tolerance), z, 0)
        if miss.any():
            bias = exact_bias(stage) - miss
            stage = replace(stage, bias=bias.astype(float), exact={**stage.exact, "bias": bias})
            z = z - miss
        slopes = np.where(z < 0, stage.unit.left, stage.unit.right)
        values[span] = stage_output(stage, z, z)
        errors[span] = tolerance * np.where(z == 0, stage.unit.steepest, np.abs(slopes))
        stages.append(stage)
    snapped = replace(graph, stages=tuple(stages))
    return Snapped(snapped, shifts, values[graph.outputs], errors[graph.outputs])


def lowered(graph: Graph, amounts: Rationals) -> Graph:
    """Return graph(x) - amounts."""
    if not amounts.any():
        return graph
    builder = Builder(graph.inputs)
    outputs = builder.call(graph, builder.input)
    return builder.finish(builder.combine((1.0, outputs), bias=-rationals(amounts)))


def _explained(miss: Rationals, tolerance: Floats) -> Bools:
    """Compare exactly: a miss that underflows float64 may be scaled up again by a later layer."""
    return np.abs(miss) <= np.where(np.isfinite(tolerance), tolerance, 0.0)
