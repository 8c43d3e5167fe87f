"""Deciding a property case by case: a quick attack, then the engine that suits its size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lyapcert.analyses.bounds import SEARCH_INPUTS
from lyapcert.analyses.satisfiability.assignments import Assignment, Ranges, Replayer
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.properties import Case, Property
from lyapcert.core.query import Decision, Query, Witness
from lyapcert.core.result import Result, Verdict
from lyapcert.encoders.properties import closure_query, least_query
from lyapcert.engines import search
from lyapcert.engines.attack import attack_group, best_states
from lyapcert.engines.joining import join
from lyapcert.engines.pwl import branching

_SEARCH_SIGNALS = 4000
"""The search holds a graph densely, so larger ones go to the engine that branches on units."""
_AT_ONCE = 64
_FIRST_TURN = 4000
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
    shared = {id(case.limits): case.limits for case in asked.cases}
    ranges = {key: Ranges(asked, limits) for key, limits in shared.items()}
    empty = {key for key, own in ranges.items() if own.empty}
    cases = [(c, ranges[id(c.limits)]) for c in asked.cases if id(c.limits) not in empty]
    solver = _Solver(network, budget)
    for start in range(0, len(cases), _AT_ONCE):
        if found := solver.assignment(cases[start : start + _AT_ONCE]):
            x = np.array2string(found.x, separator=", ", threshold=12, max_line_width=10**6)
            summary = f"sat. The input {x} meets the property, exactly and as the model runs."
            return Satisfiability(
                verdict=Verdict.REFUTED, summary=summary, answer="sat", counterexample=found
            )
    if solver.reason is None:
        summary = "unsat. Over the reals, no input meets the property."
        return Satisfiability(verdict=Verdict.PROVED, summary=summary, answer="unsat")
    return Satisfiability(
        verdict=Verdict.UNKNOWN,
        summary=f"The property is undecided: {solver.reason}.",
        advice="Allow more time." if budget.expired else "Move its thresholds away from the tie.",
        answer="timeout" if budget.expired else "unknown",
        reason=solver.reason,
    )


def _attack_and_search(queries: Sequence[Query], budget: Budget) -> Decision:
    """Take turns of growing length: the search is slow to stumble on a small violating set."""
    groups, decision, level = join(queries), Decision(Verdict.UNKNOWN), 0
    while True:
        for group in groups:
            if refutation := attack_group(queries, group, budget, level):
                return refutation
        pause = _FIRST_TURN * 4**level
        decision = search.decide(queries, budget, resume=decision.remainders, pause=pause)
        if budget.expired or not decision.remainders:
            return decision
        level += 1


class _Solver:
    """Looks for assignments. Where it neither finds one nor rules it out, it sets `reason`."""

    def __init__(self, network: Network, budget: Budget) -> None:
        self._graph, self._budget, self._replayer = network.graph, budget, Replayer(network)
        self.reason: str | None = None

    def assignment(self, cases: list[tuple[Case, Ranges]]) -> Assignment | None:
        while cases:
            if self._budget.expired:
                self.reason = self._budget.reason
                return None
            queries = [closure_query(self._graph, case.rows, ranges.box) for case, ranges in cases]
            decision = self._decide(queries, cases[0][1])
            if decision.witness is None or decision.index is None:
                return None
            if found := self._realised(*cases.pop(decision.index), decision.witness):
                return found
        return None

    def _decide(self, queries: Sequence[Query], ranges: Ranges) -> Decision:
        if self._searchable(ranges):
            decision = _attack_and_search(queries, self._budget)
        else:
            decision = branching.decide(queries, self._budget)
        if decision.verdict == Verdict.UNKNOWN:
            self.reason = decision.reason
        return decision

    def _searchable(self, ranges: Ranges) -> bool:
        varying = (ranges.box.lower < ranges.box.upper).sum()
        return varying <= SEARCH_INPUTS and self._graph.signals <= _SEARCH_SIGNALS

    def _realised(self, case: Case, ranges: Ranges, witness: Witness) -> Assignment | None:
        """A witness may sit on a boundary, or just outside one that its query had to round."""
        found = self._replayer.assignment(case, ranges, witness.x.astype(float))
        if found or (found := self._deepened(case, ranges)):
            return found
        if self._replayer.exactly(case, ranges, witness.x) is None:
            if not self._searchable(ranges):
                self.reason = "it is within rounding of being satisfiable"
                return None
            rows = [*case.rows, *ranges.rows()]
            lowest = [row for row in rows if row.strict] or rows[:1]
            others = [row for row in rows if row not in lowest]
            decision = self._decide([least_query(self._graph, lowest, others, ranges.box)], ranges)
            if decision.witness is None:
                return None
            found = self._replayer.assignment(case, ranges, decision.witness.x.astype(float))
        self.reason = _UNSTORABLE
        return found

    def _deepened(self, case: Case, ranges: Ranges) -> Assignment | None:
        """Try the state at which the least of the rows is greatest."""
        if not case.rows:
            return None
        query = least_query(self._graph, case.rows, [], ranges.box)
        budget = self._budget.within(_DEEPENING_SECONDS)
        deepest: Floats | None
        if self._searchable(ranges):
            deepest = search.maximize([query], budget, relative=0.1, floor=0.0).x
        else:
            deepest = best_states(query.graph, ranges.box, np.ones((1, 1, 1)), budget, 2)[0][0]
        return None if deepest is None else self._replayer.assignment(case, ranges, deepest)
