"""`lyapcert.verify`."""

from dataclasses import replace
from functools import partial
from typing import Any

from lyapcert.analyses.verification import analysis
from lyapcert.analyses.verification.analysis import Verification
from lyapcert.analyses.verification.certification import certify
from lyapcert.analyses.verification.guarantees import conclude
from lyapcert.analyses.verification.resuming import Checkpoint
from lyapcert.analyses.verification.trials import Engine
from lyapcert.certificates import with_certificate
from lyapcert.core.certificate import require_rational
from lyapcert.core.errors import InputError
from lyapcert.engines import search
from lyapcert.inputs import (
    NetworkLike,
    PathLike,
    ProblemLike,
    check_outputs,
    load_network,
    load_problem,
)
from lyapcert.session import Progress, session, verb


@verb
def verify(
    problem: ProblemLike,
    network: NetworkLike,
    *,
    best_rate: bool = False,
    engine: str = "search",
    solver: str = "highs",
    bounds: str = "auto",
    certificate: PathLike | None = None,
    plot: PathLike | None = None,
    checkpoint: PathLike | None = None,
    scheduler: Any = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Prove that `network` is a Lyapunov function of `problem`, or find a state where it is not.

    Args:
        best_rate: Also bracket the largest eps2 that holds, to 0.1%.
        engine: "search", or "milp" for a solver's second opinion, which the search confirms.
        solver, bounds: For "milp": "highs" or "gurobi", and the method for big-M constants.
        certificate: If proved, the file to write the proof to, for `check`.
        plot: A picture to write: V's level sets and pieces, trajectories and any counterexample.
        checkpoint: Where a stopped search saves its open nodes, and a new one takes them up.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`, to search on.
    """
    if engine not in ("search", "milp"):
        raise InputError(f"engine must be search or milp, not {engine!r}.")
    if engine == "search" and (solver, bounds) != ("highs", "auto"):
        raise InputError("solver and bounds belong to the MILP engine. Add --engine milp.")
    if engine == "milp" and checkpoint is not None:
        raise InputError("Only the search can resume from a checkpoint. Drop --engine milp.")
    with session(timeout, threads, progress, scheduler) as budget:
        system = load_problem(problem)
        lyapunov = load_network(network, system.states)
        check_outputs(certificate, plot, checkpoint, inputs=(system, lyapunov))
        if record := certificate is not None:
            require_rational(system, lyapunov)
        if plot is not None:
            from lyapcert.plots.canvas import plot_format
            from lyapcert.plots.verification import plot_verification

            plot_format(plot)
        if engine == "search":
            decide: Engine = partial(search.decide, record=record)
            if checkpoint is not None:
                decide = Checkpoint(checkpoint, record)
            result = analysis.verify(system, lyapunov, budget, best_rate=best_rate, engine=decide)
            if isinstance(decide, Checkpoint) and decide.saved:
                advice = f"The work is saved in {checkpoint}. Run the same command to go on."
                result = replace(result, advice=advice)
        else:
            from lyapcert.analyses.verification.second_opinion import verify_by_milp

            result = verify_by_milp(
                system, lyapunov, budget, solver=solver, bounds=bounds, best_rate=best_rate
            )
        result = conclude(result, budget)
        make = partial(certify, system, lyapunov, result, budget)
        result = with_certificate(result, certificate, make)
        if plot is not None:
            found = result.counterexample
            plot_verification(plot, system, lyapunov, None if found is None else found.x)
        return result
