"""Any piecewise linear graph as big-M constraints (Tjeng, Xiao and Tedrake, 2019).

A unit gets a binary variable unless the bounds on its input already fix its slope.
"""

from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.graph import Graph, Stage, piecewise_linear
from lyapcert.core.sets import Box
from lyapcert.core.units import Sloped
from lyapcert.encoders.milp.builder import ProgramBuilder

_NOISE = 1e-12
"""A bound this close to zero, relative to the other bound, is zero up to rounding."""
_REMEDY = (
    "Use the default engine, the search, which takes smooth units, or `export --format vnnlib` "
    "for another verifier."
)


@dataclass(frozen=True, eq=False)
class EncodedGraph:
    """Where the signals of a graph lie in a program. Each array has one entry for each signal.

    Attributes:
        before, values: The variables that hold the unit's input z and its value.
        switches: The binary that is 1 where the unit takes its right slope, or -1 if it has none.
        signs: For a unit without a binary, 1 if it takes its right slope and -1 if its left.
    """

    graph: Graph[Sloped]
    before: Ints
    values: Ints
    switches: Ints
    signs: Floats

    @property
    def outputs(self) -> Ints:
        return self.values[self.graph.outputs]

    def sides(self, solution: Floats) -> Floats:
        """Return, for each signal, 1 if it takes its right slope in `solution`, and else -1."""
        return np.where(self.switches < 0, self.signs, 2.0 * solution[self.switches].round() - 1)


def encodable(graph: Graph) -> Graph[Sloped]:
    """Return `graph` if a MILP can hold it, and else refuse it by the name of a unit."""
    return piecewise_linear(graph, "A MILP", _REMEDY)


def add_graph(
    builder: ProgramBuilder,
    graph: Graph,
    x: Ints,
    known: Box | None = None,
    *,
    constrained: bool = False,
) -> EncodedGraph:
    """Add `graph(x)`. A gated unit shares the binary of its gate.

    Where a gate's input is zero the program may take either slope, for each gate independently.
    That includes every piece that touches the state, and may include slopes that no piece has.

    Args:
        known: Bounds on every signal's input z, which must hold wherever the program is feasible.
            By default they come from the builder's bounder.
        constrained: Require every output but the first to be <= 0, as a query does. These are
            encoded first, so that a tightener can use them on the rest.
    """
    graph = encodable(graph)
    if known is None and builder.bounder is not None:
        known = builder.bounder(graph, [builder.box(x)])[0]
    before, values, switches = np.full((3, graph.signals), -1)
    before[: graph.inputs] = values[: graph.inputs] = x
    encoded = EncodedGraph(graph, before, values, switches, np.ones(graph.signals))
    if constrained and len(graph.outputs) > 1:
        _add_stages(builder, encoded, graph.outputs[1:], known)
        builder.constrain((1.0, encoded.outputs[1:]), upper=0.0)
        builder.tighten(x)
    _add_stages(builder, encoded, graph.outputs, known)
    return encoded


def _add_stages(
    builder: ProgramBuilder, encoded: EncodedGraph, wanted: Ints, known: Box | None
) -> None:
    """Add the stages that the signals `wanted` depend on and that are not there yet."""
    graph = encoded.graph
    needed, gating = graph.needed(wanted), np.zeros(graph.signals, bool)
    for stage in graph.stages:
        if stage.unit.gates is not None:
            gating[stage.unit.gates[stage.bends]] = True
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        if not needed[span].any() or encoded.values[span.start] >= 0:
            continue
        z = builder.define((stage.weight, encoded.values[stage.reads]), bias=stage.bias)
        if known is not None:
            builder.narrow(z, Box(known.lower[span], known.upper[span]))
        if stage.unit.gates is None:
            choice = _choose(builder, z, stage.bends | gating[span], gating[span])
        else:
            choice = encoded.switches[stage.unit.gates], encoded.signs[stage.unit.gates]
            builder.tighten(z[stage.bends & (choice[0] >= 0)])
        encoded.before[span] = z
        encoded.switches[span], encoded.signs[span] = choice
        encoded.values[span] = _bend(builder, stage, z, *choice)


def _choose(builder: ProgramBuilder, z: Ints, bends: Bools, gating: Bools) -> tuple[Ints, Floats]:
    """Return a binary for each bending unit whose bounds leave its slope open, and the signs."""
    builder.tighten(z[bends & _undecided(builder.box(z), gating)])
    box = builder.box(z)
    undecided = bends & _undecided(box, gating)
    switches = np.full(len(z), -1)
    switches[undecided] = builder.binaries(int(undecided.sum()))
    return switches, np.where(box.centre < 0, -1.0, 1.0)


def _undecided(box: Box, gating: Bools) -> Bools:
    """A unit that only touches zero has one value there, but a gate has both of its slopes."""
    noise = _NOISE * (box.upper - box.lower)
    crosses = (box.lower < -noise) & (box.upper > noise)
    touches = (box.lower <= noise) & (box.upper >= -noise)
    return np.where(gating, touches, crosses)


def _bend(
    builder: ProgramBuilder, stage: Stage[Sloped], z: Ints, switches: Ints, signs: Floats
) -> Ints:
    """Return the values of the units, given their inputs `z`."""
    values, slopes = z.copy(), np.where(signs < 0, stage.unit.left, stage.unit.right)
    split = switches >= 0
    scaled = ~split & (slopes != 1)
    if scaled.any():
        values[scaled] = builder.define((slopes[scaled], z[scaled]))
    if split.any():
        below = above = builder.box(z[split])
        if stage.unit.gates is None:
            below = Box(np.minimum(below.lower, 0), np.zeros(split.sum()))
            above = Box(np.zeros(split.sum()), np.maximum(above.upper, 0))
        left, right = stage.unit.left[split], stage.unit.right[split]
        off = switched(builder, below, switches[split], when=0)
        on = switched(builder, above, switches[split], when=1)
        builder.constrain((1.0, off), (1.0, on), (-1.0, z[split]), lower=0.0, upper=0.0)
        values[split] = builder.define((left, off), (right, on))
        ends = [left * below.lower, left * below.upper, right * above.lower, right * above.upper]
        builder.narrow(values[split], Box(np.min(ends, 0), np.max(ends, 0)))
    return values


def switched(builder: ProgramBuilder, box: Box, switches: Ints, when: int) -> Ints:
    """Add variables that lie in `box` where their binary equals `when`, and are 0 elsewhere."""
    parts = builder.variables(Box(np.minimum(box.lower, 0), np.maximum(box.upper, 0)))
    for sign, end in ((1.0, box.upper), (-1.0, -box.lower)):
        rows = end != 0
        slope, limit = (-end[rows], 0.0) if when else (end[rows], end[rows])
        builder.constrain((sign, parts[rows]), (slope, switches[rows]), upper=limit)
    return parts
