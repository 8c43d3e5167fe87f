"""`lyapcert.verify`."""

from lyapcert.analyses import verification
from lyapcert.analyses.verification import Verification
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
    plot: PathLike | None = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Prove that `network` is a Lyapunov function of `problem`, or find a state where it is not.

    Args:
        best_rate: Also bracket the largest eps2 that holds, to 0.1%.
        plot: A picture to write: V's level sets and pieces, trajectories and any counterexample.
    """
    with session(timeout, threads, progress) as budget:
        system = load_problem(problem)
        lyapunov = load_network(network, system.states)
        check_outputs(plot, inputs=(system, lyapunov))
        if plot is not None:
            from lyapcert.plots.canvas import plot_format
            from lyapcert.plots.verification import plot_verification

            plot_format(plot)
        result = verification.verify(system, lyapunov, budget, best_rate=best_rate)
        if plot is not None:
            found = result.counterexample
            plot_verification(plot, system, lyapunov, None if found is None else found.x)
        return result
