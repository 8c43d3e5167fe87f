"""What every verb shares: its clock, its budget, Ctrl-C and the limit on threads."""

import functools
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from threadpoolctl import ThreadpoolController

from lyapcert.core.budget import Budget, available_cores
from lyapcert.core.errors import InputError
from lyapcert.core.result import Result
from lyapcert.optional import explaining_missing_packages

type Progress = Callable[[str], None]


def verb[**Arguments, Answer: Result](
    function: Callable[Arguments, Answer],
) -> Callable[Arguments, Answer]:
    """Stamp the result of `function` with `seconds`. Explain a missing package or overflow."""

    @functools.wraps(function)
    def timed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        start = time.perf_counter()
        try:
            with explaining_missing_packages():
                result = function(*args, **kwargs)
        except OverflowError as error:
            raise InputError(
                "A value of the problem lies beyond 1e308, the range of float64. Rescale the "
                "network or the states."
            ) from error
        return replace(result, seconds=time.perf_counter() - start)

    return timed


@contextmanager
def session(
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    scheduler: Any = None,
) -> Iterator[Budget]:
    """Yield the budget of one run. The first Ctrl-C expires it, and a second one raises.

    Args:
        timeout: Seconds; no limit by default.
        threads: The most threads to use, in BLAS and OpenMP too; all cores by default.
        progress: Called with one line of status, possibly often.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`.
    """
    budget = Budget(time.monotonic() + _seconds(timeout), _thread_count(threads))
    if progress is not None:
        if not callable(progress):
            raise InputError(f"progress must be a function such as print, not {progress!r}.")
        budget = replace(budget, progress=progress)
    with ExitStack() as cleanup:
        for pool in _thread_pools(len(sys.modules)).lib_controllers:
            if (before := pool.num_threads) > budget.threads:
                cleanup.callback(pool.set_num_threads, before)
                pool.set_num_threads(budget.threads)
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGINT, lambda *_: _interrupt(budget))
            cleanup.callback(signal.signal, signal.SIGINT, previous)
        if scheduler is not None:
            from lyapcert.adapters.cluster import connected

            budget = replace(budget, cluster=cleanup.enter_context(connected(scheduler, budget)))
        yield budget


def checked_seed(seed: int) -> int:
    """Return `seed`, if NumPy's generators accept it."""
    if isinstance(seed, bool) or not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed must be a whole number of at least 0, not {seed!r}.")
    return int(seed)


def _seconds(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not timeout > 0:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    return float(timeout)


def _thread_count(threads: int | None) -> int:
    if threads is None:
        return available_cores()
    if isinstance(threads, bool) or not isinstance(threads, Integral) or threads < 1:
        raise InputError(f"threads must be a whole number of at least 1, not {threads!r}.")
    return min(int(threads), available_cores())


@functools.lru_cache(maxsize=1)
def _thread_pools(imported_modules: int) -> ThreadpoolController:
    """Finding the pools takes milliseconds, so it is redone only after another import."""
    return ThreadpoolController()


def _interrupt(budget: Budget) -> None:
    if budget.interrupt.is_set():
        raise KeyboardInterrupt
    budget.interrupt.set()
