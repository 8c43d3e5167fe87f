"""Proving or refuting queries: compiled walks, with exact arithmetic behind them."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.query import Decision, Query, Witness
from lyapcert.core.rational import rationals
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box, Directions
from lyapcert.engines.exact import OutOfReach, best_vertex, confirm
from lyapcert.engines.search.basis import choose_basis, choose_shear, in_basis
from lyapcert.engines.search.linear.tree import exact_cost
from lyapcert.engines.search.rounds import Rounds, free_coordinates, root_boxes
from lyapcert.engines.search.tasks import Subtree, Task
from lyapcert.engines.search.walks import OPEN, PROVE, REFUTE, Goal, Outcome
from lyapcert.engines.shallow import Settled, Shortcuts
from lyapcert.engines.witnesses import examine, replay

_IRRATIONAL = "the margin is within rounding, and a square root in the network has no exact value"
_MAX_TIES = 64
"""After so many smooth boxes have stalled, the search for a counterexample elsewhere ends."""


@dataclass(frozen=True, eq=False)
class Proof:
    """How one query was proved.

    Attributes:
        trees: The log (see `walks`) of its box, or of each face of the unit box in the order of
            `Directions.faces`. Empty if exact arithmetic decided the whole domain at once.
        basis: If set, the trees are over y, where the query's input is `basis @ y`: see
            `in_basis`. It is nonsingular.
        shares: If set, the guess with which `shallow.dominance` closed the whole domain.
    """

    trees: tuple[NDArray[np.int32], ...]
    basis: Floats | None = None
    shares: Floats | None = None


@dataclass(frozen=True, eq=False)
class Remainder:
    """What is left of one query: it holds if it holds on the boxes of `tasks`.

    If the proof was being recorded, the tasks are the OPEN leaves of its trees, in order.
    """

    proof: Proof
    tasks: tuple[Task, ...]


def decide(
    queries: Sequence[Query],
    budget: Budget,
    record: bool = False,
    resume: Sequence[Remainder] = (),
    pause: float = math.inf,
) -> Decision:
    """Prove all `queries`, or refute one with an exact witness.

    `record` keeps their `Proof`s. `resume` takes the `remainders` of an earlier decision on the
    same queries with the same `record`, and trusts them. After about `pause` nodes it stops as if
    the time had run out.
    """
    if not queries:
        return Decision(Verdict.PROVED)
    return _Decider(queries, budget, record, resume).decide(pause)


def _basis(query: Query) -> Floats | None:
    homogeneous = isinstance(query.domain, Directions)
    return choose_basis(query.secant or query.graph) if homogeneous else None


@np.errstate(all="ignore")
def _distinct_kinks(query: Query) -> int:
    """Estimate the kinks, counting once those whose inputs are multiples of each other."""
    graph = query.graph
    z = graph.trace(query.domain.sample(np.random.default_rng(0), 16))[0][graph.kink_signals]
    largest = np.take_along_axis(z, np.abs(z).argmax(1)[:, None], 1)
    return len(set(map(tuple, np.round(z / largest, 9).tolist())))


def _listing_cost(query: Query) -> float:
    """Estimate, in nodes, the time that the exact path takes over a query's whole domain."""
    kinks, free = _distinct_kinks(query), free_coordinates(query)
    cost = exact_cost.py_func(kinks, free, 0)
    if isinstance(query.domain, Directions):
        # With few kinks a cone has about n rays, where a box has 2**n corners.
        cost *= min(1.0, max(1, kinks - free) / 2 ** (free / 2))
    return cost


