"""The open boxes of a search, and the record of those that are closed."""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lyapcert.core.sets import Box
from lyapcert.engines.search.walks import OPEN, PLAIN, STALLED

_MAX_BEST_FIRST = 100_000
"""Past this many open boxes the order is depth first, which bounds their number."""


@dataclass(eq=False)
class Subtree:
    """The log of one walk, and the subtrees that took the place of its leftovers.

    A walk on secants hands on all of its leftovers, and any other walk only the OPEN ones. Until
    it is walked, a subtree is one OPEN leaf.
    """

    log: NDArray[np.int32] = field(default_factory=lambda: np.array([OPEN], np.int32))
    secant: bool = False
    children: list[Subtree] = field(default_factory=list)

    def joined(self) -> tuple[NDArray[np.int32], list[Subtree]]:
        """Return the log of the whole tree, and the subtree that each of its OPEN leaves awaits."""
        if not self.children and self.log[0] != OPEN:
            return self.log, []
        unwalked = []
        parts: list[NDArray[np.int32]] = []
        waiting: list[Subtree | NDArray[np.int32]] = [self]
        while waiting:
            item = waiting.pop()
            if not isinstance(item, Subtree):
                parts.append(item)
                continue
            if item.log[0] == OPEN and not item.children:
                parts.append(item.log)
                unwalked.append(item)
                continue
            stalled = (item.log == STALLED) & item.secant
            first, *others = np.split(item.log, np.flatnonzero((item.log == OPEN) | stalled))
            parts.append(first)
            for child, rest in zip(item.children[::-1], others[::-1], strict=True):
                waiting += [rest[1:], child]
                if rest[0] == STALLED:
                    waiting.append(np.array([PLAIN], np.int32))
        return np.concatenate(parts), unwalked


@dataclass(frozen=True, eq=False)
class Task:
    """An open box of query `index`, on which the objective is at most `bound`.

    Attributes:
        generation: How many walks led to it.
        blind: A point found here did not replay, so only bounds and exact arithmetic are used.
        secant: It is bounded on the query's secant form.
        subtree: Where its log goes, if a proof is being recorded.
    """

    index: int
    box: Box
    bound: float = np.inf
    generation: int = 0
    blind: bool = False
    secant: bool = False
    subtree: Subtree | None = None


class Frontier:
    """A queue of tasks: untouched ones first, then the highest bound or the oldest generation."""

    def __init__(self, best_first: bool) -> None:
        self._best_first = best_first
        self._heap: list[tuple[int, float, int, Task]] = []
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._heap)

    def __iter__(self) -> Iterator[Task]:
        return (entry[-1] for entry in self._heap)

    def push(self, task: Task) -> None:
        if task.generation == 0:
            rank = 0, 0.0
        elif len(self) < _MAX_BEST_FIRST:
            rank = 2, -task.bound if self._best_first else task.generation
        else:
            rank = 1, -task.generation
        heapq.heappush(self._heap, (*rank, next(self._order), task))

    def take(self, count: int) -> list[Task]:
        return [heapq.heappop(self._heap)[-1] for _ in range(min(count, len(self)))]

    def drop(self, index: int) -> None:
        """Forget the tasks of one query."""
        self._heap = [entry for entry in self._heap if entry[-1].index != index]
        heapq.heapify(self._heap)
