"""The time and the threads that an analysis may use, and where it reports progress."""

import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any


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

    def within(self, seconds: float) -> Budget:
        """Return a budget that ends after `seconds`, or with this one."""
        return replace(self, deadline=min(self.deadline, time.monotonic() + seconds))
