"""Deciding queries with a MILP solver, whose word alone neither proves nor refutes."""

from collections.abc import Sequence
from dataclasses import dataclass

from lyapcert.core.budget import Budget
from lyapcert.core.query import Decision, Query
from lyapcert.core.result import Verdict
from lyapcert.engines import search
from lyapcert.engines.pwl.milp.optimum import Optimum, boxes_of, ceiling, maximize
from lyapcert.engines.pwl.milp.polish import witness_near


@dataclass(frozen=True, eq=False, kw_only=True)
class Opinion(Decision):
    """A decision, and what the solver said."""

    optimum: Optimum


def decide(
    queries: Sequence[Query], budget: Budget, solver: str = "highs", bounds: str = "auto"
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
