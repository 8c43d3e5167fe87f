"""`lyapcert.attraction`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lyapcert.adapters.networks import cross_check_loop
from lyapcert.analyses.attraction.analysis import Attraction, with_simulated_basin
from lyapcert.analyses.handover.analysis import attraction_with_handover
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
from lyapcert.outputs import Destination
from lyapcert.plots import plotter
from lyapcert.session import Progress, checked_seed, keeping, session, verb

_AFTERWARDS_SECONDS = 3.0
"""What training leaves of the time, for a plot or a certificate."""


@verb
def attraction(
    problem: ProblemLike,
    network: LyapunovLike | None = None,
    *,
    output: PathLike | None = None,
    controller_out: PathLike | None = None,
    seed: int = 0,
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
    Without a `network`, or with a file to write, V is trained to make the set as large as can be,
    and the result is a `GrownAttraction`.

    Args:
        output: The ONNX file for the trained V. A given `network` keeps its graph.
        controller_out: Improve the controller too, or design one from limits, and write it here.
        seed: Of the training.
        network: V, as a network, as the matrix P of a quadratic, or as a formula.
        certificate: If proved, the file to write the proof to, for `check`.
        plot: A picture to write: the set, trajectories from its edge, and what limits it.
        slice: The two states to draw, and values for others: "a,b" or "a,b,c=0.5".
        checkpoint: Where a stopped search saves its open nodes, and a new one takes them up.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`, to search on.
    """
    with session(timeout, threads, progress, scheduler) as budget:
        uses = STABILITY | {"disturbance", "ranges", "avoid", "initial"}
        system = load_problem(problem, uses | ({"open_loop"} if controller_out else set()))
        lyapunov = None if network is None else load_lyapunov(network, system)
        given = () if lyapunov is None else (lyapunov,)
        for index, hazard in enumerate(system.avoid):
            if not len(hazard.q):
                raise InputError(
                    f"{system.name}: avoid[{index}] holds every state. Give it a limit."
                )
        check_outputs(
            output, controller_out, certificate, plot, checkpoint, inputs=(system, *given)
        )
        if system.control_limits is None:
            cross_check_loop(system, *given)
        draw = plotter(plot, slice, system)
        search = Checkpoint(checkpoint, record=certificate is not None)
        result: Attraction
        if lyapunov is None or output is not None or controller_out is not None:
            from lyapcert.growing import grown_attraction

            if checkpoint is not None:
                raise InputError(
                    "A checkpoint resumes the proof of one V, not training. To go on from a "
                    "trained V, give its file as the network."
                )
            system, lyapunov, result = grown_attraction(
                system,
                lyapunov,
                search,
                Destination.checked(output, controller_out, problem=system, inputs=given),
                budget,
                seed=checked_seed(seed),
                tune_controller=controller_out is not None,
                reserve=_AFTERWARDS_SECONDS * (plot is not None or certificate is not None),
            )
            cross_check_loop(system, lyapunov)
        else:
            result = attraction_with_handover(system, lyapunov, budget, search)
            result = replace(result, advice=search.advice(budget) or result.advice)
            result = with_simulated_basin(result, budget)
            if (found := result.counterexample or result.obstacle) is not None:
                cross_check_loop(system, lyapunov, at=found.x)
        with keeping(result):
            result = with_certificate(result, certificate, system, lyapunov, budget)
            if lyapunov is not None:
                draw(system, lyapunov, result, budget)
        return result
