"""Small encoders that compose. Equations are those of Dai, Landry, Pavone and Tedrake (2020)."""

from collections.abc import Sequence

import numpy as np

from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.problem import FormulaMode, Mode
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.lyapunov import distance
from lyapcert.encoders.milp.builder import ProgramBuilder, Term
from lyapcert.encoders.milp.graph import add_graph, switched
from lyapcert.encoders.transforms.tangent import call_with_tangent


def network(builder: ProgramBuilder, graph: Graph, x: Ints, kinks: Box | None = None) -> Ints:
    """Add graph(x) (eq. 8). `kinks` bounds the inputs of its bending units, in order."""
    known = None
    if kinks is not None:
        lower, upper = np.full(graph.signals, -np.inf), np.full(graph.signals, np.inf)
        lower[graph.kink_signals], upper[graph.kink_signals] = kinks.lower, kinks.upper
        known = Box(lower, upper)
    return add_graph(builder, graph, x, known).outputs


def one_norm(builder: ProgramBuilder, x: Ints, centre: Floats | float = 0.0) -> Ints:
    """Add |x - centre|_1 (eq. 9)."""
    return network(builder, distance(np.full(len(x), centre, float)), x)


def dv_chain(
    builder: ProgramBuilder, graph: Graph, x: Ints, dx: Ints, kinks: Box | None = None
) -> tuple[Ints, Ints]:
    """Add graph(x) and its derivative along `dx`, on one set of binaries (eq. 13 to 18)."""
    stages = Builder(2 * len(x))
    chain = stages.finish(*call_with_tangent(stages, graph, *np.split(stages.input, 2)))
    value, derivative = np.split(network(builder, chain, np.append(x, dx), kinks), 2)
    return value, derivative


def mode_disjunction(
    builder: ProgramBuilder, modes: Sequence[Mode | FormulaMode], x: Ints, u: Ints | None = None
) -> tuple[Ints, Ints]:
    """Add x' under one of the modes whose domain holds x (eq. 10 to 12).

    Each mode has a copy of (x, u) that is zero unless the mode is chosen. Returns x', and for each
    mode the variable that is 1 if it is chosen.
    """
    arguments = x if u is None else np.append(x, u)
    box, chosen = builder.box(arguments), _one_of(builder, len(modes))
    copies: list[Term] = []
    images: list[Term] = []
    reach = []
    for mode, switch in zip(modes, chosen[:, None], strict=True):
        copy = switched(builder, box, switch.repeat(len(arguments)), when=1)
        domain = mode.domain
        builder.constrain((domain.P, copy[: len(x)]), (-domain.q[:, None], switch), upper=0.0)
        copies.append((1.0, copy))
        if isinstance(mode, FormulaMode):
            image = network(builder, mode.dynamics.graph, arguments)
            ends, switches = builder.box(image), switch.repeat(len(x))
            off, on = (switched(builder, ends, switches, when) for when in (0, 1))
            builder.constrain((1.0, off), (1.0, on), (-1.0, image), lower=0.0, upper=0.0)
            images.append((1.0, on))
            reach += [ends.lower, ends.upper]
            continue
        matrix = np.hstack([mode.A, mode.B])
        images += [(matrix, copy), (mode.c[:, None], switch)]
        centre, spread = matrix @ box.centre + mode.c, np.abs(matrix) @ (box.upper - box.centre)
        reach += [centre - spread, centre + spread]
    builder.constrain(*copies, (-1.0, arguments), lower=0.0, upper=0.0)
    successor = builder.define(*images)
    builder.narrow(successor, Box(np.min(reach, 0), np.max(reach, 0)))
    builder.tighten(successor)
    return successor, chosen


def on_boundary(builder: ProgramBuilder, x: Ints) -> None:
    """Require `x` to lie on a face of the box of its bounds."""
    box = builder.box(x)
    high, low = np.split(_one_of(builder, 2 * len(x)), 2)
    builder.constrain((1.0, x), (box.lower - box.upper, high), lower=box.lower)
    builder.constrain((1.0, x), (box.upper - box.lower, low), upper=box.upper)


def _one_of(builder: ProgramBuilder, count: int) -> Ints:
    if count == 1:
        return builder.variables(Box(np.ones(1), np.ones(1)))
    choices = builder.binaries(count)
    builder.constrain((np.ones((1, count)), choices), lower=1.0, upper=1.0)
    return choices
