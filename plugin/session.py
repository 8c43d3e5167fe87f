"""What every verb shares: its clock, its budget, Ctrl-C and the limit on threads."""

import functools
import math
import signal
import sys
import threading
import time
from annotationlib import Format, get_annotations
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from inspect import signature
from numbers import Integral, Real
from typing import Any

from threadpoolctl import ThreadpoolController

from lyapcert.core.budget import Budget, available_cores
from lyapcert.core.errors import InputError, OutOfTime, OutputError, explaining_missing_packages
from lyapcert.core.result import Result, Verdict

type Progress = Callable[[str], None]


@dataclass
class Call:
    """One call of a verb, as the code that reads its inputs sees it.

    Attributes:
        unused_keys, found_equilibrium: What its result will say about the problem that was read.
        remarks: Further sentences for its summary.
    """

    unused_keys: list[str] = field(default_factory=list)
    found_equilibrium: list[float] | None = None
    remarks: list[str] = field(default_factory=list)

    def stamp[Answer: Result](self, result: Answer, seconds: float) -> Answer:
        lines = [result.summary, *self.remarks]
        if self.found_equilibrium is not None:
            lines.append(
                f"x* is the equilibrium found nearest the origin: {self.found_equilibrium}."
            )
        if self.unused_keys:
            lines.append(f"These keys were not used: {', '.join(self.unused_keys)}.")
        return replace(
            result,
            summary="\n".join(lines),
            seconds=seconds,
            unused_keys=self.unused_keys or None,
            equilibrium=self.found_equilibrium,
        )


_CALL: ContextVar[Call] = ContextVar("call")


def current_call() -> Call:
    """Return the call that is under way. Outside a verb, it is one that nobody reports."""
    return _CALL.get(Call())


def verb[**Arguments, Answer: Result](
    function: Callable[Arguments, Answer],
) -> Callable[Arguments, Answer]:
    """Stamp the result with its time and its `Call`. Explain a missing package or overflow."""

    @functools.wraps(function)
    def timed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        start, call = time.perf_counter(), Call()
        try:
            with _CALL.set(call), explaining_missing_packages():
                result = function(*args, **kwargs)
        except OutOfTime as cause:
            result = _unanswered(function, str(cause))
        except OverflowError as error:
            raise InputError(
                "A value of the problem lies beyond 1e308, the range of float64. Rescale the "
                "network or the states."
            ) from error
        except OutputError as error:
            if error.result is not None:
                error.result = call.stamp(error.result, time.perf_counter() - start)
                error.add_note(f"The verdict, which is in this error's `result`, is {error.result}")
            raise
        return call.stamp(result, time.perf_counter() - start)

    return timed


def _unanswered(function: Callable[..., Result], summary: str) -> Any:
    """Return an unknown verdict, of the verb's own class if that needs no findings."""
    kind: Any = get_annotations(function, format=Format.FORWARDREF).get("return")
    needed = signature(kind).parameters.values() if isinstance(kind, type) else ()
    bare = {p.name for p in needed if p.default is p.empty} == {"verdict", "summary"}
    kind = kind if bare else Result
    return kind(verdict=Verdict.UNKNOWN, summary=summary, advice="Allow more time.")


@contextmanager
def keeping(result: Result) -> Iterator[None]:
    """If a file cannot be written in this block, as on a full disk, the error carries `result`."""
    try:
        yield
    except OutputError as error:
        error.result = result
        raise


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
        with budget.applied():
            yield budget
        if budget.cluster is not None and budget.cluster.gone:
            current_call().remarks.append(f"{budget.cluster.gone}, so the work went on here.")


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
