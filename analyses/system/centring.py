"""A closed loop and its V about x*, as a proof reads them.

The proof of a piecewise linear loop needs x* to be an exact equilibrium, so what misses it by
rounding alone is set to zero: the loop is *recentred*. Any other loop is proved as it is stored.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lyapcert.analyses.local.point import Point
from lyapcert.analyses.system.equilibria import diagnosis
from lyapcert.analyses.system.snapping import SnappedFlow, lowered, snap_flow, snap_kinks
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.balls import evaluate_in_balls, lower_end
from lyapcert.core.builder import affine_graph
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, piecewise_linear
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.rational import round_up
from lyapcert.core.rounding import growth, longest_row, magnitude, stage_magnitudes
from lyapcert.core.sets import NO_AXES, Box
from lyapcert.core.units import Product, Smooth
from lyapcert.encoders.conditions.lyapunov import Name, vanishing_at
from lyapcert.encoders.dynamics import Flow, closed_loop, disturbed_states

if TYPE_CHECKING:
    from lyapcert.analyses.local.neighbourhood import LocalProver

_DRAWS = 2
"""Random values of the parameters at which x* is tested, beside their ends and middles."""


@dataclass(frozen=True, eq=False)
class Centred:
    """The flows of a problem, and V: the `network` less its value at x*.

    Attributes:
        stored: Nothing was moved, since the loop is smooth or uncertain.
        disturbed: A disturbance or a parameter moves x*, so that states do not come to rest there.
        originals: If it was recentred, each stored flow and how it missed x*.
        misses: Every nonzero amount by which rounding misses x*, with its sign.
        shift: A bound on how far the stored V is from `lyapunov`, at any state.
        conic: Next to x*, `lyapunov` is piecewise linear, with no kink that rounding keeps off it.
        widening: The angle by which the modes were widened to close the gaps between them.
        handover: If set, the fixed floor of a V that another function relieves at and under it.
    """

    problem: Problem
    network: Network
    lyapunov: Graph
    flows: tuple[Flow, ...]
    stored: bool
    disturbed: bool = False
    originals: tuple[SnappedFlow, ...] = ()
    misses: frozenset[Fraction] = frozenset()
    shift: float = 0.0
    conic: bool = True
    widening: float = 0.0
    handover: float = 0.0

    @property
    def residual(self) -> float:
        """The largest miss; 0 if there is none."""
        return round_up(max(map(abs, self.misses))) if self.misses else 0.0

    @cached_property
    def near(self) -> LocalProver:
        """The prover of conditions next to x*, where they are not positively homogeneous."""
        # Imported late: it loads the compiled search, which `reach` seldom needs.
        from lyapcert.analyses.local.neighbourhood import LocalProver

        return LocalProver(self.problem, self.lyapunov, self.flows, self.network.roundoff)

    @cached_property
    def proved_nearby(self) -> dict[tuple[Name, int | None, float | None], Any]:
        """The proofs next to x* so far, by the name, the mode and the eps of their conditions.

        Each is a `Neighbourhood`, or for a cone the engine's proof, if it kept one.
        """
        return {}

    @property
    def degree(self) -> int:
        """The power of |x - x*| with which V grows from x*."""
        return self.near.degree if self.lyapunov.smooth else 1

    @property
    def above_floor(self) -> Centred:
        """The stored loop, for a claim that leaves out what lies under a floor."""
        return replace(self.as_stored, stored=True, disturbed=True)

    @cached_property
    def homogeneous(self) -> bool:
        """Whether the loop and V are exactly positively homogeneous about x*, as x'Px is.

        Conditions that hold next to x* then hold everywhere.
        """
        x, zero = self.problem.equilibrium, np.zeros(1)
        rest = x * self.problem.discrete
        parts = [(self.lyapunov, NO_AXES, zero, self.degree)]
        parts += [(flow.field, flow.uncertainty, rest, 1) for flow in self.flows]
        parts += [(flow.guard, NO_AXES, zero, 1) for flow in self.flows]
        return not self.disturbed and all(_scales(x, *part) for part in parts)

    @cached_property
    def as_stored(self) -> Centred:
        """The same loop with nothing moved or widened. A counterexample must hold for it."""
        if not self.widening and (self.stored or not self.misses):
            return self
        lyapunov = _zeroed(self.network.graph, self.problem.equilibrium)
        flows = closed_loop(self.problem)
        return Centred(self.problem, self.network, lyapunov, flows, self.stored, self.disturbed)


def centre(problem: Problem, network: Network) -> Centred:
    """Pair the system with the Lyapunov `network`. Refuse an x* that is no equilibrium."""
    graph, x = network.graph, problem.equilibrium
    if graph.inputs != problem.states:
        raise InputError(
            f"{network.name} has {graph.inputs} inputs, but {problem.name} has {problem.states} "
            "states. Give a network with one input for each state."
        )
    if len(graph.outputs) != 1:
        raise InputError(
            f"{network.name} has {len(graph.outputs)} outputs. A Lyapunov network has one, V(x)."
        )
    flows = closed_loop(problem)
    if flows[0].field.inputs > len(x) or any(g.smooth for g in (graph, *(f.field for f in flows))):
        return _unmoved(problem, network, flows)
    originals = _at_rest(problem, flows)
    snapped = snap_kinks(graph, x, [network], problem.region)
    misses = frozenset(snapped.shifts).union(*(flow.misses for flow in originals)) - {0}
    # The moved kinks change the network both at x and at x*.
    shift = 2 * spread(graph, np.zeros(len(x)), snapped.shifts)[0] if snapped.shifts.any() else 0
    flows = tuple(flow.recentred() for flow in originals)
    loop = Centred(problem, network, lowered(snapped.graph, snapped.outputs), flows, stored=False)
    return replace(loop, originals=originals, misses=misses, shift=float(shift))


def _unmoved(problem: Problem, network: Network, flows: tuple[Flow, ...]) -> Centred:
    x, ranges = problem.equilibrium, problem.ranges
    graph = network.graph
    conic = not graph.smooth and not snap_kinks(graph, x, [network], problem.region).shifts.any()
    loop = Centred(problem, network, _zeroed(graph, x), flows, stored=True)
    loop = replace(loop, disturbed=True, conic=conic)
    if len(disturbed_states(problem)):
        return loop
    if problem.range_names:
        draws = ranges.sample(np.random.default_rng(0), _DRAWS)
        values = [ranges.lower, ranges.upper, ranges.centre, *draws]
        if any(snap_flow(problem, flow.at(w), x).moves for flow in flows for w in values):
            return loop
    nominal = _at_rest(problem.nominal, tuple(flow.at(ranges.centre) for flow in flows))
    misses = frozenset().union(*(flow.misses for flow in nominal))
    return replace(loop, disturbed=False, misses=misses)


def _zeroed(graph: Graph, x: Floats) -> Graph:
    """Return graph - graph(x). A number stands for the latter if it is exact."""
    (value,) = evaluate_in_balls(graph, x)
    if value.is_exact():
        return lowered(graph, np.array([lower_end(value)], object))
    return vanishing_at(graph, x)


def _scales(x: Floats, graph: Graph, uncertainty: Box, value: Floats, degree: int) -> bool:
    """Whether each output is `value` plus a positively homogeneous function of the offset from `x`.

    Each signal gets the degree of what it adds to its value at `x`: 0 if nothing, NaN if mixed.
    """
    point, degrees = Point(graph, x, uncertainty), np.zeros(graph.signals)
    degrees[: len(x)] = 1
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        rows, columns = stage_magnitudes(stage)[0].nonzero()
        terms, z = degrees[stage.reads[columns]], np.zeros(stage.size)
        np.fmax.at(z, rows, terms)
        z[rows[(terms != z[rows]) & (terms != 0)]] = np.nan
        unit, signals = stage.unit, np.arange(span.start, span.stop)
        curved = stage.bends & (z != 0)
        if isinstance(unit, Product):
            curved &= degrees[unit.factors] != 0
            z[curved] += np.where(point.miss(unit.factors[curved]), np.nan, 0)
            z += degrees[unit.factors]
        elif isinstance(unit, Smooth):
            if unit.function.partial and curved.any():
                # It is undefined somewhere, which matters even if its term cancels.
                return False
            z[curved] *= 2 if unit.function.name == "square" else np.nan
        z[curved] += np.where(point.input_miss(signals[curved]), np.nan, 0)
        degrees[span] = z
    scaling = np.isin(degrees[graph.outputs], (0, degree)).all()
    return bool(scaling) and not point.miss(graph.outputs, value).any()


def require_equilibrium(problem: Problem) -> None:
    """Refuse an x* that is no equilibrium, before there is a V."""
    centre(problem, Network(affine_graph(np.zeros((1, problem.states)))))


def centre_flows(problem: Problem) -> tuple[tuple[Flow, ...], float]:
    """Return the recentred flows of `problem`, and the largest miss that was set to zero."""
    originals = _at_rest(problem, closed_loop(problem))
    return tuple(f.recentred() for f in originals), max(f.residual for f in originals)


def snapped_at(network: Network, x: Floats) -> Graph:
    """Return the graph of `network` with the kinks that miss `x` by rounding moved onto it."""
    return snap_kinks(network.graph, x, [network]).graph


def _at_rest(problem: Problem, flows: tuple[Flow, ...]) -> tuple[SnappedFlow, ...]:
    snapped = tuple(snap_flow(problem, flow, problem.equilibrium) for flow in flows)
    if any(flow.moves for flow in snapped):
        raise InputError(diagnosis(problem, snapped))
    return snapped


@np.errstate(over="ignore", invalid="ignore")
def spread(graph: Graph, inputs: Floats, shifts: Rationals | None = None) -> Floats:
    """Bound the change of each output, if the inputs and the units' biases change by so much."""
    changes = np.zeros(graph.signals) if shifts is None else sizes(shifts)
    changes[: graph.inputs] = inputs
    for stage, span in zip(piecewise_linear(graph).stages, graph.spans, strict=True):
        z = stage_magnitudes(stage)[0] @ magnitude(changes[stage.reads]) + changes[span]
        safety = 1 + growth(longest_row(stage.weight))
        changes[span] = magnitude(z) * magnitude(stage.unit.steepest) * safety
    return changes[graph.outputs]


def sizes(amounts: Rationals) -> Floats:
    """Bound the magnitude of each of some exact numbers."""
    return magnitude([round_up(abs(amount)) if amount else 0.0 for amount in amounts])
