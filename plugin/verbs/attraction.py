"""`lyapcert.attraction`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lyapcert.adapters.networks import cross_check_loop
from lyapcert.analyses.attraction import analysis
from lyapcert.analyses.attraction.analysis import Attraction
from lyapcert.analyses.verification.resuming import Checkpoint
from lyapcert.certificates import with_certificate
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


@verb
def attraction(
    problem: ProblemLike,
    network: LyapunovLike,
    *,
    certificate: PathLike | None = None,
    plot: PathLike | None = None,
    slice: str | Sequence[str] | None = None,
    checkpoint: PathLike | None = None,
    scheduler: Any = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Attraction:
    """Prove the largest sublevel set of `network`, to 1%, whose states stay in it and converge.

    The conditions need hold only on that set. A timeout keeps the highest level proved so far.

    Args:
        network: V, as a network, as the matrix P of a quadratic, or as a formula.
        certificate: If proved, the file to write the proof to, for `check`.
        plot: A picture to write: the set, trajectories from its edge, and what limits it.
        slice: The two states to draw, and values for others: "a,b" or "a,b,c=0.5".
        checkpoint: Where a stopped search saves its open nodes, and a new one takes them up.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`, to search on.
    """
    with session(timeout, threads, progress, scheduler) as budget:
        system = load_problem(problem, STABILITY | {"disturbance", "ranges", "avoid", "initial"})
        lyapunov = load_lyapunov(network, system)
        check_outputs(certificate, plot, checkpoint, inputs=(system, lyapunov))
        cross_check_loop(system, lyapunov)
        draw = plotter(plot, slice, system)
        search = Checkpoint(checkpoint, record=certificate is not None)
        result = analysis.attraction(system, lyapunov, budget, engine=search)
        result = replace(result, advice=search.advice(budget) or result.advice)
        if (found := result.counterexample or result.obstacle) is not None:
            cross_check_loop(system, lyapunov, at=found.x)
        with keeping(result):
            result = with_certificate(result, certificate, system, lyapunov, budget)
            draw(system, lyapunov, result, budget)
        return result
