"""What follows from a proof of the conditions: which states converge, and how closely."""

import math
import threading
import time
from dataclasses import replace

from lyapcert.analyses.system.centring import Centred
from lyapcert.analyses.verification.analysis import Verification
from lyapcert.analyses.verification.invariance import exit_level, sure_level
from lyapcert.analyses.verification.radius import convergence_radius, describe_radius
from lyapcert.analyses.verification.trials import Trials
from lyapcert.core.budget import Budget
from lyapcert.core.result import Verdict
from lyapcert.core.rounding import shortened
from lyapcert.core.sets import Box

_TOLERANCE = 0.03
_GRACE_SECONDS = 0.4
_LEVEL_SECONDS, _LEVEL_SECONDS_PER_NODE = 3.0, 1e-5
"""The level is a by-product, so it may take a moment and about as long again as the proof."""


def conclude(proof: Verification, budget: Budget) -> Verification:
    """Add `level` and `radius` to a proved verification. Any other is returned as it is."""
    centred = proof.centred
    if centred is None or proof.eps1 is None or proof.eps2 is None:
        return proof
    budget, region = with_grace(budget), centred.problem.region
    lines, level, radius = [proof.summary], math.inf, None
    if region is not None:
        level, stopped = _level(centred, region, proof.eps1, proof.nodes, budget)
        lines.append(
            f"So every state of the region with V(x) <= {level} stays in it and converges to x*."
            if level > 0
            else "The states close enough to x* converge, but no level was proved."
        )
        if stopped:
            lines.append("The search for the level was cut short; `attraction` looks for longer.")
    if centred.residual:
        radius = convergence_radius(centred, proof.eps1, proof.eps2, level, budget)
        lines.append(describe_radius(radius))
    summary = "\n".join(lines)
    return replace(proof, summary=summary, level=None if region is None else level, radius=radius)


def _level(
    centred: Centred, region: Box, eps1: float, nodes: int, budget: Budget
) -> tuple[float, bool]:
    """Return a proved level, and whether the search for it was stopped."""
    seconds = _LEVEL_SECONDS + _LEVEL_SECONDS_PER_NODE * nodes
    level = exit_level(centred, region, share := budget.within(seconds), _TOLERANCE)
    if stopped := share.expired:
        steeper = Trials(centred, budget.within(seconds / 3)).search("positivity", 0.1).trial
        if steeper.verdict == Verdict.PROVED:
            eps1 = max(eps1, steeper.eps or 0.0)
        level = max(level, sure_level(centred, region, eps1))
    return shortened(max(0.0, level), 3, up=False), stopped


def with_grace(budget: Budget) -> Budget:
    """Return `budget`, or a moment more if it has ended, in which to round off a proof."""
    if budget.remaining > _GRACE_SECONDS:
        return budget
    return replace(budget, deadline=time.monotonic() + _GRACE_SECONDS, interrupt=threading.Event())
