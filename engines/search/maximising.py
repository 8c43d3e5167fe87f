"""Bracketing the largest objective of some queries."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.query import Maximum, Query
from lyapcert.core.rational import round_up
from lyapcert.engines.exact import OutOfReach, best_vertex
from lyapcert.engines.search.rounds import Rounds
from lyapcert.engines.search.tasks import Task
from lyapcert.engines.search.walks import MAXIMISE, Goal, Leftover
from lyapcert.engines.witnesses import examine

_SAME_STALL = 1e-6
"""A box whose bound is within this share of a stalled one would only stall too."""


def maximize(
    queries: Sequence[Query],
    budget: Budget,
    absolute: float = 0.0,
    relative: float = 1e-3,
    floor: float = -math.inf,
) -> Maximum:
    """Bracket the largest objective to within either tolerance, or as well as the budget allows.

    Objectives up to `floor` are of no interest: if none is found above it, the answer has no state
    and `floor` for its lower end.
    """
    start = Maximum(float(floor), float(floor), None, None)
    if not queries:
        return start
    return _Maximizer(queries, budget, float(absolute), float(relative), start).maximize()


class _Maximizer(Rounds):
    def __init__(
        self,
        queries: Sequence[Query],
        budget: Budget,
        absolute: float,
        relative: float,
        start: Maximum,
    ) -> None:
        super().__init__(queries, budget, best_first=True)
        self.absolute, self.relative, self.found = absolute, relative, start
        self.stalled_at = -math.inf
        """A bound that splitting cannot lower, so that no box under it is worth more work."""
        for index in range(len(queries)):
            self.queue(index)

    def goal(self, task: Task) -> Goal:
        best = self.found.lower
        slack = max(self.absolute, self.relative * abs(best)) if best > -math.inf else 0.0
        threshold = max(best + slack, self.stalled_at)
        return Goal(threshold, best, self.absolute, self.relative, MAXIMISE, *self.limits(task))

    def maximize(self) -> Maximum:
        for task, outcome in self.walks():
            self.note(task.index, outcome.best, outcome.point, outcome.ceiling)
            self.reopen(task, outcome)
            for leftover in self.stalled(task, outcome):
                self.exactly(task.index, leftover)
        upper = max(self.found.upper, self.found.lower, *(task.bound for task in self.open_tasks()))
        return replace(self.found, upper=upper, nodes=sum(self.nodes))

    def note(self, index: int, value: float, x: Floats | None, bound: float) -> None:
        if x is not None and value > self.found.lower:
            self.found = replace(self.found, lower=value, x=x, index=index)
        if bound > self.found.upper:
            self.found = replace(self.found, upper=bound)

    def exactly(self, index: int, leftover: Leftover) -> None:
        graph = self.queries[index].graph
        if graph.smooth:
            examine(self.queries[index], leftover.box, leftover.bound < math.inf)
            self.note(index, -math.inf, None, leftover.bound)
            above = leftover.bound + _SAME_STALL * abs(leftover.bound)
            self.stalled_at = max(self.stalled_at, above)
            if leftover.bound == math.inf:
                self.drop(index)
            return
        try:
            vertex = best_vertex(graph, leftover.box, self.budget)
        except OutOfReach:
            self.note(index, -math.inf, None, leftover.bound)
            return
        if vertex is not None:
            bound = leftover.bound if graph.irrational else round_up(vertex.value)
            self.note(index, float(vertex.value), vertex.x.astype(float), bound)
