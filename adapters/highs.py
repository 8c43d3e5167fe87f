"""HiGHS: solving programs, writing them to files, and adding them to a caller's model."""

import itertools
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import highspy
import numpy as np
from highspy import HighsModelStatus
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from lyapcert.core.arrays import Ints, Matrix
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.sets import Box
from lyapcert.encoders.milp.program import GAP, TOLERANCE, Program, Solution, Status

Options = Mapping[str, bool | int | float | str]

_PRIMAL_SIMPLEX = 4
"""The strategy whose basis stays feasible when only the objective changes."""
_MIXED_INTEGER: Options = {
    "mip_abs_gap": TOLERANCE,
    "mip_feasibility_tolerance": TOLERANCE,
    # Any state is feasible, so heuristics have little to find; on big-M rows, cuts below the root,
    # strong branching and restarts cost more than they save.
    "mip_heuristic_effort": 0.0,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_allow_cut_separation_at_nodes": False,
    "mip_pscost_minreliable": 0,
    "mip_allow_restart": False,
    "mip_detect_symmetry": False,
}
_STATUSES = {
    HighsModelStatus.kOptimal: Status.OPTIMAL,
    HighsModelStatus.kInfeasible: Status.INFEASIBLE,
    HighsModelStatus.kUnbounded: Status.UNBOUNDED,
    HighsModelStatus.kTimeLimit: Status.STOPPED,
    HighsModelStatus.kIterationLimit: Status.STOPPED,
    HighsModelStatus.kSolutionLimit: Status.STOPPED,
    HighsModelStatus.kMemoryLimit: Status.STOPPED,
    HighsModelStatus.kObjectiveBound: Status.STOPPED,
    HighsModelStatus.kObjectiveTarget: Status.STOPPED,
    HighsModelStatus.kInterrupt: Status.STOPPED,
}


def solve_lp(
    objective: ArrayLike,
    matrix: Matrix,
    row_upper: ArrayLike,
    *,
    row_lower: ArrayLike = -np.inf,
    lower: ArrayLike = -np.inf,
    upper: ArrayLike = np.inf,
    budget: Budget | None = None,
    options: Options | None = None,
) -> Solution:
    """Maximise objective @ x where row_lower <= matrix @ x <= row_upper and lower <= x <= upper.

    Scalars are broadcast. Variables are free unless bounded. `options` are HiGHS's own.
    """
    rows, columns = matrix.shape
    program = Program(
        np.full(columns, objective, float),
        csr_array(matrix),
        np.full(rows, row_lower, float),
        np.full(rows, row_upper, float),
        np.full(columns, lower, float),
        np.full(columns, upper, float),
        np.zeros(columns, bool),
    )
    return _run(_load(program, {"presolve": "off", **(options or {})}), program, budget or Budget())


def solve(program: Program, budget: Budget, gap: float = GAP) -> Solution:
    """Solve `program` to the relative `gap`, or until the budget expires."""

    def poll(event: Any) -> None:
        if budget.interrupt.is_set():
            event.interrupt()

    model = _load(program, {**_MIXED_INTEGER, "mip_rel_gap": gap})
    model.cbMipInterrupt.subscribe(poll)
    return _run(model, program, budget)


def ranges(program: Program, variables: Ints, budget: Budget) -> Box:
    """Bound `variables` over the linear relaxation of `program`, with two warm solves each.

    Once a solve fails or the budget expires, the rest keep the bounds that they had.
    """
    scaled, scales = program.relaxed().equilibrated()
    model = _load(scaled, {"presolve": "off", "simplex_strategy": _PRIMAL_SIMPLEX})
    model.setOptionValue("time_limit", budget.remaining)
    ends = {-1.0: -scaled.lower, 1.0: scaled.upper.copy()}
    with _own_scheduler():
        for sign, variable in itertools.product(ends, variables.tolist()):
            model.changeColCost(variable, sign)
            if budget.expired:
                break
            model.run()
            if model.getModelStatus() != HighsModelStatus.kOptimal:
                break
            costs = sign * np.eye(1, scaled.variables, variable)[0]
            ends[sign][variable] = scaled.dual_bound(costs, np.array(model.getSolution().row_dual))
            model.changeColCost(variable, 0.0)
    return Box((-ends[-1.0] * scales)[variables], (ends[1.0] * scales)[variables])


