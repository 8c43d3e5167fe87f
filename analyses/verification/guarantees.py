"""What follows from a proof of the conditions: which states converge, and how closely."""

import math
import threading
import time
from dataclasses import replace

from lyapcert.analyses.verification.analysis import Verification
from lyapcert.analyses.verification.invariance import exit_level
from lyapcert.analyses.verification.radius import convergence_radius, describe_radius
from lyapcert.core.budget import Budget
from lyapcert.core.rounding import shortened

_TOLERANCE = 0.03
_GRACE_SECONDS = 0.4


def conclude(proof: Verification, budget: Budget) -> Verification:
    """Add `level` and `radius` to a proved verification. Any other is returned as it is."""
    centred = proof.centred
    if centred is None or proof.eps1 is None or proof.eps2 is None:
        return proof
    budget, region = with_grace(budget), centred.problem.region
    lines, level, radius = [proof.summary], math.inf, None
    if region is not None:
        level = shortened(max(0.0, exit_level(centred, region, budget, _TOLERANCE)), 3, up=False)
        lines.append(
            f"So every state of the region with V(x) <= {level} stays in it and converges to x*."
            if level > 0
            else f"The states close enough to x* converge; no level was proved: {budget.reason}."
        )
    if centred.residual:
        radius = convergence_radius(centred, proof.eps1, proof.eps2, level, budget)
        lines.append(describe_radius(radius))
    summary = "\n".join(lines)
    return replace(proof, summary=summary, level=None if region is None else level, radius=radius)


def with_grace(budget: Budget) -> Budget:
    """Return `budget`, or a moment more if it has ended, in which to round off a proof."""
    if budget.remaining > _GRACE_SECONDS:
        return budget
    return replace(budget, deadline=time.monotonic() + _GRACE_SECONDS, interrupt=threading.Event())
