"""`lyapcert.check`. Nothing that it imports loads a solver, numba or the search."""

from dataclasses import dataclass

from lyapcert.adapters.certificate_file import read_certificate
from lyapcert.adapters.fingerprints import network_fingerprint, problem_fingerprint
from lyapcert.checker import OutOfTime, Rejected, check_proof
from lyapcert.core.certificate import Certificate
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.rational import round_up
from lyapcert.core.result import Result, Verdict
from lyapcert.core.sets import Box
from lyapcert.inputs import (
    NetworkLike,
    PathLike,
    ProblemLike,
    load_network,
    load_problem,
    require_path,
)
from lyapcert.session import Progress, session, verb


@dataclass(frozen=True, kw_only=True, eq=False)
class Check(Result):
    """The answer of `check`: proved or unknown. A faulty proof refutes nothing.

    Attributes:
        rejected: Whether the proof has a fault. If not, an unknown check did not finish.
        reason: If unknown, the fault, or why it did not finish.
        eps1, eps2: The constants that were proved.
        box, level: For a region of attraction, it is the states of `box` with V(x) <= level.
        residual: If the problem was recentred, the largest miss that was set to zero.
        leaves, refined: The boxes that were closed, and those that needed further splits.
    """

    rejected: bool = False
    reason: str | None = None
    eps1: float | None = None
    eps2: float | None = None
    box: Box | None = None
    level: float | None = None
    residual: float | None = None
    leaves: int | None = None
    refined: int | None = None


@verb
def check(
    problem: ProblemLike,
    network: NetworkLike,
    certificate: PathLike,
    *,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Check:
    """Check in exact arithmetic that `certificate` proves its claim for `problem` and `network`.

    A file that is damaged, or was written for another problem or network, raises `InputError`.
    """
    require_path("certificate", certificate)
    with session(timeout, threads, progress) as budget:
        system = load_problem(problem)
        lyapunov = load_network(network, system.states)
        claim = read_certificate(certificate)
        for kind, name, matches in (
            ("problem", system.name, claim.problem == problem_fingerprint(system)),
            ("network", lyapunov.name, claim.network == network_fingerprint(lyapunov)),
        ):
            if not matches:
                raise InputError(
                    f"{certificate} is rejected: it was written for another {kind} than {name}. "
                    f"Give that {kind}, or write a new certificate with --certificate."
                )
        try:
            checked = check_proof(system, lyapunov, claim, budget)
        except Rejected as fault:
            return Check(
                verdict=Verdict.UNKNOWN,
                summary=f"The certificate is rejected: {fault}.",
                advice="`lyapcert verify` decides whether the claim itself holds.",
                rejected=True,
                reason=str(fault),
            )
        except OutOfTime as cause:
            summary = f"The check did not finish, as {cause}."
            return Check(
                verdict=Verdict.UNKNOWN,
                summary=summary,
                advice="Allow more time.",
                reason=str(cause),
            )
    residual = round_up(checked.residual) or None
    return Check(
        verdict=Verdict.PROVED,
        summary=_theorem(system, claim, residual),
        eps1=claim.eps1,
        eps2=claim.eps2,
        **(vars(claim.sublevel) if claim.sublevel else {}),
        residual=residual,
        leaves=checked.leaves,
        refined=checked.refined,
    )


def _theorem(problem: Problem, claim: Certificate, residual: float | None) -> str:
    where = "every state" if problem.region is None else "every state of the region"
    if (part := claim.sublevel) is not None:
        where = (
            f"every state from {part.box.lower.tolist()} to {part.box.upper.tolist()} with "
            f"V(x) <= {part.level}, and no trajectory leaves those states"
        )
    lines = [
        "The certificate holds in exact arithmetic.",
        f"V(x) >= {claim.eps1} |x - x*|_1 and dV(x) <= -{claim.eps2} V(x) at {where}.",
    ]
    if residual:
        lines.append(f"This is about the recentred problem, with misses of up to {residual:.3g}.")
    return "\n".join(lines)
