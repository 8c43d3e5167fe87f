"""The two Lyapunov conditions as single programs, composed from the blocks (eq. 7a and 7b).

Each returns its variables by name. "violation" is the one to maximise; an omitted eps counts as 0.
"""

from collections.abc import Callable

import numpy as np

from lyapcert.core.arrays import Ints
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box
from lyapcert.encoders.dynamics import control_law
from lyapcert.encoders.milp.blocks import dv_chain, mode_disjunction, network, one_norm
from lyapcert.encoders.milp.builder import ProgramBuilder
from lyapcert.encoders.milp.graph import encodable

type KinkBounder = Callable[[Box], Box | None]
"""For a box of states, bounds on the inputs of V's bending units, if it has any for that box."""


def require_encodable(problem: Problem, lyapunov: Graph) -> None:
    """Refuse, before any work, a V, plant or controller that is not piecewise linear."""
    for graph in (lyapunov, *(part.graph for part in problem.networks)):
        encodable(graph)


def positivity(
    builder: ProgramBuilder,
    problem: Problem,
    lyapunov: Graph,
    x: Ints,
    kinks: KinkBounder | None = None,
) -> dict[str, Ints]:
    """Add eps1 |x - x*|_1 - V(x), where V is `lyapunov` less its value at x*."""
    output = network(builder, lyapunov, x, _known(kinks, builder.box(x)))
    value = builder.define((1.0, output), bias=-lyapunov(problem.equilibrium))
    terms = [(-1.0, value)]
    if problem.eps1:
        terms.append((problem.eps1, one_norm(builder, x, problem.equilibrium)))
    return {"x": x, **_scalars(V=value, violation=builder.define(*terms))}


def decrease(
    builder: ProgramBuilder,
    problem: Problem,
    lyapunov: Graph,
    x: Ints,
    kinks: KinkBounder | None = None,
) -> dict[str, Ints]:
    """Add dV(x) + eps2 V(x) under any mode whose domain holds x."""
    named = dynamics(builder, problem, x)
    successor, known = named["x_next"], _known(kinks, builder.box(x))
    if problem.discrete:
        output = network(builder, lyapunov, x, known)
        later = network(builder, lyapunov, successor, _known(kinks, builder.box(successor)))
        change = builder.define((1.0, later), (-1.0, output))
    else:
        output, change = dv_chain(builder, lyapunov, x, successor, known)
    value = builder.define((1.0, output), bias=-lyapunov(problem.equilibrium))
    violation = builder.define((1.0, change), (problem.eps2 or 0.0, value))
    return {"x": x, **named, **_scalars(V=value, dV=change, violation=violation)}


def dynamics(builder: ProgramBuilder, problem: Problem, x: Ints) -> dict[str, Ints]:
    """Add the closed loop: "x_next", and "u" and "modes" where the problem has them."""
    named, u = {}, np.empty(0, np.int64)
    if problem.controller is not None:
        u = named["u"] = network(builder, control_law(problem.controller), x)
    if problem.dynamics is not None:
        named["x_next"] = network(builder, problem.dynamics.graph, np.append(x, u))
    else:
        named["x_next"], named["modes"] = mode_disjunction(builder, problem.modes, x, u)
    return named


def _known(kinks: KinkBounder | None, box: Box) -> Box | None:
    return None if kinks is None else kinks(box)


def _scalars(**variables: Ints) -> dict[str, Ints]:
    return {name: variable.reshape(()) for name, variable in variables.items()}
