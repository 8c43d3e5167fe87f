"""Deciding a VNN-LIB property case by case, and turning a witness into an input of the model."""

from dataclasses import dataclass
from itertools import batched, compress
from typing import Literal

import numpy as np

from lyapcert.adapters.networks import cross_check
from lyapcert.analyses.satisfiability.assignments import Assignment, Equations, Ranges, Replayer
from lyapcert.analyses.satisfiability.screening import ruled_out
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError, OutOfTime
from lyapcert.core.folding import without_zeros
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.properties import Case, Inequality, Property
from lyapcert.core.query import Witness
from lyapcert.core.rational import rationals
from lyapcert.core.result import Result, Verdict
from lyapcert.core.sets import Box
from lyapcert.encoders.properties import closure_query, least_query, with_inputs_replaced
from lyapcert.engines import portfolio, search
from lyapcert.engines.attack import best_states

_AT_ONCE = 64
"""The cases in one call of the engines."""
_SCREENED_CASES = 8
"""From this many cases on, zonotopes try them all at once. A smooth network always gets that try,
which may spare it the compiling of the search."""
_ROWS_AT_ONCE = 32
"""A case starts with so many of its rows, and takes in as many more whenever a state fails some."""
_DEEPENING_SECONDS = 5.0
_UNSTORABLE = (
    "it is satisfiable over the reals, but by so little that no input was found that also "
    "satisfies it at the model's own precision"
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Satisfiability(Result):
    """`proved` is unsat, and `refuted` is sat.

    Attributes:
        answer: The word that VNN-COMP uses.
        reason: Why the verdict is unknown.
    """

    answer: Literal["unsat", "sat", "timeout", "unknown"]
    counterexample: Assignment | None = None
    reason: str | None = None


def solve(network: Network, asked: Property, budget: Budget) -> Satisfiability:
    """Prove that no input meets `asked`, over the reals, or find one that does."""
    graph = network.graph
    if (graph.inputs, len(graph.outputs)) != asked.sizes:
        raise InputError(
            f"{network.name} has {graph.inputs} inputs and {len(graph.outputs)} outputs, but "
            f"{asked.name} declares {asked.sizes[0]} and {asked.sizes[1]}."
        )
    solver = _Solver(network, budget)
    try:
        found = solver.assignment(_cases(asked))
    except OutOfTime:
        found, solver.reason = None, budget.reason
    if found:
        x = np.array2string(found.x, separator=", ", threshold=12, max_line_width=10**6)
        ran = "and as the model runs" if solver.replayer.run else "though nothing ran the model"
        summary = f"sat. The input {x} meets the property over the reals, {ran}."
        return Satisfiability(
            verdict=Verdict.REFUTED, summary=summary, answer="sat", counterexample=found
        )
    if solver.reason is None:
        summary = "unsat. Over the reals, no input meets the property."
        return Satisfiability(verdict=Verdict.PROVED, summary=summary, answer="unsat")
    return undecided(solver.reason, budget)


def _cases(asked: Property) -> list[tuple[Case, Ranges]]:
    """Return the cases whose ranges are not empty. Those that share limits share their `Ranges`."""
    size, shared = asked.sizes[0], {id(case.limits): case.limits for case in asked.cases}
    ranges = {
        key: own for key, limits in shared.items() if not (own := Ranges(asked, size, limits)).empty
    }
    return [(case, ranges[id(case.limits)]) for case in asked.cases if id(case.limits) in ranges]


def undecided(reason: str, budget: Budget) -> Satisfiability:
    """Return the answer `timeout`, or `unknown` if time is left."""
    return Satisfiability(
        verdict=Verdict.UNKNOWN,
        summary=f"The property is undecided: {reason}.",
        advice="Allow more time."
        if budget.expired
        else "Loosen its thresholds, or shrink its box.",
        answer="timeout" if budget.expired else "unknown",
        reason=reason,
    )


class _Clause:
    """A case as the engines get it: without its equations, and with some of its inequalities.

    If those cannot hold, nor can all. The others are added when a state fails them (constraint
    generation), so a case may have thousands.

    Attributes:
        rows: The inequalities in use, as the case has them.
    """

    def __init__(self, graph: Graph, case: Case, ranges: Ranges) -> None:
        self.case, self.ranges, self.equations = case, ranges, Equations(case, ranges)
        self.rows = list(case.rows[:_ROWS_AT_ONCE])
        self.graph, self.box = graph, ranges.box
        if solved := self.equations.solved:
            self.graph = with_inputs_replaced(graph, solved)
            self.box = Box(ranges.box.lower, ranges.box.upper.copy())
            self.box.upper[list(solved)] = self.box.lower[list(solved)]

    def reduced(self, *more: Inequality) -> list[Inequality]:
        """Return `rows`, `more` and the eliminated inputs' limits, on the other variables."""
        if not (solved := self.equations.solved):
            return [*self.rows, *more]
        rows = map(self.equations.substituted, [*self.rows, *more, *self.ranges.rows(solved)])
        return [row for row in rows if row.terms or not row.holds(np.empty(0, object))]

    def take_in(self, unmet: list[Inequality]) -> bool:
        """Use more rows. Return whether any was new."""
        known = set(map(id, self.rows))
        new = [row for row in unmet if id(row) not in known][:_ROWS_AT_ONCE]
        self.rows += new
        return bool(new)


class _Solver:
    """Looks for assignments. Where it neither finds one nor rules it out, it sets `reason`."""

    def __init__(self, network: Network, budget: Budget) -> None:
        self._network, self._budget, self._graph = network, budget, without_zeros(network.graph)
        self.replayer = Replayer(network, self._graph)
        self.reason: str | None = None

    def assignment(self, cases: list[tuple[Case, Ranges]]) -> Assignment | None:
        graph, budget = self._graph, self._budget
        if not cases:
            return None
        boxes = [ranges.box for _, ranges in cases]
        cross_check(self._network, boxes[0])
        if (len(cases) >= _SCREENED_CASES or graph.smooth) and all(map(_few_inputs, boxes)):
            closed = ruled_out(graph, [(case.rows, ranges.box) for case, ranges in cases], budget)
            cases = list(compress(cases, ~closed))
        for some in batched(cases, _AT_ONCE, strict=False):
            clauses = [_Clause(graph, *case) for case in some]
            while clauses:
                if budget.expired:
                    self.reason = budget.reason
                    return None
                queries = [closure_query(c.graph, c.reduced(), c.box) for c in clauses]
                decision = portfolio.decide(queries, budget)
                if decision.verdict == Verdict.UNKNOWN:
                    self.reason = decision.reason
                if decision.witness is None or decision.index is None:
                    break
                clause = clauses.pop(decision.index)
                used = len(clause.rows)
                found, obstacle = self._realised(clause, decision.witness)
                if found:
                    return found
                if len(clause.rows) > used:
                    clauses.append(clause)
                else:
                    self.reason = obstacle or self.reason
        return None

    def _realised(self, clause: _Clause, witness: Witness) -> tuple[Assignment | None, str | None]:
        """Return an assignment, or why there is none if the clause is still undecided.

        A witness may sit on a boundary, or just outside one that its query had to round.
        """
        x, used = clause.equations.completed(witness.x), len(clause.rows)
        if (found := self._near(clause, x.astype(float))) or len(clause.rows) > used:
            return found, None
        if clause.take_in(unmet := self.replayer.unmet(clause.case.rows, x)):
            return None, None
        if (found := self._deepened(clause)) or len(clause.rows) > used:
            return found, None
        if not unmet and not np.logical_or(*clause.ranges.outside(x)).any():
            return None, _UNSTORABLE
        rows = clause.reduced(*clause.ranges.rows())
        lowest = [row for row in rows if row.strict] or rows[:1]
        others = [row for row in rows if row not in lowest]
        query = least_query(clause.graph, lowest, others, clause.box)
        decision = portfolio.decide([query], self._budget)
        if decision.witness is None:
            return None, decision.reason or None
        x = clause.equations.completed(decision.witness.x)
        return self._near(clause, x.astype(float)), _UNSTORABLE

    def _near(self, clause: _Clause, near: Floats) -> Assignment | None:
        """Return an assignment next to a state. Rows that fail there are taken in."""
        for x in clause.equations.states(near, self.replayer.dtype):
            if not np.logical_or(*clause.ranges.outside(x)).any():
                if not (unmet := self.replayer.unmet_as_run(clause.case.rows, x)):
                    cross_check(self._network, x.astype(float))
                    return Assignment(x.astype(float), self.replayer.outputs(x))
                clause.take_in([row for row in unmet if row.terms])
        return None

    def _deepened(self, clause: _Clause) -> Assignment | None:
        """Try the state at which the least of the rows is greatest."""
        if not (rows := clause.reduced()):
            return None
        query = least_query(clause.graph, rows, [], clause.box)
        budget = self._budget.within(_DEEPENING_SECONDS)
        deepest: Floats | None
        if portfolio.search_share(query) and _few_inputs(clause.box):
            query = portfolio.for_search(query)
            deepest = search.maximize([query], budget, relative=0.1, floor=0.0).x
        else:
            deepest = best_states(query.graph, clause.box, np.ones((1, 1, 1)), budget, 2)[0][0]
        if deepest is None:
            return None
        return self._near(clause, clause.equations.completed(rationals(deepest)).astype(float))


def _few_inputs(box: Box) -> bool:
    return box.dimension <= portfolio.SEARCH_INPUTS
