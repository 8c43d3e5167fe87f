"""The time and the threads that an analysis may use, and where it reports progress."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from lyapcert.core.errors import OutOfTime

FLOPS_PER_SECOND = 2e10
"""A cautious rate for one thread of BLAS."""
_GRACE = 0.5
"""Seconds by which such work may outlast a budget."""


def available_cores() -> int:
    """Return the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@dataclass(frozen=True)
class Budget:
    """Long loops poll `expired`, and then return the best that they have.

    Attributes:
        deadline: On the clock of `time.monotonic`.
        progress: Takes one line of status; it may be called often.
        interrupt: Set on Ctrl-C.
        cluster: If set, long searches run on its workers and not on `threads`. It is an
            `adapters.cluster.Cluster`.
    """

    deadline: float = math.inf
    threads: int = 1
    progress: Callable[[str], None] = lambda _: None
    interrupt: threading.Event = field(default_factory=threading.Event)
    cluster: Any = None

    @property
    def remaining(self) -> float:
        """Seconds left."""
        return 0.0 if self.interrupt.is_set() else max(0.0, self.deadline - time.monotonic())

    @property
    def expired(self) -> bool:
        return self.remaining == 0

    @property
    def reason(self) -> str:
        """Why an expired budget ended."""
        return "it was interrupted" if self.interrupt.is_set() else "the time ran out"

    def affords(self, flops: float) -> bool:
        """Whether dense linear algebra of that cost, which cannot be polled, should end in time."""
        return flops < FLOPS_PER_SECOND * (self.remaining + _GRACE)

    def within(self, seconds: float) -> Budget:
        """Return a budget that ends after `seconds`, or with this one."""
        return replace(self, deadline=min(self.deadline, time.monotonic() + seconds))

    def at_least(self, seconds: float) -> Budget:
        """Return this budget or, if less of it is left, one of `seconds` that ignores Ctrl-C."""
        if self.remaining > seconds:
            return self
        return replace(self, deadline=time.monotonic() + seconds, interrupt=threading.Event())

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make this the budget that `checkpoint` polls, within the block and on this thread."""
        token = _APPLIED.set(self)
        try:
            yield
        finally:
            _APPLIED.reset(token)


_APPLIED: ContextVar[Budget] = ContextVar("budget")
_UNLIMITED = Budget()


def applied_budget() -> Budget:
    """Return the budget of the run in progress, or one without limits."""
    return _APPLIED.get(_UNLIMITED)


def checkpoint(activity: str) -> None:
    """Raise `OutOfTime` once the applied budget has expired.

    This is for work such as reading a file, whose unfinished part is of no use.
    """
    if (budget := applied_budget()).expired:
        raise OutOfTime(f"{budget.reason.capitalize()} while {activity}.")
