"""The search over whole queries: rounds of compiled walks, with exact arithmetic behind them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.query import Decision, Maximum, Query, Witness
from lyapcert.core.rational import round_up
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box, Directions
from lyapcert.engines.exact import OutOfReach, best_vertex, confirm, replay
from lyapcert.engines.search.entry import Outcome
from lyapcert.engines.search.layout import MAX_NODES, compile_graph
from lyapcert.engines.search.tasks import Frontier, Subtree, Task
from lyapcert.engines.search.tree import MAXIMISE, OPEN, PROVE, REFUTE, Goal, exact_cost
from lyapcert.engines.search.workers import Workers

_ROUND = 256
_FIRST_EFFORT = 8e6
"""A walk's effort is its nodes times its program's weights. This much takes about 10 ms."""
_IRRATIONAL = "the margin is within rounding, and a square root in the network has no exact value"


@dataclass(frozen=True, eq=False)
class Proof:
    """How one query was proved.

    Attributes:
        trees: The log (see `tree`) of its box, or of each face of the unit box in the order of
            `Directions.faces`. Empty if exact arithmetic decided the whole domain at once.
        basis: If set, the trees are over y, where the query's input is `basis @ y`. It is
            triangular, with a positive diagonal.
    """

    trees: tuple[NDArray[np.int32], ...]
    basis: Floats | None = None


def decide(queries: Sequence[Query], budget: Budget, record: bool = False) -> Decision:
    """Prove all `queries`, or refute one with an exact witness. `record` keeps their `Proof`s."""
    if not queries:
        return Decision(Verdict.PROVED)
    return _Decider(queries, budget, record).decide()


def maximize(
    queries: Sequence[Query], budget: Budget, absolute: float = 0.0, relative: float = 1e-3
) -> Maximum:
    """Bracket the largest objective to within either tolerance, or as well as the budget allows."""
    if not queries:
        return Maximum(-math.inf, -math.inf, None, None)
    return _Maximizer(queries, budget, absolute, relative).maximize()


def _boxes(query: Query) -> list[Box]:
    return query.domain.faces() if isinstance(query.domain, Directions) else [query.domain]


def _free(query: Query) -> int:
    if isinstance(query.domain, Directions):
        return query.domain.size - 1
    return int((query.domain.lower < query.domain.upper).sum())


class _Search:
    """The rounds, which deciding and maximising share."""

    def __init__(self, queries: Sequence[Query], budget: Budget, best_first: bool) -> None:
        self.queries, self.budget = queries, budget
        self.programs = [compile_graph(query.graph, _free(query)) for query in queries]
        self.frontier = Frontier(best_first)
        self.nodes = [0] * len(queries)
        self.effort = 0

    def goal(self, task: Task) -> Goal:
        raise NotImplementedError

    def limits(self, task: Task) -> tuple[int, int]:
        """Return the nodes that a walk may take, and what it costs to start the exact path."""
        weights = len(self.programs[task.index].weights)
        nodes = int(_FIRST_EFFORT * 8 ** min(task.generation, 2) / weights)
        never = self.queries[task.index].graph.irrational
        return min(max(nodes, 64), MAX_NODES), 2**40 if never else 1000 + weights // 2

    def walks(self, workers: Workers) -> Iterator[tuple[Task, Outcome]]:
        """Yield finished walks until no task or no time is left. Small searches use no threads."""
        while self.frontier and not self.budget.expired:
            small = self.effort < _FIRST_EFFORT and all(
                64 * len(program.weights) < _FIRST_EFFORT for program in self.programs
            )
            tasks = self.frontier.take(1 if small else _ROUND)
            jobs = [(task, self.goal(task)) for task in tasks]
            outcomes = [workers.run_here(*jobs[0])] if small else workers.run(jobs)
            self.waiting = tasks[::-1]
            for task, outcome in zip(tasks, outcomes, strict=True):
                if outcome is None:
                    return
                self.nodes[task.index] += outcome.nodes
                self.effort += outcome.nodes * len(self.programs[task.index].weights)
                yield task, outcome
                self.waiting.pop()
                if not small:
                    open_boxes = len(self.frontier) + len(self.waiting)
                    self.budget.progress(f"{sum(self.nodes):,} nodes, {open_boxes:,} boxes open")

    waiting: list[Task] = []  # noqa: RUF012

    def open_tasks(self) -> list[Task]:
        return [*self.waiting, *self.frontier]

    def reopen(self, task: Task, outcome: Outcome) -> list[Box]:
        """Queue the boxes that a walk did not reach, and return those on which it stalled."""
        stalled = []
        if task.subtree is not None:
            task.subtree.log = outcome.log
        for leftover in outcome.leftovers:
            if leftover.kind != OPEN:
                stalled.append(leftover.box)
                continue
            subtree = None
            if task.subtree is not None:
                task.subtree.children.append(subtree := Subtree())
            generation = task.generation + 1
            self.frontier.push(
                Task(task.index, leftover.box, leftover.bound, generation, task.blind, subtree)
            )
        return stalled


class _Decider(_Search):
    def __init__(self, queries: Sequence[Query], budget: Budget, record: bool) -> None:
        super().__init__(queries, budget, best_first=False)
        self.record = record
        self.best = [-math.inf] * len(queries)
        self.roots: list[list[Subtree]] = [[] for _ in queries]
        self.settled: set[int] = set()
        self.obstacle: tuple[int, str] | None = None
        for index, query in enumerate(queries):
            for box in _boxes(query):
                self.roots[index].append(subtree := Subtree())
                self.frontier.push(Task(index, box, subtree=subtree if record else None))

    def goal(self, task: Task) -> Goal:
        return Goal(0.0, -math.inf, 0.0, 0.0, PROVE if task.blind else REFUTE, *self.limits(task))

    def decide(self) -> Decision:
        with Workers(self.programs, self.budget) as workers:
            for task, outcome in self.walks(workers):
                if witness := self.absorb(task, outcome):
                    return Decision(Verdict.REFUTED, task.index, witness, nodes=sum(self.nodes))
        if self.obstacle is None and not self.open_tasks():
            trees = (tuple(root.joined() for root in roots) for roots in self.roots)
            proofs = tuple(map(Proof, trees)) if self.record else ()
            return Decision(Verdict.PROVED, nodes=sum(self.nodes), proofs=proofs)
        index, reason = self.obstacle or (self.open_tasks()[0].index, self.budget.reason)
        bounds = [task.bound for task in self.open_tasks() if task.index == index]
        upper = max(bounds) if self.obstacle is None else math.inf
        return Decision(
            Verdict.UNKNOWN, index, None, reason, self.best[index], upper, sum(self.nodes)
        )

    def absorb(self, task: Task, outcome: Outcome) -> Witness | None:
        index, query = task.index, self.queries[task.index]
        if index in self.settled:
            return None
        self.best[index] = max(self.best[index], outcome.best)
        if outcome.stopped:
            self.frontier.push(replace(task, blind=True))
            return replay(query, np.asarray(outcome.point))
        domains: Sequence[Box | Directions] = self.reopen(task, outcome)
        cost = exact_cost.py_func(query.graph.kinks, _free(query), self.limits(task)[1])
        if self.nodes[index] > cost or (domains and cost < 8 * self.limits(task)[1]):
            self.frontier.drop(index)
            self.settled.add(index)
            self.roots[index], domains = [], [query.domain]
        return next(filter(None, (self.exactly(index, domain) for domain in domains)), None)

    def exactly(self, index: int, domain: Box | Directions) -> Witness | None:
        """Return a witness in `domain`. None means that the query holds there, or an obstacle."""
        query = self.queries[index]
        try:
            vertex = best_vertex(query.graph, domain, self.budget, enough=0)
        except OutOfReach as limit:
            self.obstacle = self.obstacle or (index, str(limit))
            return None
        if query.graph.irrational:
            self.obstacle = self.obstacle or (index, _IRRATIONAL)
        return confirm(query, vertex)


class _Maximizer(_Search):
    def __init__(
        self, queries: Sequence[Query], budget: Budget, absolute: float, relative: float
    ) -> None:
        super().__init__(queries, budget, best_first=True)
        self.absolute, self.relative = absolute, relative
        self.found = Maximum(-math.inf, -math.inf, None, None)
        for index, query in enumerate(queries):
            for box in _boxes(query):
                self.frontier.push(Task(index, box))

    def goal(self, task: Task) -> Goal:
        best = self.found.lower
        slack = max(self.absolute, self.relative * abs(best)) if best > -math.inf else 0.0
        return Goal(best + slack, best, self.absolute, self.relative, MAXIMISE, *self.limits(task))

    def maximize(self) -> Maximum:
        with Workers(self.programs, self.budget) as workers:
            for task, outcome in self.walks(workers):
                self.note(task.index, outcome.best, outcome.point, outcome.ceiling)
                self.reopen(task, outcome)
                for leftover in outcome.leftovers:
                    if leftover.kind != OPEN:
                        self.exactly(task, leftover.box, leftover.bound)
        upper = max([self.found.upper] + [task.bound for task in self.open_tasks()])
        return replace(self.found, upper=max(upper, self.found.lower), nodes=sum(self.nodes))

    def note(self, index: int, value: float, x: Floats | None, bound: float) -> None:
        if x is not None and value > self.found.lower:
            self.found = replace(self.found, lower=value, x=x, index=index)
        if bound > self.found.upper:
            self.found = replace(self.found, upper=bound)

    def exactly(self, task: Task, box: Box, bound: float) -> None:
        graph = self.queries[task.index].graph
        try:
            vertex = best_vertex(graph, box, self.budget)
        except OutOfReach:
            self.note(task.index, -math.inf, None, bound)
            return
        if vertex is not None:
            bound = bound if graph.irrational else round_up(vertex.value)
            self.note(task.index, float(vertex.value), vertex.x.astype(float), bound)
