"""HiGHS: solving linear and mixed-integer programs."""

import time
from collections.abc import Mapping

import highspy
import numpy as np
from highspy import HighsModelStatus
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from lyapcert.core.arrays import Matrix
from lyapcert.core.budget import Budget
from lyapcert.encoders.milp.program import Program, Solution, Status

Options = Mapping[str, bool | int | float | str]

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
    # A thread's scheduler keeps the size of its first solve and refuses any other, so ours must
    # neither inherit one from the caller's own models nor leave one to them.
    model.resetGlobalScheduler(False)
    model.run()
    model.resetGlobalScheduler(False)
    code, info, found = model.getModelStatus(), model.getInfo(), model.getSolution()
    status = _STATUSES.get(code, Status.FAILED)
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
