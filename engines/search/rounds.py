"""The rounds of compiled walks that deciding and maximising share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.query import Query
from lyapcert.core.sets import Box, Directions
from lyapcert.engines.search.linear.packing import pack
from lyapcert.engines.search.quadratic.assembly import Instructions, assemble
from lyapcert.engines.search.tasks import Frontier, Subtree, Task
from lyapcert.engines.search.walks import MAX_NODES, OPEN, Goal, Leftover, Outcome
from lyapcert.engines.search.workers import Job, Program, Workers, kernels_ready

_ROUND = 256
_FIRST_EFFORT = 8e6
"""A walk's effort is its nodes times its program's weights. This much takes about 10 ms."""
_FEWEST_NODES = 64
_SURVEY_SECONDS = 2.0
_FINEST = 2.0**-56
"""The smooth search splits a coordinate down to this share of its largest magnitude."""


def root_boxes(query: Query) -> list[Box]:
    return query.domain.faces() if isinstance(query.domain, Directions) else [query.domain]


def free_coordinates(query: Query) -> int:
    if isinstance(query.domain, Directions):
        return query.domain.size - 1
    return query.domain.dimension


def _share(box: Box, domain: Box | Directions) -> float:
    """Return the share of the domain, or of its face, that `box` fills."""
    free = box.free
    return float(
        np.prod(box.radius[free] / (domain.radius[free] if isinstance(domain, Box) else 1))
    )


class Rounds(ABC):
    """The open tasks of some queries, and the work spent on them."""

    def __init__(self, queries: Sequence[Query], budget: Budget, best_first: bool) -> None:
        self.queries, self.budget = list(queries), budget
        self.frontier = Frontier(best_first)
        self.nodes = [0] * len(queries)
        self._programs = _compile(queries)
        self._running: dict[Task, tuple[Job, Future[Outcome | None]]] = {}
        self._effort = 0
        self._surveys = [(time.monotonic(), 0.0, 0)]

    @abstractmethod
    def goal(self, task: Task) -> Goal:
        """Return what the walk on `task` is to do."""

    def queue(self, index: int, record: bool = False) -> list[Subtree]:
        """Queue the whole domain of a query. With `record`, return the roots of its proof."""
        query, roots = self.queries[index], []
        for box in root_boxes(query):
            roots += [Subtree()] if record else []
            subtree = roots[-1] if record else None
            self.frontier.push(Task(index, box, secant=query.secant is not None, subtree=subtree))
        return roots

    def restart(self, index: int, query: Query, record: bool) -> list[Subtree]:
        """Put another `query` in the place of one, and `queue` it."""
        self.drop(index)
        self.queries[index] = query
        self._programs |= {(index, secant): p for (_, secant), p in _compile([query]).items()}
        return self.queue(index, record)

    def limits(self, task: Task) -> tuple[int, int]:
        """Return the nodes that a walk may take, and what it costs to start the exact path."""
        weights = self._program(task).cost
        nodes = int(_FIRST_EFFORT * 8 ** min(task.generation, 2) / weights)
        never = self.queries[task.index].graph.irrational
        return min(max(nodes, _FEWEST_NODES), MAX_NODES), 2**40 if never else 1000 + weights // 2

    def seconds(self, task: Task, nodes: int) -> float:
        """Estimate the time of `nodes` like those of `task`. A clock would make runs differ."""
        return 0.01 * nodes * self._program(task).cost / _FIRST_EFFORT

    def walks(self) -> Generator[tuple[Task, Outcome]]:
        """Yield finished walks until no task or no time is left. Small searches use no threads."""
        programs = list(self._programs.values())
        if not kernels_ready(programs, self.budget):
            return
        quick = all(_FEWEST_NODES * program.cost < _FIRST_EFFORT for program in programs)
        with Workers(programs, self.budget) as workers:
            while self.frontier and not self.budget.expired:
                small = quick and self._effort < _FIRST_EFFORT
                tasks = self.frontier.take(1 if small else _ROUND)
                jobs = [(self._program(t), t.box, t.bound, self.goal(t)) for t in tasks]
                started = zip(jobs, workers.start(jobs, here=small), strict=True)
                self._running = dict(zip(tasks, started, strict=True))
                while self._running:
                    task = next(iter(self._running))
                    if (outcome := workers.outcome(*self._running[task])) is None:
                        return
                    del self._running[task]
                    self.nodes[task.index] += outcome.nodes
                    self._effort += outcome.nodes * self._program(task).cost
                    yield task, outcome
                    if not small:
                        self._report()

    def _report(self) -> None:
        """Show the work so far, and the time left if things go on as in the last third of it.

        The open volume falls too quickly at first, so the number of open boxes counts too.
        """
        now, tasks = time.monotonic(), len(self.frontier) + len(self._running)
        if now > self._surveys[-1][0] + _SURVEY_SECONDS:
            volume = sum(_share(t.box, self.queries[t.index].domain) for t in self.open_tasks())
            self._surveys.append((now, volume, tasks))
        then, *before = self._surveys[2 * (len(self._surveys) - 1) // 3]
        latest, *left = self._surveys[-1]
        rests = [(latest - then) * b / (a - b) for a, b in zip(before, left, strict=True) if a > b]
        guess = "about" if len(rests) == len(left) else "over"
        rest = f", {guess} {max(rests):,.0f} s left" if rests else ""
        self.budget.progress(f"{sum(self.nodes):,} nodes, {tasks:,} boxes open{rest}")

    def open_tasks(self) -> list[Task]:
        return [*self._running, *self.frontier]

    def drop(self, index: int) -> None:
        """Forget the tasks of one query."""
        self.frontier.drop(index)
        for task in [task for task in self._running if task.index == index]:
            self._running.pop(task)[1].cancel()

    def reopen(self, task: Task, outcome: Outcome) -> None:
        """Queue the leftovers that more walks may close.

        Secants do not converge next to a kink, so where they stall the plain graph takes over.
        """
        if task.subtree is not None:
            task.subtree.log, task.subtree.secant = outcome.log, task.secant
        for leftover in outcome.leftovers:
            if leftover.kind == OPEN or task.secant:
                subtree = None
                if task.subtree is not None:
                    task.subtree.children.append(subtree := Subtree())
                secant = task.secant and leftover.kind == OPEN
                child = replace(task, box=leftover.box, bound=leftover.bound, secant=secant)
                self.frontier.push(replace(child, generation=task.generation + 1, subtree=subtree))

    @staticmethod
    def stalled(task: Task, outcome: Outcome) -> list[Leftover]:
        """Return the leftovers that need exact arithmetic."""
        return [] if task.secant else [left for left in outcome.leftovers if left.kind != OPEN]

    def _program(self, task: Task) -> Program:
        return self._programs[task.index, task.secant]


def _compile(queries: Sequence[Query]) -> dict[tuple[int, bool], Program]:
    """Lay out each query's graph, and its secant form. Queries on one graph share its program."""
    programs = {}
    shared: dict[tuple[Graph, int], Program] = {}
    for index, query in enumerate(queries):
        for secant, graph in ((False, query.graph), (True, query.secant)):
            if graph is not None:
                key = graph, free_coordinates(query)
                if key not in shared:
                    sparse = query.graph.smooth or query.sparse
                    shared[key] = _assemble(graph, queries) if sparse else pack(*key)
                programs[index, secant] = shared[key]
    return programs


def _assemble(graph: Graph, queries: Sequence[Query]) -> Instructions:
    boxes = [query.domain for query in queries if graph in (query.graph, query.secant)]
    if not all(isinstance(box, Box) for box in boxes):
        raise TypeError("A smooth graph is not homogeneous, so its domain must be a box.")
    corners = [corner for box in boxes for corner in (box.lower, box.upper)]  # type: ignore[union-attr]
    return assemble(graph, _FINEST * np.abs(corners).max(0))
