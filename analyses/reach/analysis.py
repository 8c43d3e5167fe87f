"""Reachability of a problem, from the choice of method to the verdict."""

from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from lyapcert.analyses.reach.refinement import enclose
from lyapcert.analyses.reach.report import Reachability, report, unsafe_sets_of
from lyapcert.analyses.reach.safety import examine, narrowed
from lyapcert.analyses.reach.system import ReachProblem, explore
from lyapcert.analyses.reach.templates import extent_of
from lyapcert.analyses.system.coverage import WIDENING
from lyapcert.analyses.system.simulation import Trajectories
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.intervals import extent, interval_bounds
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box, Polytope
from lyapcert.core.units import Smooth
from lyapcert.encoders.trajectories import UnsafeSet
from lyapcert.engines.exact import OutOfReach, uncovered_state

type Method = Literal["search", "sdp", "lipschitz"]

_COVERAGE_SECONDS = 2.0
_SECONDS_PER_SET, _SECONDS_PER_NUMBER = 4e-4, 6e-7
"""About how long it takes to assemble a set and write it as JSON. With many states, that is longer
than it takes to enclose it."""


@np.errstate(all="ignore")
def reach(
    problem: Problem, budget: Budget, method: Method = "search", tolerance: float | None = None
) -> Reachability:
    """Enclose each step by `method`, and decide `avoid` and `goal` on the true dynamics."""
    if method not in (methods := get_args(Method.__value__)):
        raise InputError(f"method must be one of {', '.join(methods)}, not {method!r}.")
    system = ReachProblem.of(problem)
    printing = system.steps * (_SECONDS_PER_SET + 6 * system.states**2 * _SECONDS_PER_NUMBER)
    reserve = min((0.3 if system.states < 50 else 0.75) * budget.remaining, printing)
    budget = budget.within(budget.remaining - reserve)
    runs = explore(system, budget.within(0.25 * budget.remaining))
    unsafe_sets = unsafe_sets_of(problem)
    if gaps := not _covered(system, None, budget):
        system = _widened(system)
    # The verdict matters more than the last digit of a face, so the sets leave it some time.
    share = budget.within(0.5 * budget.remaining) if unsafe_sets or gaps else budget
    sets = _enclose(system, runs, share, method, tolerance)
    cause = share.reason if share.expired else _why_sets_end(system, sets)
    if gaps and not (len(sets) == system.steps and _covered(system, _hull(system, sets), budget)):
        unsafe_sets.insert(0, UnsafeSet("gap", system.domains, np.arange(system.steps)))
    findings = {}
    for index, unsafe in enumerate(unsafe_sets):
        # One that stays undecided must not take the time of the others.
        own = budget.within(budget.remaining / min(len(unsafe_sets) - index, 2))
        findings[unsafe] = examine(system, narrowed(unsafe, system, sets, own), runs, own)
    return report(problem, method, sets, runs.states, findings, cause)


def _why_sets_end(system: ReachProblem, sets: list[Polytope]) -> str:
    """Say why the step after `sets` may have no finite enclosure."""
    box = (extent_of(sets[-1]) if sets else system.initial).times(system.uncertainty)
    for field in (flow.field for flow in system.flows if len(sets) < system.steps):
        z = interval_bounds(field, box).before
        for stage, span in zip(field.stages, field.spans, strict=True):
            ends = z.lower[span], z.upper[span]
            if isinstance(unit := stage.unit, Smooth) and not unit.function.defined(*ends).all():
                return f"the {unit} may be undefined on the set of step {len(sets)}"
    return "the bounds overflowed"


def _enclose(
    system: ReachProblem,
    runs: Trajectories,
    budget: Budget,
    method: Method,
    tolerance: float | None,
) -> list[Polytope]:
    if method == "search":
        return enclose(system, runs, budget, tolerance)
    # Not at the top: these methods load the SDP solvers.
    from lyapcert.analyses.reach.stepwise import network_faces, semidefinite_faces, step_by_step

    if method == "sdp":
        faces = semidefinite_faces(system, budget)
    else:
        faces = network_faces(system, tolerance or system.default_tolerance, budget)
    return step_by_step(system, runs.states, faces, budget)


def _widened(system: ReachProblem) -> ReachProblem:
    """Let modes overlap where a shared face was rounded twice. Counterexamples do not use this."""
    size = extent(system.initial).sum()
    domains = tuple(
        Polytope(domain.P, domain.q + WIDENING * size * np.abs(domain.P).max(1))
        for domain in system.domains
    )
    return replace(system, domains=domains)


def _hull(system: ReachProblem, sets: list[Polytope]) -> Box:
    """Return a box of the states from which a step is taken."""
    boxes = [system.initial, *map(extent_of, sets[:-1])]
    return Box.around(np.vstack([(box.lower, box.upper) for box in boxes]))


def _covered(system: ReachProblem, box: Box | None, budget: Budget) -> bool:
    """Whether the modes are quickly shown to cover `box`, or without one every state."""
    if any(not len(domain.q) for domain in system.domains):
        return True
    try:
        return uncovered_state(system.domains, box, budget.within(_COVERAGE_SECONDS)) is None
    except OutOfReach:
        return False
