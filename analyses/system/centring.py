"""Making x* an exact equilibrium where the stored numbers miss it by rounding alone."""

from dataclasses import dataclass
from fractions import Fraction

from lyapcert.analyses.system.equilibria import diagnosis
from lyapcert.analyses.system.snapping import SnappedFlow, lowered, snap_flow, snap_kinks
from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.rational import round_up
from lyapcert.encoders.dynamics import Flow, closed_loop


@dataclass(frozen=True, eq=False)
class Centred:
    """A problem and its V, with V(x*) = 0 and with x* fixed by every flow that holds it.

    Attributes:
        originals: For each of the `flows`, the stored one and how it missed x*.
        misses: Every nonzero amount that was set to zero, with its sign.
    """

    problem: Problem
    lyapunov: Graph
    flows: tuple[Flow, ...]
    originals: tuple[SnappedFlow, ...]
    misses: frozenset[Fraction]

    @property
    def residual(self) -> float:
        """The largest miss; 0 if nothing was recentred."""
        return round_up(max(map(abs, self.misses))) if self.misses else 0.0


def centre(problem: Problem, network: Network) -> Centred:
    """Recentre the system and the Lyapunov `network`."""
    graph = network.graph
    if graph.inputs != problem.states:
        raise InputError(
            f"{network.name} has {graph.inputs} inputs, but {problem.name} has {problem.states} "
            "states. Give a network with one input for each state."
        )
    if len(graph.outputs) != 1:
        raise InputError(
            f"{network.name} has {len(graph.outputs)} outputs. A Lyapunov network has one, V(x)."
        )
    originals = _snap_flows(problem)
    flows = tuple(flow.recentred() for flow in originals)
    snapped = snap_kinks(graph, problem.equilibrium, network.roundoff)
    misses = frozenset(snapped.shifts).union(*(flow.misses for flow in originals)) - {0}
    return Centred(problem, lowered(snapped.graph, snapped.outputs), flows, originals, misses)


def centre_flows(problem: Problem) -> tuple[tuple[Flow, ...], float]:
    """Return the recentred flows of `problem`, and the largest miss that was set to zero."""
    originals = _snap_flows(problem)
    return tuple(f.recentred() for f in originals), max(f.residual for f in originals)


def snapped_at(network: Network, x: Floats) -> Graph:
    """Return the graph of `network` with the kinks that miss `x` by rounding moved onto it."""
    return snap_kinks(network.graph, x, network.roundoff).graph


def _snap_flows(problem: Problem) -> tuple[SnappedFlow, ...]:
    flows = tuple(snap_flow(problem, flow, problem.equilibrium) for flow in closed_loop(problem))
    if any(flow.moves for flow in flows):
        raise InputError(diagnosis(problem, flows))
    return flows
