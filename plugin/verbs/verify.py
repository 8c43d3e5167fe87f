"""`lyapcert.verify`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from lyapcert.adapters.networks import cross_check_loop
from lyapcert.analyses.verification import analysis
from lyapcert.analyses.verification.analysis import Verification
from lyapcert.analyses.verification.resuming import Checkpoint
from lyapcert.certificates import with_certificate
from lyapcert.core.errors import InputError
from lyapcert.inputs import (
    STABILITY,
    LyapunovLike,
    PathLike,
    ProblemLike,
    check_outputs,
    load_lyapunov,
    load_problem,
)
from lyapcert.plots import plotter
from lyapcert.session import Progress, keeping, session, verb

_TRY_ATTRACTION = (
    "`lyapcert attraction` may still prove a region of attraction with this V, and with -o it "
    "trains a better one."
)


@verb
def verify(
    problem: ProblemLike,
    network: LyapunovLike,
    *,
    level: float | None = None,
    best_rate: bool = False,
    engine: str = "search",
    solver: str = "highs",
    bounds: Any = "auto",
    certificate: PathLike | None = None,
    plot: PathLike | None = None,
    slice: str | Sequence[str] | None = None,
    checkpoint: PathLike | None = None,
    scheduler: Any = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Prove that `network` is a Lyapunov function of `problem`, or find a state where it is not.

    Args:
        network: V, as a network, as the matrix P of a quadratic, or as a formula.
        level: Ask only about the states with V <= level, and that no trajectory leaves them.
        best_rate: Also bracket the largest eps2 that holds, to 0.1%.
        engine: "search", or "milp" to have a solver answer first, and the search confirm.
        solver, bounds: For "milp": "highs" or "gurobi", and big-M constants as in `encode`.
        certificate: If proved, the file to write the proof to, for `check`.
        plot: A picture to write: V's level sets and pieces, trajectories and any counterexample.
        slice: The two states to draw, and values for others: "a,b" or "a,b,c=0.5".
        checkpoint: Where a stopped search saves its open nodes, and a new one takes them up.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`, to search on.
    """
    if engine not in ("search", "milp"):
        raise InputError(f"engine must be search or milp, not {engine!r}.")
    if engine == "search" and not (
        solver == "highs" and isinstance(bounds, str) and bounds == "auto"
    ):
        raise InputError("solver and bounds belong to the MILP engine. Add --engine milp.")
    if engine == "milp" and checkpoint is not None:
        raise InputError("Only the search can resume from a checkpoint. Drop --engine milp.")
    question: dict[str, Any] = {"level": checked_level(level), "best_rate": best_rate}
    with session(timeout, threads, progress, scheduler) as budget:
        system = load_problem(problem, STABILITY | {"disturbance", "ranges"})
        lyapunov = load_lyapunov(network, system)
        check_outputs(certificate, plot, checkpoint, inputs=(system, lyapunov))
        cross_check_loop(system, lyapunov)
        draw = plotter(plot, slice, system)
        if engine == "search":
            search = Checkpoint(checkpoint, record=certificate is not None)
            result = analysis.verify(system, lyapunov, budget, engine=search, **question)
            result = replace(result, advice=search.advice(budget) or result.advice)
        else:
            from lyapcert.analyses.verification.by_milp import verify_by_milp

            question |= {"solver": solver, "bounds": bounds}
            result = verify_by_milp(system, lyapunov, budget, **question)
        result = analysis.conclude(result, budget)
        state = result.counterexample.x if result.counterexample else None
        if state is not None:
            cross_check_loop(system, lyapunov, at=state)
            result = replace(result, advice=_TRY_ATTRACTION if system.region else None)
        with keeping(result):
            result = with_certificate(result, certificate, system, lyapunov, budget)
            draw(system, lyapunov, result, budget)
        return result


def checked_level(level: float | None) -> float | None:
    """Return the argument `level`, if it is omitted or a positive number."""
    if level is None:
        return None
    if isinstance(level, bool) or not isinstance(level, Real) or not 0 < float(level) < math.inf:
        raise InputError(f"level must be a positive, finite number, not {level!r}.")
    return float(level)
