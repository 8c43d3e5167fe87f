"""Choosing a solver, and handing it a well-scaled program."""

from dataclasses import replace
from importlib import import_module
from types import ModuleType

import numpy as np

from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.encoders.milp.program import Program, Solution, Status, power_of_two

SOLVERS = ("highs", "gurobi")


def adapter(solver: str) -> ModuleType:
    """Import the adapter of `solver`, which has `solve` and `add_to`."""
    if solver not in SOLVERS:
        raise InputError(f"solver must be one of {', '.join(SOLVERS)}, not {solver!r}.")
    return import_module(f"lyapcert.adapters.{solver}")


def solve(program: Program, solver: str, budget: Budget) -> Solution:
    """Solve `program` with its variables, rows and objective brought to sizes near 1."""
    scaled, scales = program.equilibrated()
    unit = float(power_of_two(np.abs(scaled.objective).max()))
    found = adapter(solver).solve(replace(scaled, objective=scaled.objective / unit), budget)
    if found.x is not None and not np.isfinite(found.x).all():
        return Solution(Status.FAILED, "a solution that is not finite", seconds=found.seconds)
    x = None if found.x is None else (found.x * scales).clip(program.lower, program.upper)
    return replace(found, x=x, value=found.value * unit, bound=found.bound * unit, duals=None)
