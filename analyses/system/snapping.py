"""Telling what misses a state by no more than rounding explains, and setting it to zero."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from lyapcert.core.arrays import ROUNDOFF, Bools, Floats, Rationals
from lyapcert.core.balls import evaluate_in_balls, lower_end
from lyapcert.core.builder import Builder
from lyapcert.core.derivatives import Linearisation
from lyapcert.core.graph import Graph, piecewise_linear
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.rational import exact_bias, rationals, round_up, stage_input, stage_output
from lyapcert.core.sets import Box, Directions
from lyapcert.core.units import Product, Smooth
from lyapcert.encoders.dynamics import Flow

_ROUNDINGS = 8
"""How many roundings of a sum's terms may explain a miss."""
_SLIGHT = 1 / 16
"""Terms that cancel could explain any miss, so it must also be this slight next to how much the
same quantity changes within the region."""
_PROBES = 16


@dataclass(frozen=True, eq=False)
class Snapped:
    """A graph whose nearby kinks were moved onto a state. A smooth graph is left as it is.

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
        moves: Whether that is more than rounding explains, in some coordinate.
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
        return round_up(max(map(abs, self.misses), default=Fraction(0)))

    def recentred(self) -> Flow:
        """Return the flow with all of its misses set to zero."""
        field = lowered(self.field.graph, self.motion)
        return Flow(self.stored.mode, field, lowered(self.stored.guard, self.offsets))


def snap_flow(problem: Problem, flow: Flow, x: Floats) -> SnappedFlow:
    """Measure how a flow of `problem`, which reads no w, misses the state `x`."""
    region = problem.region
    guard = snap_kinks(flow.guard, x, (), region)
    offsets = np.where(guard.explains(guard.outputs), guard.outputs, 0)
    if region is not None and offsets.any():
        offsets[~_slight(offsets, _variation(flow.guard, x, region)[1])] = 0
    holds, motion = bool((guard.outputs <= offsets).all()), np.zeros(len(x), object)
    if flow.field.smooth and not holds:
        # Its formulas need not be defined at a state that the mode does not hold.
        unmoved = Snapped(flow.field, np.zeros(0, object), motion, np.zeros(len(x)))
        return SnappedFlow(flow, unmoved, offsets, holds, motion, False)
    field = snap_kinks(flow.field, x, problem.networks, region)
    if holds:
        motion = field.outputs - rationals(x) if problem.discrete else field.outputs
    explained = field.explains(motion)
    if region is not None and motion.any():
        states = _probes(x, region.radius)
        with np.errstate(all="ignore"):
            motions = np.abs(flow.field(states) - problem.discrete * states)
        explained &= _slight(motion, largest := np.fmax.reduce(motions))
        if flow.field.smooth:
            # The tail of a distant term is never zero. The proof's radius covers it.
            explained |= _explained(motion, ROUNDOFF * largest)
    return SnappedFlow(flow, field, offsets, holds, motion, not explained.all())


def snap_kinks(
    graph: Graph, x: Floats, networks: Iterable[Network], region: Box | None = None
) -> Snapped:
    """Move onto `x` each kink of the region that misses it by no more than rounding explains.

    `networks` are those whose stages `graph` holds. Any other stage rounds like float64.
    """
    shifts, count = np.zeros(graph.signals, object), len(graph.outputs)
    if not x.any() and not graph.biased and not graph.smooth:
        return Snapped(graph, shifts, rationals(np.zeros(count)), np.zeros(count))
    tolerance, errors = _rounding_errors(graph, x, networks)
    if graph.smooth:
        # A ball that holds zero stands for terms that cancel.
        ends = [Fraction(0) if 0 in b else lower_end(b) for b in evaluate_in_balls(graph, x)]
        return Snapped(graph, shifts, np.array(ends, object), errors[graph.outputs])
    if region is not None:
        tolerance = np.fmin(tolerance, _SLIGHT * _variation(graph, x, region)[0])
    values, stages = np.empty(graph.signals, object), []
    values[: graph.inputs] = rationals(x)
    for stage, span in zip(piecewise_linear(graph).stages, graph.spans, strict=True):
        z = stage_input(stage, values)
        miss = shifts[span] = np.where(stage.bends & _explained(z, tolerance[span]), z, 0)
        if miss.any():
            bias = exact_bias(stage) - miss
            stage = replace(stage, bias=bias.astype(float), exact={**stage.exact, "bias": bias})
            z = z - miss
        values[span] = stage_output(stage, z, z)
        stages.append(stage)
    snapped = replace(graph, stages=tuple(stages))
    return Snapped(snapped, shifts, values[graph.outputs], errors[graph.outputs])


@np.errstate(all="ignore")
def _rounding_errors(graph: Graph, x: Floats, networks: Iterable[Network]) -> tuple[Floats, Floats]:
    """Estimate how far rounding moves each signal's input z, and its value, at `x`.

    A sum rounds in the type of the network that it comes from, and inherits the errors of its own
    terms. These add in squares: their magnitudes would grow so fast with depth that a float32
    network could explain any miss.
    """
    # Inlining a stage keeps its weight, which so tells the network that it came from.
    roundoffs = {id(s.weight): net.roundoff for net in networks for s in net.graph.stages}
    linear = Linearisation(graph, x[None])
    before, values = np.abs(linear.before[:, 0]), np.abs(linear.values[:, 0])
    tolerance, errors = np.zeros((2, graph.signals))
    errors[: graph.inputs] = ROUNDOFF * np.abs(x)
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        allowance = _ROUNDINGS * roundoffs.get(id(stage.weight), ROUNDOFF)
        sizes, passed = abs(stage.weight), errors[stage.reads]
        terms = sizes @ values[stage.reads] + np.abs(stage.bias)
        # The plain sum is the smaller only where the squares overflow.
        inherited = np.fmin(np.sqrt(sizes**2 @ passed**2), sizes @ passed)
        own = tolerance[span] = np.hypot(inherited, allowance * terms)
        errors[span] = own * np.abs(linear.slopes[span, 0])
        if isinstance(unit := stage.unit, Product):
            errors[span] = np.hypot(errors[span], before[span] * errors[unit.factors])
        elif isinstance(unit, Smooth):
            errors[span] = np.hypot(errors[span], allowance * values[span])
        else:
            errors[span] = np.where(before[span] <= own, own * unit.steepest, errors[span])
    return tolerance, errors


@np.errstate(all="ignore")
def _variation(graph: Graph, x: Floats, region: Box) -> tuple[Floats, Floats]:
    """Sample how much each signal's input z, and each output, changes from `x` within `region`."""
    reach = np.abs(np.minimum(region.upper - x, x - region.lower))
    before, values = graph.trace(np.vstack([x, _probes(x, reach)]))
    changes = (np.abs(rows - rows[:, :1]).max(1) for rows in (before, values[graph.outputs]))
    return next(changes), next(changes)


def _probes(x: Floats, reach: Floats) -> Floats:
    """Return pairs of opposite states on the box that reaches so far from `x`."""
    others = Directions(len(x)).sample(np.random.default_rng(0), _PROBES)
    steps = reach * np.vstack([np.eye(len(x)), others])
    return x + np.vstack([steps, -steps])


def _slight(miss: Rationals, variation: Floats) -> Bools:
    return np.asarray(np.abs(miss) <= _SLIGHT * np.nan_to_num(variation), bool)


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
