"""Running a round of walks on threads, or on a cluster.

A round's tasks and goals are fixed before it starts, and its outcomes are read in order, so the
answer does not depend on the number of threads or on their timing.
"""

import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from importlib.metadata import version
from typing import TypeAlias

import numpy as np

from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.sets import Box
from lyapcert.engines.search.entry import Outcome, search_box
from lyapcert.engines.search.programs import Program, allocate
from lyapcert.engines.search.tree import Goal

Job: TypeAlias = tuple[Program, Box, float, Goal]
"""The arguments of `search_box`, after the workspace."""

_POLL_SECONDS = 0.05
_MEMORY = 600e6
"""Bytes that the threads' workspaces may take together."""


class Workers:
    """A context in which walks run. Leaving it stops those that are under way."""

    def __init__(self, programs: list[Program], budget: Budget) -> None:
        self._programs, self._budget = programs, budget
        self._abort = np.zeros(1, np.int64)
        self._shared: dict[Program, object] = {}
        self._local = threading.local()
        largest = max(program.weights.nbytes for program in programs)
        self._pool = ThreadPoolExecutor(max(1, min(budget.threads, int(_MEMORY / (4 * largest)))))

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        self._abort[0] = 1
        self._pool.shutdown(cancel_futures=True)

    def _run(self, job: Job) -> Outcome | None:
        if not hasattr(self._local, "work"):
            self._local.work = allocate(self._programs, self._abort)
        return search_box(self._local.work, *job)

    def start(self, job: Job, here: bool) -> Future[Outcome | None]:
        """Start a walk. `here` runs it on this thread, which then cannot watch the budget."""
        if here:
            done: Future[Outcome | None] = Future()
            done.set_result(self._run(job))
            return done
        cluster, (program, *rest) = self._budget.cluster, job
        if cluster is None:
            return self._pool.submit(self._run, job)
        if program not in self._shared:
            self._shared[program] = cluster.share(program)
        return cluster.submit(_run_remotely, _release(), self._shared[program], *rest)

    def outcome(self, job: Job, future: Future[Outcome | None]) -> Outcome | None:
        """Wait for a walk. Return None if the budget ends first."""
        cluster = self._budget.cluster
        while not self._budget.expired:
            done = future.done() or bool(wait([future], _POLL_SECONDS).done)
            if cluster is not None and cluster.lost(future):
                cluster, future = None, self._pool.submit(self._run, job)
            elif done:
                return future.result()
        return None


@cache
def _release() -> str:
    return version("lyapcert")


def _run_remotely(
    release: str, program: Program, box: Box, bound: float, goal: Goal
) -> Outcome | None:
    if release != _release():
        raise InputError("A worker has another release of lyapcert. Install the same one on all.")
    return search_box(allocate([program], np.zeros(1, np.int64)), program, box, bound, goal)