def render(program: Program, names: Sequence[str], suffix: str) -> bytes:
    """Return the contents of a file of `program`, in the format "mps" or "lp"."""
    model = _load(program, {})
    for column, name in enumerate(names):
        model.passColName(column, name)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"program.{suffix}"
        model.writeModel(str(path))
        return path.read_bytes()


def add_to(model: highspy.Highs, program: Program, names: Sequence[str]) -> list[Any]:
    """Add the variables and rows of `program` to `model`, and return the variables."""
    first, entries, matrix = model.getNumCol(), model.getNumNz(), program.matrix
    variables = [
        model.addVariable(lower, upper, type=highspy.HighsVarType(int(binary)), name=name)
        for lower, upper, binary, name in zip(
            program.lower, program.upper, program.binary, names, strict=True
        )
    ]
    status = model.addRows(
        program.constraints,
        program.row_lower,
        program.row_upper,
        matrix.nnz,
        matrix.indptr.astype(np.int32),
        (first + matrix.indices).astype(np.int32),
        matrix.data,
    )
    if status == highspy.HighsStatus.kError or model.getNumNz() != entries + matrix.nnz:
        raise InputError(
            "HiGHS dropped coefficients, so this model is no longer right. Start a new one, with "
            "small_matrix_value and large_matrix_value at their defaults."
        )
    return variables


@contextmanager
def _own_scheduler() -> Iterator[None]:
    """Keep our solves apart from the caller's: a scheduler refuses any size but its first."""
    highspy.Highs.resetGlobalScheduler(False)
    try:
        yield
    finally:
        highspy.Highs.resetGlobalScheduler(False)


def _load(program: Program, options: Options) -> highspy.Highs:
    model = highspy.Highs()
    settings = {"output_flag": False, "threads": 1, "small_matrix_value": 1e-12, **options}
    for name, value in settings.items():
        model.setOptionValue(name, value)
    matrix = program.matrix
    model.passModel(
        program.variables,
        program.constraints,
        matrix.nnz,
        int(highspy.MatrixFormat.kRowwise),
        int(highspy.ObjSense.kMaximize),
        0.0,
        program.objective,
        program.lower,
        program.upper,
        program.row_lower,
        program.row_upper,
        matrix.indptr.astype(np.int32),
        matrix.indices.astype(np.int32),
        matrix.data,
        program.binary.astype(np.int32),
    )
    return model


def _run(model: highspy.Highs, program: Program, budget: Budget) -> Solution:
    start = time.perf_counter()
    model.setOptionValue("time_limit", model.getRunTime() + budget.remaining)
    with _own_scheduler():
        model.run()
    code, info, found = model.getModelStatus(), model.getInfo(), model.getSolution()
    status = _STATUSES.get(code, Status.FAILED)
    bounded = np.isfinite([program.lower, program.upper]).all()
    if code == HighsModelStatus.kUnboundedOrInfeasible and bounded:
        status = Status.INFEASIBLE
    feasible = info.primal_solution_status == highspy.kSolutionStatusFeasible
    solved = status == Status.OPTIMAL
    value = info.objective_function_value if feasible or solved else -np.inf
    bound = value if solved else np.inf
    if status == Status.INFEASIBLE:
        bound = -np.inf
    elif program.binaries and status in (Status.OPTIMAL, Status.STOPPED):
        bound = info.mip_dual_bound
    return Solution(
        status,
        model.modelStatusToString(code),
        np.array(found.col_value) if feasible or solved else None,
        value,
        bound,
        np.array(found.row_dual) if solved and found.dual_valid else None,
        time.perf_counter() - start,
    )
