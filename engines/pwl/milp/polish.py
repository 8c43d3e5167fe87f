"""Turning a solver's maximiser into an exact counterexample, if there is one next to it."""

from collections.abc import Iterator

import numpy as np

from lyapcert.adapters.highs import solve_lp
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.graph import Graph
from lyapcert.core.query import Query, Witness
from lyapcert.core.rational import rationals
from lyapcert.core.sets import Box
from lyapcert.engines.pwl.exact import replay
from lyapcert.engines.pwl.pieces import linearise

_STEPS = (2.0**-20, 2.0**-30, 2.0**-40, 0.0, 2.0**-10, 2.0**-5, 1.0)
"""Shares of the way to the middle of the piece. The first leaves a state that floats can replay."""
_LARGEST_DENOMINATOR = 10**6


def witness_near(query: Query, box: Box, x: Floats, sides: Floats) -> Witness | None:
    """Replay states of `box` near `x` exactly. A violation above zero is preferred to a tie.

    A maximiser is a vertex, so within the solver's tolerance it may lie just outside its mode, or
    outside the piece that `sides` names.
    """
    tie = None
    for state in _candidates(query.graph, box, x, sides):
        witness = replay(query, state)
        if witness is not None and witness.value > 0:
            return witness
        tie = tie or witness
    return tie


def _candidates(graph: Graph, box: Box, x: Floats, sides: Floats) -> Iterator[Rationals]:
    inwards = _inwards(graph, box, x, sides)
    for step in _STEPS:
        yield rationals((x + step * inwards).clip(box.lower, box.upper))
    # A mode without interior, or a tie on a kink, may hold no float64 state at all.
    simple = [value.limit_denominator(_LARGEST_DENOMINATOR) for value in rationals(x)]
    yield np.array(simple, object).clip(rationals(box.lower), rationals(box.upper))


def _inwards(graph: Graph, box: Box, x: Floats, sides: Floats) -> Floats:
    """Return the move from `x` to the state of `box` that clears every boundary by the most.

    The boundaries are the constraints and, where the objective jumps, those of the piece.
    """
    inputs, _, slopes = linearise(graph, x[None], sides[:, None])
    guards, kinks = graph.outputs[1:], graph.kink_signals if graph.gated else np.empty(0, int)
    forms = np.vstack([inputs[guards, 0] * slopes[guards], -inputs[kinks, 0] * sides[kinks, None]])
    width = (box.upper - box.lower).max()
    sizes = np.abs(forms[:, 1:]).sum(1) * width
    forms = forms[sizes > 0] / sizes[sizes > 0, None]
    if not len(forms):
        return np.zeros_like(x)
    found = solve_lp(
        np.append(np.zeros_like(x), 1.0),
        np.column_stack([forms[:, 1:] * width, np.ones(len(forms))]),
        -forms[:, 0],
        lower=np.append((box.lower - x) / width, -np.inf),
        upper=np.append((box.upper - x) / width, 1.0),
        options={"primal_feasibility_tolerance": 1e-10},
    )
    return np.zeros_like(x) if found.x is None else found.x[:-1] * width
