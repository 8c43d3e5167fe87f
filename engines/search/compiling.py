"""Getting the kernel compiled while the clock and Ctrl-C still work.

LLVM cannot be interrupted, so a process of its own fills numba's cache. If the budget ends first,
that process finishes alone, and the next run finds the kernel ready.
"""

import subprocess
import sys
import threading
from typing import Any

import numpy as np
from numba.core import event

from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph
from lyapcert.core.sets import Box
from lyapcert.engines.search.entry import run_walk, search_box
from lyapcert.engines.search.programs import allocate, compile_graph
from lyapcert.engines.search.tree import PROVE, Goal

_LOCK = threading.Lock()


class _NotCached(Exception):
    pass


class _RefuseToCompile(event.Listener):
    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"] is run_walk:
            raise _NotCached

    def on_end(self, ended: Any) -> None:
        pass


def load_cached() -> bool:
    """Load the kernel from numba's cache. Return False if it is not there."""
    try:
        with event.install_listener("numba:compile", _RefuseToCompile()):
            first_walk()
    except _NotCached:
        return False
    return True


def kernel_ready(budget: Budget) -> bool:
    """Load the kernel, compiling it if need be. Return False if the budget ended first."""
    with _LOCK:
        if run_walk.signatures or load_cached():
            return True
        if finished := _compile_elsewhere(budget):
            first_walk()
        return finished


def first_walk() -> None:
    """Search a trivial query, which makes numba load or compile the kernel."""
    program = compile_graph(affine_graph(np.zeros((1, 1)), -1.0), 1)
    work, goal = allocate([program], np.zeros(1, np.int64)), Goal(0.0, 0.0, 0.0, 0.0, PROVE, 1, 1)
    search_box(work, program, Box(np.zeros(1), np.ones(1)), 0.0, goal)


def _compile_elsewhere(budget: Budget) -> bool:
    quiet = subprocess.DEVNULL
    code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m.first_walk()"
    command = [sys.executable, "-P", "-c", code, *map(str, sys.path)]
    child = subprocess.Popen(
        command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
    )
    waiter = threading.Thread(target=child.wait, daemon=True)
    waiter.start()
    while waiter.is_alive() and not budget.expired:
        budget.progress("Compiling the search. This happens once, and takes about 20 s.")
        waiter.join(0.1)
    return not waiter.is_alive()
