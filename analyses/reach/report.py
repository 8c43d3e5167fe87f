"""The result of a reachability analysis, and its wording."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lyapcert.analyses.reach.safety import Finding
from lyapcert.analyses.reach.templates import extent_of
from lyapcert.analyses.reach.witnesses import Violation
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.result import HIDDEN, Result, Verdict
from lyapcert.core.sets import Box, Polytope
from lyapcert.encoders.trajectories import Hazard

_SHOWN_RUNS = 400
_SHOWN_STATES = 12


@dataclass(frozen=True, kw_only=True, eq=False)
class Reachability(Result):
    """Where a system can be after each step.

    Attributes:
        sets: A proved enclosure of each step from 1. Only an unknown or refuted verdict has fewer.
        boxes: The extent of each set along the coordinates.
        simulations: (steps + 1, runs, n) random trajectories, for comparison.
    """

    method: str
    sets: tuple[Polytope, ...]
    boxes: tuple[Box, ...]
    counterexample: Violation | None = None
    simulations: Floats = field(metadata=HIDDEN, repr=False)


def hazards_of(problem: Problem) -> list[Hazard]:
    """Return the obstacles, which count from step 0, and the goal."""
    steps = np.arange((problem.steps or 0) + 1)
    hazards = [Hazard("avoid", (part,), steps, i) for i, part in enumerate(problem.avoid)]
    if problem.goal is not None and len(problem.goal.q):
        hazards.append(Hazard("goal", (problem.goal,), steps[-1:]))
    return hazards


def report(
    problem: Problem,
    method: str,
    sets: list[Polytope],
    clouds: Floats,
    hazards: Sequence[Hazard],
    judge: Callable[[Hazard], Finding],
    budget: Budget,
) -> Reachability:
    """Judge each hazard until one is met, and word the verdict. Reaching a gap is bad input."""
    boxes = tuple(extent_of(polytope) for polytope in sets)
    doubts, violation = [], None
    for hazard in hazards:
        finding = judge(hazard)
        if (violation := finding.violation) is not None:
            break
        if finding.verdict != Verdict.PROVED:
            doubts.append(f"it is open whether {_claim(hazard)}, as {finding.reason}")
    if len(sets) < len(clouds) - 1:
        cause = budget.reason if budget.expired else "the bounds overflowed"
        doubts.append(f"only {len(sets)} of {problem.steps} steps were enclosed, as {cause}")
    advice = None
    if violation is not None:
        verdict, summary = Verdict.REFUTED, _failure(problem, violation)
    elif doubts:
        verdict, summary = Verdict.UNKNOWN, "; ".join(doubts) + "."
        advice = "Try a longer timeout, fewer steps or a smaller initial set."
    else:
        verdict, summary = Verdict.PROVED, _success(problem, boxes)
    return Reachability(
        verdict=verdict,
        summary=summary,
        advice=advice,
        method=method,
        sets=tuple(sets),
        boxes=boxes,
        counterexample=violation,
        simulations=clouds[:, :_SHOWN_RUNS].copy(),
    )


def _claim(hazard: Hazard) -> str:
    return {
        "avoid": f"every trajectory stays out of avoid[{hazard.index}]",
        "goal": "every trajectory ends in the goal",
        "gap": "the modes cover every reachable state",
    }[hazard.condition]


def _success(problem: Problem, boxes: tuple[Box, ...]) -> str:
    claims = [f"stays in the sets of steps 1 to {len(boxes)}"]
    claims += ["avoids every obstacle"] * bool(problem.avoid)
    claims += ["ends in the goal"] * (problem.goal is not None)
    claim = " and ".join(filter(None, [", ".join(claims[:-1]), claims[-1]]))
    ends = zip(boxes[-1].lower[:_SHOWN_STATES], boxes[-1].upper, strict=False)
    ranges = [f"[{lower:.6g}, {upper:.6g}]" for lower, upper in ends]
    ranges += ["..."] * (problem.states > _SHOWN_STATES)
    return (
        f"every trajectory from the initial set {claim}. "
        f"The last set spans about {' x '.join(ranges)}."
    )


def _failure(problem: Problem, violation: Violation) -> str:
    start, end = (", ".join(f"{v:.6g}" for v in x) for x in violation.states[[0, -1]])
    where = f"the trajectory from ({start}) is at ({end}) at step {violation.step}"
    if violation.condition == "gap":
        raise InputError(
            f"{problem.name}: the modes do not cover the reachable states: {where}, where no mode "
            "acts. Widen a mode's P and q, or add a mode."
        )
    place = "outside the goal" if violation.obstacle is None else f"in avoid[{violation.obstacle}]"
    check = "in exact arithmetic" if violation.exact else "with its rounding errors bounded"
    return f"{where}, {place}. This was checked {check}."
