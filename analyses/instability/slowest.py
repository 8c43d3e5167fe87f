"""The slowest-decaying motion next to x*: simulated first, then checked without rounding error."""

from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.instability import guesses
from lyapcert.analyses.instability.adversary import worst_run
from lyapcert.analyses.instability.checking import check
from lyapcert.analyses.instability.orbit import Evidence
from lyapcert.analyses.system.cones import LocalSystem
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget

_MOST_CHECKS = 48
_FINEST_STEP = 0.05


@dataclass(frozen=True, eq=False)
class Slowest:
    """The motion with the greatest exponent that was `checked`, and that was `simulated`."""

    checked: Evidence | None
    simulated: Evidence | None


def slowest_motion(
    local: LocalSystem, discrete: bool, starts: Floats, basis: Floats, budget: Budget
) -> Slowest:
    """Search from the directions `starts`, measuring sizes in the coordinates `basis`."""
    cones = local.cones
    orbits = list(guesses.short_words(cones) if discrete else guesses.rays(cones))
    simulated = None
    for dt in [None] if discrete else _time_steps(local):
        budget.progress("looking for motion that grows")
        run = worst_run(cones, dt, starts, basis, budget)
        if run is not None:
            orbits += guesses.returns(run, cones, discrete)
            simulated = simulated or run.evidence(cones)
    # Of equal guesses the shortest goes first, since the others are its repetitions.
    orbits.sort(key=lambda orbit: (-float(f"{orbit.exponent:.9g}"), len(orbit.legs)))
    # A stored square root is not the true one, so no statement about it would be exact.
    exact = not any(flow.field.irrational for flow in local.flows)
    best = None
    for orbit in orbits[: _MOST_CHECKS * exact]:
        if budget.expired or (best and orbit.exponent <= best.exponent + 1e-3 * abs(best.exponent)):
            break
        found = check(orbit)
        if found and (best is None or found.exponent > best.exponent):
            best = found
    return Slowest(best, simulated)


def _time_steps(local: LocalSystem) -> list[float]:
    """Return a step that resolves the fastest motion, and longer ones that reach the slowest."""
    speeds = np.abs(np.linalg.eigvals([cone.A for cone in local.cones]))
    fastest = speeds.max() or 1.0
    spread = fastest / speeds[speeds > 1e-4 * fastest].min(initial=fastest)
    return [_FINEST_STEP * k / fastest for k in (1, 8, 64) if k == 1 or k < 4 * spread]
