"""Compiling a search once for each machine, while the clock and Ctrl-C still work.

LLVM cannot be interrupted, so a process of its own fills numba's cache. If the budget ends first,
that process finishes alone, and the next run finds the kernel ready. Where nothing can be written,
each run compiles on a thread.
"""

import hashlib
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import event
from numba.core.caching import FunctionCache

from lyapcert.core.budget import Budget

_LOCK = threading.Lock()
_SHARED_SOURCES = [Path(__file__).parent / "search" / name for name in ("simd.py", "walks.py")]


class _Cache(FunctionCache):
    """numba's cache, which also watches the files that a kernel calls, and survives damage."""

    def __init__(self, function: Callable[..., Any], sources: Sequence[Path]) -> None:
        super().__init__(function)
        texts = b"".join(source.read_bytes() for source in sources)
        self._cache_file._source_stamp = hashlib.sha256(texts).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # A truncated file fails in many ways, and each means "compile again".
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


def cached(function: Callable[..., Any], sources: Sequence[Path] = ()) -> Any:
    """Compile `function` on first use, and keep it if some folder can be written.

    An edit to one of the `sources`, by default its own file, makes it compile again.
    """
    run = njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # numba found no such folder
        run._cache = _Cache(function, sources or [Path(function.__code__.co_filename)])
    return run


class _NotCached(Exception):
    pass


class Kernel(event.Listener):
    """The entry point of compiled code.

    Args:
        function: What numba compiles. Its module must have a function `first_walk` that calls it.
        sources: The files of its own package that it runs, and any others.
    """

    def __init__(self, function: Callable[..., Any], sources: Sequence[Path]) -> None:
        self.run = cached(function, [*_SHARED_SOURCES, *sources])
        self._module, self._cached = function.__module__, isinstance(self.run._cache, _Cache)
        self._compiling: threading.Thread | None = None

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"] is self.run:
            raise _NotCached

    def on_end(self, ended: Any) -> None:
        pass

    def load(self) -> bool:
        """Load the kernel from the cache. Return False if it is not there."""
        if self._cached:
            with suppress(_NotCached), event.install_listener("numba:compile", self):
                sys.modules[self._module].first_walk()
        return bool(self.run.signatures)

    def start(self) -> threading.Thread | None:
        """Start compiling, unless that is done or under way. Return the thread to wait for."""
        with _LOCK:
            if self._compiling is None and not self.run.signatures and not self.load():
                self._compiling = threading.Thread(target=self._compile, daemon=True)
                self._compiling.start()
        return self._compiling

    def ready(self, budget: Budget) -> bool:
        """Load the kernel, compiling it if need be. Return False if the budget ended first."""
        thread = self.start()
        while thread is not None and thread.is_alive():
            if budget.expired:
                return False
            budget.progress("Compiling the search. This happens once, and takes 10 to 20 s.")
            thread.join(0.1)
        return True

    def _compile(self) -> None:
        if self._cached:
            code = f"import sys; sys.path[:] = sys.argv[1:]; import {self._module} as m; "
            command = [sys.executable, "-P", "-c", f"{code}m.first_walk()", *map(str, sys.path)]
            quiet = subprocess.DEVNULL
            subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
        sys.modules[self._module].first_walk()
