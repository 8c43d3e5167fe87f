"""CPU time, which other work on the machine hardly disturbs."""

import time
from collections.abc import Callable
from typing import Any


def timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    """Return the result of a call, and the CPU seconds that it took."""
    start = time.process_time()
    return function(*arguments, **keywords), time.process_time() - start


def least_time(work: Callable[[], Any], repeats: int) -> tuple[Any, float]:
    """Return the fastest of `repeats` timed calls."""
    return min((timed(work) for _ in range(repeats)), key=lambda run: run[1])
