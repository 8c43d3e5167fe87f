"""Proving or refuting queries: compiled walks, with exact arithmetic behind them."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.query import Decision, Query, Witness
from lyapcert.core.rational import rationals
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box, Directions
from lyapcert.engines.exact import OutOfReach, best_vertex, confirm, replay
from lyapcert.engines.search.basis import choose_basis, in_basis
from lyapcert.engines.search.entry import Outcome
from lyapcert.engines.search.rounds import Rounds, free_coordinates
from lyapcert.engines.search.tasks import Task
from lyapcert.engines.search.tree import PROVE, REFUTE, Goal, exact_cost

_IRRATIONAL = "the margin is within rounding, and a square root in the network has no exact value"


@dataclass(frozen=True, eq=False)
class Proof:
    """How one query was proved.

    Attributes:
        trees: The log (see `tree`) of its box, or of each face of the unit box in the order of
            `Directions.faces`. Empty if exact arithmetic decided the whole domain at once.
        basis: If set, the trees are over y, where the query's input is `basis @ y`. It is
            nonsingular.
    """

    trees: tuple[NDArray[np.int32], ...]
    basis: Floats | None = None


def decide(queries: Sequence[Query], budget: Budget, record: bool = False) -> Decision:
    """Prove all `queries`, or refute one with an exact witness. `record` keeps their `Proof`s."""
    return _Decider(queries, budget, record).decide() if queries else Decision(Verdict.PROVED)


def _listing_cost(query: Query) -> float:
    """Estimate, in nodes, the time that the exact path takes over a query's whole domain."""
    kinks, free = query.graph.kinks, free_coordinates(query)
    cost = exact_cost.py_func(kinks, free, 0)
    if isinstance(query.domain, Directions):
        # With few kinks a cone has about n rays, where a box has 2**n corners.
        cost *= min(1.0, max(1, kinks - free) / 2 ** (free / 2))
    return cost


class _Decider(Rounds):
    def __init__(self, queries: Sequence[Query], budget: Budget, record: bool) -> None:
        self.asked, self.record = queries, record
        self.bases = [
            choose_basis(query.secant or query.graph)
            if isinstance(query.domain, Directions)
            else None
            for query in queries
        ]
        super().__init__(list(map(in_basis, queries, self.bases)), budget, best_first=False)
        self.roots = [self.plant(index, record) for index in range(len(queries))]
        self.best = [-math.inf] * len(queries)
        self.obstacle: tuple[int, str] | None = None

    def goal(self, task: Task) -> Goal:
        return Goal(0.0, -math.inf, 0.0, 0.0, PROVE if task.blind else REFUTE, *self.limits(task))

    def decide(self) -> Decision:
        with closing(self.walks()) as walks:
            for task, outcome in walks:
                if witness := self.absorb(task, outcome):
                    return Decision(Verdict.REFUTED, task.index, witness, nodes=sum(self.nodes))
        nodes, tasks = sum(self.nodes), self.open_tasks()
        if self.obstacle is None and not tasks:
            return Decision(Verdict.PROVED, nodes=nodes, proofs=self.proofs())
        index, reason = self.obstacle or (tasks[0].index, self.budget.reason)
        upper = math.inf if self.obstacle else max(t.bound for t in tasks if t.index == index)
        return Decision(Verdict.UNKNOWN, index, None, reason, self.best[index], upper, nodes)

    def proofs(self) -> tuple[Proof, ...]:
        if not self.record:
            return ()
        return tuple(
            Proof(tuple(root.joined() for root in roots), basis if roots else None)
            for roots, basis in zip(self.roots, self.bases, strict=True)
        )

    def absorb(self, task: Task, outcome: Outcome) -> Witness | None:
        """Take in one walk, and return a witness if it leads to one."""
        index = task.index
        self.best[index] = max(self.best[index], outcome.best)
        if outcome.stopped:
            self.frontier.push(replace(task, blind=True))
            return self.replayed(index, rationals(np.asarray(outcome.point)))
        stalled = self.reopen(task, outcome)
        query, overhead = self.asked[index], self.limits(task)[1]
        cost = overhead + _listing_cost(query)
        if self.nodes[index] > cost or (stalled and cost < 8 * overhead):
            self.drop(index)
            self.roots[index] = []
            return self.exactly(index, query, query.domain)
        for leftover in stalled:
            if vertex := self.exactly(index, self.queries[index], leftover.box):
                x = self.unturned(index, vertex.x)
                return self.replayed(index, vertex.x) or Witness(x, vertex.value)
        return None

    def exactly(self, index: int, query: Query, domain: Box | Directions) -> Witness | None:
        """Return a witness in `domain`. With None the query holds there, or an obstacle is set."""
        try:
            vertex = best_vertex(query.graph, domain, self.budget, enough=0)
        except OutOfReach as limit:
            self.obstacle = self.obstacle or (index, str(limit))
            return None
        if query.graph.irrational:
            self.obstacle = self.obstacle or (index, _IRRATIONAL)
        return confirm(query, vertex)

    def unturned(self, index: int, point: Rationals) -> Rationals:
        """Return the input of the query as asked that a point of the search stands for."""
        basis = self.bases[index]
        return point if basis is None else rationals(basis) @ point

    def replayed(self, index: int, point: Rationals) -> Witness | None:
        """Replay a point, by preference rounded to float64, which users can paste."""
        x = self.unturned(index, point)
        rounded = x.astype(float)
        witness = replay(self.asked[index], rounded)
        return witness if witness or (rounded == x).all() else replay(self.asked[index], x)
