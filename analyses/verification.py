"""Deciding whether a network is a Lyapunov function of a problem."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from lyapcert.analyses.centring import Centred, centre
from lyapcert.analyses.constants import Range, Trial, find_eps
from lyapcert.analyses.coverage import require_coverage
from lyapcert.analyses.obligations import (
    Condition,
    Obligation,
    decrease_obligations,
    positivity_obligations,
)
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.query import Decision, Query
from lyapcert.core.rational import evaluate_exactly, rationals
from lyapcert.core.result import HIDDEN, Bracket, Result, Verdict
from lyapcert.core.sets import Directions
from lyapcert.encoders.conditions import decrease
from lyapcert.engines import search
from lyapcert.engines.exact import OutOfReach

Engine: TypeAlias = Callable[[Sequence[Query], Budget], Decision]
Observer: TypeAlias = Callable[[Condition, float | None, Decision], None]

RATE_TOLERANCE = 1e-3
_SAMPLES = 2048


@dataclass(frozen=True, eq=False)
class Counterexample:
    """A state at which a condition fails in exact arithmetic.

    Attributes:
        x: The nearest float64 to `x_exact`.
        mode: The mode under which V does not decrease enough; None for positivity.
        violation: eps1 |x - x*|_1 - V(x), or dV(x) + eps2 V(x); an omitted eps counts as 0.
    """

    x: Floats
    x_exact: Rationals
    condition: Condition
    mode: int | None
    violation: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Verification(Result):
    """The answer of `verify`.

    Attributes:
        eps1, eps2: The constants that were proved.
        rate: An eps2 that is proved, and one that fails.
        residual, radius: If the problem was recentred, the largest miss that was set to zero, and
            the 1-norm radius of the ball about x* that the stored system converges to.
        reason, bounds: If unknown, why, and what is known of the open condition's worst violation.
        nodes: The number of nodes that the search bounded.
        proofs: If the engine kept them, each obligation with its proof.
    """

    counterexample: Counterexample | None = None
    eps1: float | None = None
    eps2: float | None = None
    rate: Bracket | None = None
    residual: float | None = None
    radius: float | None = None
    reason: str | None = None
    bounds: Bracket | None = None
    nodes: int = 0
    proofs: tuple[tuple[Obligation, Any], ...] = field(default=(), metadata=HIDDEN, repr=False)


@dataclass(frozen=True, eq=False)
class _Evidence:
    obligations: list[Obligation]
    decision: Decision
    counterexample: Counterexample | None


class _Trials:
    """Decides one condition at a time, and counts the nodes."""

    def __init__(self, centred: Centred, budget: Budget, engine: Engine, observe: Observer) -> None:
        self.centred, self.budget, self.engine, self.nodes = centred, budget, engine, 0
        self.observe = observe

    def attempt(self, condition: Condition, eps: float | None) -> Trial[_Evidence]:
        build = positivity_obligations if condition == "positivity" else decrease_obligations
        obligations = build(self.centred, eps)
        decision = self.engine([obligation.query for obligation in obligations], self.budget)
        self.nodes += decision.nodes
        self.observe(condition, eps, decision)
        if decision.witness is None or decision.index is None:
            return Trial(eps, decision.verdict, _Evidence(obligations, decision, None))
        obligation = obligations[decision.index]
        witness = obligation.locate(decision.witness)
        if condition == "positivity":
            size = abs(witness.x - rationals(self.centred.problem.equilibrium)).sum()
        else:
            size = evaluate_exactly(self.centred.lyapunov, witness.x)[0]
        ratio = Fraction(eps or 0) - witness.value / size
        stated = (
            self.centred.problem.eps1 if condition == "positivity" else self.centred.problem.eps2
        )
        violation = float((Fraction(stated or 0) - ratio) * size)
        found = Counterexample(
            witness.x.astype(float), witness.x, condition, obligation.mode, violation
        )
        return Trial(eps, decision.verdict, _Evidence(obligations, decision, found), ratio)

    def search(self, condition: Condition, tolerance: float = math.inf) -> Range[_Evidence]:
        return find_eps(
            partial(self.attempt, condition), _sampled_eps(self.centred, condition), tolerance
        )

    def settle(self, condition: Condition, eps: float | None) -> Trial[_Evidence]:
        return self.search(condition).trial if eps is None else self.attempt(condition, eps)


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
    trials = _Trials(centred, budget, engine, observe)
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


def _with_rate(trials: _Trials, eps2: float | None) -> tuple[Trial[_Evidence], Bracket]:
    stated = None if eps2 is None else trials.attempt("decrease", eps2)
    found = trials.search("decrease", RATE_TOLERANCE)
    proved = [t.eps for t in (stated, found.trial) if t and t.eps and t.verdict == Verdict.PROVED]
    return stated or found.trial, Bracket(max(proved, default=0.0), found.upper)


def _sampled_eps(centred: Centred, condition: Condition) -> float:
    """Return the largest eps that some random states allow."""
    problem, rng = centred.problem, np.random.default_rng(0)
    if problem.region is None:
        offsets = Directions(problem.states).sample(rng, _SAMPLES)
    else:
        offsets = problem.region.sample(rng, _SAMPLES) - problem.equilibrium
        offsets *= rng.choice([1, 1, 1e-1, 1e-3], (_SAMPLES, 1))
    x = problem.equilibrium + offsets
    with np.errstate(all="ignore"):
        value = centred.lyapunov(x)[:, 0]
        if condition == "positivity":
            return float((value / np.abs(offsets).sum(1)).min())
        changes = (decrease(centred.lyapunov, f, problem.discrete, 0.0)(x) for f in centred.flows)
        ratios = [(-rows[:, 0] / value)[(rows[:, 1:] <= 0).all(1)] for rows in changes]
    return float(np.concatenate(ratios).min(initial=math.inf))


_ADVICE = "Allow more time or threads, or leave more margin with a smaller eps1 or eps2."


def _proved(
    centred: Centred, positive: Trial[_Evidence], falling: Trial[_Evidence], facts: dict[str, Any]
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
        **facts,
    )


def _not_proved(evidence: _Evidence, facts: dict[str, Any]) -> Verification:
    found, decision = evidence.counterexample, evidence.decision
    if found is not None:
        line = (
            f"{_subject(found.condition, found.mode)} fails at x = {found.x.tolist()}, "
            f"by {found.violation:.3g}."
        )
        summary = "\n".join([line, *_remarks(facts)])
        return Verification(verdict=Verdict.REFUTED, summary=summary, counterexample=found, **facts)
    obligation = evidence.obligations[decision.index or 0]
    line = (
        f"{_subject(obligation.condition, obligation.mode)} is undecided: {decision.reason}. Its "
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


def _subject(condition: Condition, mode: int | None) -> str:
    if condition == "positivity":
        return "Positivity, V(x) >= eps1 |x - x*|_1,"
    return f"The decrease condition of mode {mode}, dV(x) <= -eps2 V(x),"


def _remarks(facts: dict[str, Any]) -> list[str]:
    remarks = []
    if rate := facts["rate"]:
        remarks.append(f"The best eps2 lies in [{rate.lower:.6g}, {rate.upper:.6g}].")
    if residual := facts["residual"]:
        remarks.append(
            f"This is about the recentred problem: rounding misses x* by up to {residual:.3g}."
        )
    return remarks
