"""`lyapcert.check`. Nothing that it imports loads a solver, numba or the search."""

from dataclasses import dataclass

from lyapcert.adapters.certificate_file import read_certificate
from lyapcert.adapters.fingerprints import network_fingerprint, problem_fingerprint
from lyapcert.adapters.networks import cross_check_loop
from lyapcert.checker import Checked, Rejected, Unfinished, check_proof
from lyapcert.core.certificate import Certificate
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.result import Result, Verdict
from lyapcert.core.rounding import shortened
from lyapcert.core.sets import Box
from lyapcert.inputs import (
    STABILITY,
    LyapunovLike,
    PathLike,
    ProblemLike,
    load_lyapunov,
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
        eps1, eps2, degree: The constants that were proved, and the power of |x - x*|_1.
        box, level: No trajectory leaves the states of `box` with V(x) <= level.
        floor: With a disturbance, they end under this level.
        inner_level: Under this level a second function took over from V.
        radius: Otherwise they end within this 1-norm distance of x*; None if they converge to it.
        residual: If the problem was recentred, the largest miss that was set to zero.
        leaves, refined: The boxes that were closed, and those that needed further splits.
    """

    rejected: bool = False
    reason: str | None = None
    eps1: float | None = None
    eps2: float | None = None
    degree: int | None = None
    box: Box | None = None
    level: float | None = None
    floor: float | None = None
    inner_level: float | None = None
    radius: float | None = None
    residual: float | None = None
    leaves: int | None = None
    refined: int | None = None


@verb
def check(
    problem: ProblemLike,
    network: LyapunovLike,
    certificate: PathLike,
    *,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Check:
    """Check, without the search, that `certificate` proves its claim for this problem and V.

    A file that is damaged, or was written for another problem or network, raises `InputError`.
    """
    require_path("certificate", certificate)
    with session(timeout, threads, progress) as budget:
        system = load_problem(problem, STABILITY | {"disturbance", "ranges", "avoid", "initial"})
        lyapunov = load_lyapunov(network, system)
        cross_check_loop(system, lyapunov)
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
        except Unfinished as cause:
            summary = f"The check did not finish, as {cause}."
            return Check(
                verdict=Verdict.UNKNOWN,
                summary=summary,
                advice="Allow more time.",
                reason=str(cause),
            )
    return Check(
        verdict=Verdict.PROVED,
        summary=_theorem(system, claim, checked),
        eps1=claim.eps1,
        eps2=claim.eps2,
        degree=claim.degree,
        **(vars(claim.sublevel) if claim.sublevel else {}),
        floor=claim.floor if checked.radius is None else None,
        inner_level=claim.floor if claim.inner else None,
        radius=checked.radius or None,
        residual=checked.residual or None,
        leaves=checked.leaves,
        refined=checked.refined,
    )


def _theorem(problem: Problem, claim: Certificate, checked: Checked) -> str:
    where = "every state" if problem.region is None else "every state of the region"
    if (part := claim.sublevel) is not None:
        box = f"every state from {part.box.lower.tolist()} to {part.box.upper.tolist()}"
        where = box if claim.throughout else f"{box} with V(x) <= {part.level}"
    facts = [f"dV(x) <= -{claim.eps2} V(x)"]
    if claim.eps1 is not None:
        facts.insert(0, f"V(x) >= {claim.eps1} |x - x*|_1{'^2' if claim.degree == 2 else ''}")
    lines = ["The certificate holds.", f"{' and '.join(facts)} at {where}."]
    if checked.core:
        lines.append(f"Positivity is not claimed within {_short(checked.core)} of x*.")
    if claim.inner:
        lines.append(
            f"Under V(x) = {claim.floor} that is not claimed: a second function takes over."
        )
    elif claim.floor:
        lines.append(f"The decrease is claimed only down to V(x) = {claim.floor}.")
    if checked.residual:
        miss = f"{checked.residual:.3g}"
        lines.append(f"That is with the rounding at x*, of up to {miss}, set to zero.")
    if checked.radius is None:
        ending = f"end in V(x) <= {claim.floor}"
    elif checked.radius:
        ending = f"end within {_short(checked.radius)} of x*, in the 1-norm"
    else:
        ending = "converge to x*"
    if part is not None:
        lines.append(f"The states of that box with V(x) <= {part.level} stay in it and {ending}.")
    else:
        lines.append(
            f"{'All states' if problem.region is None else 'The states near x*'} {ending}."
        )
    if claim.avoids and problem.avoid:
        lines.append("They never enter a set of `avoid`.")
    if claim.initial:
        lines.append("They include all of `initial`.")
    if problem.uncertain:
        lines.append("All this holds whatever the disturbance and the parameters do.")
    return "\n".join(lines)


def _short(size: float) -> float:
    return shortened(size, 3, up=True)
