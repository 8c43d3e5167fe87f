"""Deciding queries with a MILP solver, whose word alone neither proves nor refutes.

Its maximiser is replayed in exact arithmetic, and its bound is confirmed by the search.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lyapcert.adapters.highs import solve_lp
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.query import Decision, Query, Witness
from lyapcert.core.rational import rationals
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box
from lyapcert.core.units import Sloped
from lyapcert.encoders.milp.graph import encodable
from lyapcert.engines import search
from lyapcert.engines.exact import replay
from lyapcert.engines.pwl.milp.big_m import BigM
from lyapcert.engines.pwl.milp.optimum import Optimum, boxes_of, ceiling, maximize
from lyapcert.engines.pwl.pieces import linearise

_STEPS = (2.0**-20, 2.0**-30, 2.0**-40, 0.0, 2.0**-10, 2.0**-5, 1.0)
"""Shares of the way to the middle of the piece. The first leaves a state that floats can replay."""
_LARGEST_DENOMINATOR = 10**6


@dataclass(frozen=True, eq=False, kw_only=True)
class Opinion(Decision):
    """A decision, and what the solver said."""

    optimum: Optimum


def decide(
    queries: Sequence[Query], budget: Budget, solver: str = "highs", bounds: str | BigM = "auto"
) -> Opinion:
    """Refute with the solver's maximiser, replayed exactly, or prove once the search confirms it.

    If the solver sees a violation but its state does not replay, the search's verdict stands. If
    it does not finish, or rules out a violation that the search then finds, the verdict is unknown.
    """
    optimum = maximize(queries, budget, solver, bounds)
    index, box, x, sides = optimum.index, optimum.box, optimum.x, optimum.sides
    if index is not None and box is not None and x is not None and sides is not None:
        witness = witness_near(queries[index], box, x, sides)
        if witness is not None:
            return Opinion(Verdict.REFUTED, index, witness, optimum=optimum)
    if not optimum.finished:
        cause = budget.reason if budget.expired else f"it reported {optimum.message!r}"
        reason = f"{solver} did not finish, as {cause}"
        upper = max(ceiling(query, part) for query in queries for part in boxes_of(query))
        return Opinion(Verdict.UNKNOWN, index, reason=reason, upper=upper, optimum=optimum)
    checked = search.decide(queries, budget)
    if checked.witness is None or optimum.bound >= 0:
        return Opinion(**vars(checked), optimum=optimum)
    return Opinion(
        Verdict.UNKNOWN,
        checked.index,
        reason=f"{solver} rules out a violation, but the search has found one",
        lower=float(checked.witness.value),
        nodes=checked.nodes,
        optimum=optimum,
    )


def witness_near(query: Query, box: Box, x: Floats, sides: Floats) -> Witness | None:
    """Replay states of `box` near `x` exactly. A violation above zero is preferred to a tie.

    A maximiser is a vertex, so within the solver's tolerance it may lie just outside its mode, or
    outside the piece that `sides` names.
    """
    tie = None
    for state in _candidates(encodable(query.graph), box, x, sides):
        witness = replay(query, state)
        if witness is not None and witness.value > 0:
            return witness
        tie = tie or witness
    return tie


def _candidates(graph: Graph[Sloped], box: Box, x: Floats, sides: Floats) -> Iterator[Rationals]:
    inwards = _inwards(graph, box, x, sides)
    for step in _STEPS:
        yield rationals((x + step * inwards).clip(box.lower, box.upper))
    # A mode without interior, or a tie on a kink, may hold no float64 state at all.
    simple = [value.limit_denominator(_LARGEST_DENOMINATOR) for value in rationals(x)]
    yield np.array(simple, object).clip(rationals(box.lower), rationals(box.upper))


def _inwards(graph: Graph[Sloped], box: Box, x: Floats, sides: Floats) -> Floats:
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
