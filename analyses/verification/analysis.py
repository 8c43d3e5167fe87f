"""Deciding whether a network is a Lyapunov function of a problem."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lyapcert.analyses.system.centring import Centred, centre
from lyapcert.analyses.system.coverage import require_coverage
from lyapcert.analyses.verification.constants import Trial
from lyapcert.analyses.verification.obligations import (
    Obligation,
)
from lyapcert.analyses.verification.trials import (
    Counterexample,
    Engine,
    Evidence,
    Observer,
    Trials,
    subject,
)
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import HIDDEN, Bracket, Result, Verdict
from lyapcert.engines import search
from lyapcert.engines.pwl.exact import OutOfReach

RATE_TOLERANCE = 1e-3


@dataclass(frozen=True, kw_only=True, eq=False)
class Verification(Result):
    """The answer of `verify`.

    Attributes:
        eps1, eps2: The constants that were proved.
        rate: An eps2 that is proved, and one that fails.
        residual, radius: If the problem was recentred, the largest miss that was set to zero, and
            the 1-norm radius of the ball about x* that the stored system converges to.
        level: With a region, its states with V(x) <= level stay in it and converge. This and
            `radius` take more work, which `guarantees.conclude` does.
        reason, bounds: If unknown, why, and what is known of the open condition's worst violation.
        nodes: The number of nodes that the search bounded.
        certificate: The file that the proof was written to.
        proofs: If the engine kept them, each obligation with its proof.
        centred: If proved, the recentred problem and network that the proof is about.
    """

    counterexample: Counterexample | None = None
    eps1: float | None = None
    eps2: float | None = None
    rate: Bracket | None = None
    residual: float | None = None
    radius: float | None = None
    level: float | None = None
    reason: str | None = None
    bounds: Bracket | None = None
    nodes: int = 0
    certificate: Path | None = None
    proofs: tuple[tuple[Obligation, Any], ...] = field(default=(), metadata=HIDDEN, repr=False)
    centred: Centred | None = field(default=None, metadata=HIDDEN, repr=False)


def verify(
    problem: Problem,
    network: Network,
    budget: Budget,
    *,
    best_rate: bool = False,
    engine: Engine = search.decide,
    observe: Observer = lambda *_: None,
) -> Verification:
    """Prove or refute both conditions. `best_rate` also brackets the largest eps2.

    `observe` is told of each decision, with its condition and its eps.
    """
    centred = centre(problem, network)
    try:
        require_coverage(problem, centred.flows, budget)
    except OutOfReach as limit:
        summary = f"Whether the modes cover the states is undecided: {limit}."
        return Verification(
            verdict=Verdict.UNKNOWN, summary=summary, reason=str(limit), advice=_ADVICE
        )
    trials = Trials(centred, budget, engine, observe)
    # Positivity comes first: the ratios of the decrease condition divide by V.
    last = positive = trials.settle("positivity", problem.eps1)
    rate = None
    if positive.verdict == Verdict.PROVED and not best_rate:
        last = trials.settle("decrease", problem.eps2)
    elif positive.verdict == Verdict.PROVED:
        last, rate = _with_rate(trials, problem.eps2)
    facts: dict[str, Any] = {
        "rate": rate,
        "nodes": trials.nodes,
        "residual": centred.residual or None,
    }
    if last.verdict == Verdict.PROVED:
        return _proved(centred, positive, last, facts)
    return _not_proved(last.evidence, facts)


def _with_rate(trials: Trials, eps2: float | None) -> tuple[Trial[Evidence], Bracket]:
    stated = None if eps2 is None else trials.attempt("decrease", eps2)
    found = trials.search("decrease", RATE_TOLERANCE)
    proved = [t.eps for t in (stated, found.trial) if t and t.eps and t.verdict == Verdict.PROVED]
    return stated or found.trial, Bracket(max(proved, default=0.0), found.upper)


_ADVICE = (
    "Allow more time (--checkpoint FILE keeps the work of a stopped run) or threads, or leave "
    "more margin with a smaller eps1 or eps2."
)


def _proved(
    centred: Centred, positive: Trial[Evidence], falling: Trial[Evidence], facts: dict[str, Any]
) -> Verification:
    problem = centred.problem
    where = "at every state" if problem.region is None else "at every state of the region"
    distance = "|x - x*|_1" if problem.equilibrium.any() else "|x|_1"
    lines = [f"V(x) >= {positive.eps} {distance} and dV(x) <= -{falling.eps} V(x) {where}."]
    if problem.region is None:
        lines.append("The equilibrium is globally exponentially stable.")
    proofs = tuple(
        pair
        for evidence in (positive.evidence, falling.evidence)
        for pair in zip(evidence.obligations, evidence.decision.proofs, strict=False)
    )
    return Verification(
        verdict=Verdict.PROVED,
        summary="\n".join(lines + _remarks(facts)),
        eps1=positive.eps,
        eps2=falling.eps,
        proofs=proofs,
        centred=centred,
        **facts,
    )


def _not_proved(evidence: Evidence, facts: dict[str, Any]) -> Verification:
    found, decision = evidence.counterexample, evidence.decision
    if found is not None:
        summary = "\n".join([str(found), *_remarks(facts)])
        return Verification(verdict=Verdict.REFUTED, summary=summary, counterexample=found, **facts)
    obligation = evidence.obligations[decision.index or 0]
    line = (
        f"{subject(obligation.condition, obligation.mode)} is undecided: {decision.reason}. Its "
        f"worst violation lies in [{decision.lower:.3g}, {decision.upper:.3g}]; it holds below 0."
    )
    return Verification(
        verdict=Verdict.UNKNOWN,
        summary="\n".join([line, *_remarks(facts)]),
        advice=_ADVICE,
        reason=decision.reason,
        bounds=Bracket(decision.lower, decision.upper),
        **facts,
    )


def recentring_remark(residual: float) -> str:
    """Say that a verdict is not about the stored numbers."""
    return f"This is about the recentred problem: rounding misses x* by up to {residual:.3g}."


def _remarks(facts: dict[str, Any]) -> list[str]:
    remarks = []
    if rate := facts["rate"]:
        bracket = f"The best eps2 lies in [{rate.lower:.6g}, {rate.upper:.6g}]."
        remarks.append(bracket if rate.upper else "No positive eps2 works.")
    if residual := facts["residual"]:
        remarks.append(recentring_remark(residual))
    return remarks
