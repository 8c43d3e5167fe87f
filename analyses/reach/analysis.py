"""Reachability of a problem, from the choice of method to the verdict."""

from typing import Literal, get_args

import numpy as np

from lyapcert.analyses.reach.refinement import enclose
from lyapcert.analyses.reach.report import Reachability, hazards_of, report
from lyapcert.analyses.reach.safety import Finding, examine, narrowed
from lyapcert.analyses.reach.stepwise import march, semidefinite_faces
from lyapcert.analyses.reach.system import System, explore
from lyapcert.analyses.reach.templates import extent_of
from lyapcert.analyses.system.simulation import Trajectories
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Polytope
from lyapcert.encoders.trajectories import Hazard
from lyapcert.engines.pwl.exact import OutOfReach, uncovered_state

type Method = Literal["search", "sdp", "lipschitz"]

_COVERAGE_SECONDS = 2.0


@np.errstate(all="ignore")
def reach(
    problem: Problem, budget: Budget, method: Method = "search", tolerance: float | None = None
) -> Reachability:
    """Enclose each step by `method`, and decide `avoid` and `goal` on the true dynamics."""
    if method not in get_args(Method):
        raise InputError(f"method must be one of {', '.join(get_args(Method))}, not {method!r}.")
    system = System.of(problem)
    runs = explore(system, budget.within(0.25 * budget.remaining))
    hazards = hazards_of(problem)
    if not _covered(system, budget):
        hazards.insert(0, Hazard("gap", system.domains, np.arange(system.steps)))
    # The verdict matters more than the last digit of a face, so the sets leave it some time.
    share = budget.within(0.5 * budget.remaining) if hazards else budget
    sets = _enclose(system, runs, share, method, tolerance)

    boxes = [system.initial, *map(extent_of, sets)]

    def judge(hazard: Hazard) -> Finding:
        return examine(system, narrowed(hazard, boxes), runs, budget)

    return report(problem, method, sets, runs.states, hazards, judge, share)


def _enclose(
    system: System, runs: Trajectories, budget: Budget, method: Method, tolerance: float | None
) -> list[Polytope]:
    if method == "search":
        return enclose(system, runs, budget, tolerance)
    if method == "sdp":
        return march(system, runs.states, semidefinite_faces(system, budget), budget)
    from lyapcert.analyses.reach.lipschitz_faces import network_faces

    faces = network_faces(system, tolerance or system.default_tolerance, budget)
    return march(system, runs.states, faces, budget)


def _covered(system: System, budget: Budget) -> bool:
    """Whether the modes are quickly shown to cover every state, reachable or not."""
    if any(not len(domain.q) for domain in system.domains):
        return True
    try:
        return uncovered_state(system.domains, None, budget.within(_COVERAGE_SECONDS)) is None
    except OutOfReach:
        return False