class _Decider(Rounds):
    def __init__(
        self, queries: Sequence[Query], budget: Budget, record: bool, resume: Sequence[Remainder]
    ) -> None:
        self.asked, self.record = queries, record
        self.bases = [rest.proof.basis for rest in resume] or list(map(_basis, queries))
        super().__init__(
            list(map(in_basis, queries, self.bases, strict=True)), budget, best_first=False
        )
        self.roots = [self.requeue(rest) for rest in resume] or [
            self.queue(index, record) for index in range(len(queries))
        ]
        self.shares = [rest.proof.shares for rest in resume] or [None] * len(queries)
        self.shortcuts = [None if q.graph.smooth else Shortcuts(q) for q in queries]
        self.listing_cost = cache(_listing_cost)
        self.stalls, self.ties = [0] * len(queries), 0
        self.basis_chosen: set[int] = set()
        """The smooth queries whose coordinates have been chosen."""
        self.best = [-math.inf] * len(queries)
        self.obstacle: tuple[int, str] | None = None

    def requeue(self, rest: Remainder) -> list[Subtree]:
        """Queue what is left of a query, and return the roots of its proof."""
        roots = [
            Subtree(log, children=[Subtree() for _ in np.flatnonzero(log == OPEN)])
            for log in rest.proof.trees
        ]
        subtrees = (child for root in roots for child in root.children)
        for task in rest.tasks:
            self.frontier.push(replace(task, subtree=next(subtrees, None)))
        return roots

    def goal(self, task: Task) -> Goal:
        return Goal(0.0, -math.inf, 0.0, 0.0, PROVE if task.blind else REFUTE, *self.limits(task))

    def decide(self, pause: float) -> Decision:
        with closing(self.walks()) as walks:
            for task, outcome in walks:
                if witness := self.absorb(task, outcome):
                    return Decision(Verdict.REFUTED, task.index, witness, nodes=sum(self.nodes))
                if sum(self.nodes) >= pause or self.ties >= _MAX_TIES:
                    break
        nodes, tasks = sum(self.nodes), self.open_tasks()
        if self.obstacle is None and not tasks:
            proofs = tuple(rest.proof for rest in self.remainders()) if self.record else ()
            return Decision(Verdict.PROVED, nodes=nodes, proofs=proofs)
        index, reason = self.obstacle or (tasks[0].index, self.budget.reason)
        upper = math.inf if self.obstacle else max(t.bound for t in tasks if t.index == index)
        open_query = Decision(Verdict.UNKNOWN, index, None, reason, self.best[index], upper, nodes)
        return open_query if self.obstacle else replace(open_query, remainders=self.remainders())

    def remainders(self) -> tuple[Remainder, ...]:
        remainders = []
        for index, roots in enumerate(self.roots):
            tasks = [task for task in self.open_tasks() if task.index == index]
            joined = [root.joined() for root in roots]
            if roots:
                awaited = {task.subtree: task for task in tasks}
                tasks = [awaited[subtree] for _, unwalked in joined for subtree in unwalked]
            basis = self.bases[index] if roots or tasks else None
            proof = Proof(tuple(log for log, _ in joined), basis, self.shares[index])
            remainders.append(Remainder(proof, tuple(tasks)))
        return tuple(remainders)

    def absorb(self, task: Task, outcome: Outcome) -> Witness | None:
        """Take in one walk, and return a witness if it leads to one."""
        self.best[task.index] = max(self.best[task.index], outcome.best)
        if outcome.stopped:
            self.frontier.push(replace(task, blind=True))
            return self.replayed(task.index, rationals(np.asarray(outcome.point)))
        try:
            return self.finish(task, outcome)
        except OutOfReach as limit:
            if self.budget.expired:
                self.frontier.push(task)
            else:
                self.obstacle = self.obstacle or (task.index, str(limit))
                self.reopen(task, outcome)
            return None

    def finish(self, task: Task, outcome: Outcome) -> Witness | None:
        """Decide exactly what the walk stalled on, or the whole query if that is now cheaper."""
        index, stalled = task.index, self.stalled(task, outcome)
        query, overhead = self.asked[index], self.limits(task)[1]
        if (shortcuts := self.shortcuts[index]) is None:
            return self.finish_smooth(task, outcome)
        self.stalls[index] += len(stalled)
        # A stall is the sign of a tie, and one tie seldom comes alone.
        worth = self.nodes[index] + (overhead * (64 + self.stalls[index]) if stalled else 0)
        settled = shortcuts.within(self.seconds(task, worth), self.budget)
        if settled is None and worth > overhead and worth > overhead + self.listing_cost(query):
            settled = Settled(self.exactly(index, query, query.domain))
        if settled is not None:
            self.drop(index)
            self.roots[index], self.shares[index] = [], settled.shares
            return settled.witness
        for leftover in stalled:
            if vertex := self.exactly(index, self.queries[index], leftover.box):
                x = self.as_asked(index, vertex.x)
                return self.replayed(index, vertex.x) or Witness(x, vertex.value)
        self.reopen(task, outcome)
        return None

    def finish_smooth(self, task: Task, outcome: Outcome) -> Witness | None:
        """No exact arithmetic stands behind a smooth walk, so a box that stalls stays undecided."""
        index, sheared = task.index, self.bases[task.index] is not None
        for leftover in self.stalled(task, outcome):
            bounded = leftover.bound < math.inf
            if sheared and not bounded:
                # Sheared boxes reach past the walls, where a unit may be undefined.
                self.change_basis(index, None)
                return None
            found = examine(self.queries[index], leftover.box, bounded)
            if found and (witness := self.replayed(index, found.x)):
                return witness
            cause = "the margin is within rounding" if bounded else "the numbers overflow"
            x = self.as_asked(index, rationals(leftover.box.centre)).astype(float)
            place = ", ".join(f"{value:.6g}" for value in x)
            self.obstacle = self.obstacle or (index, f"{cause} near ({place})")
            self.ties += 1
        self.reopen(task, outcome)
        long = self.nodes[index] >= self.limits(replace(task, generation=0))[0]
        if long and not sheared and index not in self.basis_chosen:
            self.basis_chosen.add(index)
            (box,) = root_boxes(self.asked[index])
            if (shear := choose_shear(self.asked[index].graph, box)) is not None:
                self.change_basis(index, shear)
        return None

    def change_basis(self, index: int, basis: Floats | None) -> None:
        """Start a query again in other coordinates, for good."""
        self.basis_chosen.add(index)
        self.bases[index] = basis
        self.roots[index] = self.restart(index, in_basis(self.asked[index], basis), self.record)

    def exactly(self, index: int, query: Query, domain: Box | Directions) -> Witness | None:
        """Return a witness in `domain`. With None the query holds there, or an obstacle is set."""
        vertex = best_vertex(query.graph, domain, self.budget, enough=0)
        if query.graph.irrational:
            self.obstacle = self.obstacle or (index, _IRRATIONAL)
        return confirm(query, vertex)

    def as_asked(self, index: int, point: Rationals) -> Rationals:
        """Return the input of the query as asked that a point of the search stands for."""
        basis = self.bases[index]
        return point if basis is None else rationals(basis) @ point

    def replayed(self, index: int, point: Rationals) -> Witness | None:
        """Replay a point, by preference rounded to float64, which users can paste."""
        x = self.as_asked(index, point)
        rounded = x.astype(float)
        witness = replay(self.asked[index], rounded)
        return witness if witness or (rounded == x).all() else replay(self.asked[index], x)
