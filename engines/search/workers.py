"""Running a round of walks on threads, or on a cluster.

A round's tasks and goals are fixed before it starts, and its outcomes are read in order, so the
answer does not depend on the number of threads or on their timing.
"""

import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import cache, cached_property, partial
from importlib.metadata import version
from typing import Any
from weakref import WeakSet

import numpy as np

from lyapcert.core.arrays import Ints
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.sets import Box
from lyapcert.engines.search.linear import entry as linear
from lyapcert.engines.search.linear.layout import Workspace
from lyapcert.engines.search.linear.packing import PackedGraph, allocate
from lyapcert.engines.search.quadratic import tree as quadratic
from lyapcert.engines.search.quadratic.assembly import Instructions
from lyapcert.engines.search.walks import Goal, Outcome

type Program = PackedGraph | Instructions
"""A graph as the piecewise linear or the smooth search reads it."""
type Job = tuple[Program, Box, float, Goal]
"""A walk: its program, its box, a bound on the objective there, and its goal."""

_POLL_SECONDS = 0.05
_PARCELS = 8
"""Tasks in one round for each thread of a cluster."""
_MEMORY = 600e6
"""Bytes that the threads' workspaces may take together."""


def kernels_ready(programs: list[Program], budget: Budget) -> bool:
    """Load or compile what `programs` need. Return False if the budget ended first."""
    if all(isinstance(program, PackedGraph) for program in programs):
        return linear.KERNEL.ready(budget)
    # A smooth proof asks piecewise linear questions too, so the two compile side by side.
    linear.KERNEL.start()
    if not quadratic.KERNEL.ready(budget):
        return False
    return all(isinstance(p, Instructions) for p in programs) or linear.KERNEL.ready(budget)


class _Walker:
    """Runs walks on one thread, and gives up when `abort` is set."""

    def __init__(self, programs: list[Program], abort: Ints) -> None:
        self._programs, self._abort = programs, abort

    @cached_property
    def _workspace(self) -> Workspace:
        return allocate([p for p in self._programs if isinstance(p, PackedGraph)], self._abort)

    def __call__(self, program: Program, box: Box, bound: float, goal: Goal) -> Outcome | None:
        if isinstance(program, PackedGraph):
            return linear.search_box(self._workspace, program, box, bound, goal)
        return quadratic.search_box(self._abort, program, box, bound, goal)


class Workers:
    """A context in which walks run. Leaving it stops those that are under way."""

    def __init__(self, programs: list[Program], budget: Budget) -> None:
        self._programs, self._budget = programs, budget
        self._abort = np.zeros(1, np.int64)
        self._shared: dict[Program, object] = {}
        self._parcels: WeakSet[Future[Any]] = WeakSet()
        self._local = threading.local()
        largest = max(1, *(program.weights.nbytes for program in programs))
        self._pool = ThreadPoolExecutor(max(1, min(budget.threads, int(_MEMORY / (4 * largest)))))

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        self._abort[0] = 1
        for parcel in list(self._parcels):
            parcel.cancel()
        self._pool.shutdown(cancel_futures=True)

    def _run(self, job: Job) -> Outcome | None:
        if not hasattr(self._local, "walker"):
            self._local.walker = _Walker(self._programs, self._abort)
        return self._local.walker(*job)

    def start(self, jobs: list[Job], here: bool) -> list[Future[Outcome | None]]:
        """Start walks. `here` runs them on this thread, which then cannot watch the budget."""
        if not here and (self._budget.cluster is None or self._budget.cluster.gone):
            return [self._pool.submit(self._run, job) for job in jobs]
        futures: list[Future[Outcome | None]] = [Future() for _ in jobs]
        for job, future in zip(jobs, futures, strict=True):
            future.set_running_or_notify_cancel()
            if here:
                future.set_result(self._run(job))
        if not here:
            size = 1 + len(jobs) // (_PARCELS * self._budget.cluster.threads)
            for start in range(0, len(jobs), size):
                self._send(jobs[start : start + size], futures[start : start + size])
        return futures

    def _send(self, jobs: list[Job], futures: list[Future[Outcome | None]]) -> None:
        """Send several walks as one task: most are shorter than the scheduler's time for each."""
        cluster = self._budget.cluster
        for program, *_ in jobs:
            if program not in self._shared:
                self._shared[program] = cluster.share(program)
        task = partial(_run_remotely, _release(), [job[1:] for job in jobs])
        parcel = cluster.submit(task, [self._shared[job[0]] for job in jobs])
        self._parcels.add(parcel)
        parcel.add_done_callback(partial(_unpack, futures))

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
    release: str, walks: list[tuple[Box, float, Goal]], programs: list[Program]
) -> list[Outcome | None]:
    if release != _release():
        raise InputError("A worker has another release of lyapcert. Install the same one on all.")
    walker = _Walker(programs, np.zeros(1, np.int64))
    return [walker(program, *walk) for program, walk in zip(programs, walks, strict=True)]


def _unpack(futures: list[Future[Outcome | None]], parcel: Future[list[Outcome | None]]) -> None:
    error = CancelledError() if parcel.cancelled() else parcel.exception()
    for index, future in enumerate(futures):
        if error is None:
            future.set_result(parcel.result()[index])
        else:
            future.set_exception(error)
