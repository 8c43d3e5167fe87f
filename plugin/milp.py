"""A MILP that a caller can solve, write to a file, or add to a model of their own."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from lyapcert.adapters import highs
from lyapcert.adapters.files import PathLike, write_atomically
from lyapcert.core.arrays import Ints
from lyapcert.core.errors import InputError, explaining_missing_packages
from lyapcert.encoders.milp.program import Program, Status
from lyapcert.engines.pwl.milp.optimum import adapter, solve
from lyapcert.session import session

FORMATS = ("mps", "lp")
_PACKAGES = {"highspy": "highs", "gurobipy": "gurobi"}


@dataclass(frozen=True, eq=False)
class Solved:
    """A solver's answer, within its tolerances. It proves nothing.

    Attributes:
        value, bound: The best objective found, and the solver's upper bound on the optimum.
        at: The named variables at the best point, if one was found.
    """

    status: Status
    message: str
    value: float
    bound: float
    at: SimpleNamespace | None
    seconds: float


@dataclass(frozen=True, eq=False)
class MILP:
    """A solver-neutral program with names for some of its variables.

    Attributes:
        variables: For each name, the number of one variable or a vector of them.
        bounds: What found the big-M constants.
    """

    program: Program
    variables: Mapping[str, Ints]
    bounds: str = "interval"

    def solve(
        self, solver: str = "highs", *, timeout: float | None = None, threads: int | None = None
    ) -> Solved:
        """Maximise the objective with "highs" or "gurobi"."""
        with explaining_missing_packages(), session(timeout, threads) as budget:
            found = solve(self.program, solver, budget)
        at = None
        if found.x is not None:
            at = SimpleNamespace(**{name: found.x[v] for name, v in self.variables.items()})
        return Solved(found.status, found.message, found.value, found.bound, at, found.seconds)

    def render(self, format: str) -> bytes:
        """Return the program, to be maximised, as the contents of an "mps" or "lp" file."""
        if format not in FORMATS:
            raise InputError(f"A MILP is written as .mps or .lp, not as .{format}.")
        portable = self._portable()
        return highs.render(portable.program, portable._names(""), format)

    def write(self, path: PathLike) -> None:
        """Write the program in the format that the suffix of `path` names."""
        write_atomically(path, self.render(Path(path).suffix.lower().removeprefix(".")))

    def add_to(self, model: Any, x: Any = None, *, prefix: str = "lyapcert_") -> SimpleNamespace:
        """Add the variables and constraints to a `gurobipy.Model` or a `highspy.Highs`.

        The model's objective is left alone. The state is confined to the box that was encoded.

        Args:
            x: The caller's variables, linear expressions or numbers, which the state then equals.
            prefix: Starts the name of each new variable.

        Returns:
            The model's own variables, by our names: a list for a vector.
        """
        solver = adapter(_solver_of(model))
        state = [] if x is None else self._state(x)
        portable = self._portable()
        added = np.empty(portable.program.variables, object)
        added[:] = solver.add_to(model, portable.program, portable._names(prefix))
        handles = {name: np.asarray(added[v]).tolist() for name, v in portable.variables.items()}
        for index, theirs in enumerate(state):
            model.addConstr(handles["x"][index] - theirs == 0)
        return SimpleNamespace(**handles)

    def _state(self, x: Any) -> list[Any]:
        x = x.values() if isinstance(x, Mapping) else x.tolist() if hasattr(x, "tolist") else x
        state, size = list(x) if isinstance(x, Iterable) else [x], len(self.variables.get("x", ()))
        if len(state) != size:
            raise InputError(f"x has {len(state)} entries, but the MILP has {size} states.")
        return state

    def _portable(self) -> MILP:
        """Solvers' tolerances are absolute, so all but the named variables are scaled."""
        named = [np.empty(0, np.int64), *map(np.ravel, self.variables.values())]
        program, places = self.program.portable(np.concatenate(named))
        return MILP(program, {name: places[v] for name, v in self.variables.items()})

    def _names(self, prefix: str) -> list[str]:
        names = [f"{'b' if binary else 'c'}{i}" for i, binary in enumerate(self.program.binary)]
        for name, variables in self.variables.items():
            for position, variable in np.ndenumerate(variables):
                names[variable] = "_".join([name, *map(str, position)])
        return [prefix + name for name in names]


def _solver_of(model: Any) -> str:
    for kind in type(model).__mro__:
        package = kind.__module__.partition(".")[0]
        if package in _PACKAGES and kind.__name__ in ("Model", "Highs"):
            return _PACKAGES[package]
    raise InputError(
        f"model must be a gurobipy.Model or a highspy.Highs, not {type(model).__name__}."
    )
