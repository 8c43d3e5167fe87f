"""The order in which candidates are tried: the cheapest to find and to prove come first."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from lyapcert.analyses.synthesis.descent import fitted_norms
from lyapcert.analyses.synthesis.fan import fans
from lyapcert.analyses.synthesis.modal import modal_norms
from lyapcert.analyses.synthesis.polytope import polytope_norms
from lyapcert.analyses.synthesis.system import Candidate, Goal, System
from lyapcert.analyses.system.cones import Cone
from lyapcert.core.budget import Budget

_COARSE_FANS = (8, 16, 32, 64, 128, 256)
_FINE_FANS = (512, 1024, 1536, 2048, 3072, 4096)
_PATIENCE = 2
_FEW_STATES = 4
"""With more, a polytope has too many faces to prove quickly, so every 1-norm goes first."""


def quick_candidates(system: System, goal: Goal, budget: Budget) -> Iterator[Candidate]:
    """Yield the candidates that take a fraction of a second."""
    if system.states == 2:
        coarse = fans(system, goal, budget, _COARSE_FANS)
        return _while_gaining(coarse, goal) if system.flows else coarse
    return modal_norms(system, goal, budget)


def thorough_candidates(
    system: System, goal: Goal, budget: Budget, seed: int
) -> Iterator[Candidate]:
    """Yield the rest."""
    if system.states == 2 and not system.flows:
        yield from _while_gaining(fans(system, goal, budget, _FINE_FANS), goal)
    elif system.states > 2:
        fitted = fitted_norms(system, goal, budget, np.random.default_rng(seed))
        norms = _while_gaining(fitted, goal)
        yield from islice(norms, 4 if system.states <= _FEW_STATES else None)
        # Polytopes see only the cones, so they cannot adapt to the rest of a region.
        if not system.flows:
            yield from polytope_norms(system, goal, budget)
        yield from norms


def reversed_in_time(system: System) -> System | None:
    """Return the cones run backwards, or None if a discrete-time map is singular."""
    if not system.discrete:
        cones = [Cone(cone.mode, -cone.A, cone.P) for cone in system.cones]
    elif (np.linalg.cond(system.matrices) < 1e12).all():
        inverses = zip(system.cones, np.linalg.inv(system.matrices), strict=True)
        cones = [Cone(cone.mode, inverse, cone.P @ inverse) for cone, inverse in inverses]
    else:
        return None
    return replace(system, cones=tuple(cones), flows=())


def _while_gaining(candidates: Iterable[Candidate], goal: Goal) -> Iterator[Candidate]:
    """Stop after two candidates in a row that each close under a tenth of the gap to the goal."""
    best, idle = -np.inf, 0
    for candidate in candidates:
        yield candidate
        aim = goal.needed if best < goal.needed else goal.enough
        idle = 0 if aim - candidate.rate < 0.9 * max(aim - best, 0) else idle + 1
        best = max(best, candidate.rate)
        if idle == _PATIENCE:
            return
