"""`lyapcert.attraction`."""

from lyapcert.analyses.attraction import analysis
from lyapcert.analyses.attraction.analysis import Attraction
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
def attraction(
    problem: ProblemLike,
    network: NetworkLike,
    *,
    plot: PathLike | None = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Attraction:
    """Prove the largest sublevel set of `network`, to 1%, whose states stay in it and converge.

    The conditions need hold only on that set. A timeout keeps the highest level proved so far.

    Args:
        plot: A picture to write: the set, trajectories from its edge, and what limits it.
    """
    with session(timeout, threads, progress) as budget:
        system = load_problem(problem)
        lyapunov = load_network(network, system.states)
        check_outputs(plot, inputs=(system, lyapunov))
        if plot is not None:
            from lyapcert.plots.attraction import plot_attraction
            from lyapcert.plots.canvas import plot_format

            plot_format(plot)
        result = analysis.attraction(system, lyapunov, budget)
        if plot is not None:
            plot_attraction(plot, system, lyapunov, result)
        return result
