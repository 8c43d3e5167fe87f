"""Gurobi: solving programs, and adding them to a caller's model."""

from collections.abc import Sequence
from typing import Any

import gurobipy
import numpy as np
from gurobipy import GRB

from lyapcert.core.budget import Budget
from lyapcert.core.errors import LyapcertError
from lyapcert.encoders.milp.program import GAP, TOLERANCE, Program, Solution, Status

_NAMES = {getattr(GRB.Status, name): name for name in dir(GRB.Status) if name.isupper()}
_STATUSES = {
    "OPTIMAL": Status.OPTIMAL,
    "INFEASIBLE": Status.INFEASIBLE,
    "INF_OR_UNBD": Status.INFEASIBLE,
    "INTERRUPTED": Status.STOPPED,
    **{name: Status.STOPPED for name in _NAMES.values() if name.endswith("_LIMIT")},
}
_PARAMETERS = {
    "OutputFlag": 0,
    "MIPGapAbs": TOLERANCE,
    "IntFeasTol": TOLERANCE,
    "FeasibilityTol": TOLERANCE,
}


def solve(program: Program, budget: Budget, gap: float = GAP) -> Solution:
    """Solve `program`, whose variables must be bounded, to the `gap` or the budget's end."""

    def poll(model: gurobipy.Model, _: int) -> None:
        if budget.interrupt.is_set():
            model.terminate()

    parameters = {
        **_PARAMETERS,
        "MIPGap": gap,
        "Threads": budget.threads,
        "TimeLimit": budget.remaining,
    }
    try:
        with (
            gurobipy.Env(params=parameters) as environment,
            gurobipy.Model(env=environment) as model,
        ):
            variables = gurobipy.MVar.fromlist(add_to(model, program))
            model.setObjective(program.objective @ variables, GRB.MAXIMIZE)
            model.optimize(poll)
            if model.Status == GRB.INTERRUPTED:
                # Gurobi takes Ctrl-C for itself while it runs.
                budget.interrupt.set()
            return _solution(model, variables)
    except gurobipy.GurobiError as error:
        cause = str(error)
        if error.errno == GRB.Error.SIZE_LIMIT_EXCEEDED:
            cause = (
                f"the MILP has {program.variables:,} variables and {program.constraints:,} "
                "constraints, and its size-limited licence allows 2,000 of each"
            )
        raise LyapcertError(f"Gurobi cannot run: {cause}. Use --solver highs.") from error


def add_to(model: gurobipy.Model, program: Program, names: Sequence[str] = ()) -> list[Any]:
    """Add the variables and rows of `program` to `model`, and return the variables."""
    variables = model.addMVar(
        program.variables,
        lb=program.lower,
        ub=program.upper,
        vtype=np.where(program.binary, GRB.BINARY, GRB.CONTINUOUS),
        name=list(names) or "",
    )
    equal = program.row_lower == program.row_upper
    for rows, sense, limits in (
        (equal, GRB.EQUAL, program.row_upper),
        (~equal & np.isfinite(program.row_upper), GRB.LESS_EQUAL, program.row_upper),
        (~equal & np.isfinite(program.row_lower), GRB.GREATER_EQUAL, program.row_lower),
    ):
        if rows.any():
            model.addMConstr(program.matrix[rows], variables, sense, limits[rows])
    model.update()
    return variables.tolist()


def _solution(model: gurobipy.Model, variables: gurobipy.MVar) -> Solution:
    name = _NAMES[model.Status]
    status = _STATUSES.get(name, Status.FAILED)
    x, value = (np.asarray(variables.X), model.ObjVal) if model.SolCount else (None, -np.inf)
    bound = {Status.OPTIMAL: value, Status.INFEASIBLE: -np.inf}.get(status, np.inf)
    if model.IsMIP and status in (Status.OPTIMAL, Status.STOPPED):
        bound = getattr(model, "ObjBound", np.inf)
    return Solution(status, name, x, value, bound, seconds=model.Runtime)
