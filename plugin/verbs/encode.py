"""`lyapcert.encode`."""

from typing import Any

from lyapcert.adapters.networks import cross_check_loop
from lyapcert.adapters.problem_file import build_box
from lyapcert.analyses.export.encoding import encode_condition
from lyapcert.inputs import BoxLike, LyapunovLike, ProblemLike, load_lyapunov, load_problem
from lyapcert.milp import MILP
from lyapcert.session import session


def encode(
    problem: ProblemLike,
    network: LyapunovLike,
    condition: str,
    *,
    domain: str = "box",
    box: BoxLike | None = None,
    bounds: Any = "auto",
    timeout: float | None = None,
    threads: int | None = None,
) -> MILP:
    """Return the MILP whose optimum is the worst violation of "positivity" or of "decrease".

    Its variables are named x, V and violation; for the decrease also x_next and dV, and u and
    modes where the problem has them. An omitted eps counts as 0.

    Args:
        domain: "box", on which the optimum is the training loss and is never below 0; or its
            "boundary", on which the sign of the optimum decides a global claim.
        box: In any form that `region` takes. By default the problem's region, or else the
            unit box about x*.
        bounds: A method for the big-M constants; a list with (lower, upper) for the input of each
            of V's layers over the box; a function from the ends of a box to such a list; or an
            auto_LiRPA `BoundedModule` of V.
        timeout: Seconds after which the constants are tightened no further.
    """
    with session(timeout, threads) as budget:
        system = load_problem(problem)
        lyapunov = load_lyapunov(network, system)
        cross_check_loop(system, lyapunov)
        states = None if box is None else build_box("box", box, system.states)
        return MILP(
            *encode_condition(
                system, lyapunov, condition, budget, domain=domain, box=states, bounds=bounds
            )
        )
