"""From a problem and a V to a proved region of attraction."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from lyapcert.analyses.attraction.basin import share
from lyapcert.analyses.attraction.levels import TOLERANCE, Levels, Obstacle
from lyapcert.analyses.system.centring import Centred, centre
from lyapcert.analyses.system.coverage import require_coverage
from lyapcert.analyses.verification.analysis import recentring_remark, verify
from lyapcert.analyses.verification.guarantees import conclude, with_grace
from lyapcert.analyses.verification.obligations import (
    Condition,
    NeedsRegion,
    Obligation,
    below,
    invariance_obligations,
    obligations,
)
from lyapcert.analyses.verification.radius import convergence_radius, describe_radius
from lyapcert.analyses.verification.trials import Counterexample, Trials
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import HIDDEN, Result, Verdict
from lyapcert.core.rounding import shortened
from lyapcert.core.sets import Box
from lyapcert.engines.pwl.exact import OutOfReach

_GROWTH = 10.0
_MOST_BOXES = 7
_ADVICE = "Allow more time or threads, or try a smaller region, eps1 or eps2."


@dataclass(frozen=True, kw_only=True, eq=False)
class Attraction(Result):
    """The answer of `attraction`. It is refuted if a condition fails arbitrarily close to x*.

    Attributes:
        level, box: The states of `box` with V(x) <= level stay among themselves and converge. The
            box is the region, unless there is none or V dips again within it. A global proof has
            an infinite level and no box.
        upper, obstacle: A level that fails in this box, and the state that makes it fail.
        share: The share of the region's volume that the set covers, estimated by sampling.
        eps1, eps2: The constants that were proved on the set.
        residual, radius: As in `Verification`.
        certificate: The file that the proof was written to.
        centred: If proved, the recentred problem and V, with `box` for its region.
    """

    level: float | None = None
    upper: float | None = None
    share: float | None = None
    box: Box | None = None
    obstacle: Obstacle | None = None
    counterexample: Counterexample | None = None
    eps1: float | None = None
    eps2: float | None = None
    residual: float | None = None
    radius: float | None = None
    reason: str | None = None
    nodes: int = 0
    certificate: Path | None = None
    centred: Centred | None = field(default=None, metadata=HIDDEN, repr=False)

    @property
    def claim(self) -> list[Obligation]:
        """The obligations whose proofs add up to a proved verdict."""
        centred, level = self.centred, self.level
        if centred is None or level is None:
            return []
        found = below(obligations(centred, self.eps1, self.eps2), centred.lyapunov, level)
        if self.box is not None:
            flows = centred.flows if centred.problem.discrete else ()
            found += invariance_obligations(centred.lyapunov, flows, self.box, level)
        return found


def attraction(problem: Problem, network: Network, budget: Budget) -> Attraction:
    """Prove the highest level, to 1%, whose set lies in the region, is invariant and converges."""
    centred = centre(problem, network)
    if problem.region is None:
        try:
            return _everywhere(centred, network, budget)
        except NeedsRegion:
            pass
    try:
        require_coverage(problem, centred.flows, budget)
    except OutOfReach as limit:
        return _unknown(str(limit))
    size = max(1.0, float(np.abs(problem.equilibrium).max()))
    box = problem.region or Box(problem.equilibrium - size, problem.equilibrium + size)
    nearby = Trials(replace(centred, problem=replace(problem, region=box)), budget, level=0.0)
    for condition, eps in _stated(problem).items():
        evidence = nearby.attempt(condition, eps).evidence
        if evidence.counterexample is not None:
            return _refuted(centred, evidence.counterexample)
        if evidence.decision.verdict != Verdict.PROVED:
            return _unknown(evidence.decision.reason)
    # An omitted eps is found afterwards, so some of the time is kept for that.
    spare = 0.25 if None in _stated(problem).values() else 0.0
    searches = _search_boxes(centred, box, budget.within((1 - spare) * budget.remaining))
    best = max(searches[::-1], key=lambda levels: levels.lower)
    if not best.lower:
        return _unknown(best.reason or "V dips to zero where no box around x* avoids it")
    result = _proved(problem, best, with_grace(budget))
    return replace(result, nodes=result.nodes + nearby.nodes + sum(s.nodes for s in searches))


def _stated(problem: Problem) -> dict[Condition, float | None]:
    return {"positivity": problem.eps1, "decrease": problem.eps2}


def _everywhere(centred: Centred, network: Network, budget: Budget) -> Attraction:
    """With homogeneity, one sublevel set converges only if all do."""
    result = conclude(verify(centred.problem, network, budget), budget)
    if result.counterexample is not None:
        return _refuted(centred, result.counterexample)
    if result.verdict != Verdict.PROVED:
        return _unknown(result.reason or budget.reason)
    names = ("verdict", "eps1", "eps2", "residual", "radius", "nodes", "centred")
    return Attraction(
        summary=f"The region of attraction is the whole state space.\n{result.summary}",
        level=math.inf,
        **{name: getattr(result, name) for name in names},
    )


def _search_boxes(centred: Centred, box: Box, budget: Budget) -> list[Levels]:
    """Shrink the box while V dips in it. Without a region, first grow it while it is the limit."""
    searches: list[Levels] = []
    x, growing, cuts = centred.problem.equilibrium, centred.problem.region is None, 0
    while True:
        levels = Levels(centred, box, budget, may_cut=cuts < _MOST_BOXES)
        levels.search()
        searches.append(levels)
        cramped = levels.obstacle is not None and levels.obstacle.condition == "invariance"
        if budget.expired:
            return searches
        if levels.smaller is not None:
            box, growing, cuts = levels.smaller, False, cuts + 1
        elif growing and cramped and len(searches) < _MOST_BOXES:
            box = Box(x + _GROWTH * (box.lower - x), x + _GROWTH * (box.upper - x))
        else:
            return searches


def _proved(problem: Problem, levels: Levels, budget: Budget) -> Attraction:
    centred, level, box = levels.centred, levels.lower, levels.box
    trials = Trials(centred, budget, level=level)
    eps1, eps2 = (eps or _some_eps(trials, name) for name, eps in _stated(problem).items())
    where = "the region"
    if box is not problem.region:
        where = f"the box from {box.lower.tolist()} to {box.upper.tolist()}"
    lines = [f"Every state of {where} with V(x) <= {level} stays in that set and converges to x*."]
    if eps1 and eps2:
        lines.append(f"There V(x) >= {eps1} |x - x*|_1 and dV(x) <= -{eps2} V(x).")
    covered = radius = None
    if problem.region is not None:
        covered = share(centred.lyapunov, problem.equilibrium, level, box, problem.region)
        amount = f"about {100 * covered:.3g}%" if covered else "next to none"
        lines.append(f"It covers {amount} of the region (by sampling).")
    lines += _limit(levels)
    if centred.residual:
        radius = convergence_radius(centred, eps1, eps2, level, budget) if eps1 and eps2 else np.inf
        lines += [recentring_remark(centred.residual), describe_radius(radius)]
    return Attraction(
        verdict=Verdict.PROVED,
        summary="\n".join(lines),
        level=level,
        upper=levels.upper if levels.obstacle else None,
        share=covered,
        box=box,
        obstacle=levels.obstacle,
        eps1=eps1,
        eps2=eps2,
        residual=centred.residual or None,
        radius=radius,
        nodes=trials.nodes,
        centred=centred,
    )


def _some_eps(trials: Trials, condition: Condition) -> float | None:
    """The strict inequality is proved, so some eps holds; only time may run out."""
    trial = trials.search(condition).trial
    return trial.eps if trial.verdict == Verdict.PROVED else None


def _limit(levels: Levels) -> list[str]:
    """Say what keeps the level from being higher."""
    lines, found = [], levels.obstacle
    if found is not None:
        fault = {
            "positivity": "V is too small",
            "decrease": f"V does not decrease enough under mode {found.mode}",
            "invariance": "the set meets a wall" if found.mode is None else "the state jumps out",
        }[found.condition]
        shown = shortened(levels.upper, 6, up=True)
        lines.append(f"Level {shown} fails: {fault} at x = {found.x.tolist()}.")
    if levels.upper > levels.lower * (1 + TOLERANCE):
        lines.append(f"A higher level may hold: {levels.reason or 'the search was cut short'}.")
    return lines


def _refuted(centred: Centred, found: Counterexample) -> Attraction:
    lines = [f"{found} It fails likewise on the way from there to x*, so no level of V is proved."]
    if centred.residual:
        lines.append(recentring_remark(centred.residual))
    return Attraction(
        verdict=Verdict.REFUTED,
        summary="\n".join(lines),
        counterexample=found,
        residual=centred.residual or None,
    )


def _unknown(reason: str) -> Attraction:
    summary = f"No level was proved: {reason}."
    return Attraction(verdict=Verdict.UNKNOWN, summary=summary, reason=reason, advice=_ADVICE)
