"""Replaying a suspected counterexample: in exact arithmetic, or in balls if the graph is smooth."""

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.core.balls import Undefined, ball_trace, lower_end
from lyapcert.core.intervals import interval_bounds, part
from lyapcert.core.query import Query, Witness
from lyapcert.core.rational import rationals
from lyapcert.core.sets import Box
from lyapcert.core.units import Smooth
from lyapcert.engines import exact

_NEAR = 2.0**-24
"""A unit's input that comes this close to a pole, relative to its size, is taken to reach it."""
_WIDENING = 2.0**16
"""The same, relative to the rounding of that input."""


def replay(query: Query, x: ArrayLike) -> Witness | None:
    """Return the witness that `query` fails at the state `x`, or None if it is not shown to.

    Raises:
        Undefined: `x` may be feasible, and a unit has no value there.
    """
    graph = query.graph
    if not graph.smooth:
        return exact.replay(query, x)
    if not np.isfinite(np.asarray(x, float)).all():
        return None
    state = rationals(x)
    if not (isinstance(query.domain, Box) and query.domain.contains(state)):
        return None
    _, values, undefined = ball_trace(graph, state)
    objective, *constraints = values[graph.outputs]
    if any(constraint > 0 for constraint in constraints):
        return None
    if undefined is not None and not all(v.is_finite() for v in values[graph.outputs]):
        raise Undefined(undefined, state)
    fails = objective >= 0 if query.strict else objective > 0
    feasible = all(constraint <= 0 for constraint in constraints)
    return Witness(state, lower_end(objective)) if fails and feasible else None


@np.errstate(invalid="ignore")
def examine(query: Query, box: Box, bounded: bool) -> Witness | None:
    """Look for a witness in a box of a smooth query that is too small to split.

    Raises:
        Undefined: The objective is not `bounded` there, as a unit leaves its domain.
    """
    for x in (np.clip(0.0, box.lower, box.upper), box.lower, box.upper):
        if witness := replay(query, x):
            return witness
    if bounded:
        return None
    graph = query.graph
    inputs, needed = interval_bounds(graph, box).before, graph.needed(graph.outputs)
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        if isinstance(unit := stage.unit, Smooth):
            z = part(inputs, span)
            pad = _WIDENING * (z.upper - z.lower) + _NEAR * np.abs(z.lower)
            outside = ~unit.function.defined(z.lower - pad, z.upper + pad)
            if (outside & np.isfinite(pad) & needed[span]).any():
                raise Undefined(unit, box.centre)
    return None
