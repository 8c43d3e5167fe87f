"""A region of attraction from two functions: the given V far from x*, and a constructed W near it.

Three proofs add up to it:

1. V falls from `level` down to `inner_level`, as it would down to the floor of a disturbance.
2. The states with W at most its own level converge to x*.
3. They include every state with V <= `inner_level`.

W is cheaper to bound than a network, so it takes over as early as it can. If there is no W, the
first proof alone still shows a set that every trajectory reaches.
"""

from dataclasses import replace

import numpy as np

from lyapcert.analyses.attraction.analysis import (
    TOO_THIN,
    Attraction,
    Inner,
    attraction,
    highest_level,
)
from lyapcert.analyses.attraction.levels import falling_levels
from lyapcert.analyses.handover.divergence import instability, second_equilibrium
from lyapcert.analyses.handover.inner import InnerSearch
from lyapcert.analyses.system.centring import Centred, centre
from lyapcert.analyses.system.coverage import covered
from lyapcert.analyses.verification import guarantees
from lyapcert.analyses.verification.obligations import first_box
from lyapcert.analyses.verification.sampling import Rays
from lyapcert.analyses.verification.trials import Engine
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import Bracket, Verdict
from lyapcert.core.rounding import shortened
from lyapcert.core.sets import Box, Directions

_NEXT_TO = 0.1
"""A failure within this share of the box, on each axis, counts as next to x*."""
_LEAST_BAND = 2.0
"""V must seem to fall over this ratio of levels to be worth a proof."""
_PATIENCE = 50_000
"""Every tenfold shell about x* costs more nodes than the proof at x* itself. From so many on, W
takes over even from a V that is valid."""
_RAYS_PER_STATE, _STOPS = 32, 8
_ADVICE = "Allow more time or threads."


def attraction_with_handover(
    problem: Problem, network: Network, budget: Budget, engine: Engine
) -> Attraction:
    """Return `attraction`, or a better answer if V fails next to x* and W can take over there."""
    alone = attraction(problem, network, budget, engine=engine, patience=_PATIENCE)
    box = first_box(problem)
    if budget.expired or not _fails_next_to(alone, problem, box):
        return alone
    if (centred := centre(problem, network)).disturbed:
        return alone
    loop, failing = covered(centred.above_floor, budget), alone.upper or 0.0
    low, high = falling_levels(loop, box, _rim(loop, box), budget)
    low, growth = max(low, failing), None if failing else instability(problem.nominal)
    search, promising = InnerSearch(loop, box, budget, engine, low, high), high >= _LEAST_BAND * low
    if promising and growth is None and (inner := search.run()) is not None:
        handed = replace(loop, handover=search.inner_level)
        outer = highest_level(handed, search.box, budget, engine)
        if (outer.level or 0) > _LEAST_BAND * failing and (joined := _joined(alone, outer, inner)):
            return replace(joined, nodes=alone.nodes + search.nodes + outer.nodes)
    if alone.verdict == Verdict.PROVED:
        return alone
    if alone.reason == TOO_THIN:
        return attraction(problem, network, budget, engine=engine)
    if budget.expired and growth is None:
        reason = budget.reason
        summary = f"V fails next to x*, and {reason} before a level was proved without that part."
        return Attraction(verdict=Verdict.UNKNOWN, summary=summary, reason=reason, advice=_ADVICE)
    if promising:
        free = replace(loop, problem=replace(problem, eps1=None))
        alone = _with_floor(alone, highest_level(free, box, budget, engine))
    return _with_fate(alone, problem, growth, budget)


def _fails_next_to(result: Attraction, problem: Problem, box: Box) -> bool:
    if result.verdict != Verdict.PROVED:
        return True
    found = result.obstacle
    if found is None or found.condition not in ("positivity", "decrease"):
        return False
    return bool((np.abs(found.x - problem.equilibrium) < _NEXT_TO * box.radius).all())


def _rim(loop: Centred, box: Box) -> float:
    """Estimate the lowest positive level whose set reaches from x* to a wall."""
    x, rng = loop.problem.equilibrium, np.random.default_rng(0)
    directions = Directions(len(x)).sample(rng, _RAYS_PER_STATE * len(x)) * box.radius
    rays = Rays.cast(loop.lyapunov, x, box, directions, np.linspace(1 / _STOPS, 1, _STOPS))
    heights = rays.heights[:, -1]
    return float(heights[heights > 0].min()) if (heights > 0).any() else 1.0


def _joined(alone: Attraction, outer: Attraction, inner: Inner) -> Attraction | None:
    """Return the theorem of both functions, unless rounding leaves too large a ball about x*."""
    claim, defect = inner.claim, alone.counterexample or alone.obstacle
    if outer.claim is None or outer.extent is None:
        return None
    if not guarantees.small(claim, _box(outer.extent)):
        return None
    end = "converges to x*"
    if claim.radius:
        end = f"ends within {shortened(claim.radius, 3, up=True)} of x*, in the 1-norm"
    fault = f"V is not a Lyapunov function. {defect}"
    if defect is None:
        fault = f"V alone is undecided: {(alone.reason or '').removeprefix('next to x*, ')}."
    where = "the region" if outer.box is outer.claim.loop.problem.region else "`box`"
    lines = [
        f"Every state of {where} with V(x) <= {outer.level} {end}. Two functions share the proof.",
        f"Next to x*, {fault}",
        f"Farther out, {outer.summary}",
        f"Under the inner level {inner.description}, W, takes over: those states have "
        f"W(x) <= {claim.level}, and there dW(x) <= -{claim.eps2} W(x).",
    ]
    return replace(
        outer,
        summary="\n".join(lines),
        inner_level=outer.claim.floor,
        defect=defect,
        inner=inner,
        radius=claim.radius or None,
        residual=claim.loop.residual or None,
    )


def _with_floor(result: Attraction, reaching: Attraction) -> Attraction:
    """Add to an answer that is not proved the set that trajectories are proved to reach."""
    if reaching.verdict != Verdict.PROVED:
        return result
    lines = [
        result.summary,
        "No other function was found that proves convergence there. This much is proved:",
        reaching.summary.replace("the floor", "the inner level"),
    ]
    return replace(
        reaching,
        verdict=result.verdict,
        summary="\n".join(lines),
        counterexample=result.counterexample,
        reason=result.reason,
        advice=result.advice,
        inner_level=reaching.floor,
        floor=None,
        claim=None,
        proofs=(),
    )


def _with_fate(
    result: Attraction, problem: Problem, growth: float | None, budget: Budget
) -> Attraction:
    """Say what the loop provably does in place of converging to x*."""
    lines = [result.summary]
    if growth is not None:
        rate = (
            f"by a factor of {growth:.7g} a step"
            if problem.discrete
            else f"like exp({growth:.4g} t)"
        )
        case = " with each parameter in the middle of its range" if problem.range_names else ""
        lines.append(f"x* is unstable{case}: states next to it move away {rate}. No V can work.")
    if result.floor_extent is not None:
        rest = second_equilibrium(problem.nominal, _box(result.floor_extent), budget)
        if rest is not None:
            lines.append(f"The loop has another equilibrium at x = {rest.tolist()}.")
    return replace(result, summary="\n".join(lines))


def _box(extent: dict[str, Bracket]) -> Box:
    return Box(*np.array([[span.lower, span.upper] for span in extent.values()]).T)
