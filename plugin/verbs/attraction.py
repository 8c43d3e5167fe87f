"""`lyapcert.attraction`."""

from functools import partial

from lyapcert.analyses.attraction import analysis
from lyapcert.analyses.attraction.analysis import Attraction
from lyapcert.analyses.verification.certification import certify_attraction
from lyapcert.certificates import with_certificate
from lyapcert.core.certificate import require_rational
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
    certificate: PathLike | None = None,
    plot: PathLike | None = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Attraction:
    """Prove the largest sublevel set of `network`, to 1%, whose states stay in it and converge.

    The conditions need hold only on that set. A timeout keeps the highest level proved so far.

    Args:
        certificate: If proved, the file to write the proof to, for `check`.
        plot: A picture to write: the set, trajectories from its edge, and what limits it.
    """
    with session(timeout, threads, progress) as budget:
        system = load_problem(problem)
        lyapunov = load_network(network, system.states)
        check_outputs(certificate, plot, inputs=(system, lyapunov))
        if certificate is not None:
            require_rational(system, lyapunov)
        if plot is not None:
            from lyapcert.plots.attraction import plot_attraction
            from lyapcert.plots.canvas import plot_format

            plot_format(plot)
        result = analysis.attraction(system, lyapunov, budget)
        make = partial(certify_attraction, system, lyapunov, result, budget)
        result = with_certificate(result, certificate, make)
        if plot is not None:
            plot_attraction(plot, system, lyapunov, result)
        return result
