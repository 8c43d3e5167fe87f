"""The result of a reachability analysis, and its wording."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lyapcert.analyses.reach.safety import Finding
from lyapcert.analyses.reach.templates import extent_of
from lyapcert.analyses.reach.witnesses import UnsafeTrajectory
from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.result import HIDDEN, Result, Verdict
from lyapcert.core.sets import Box, Polytope
from lyapcert.encoders.trajectories import UnsafeSet

_SHOWN_RUNS = 400
_SHOWN_STATES = 12
_SEVERITY = (Verdict.REFUTED, Verdict.UNKNOWN, Verdict.PROVED)
_CLAIMS = {
    "gap": "the modes cover every reachable state",
    "avoid": "every trajectory stays out of every obstacle",
    "goal": "every trajectory ends in the goal",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Reachability(Result):
    """Where a system can be after each step.

    Attributes:
        sets: A proved enclosure of each step from 1. Only an unknown or refuted verdict has fewer.
        boxes: The extent of each set along the coordinates.
        avoid, goal: The verdict on each alone, if the problem has it.
        simulations: (steps + 1, runs, n) random trajectories, for comparison.
    """

    method: str
    sets: tuple[Polytope, ...]
    boxes: tuple[Box, ...]
    avoid: Verdict | None = None
    goal: Verdict | None = None
    counterexample: UnsafeTrajectory | None = None
    simulations: Floats = field(metadata=HIDDEN, repr=False)


def unsafe_sets_of(problem: Problem) -> list[UnsafeSet]:
    """Return the obstacles, which count from step 0, and the goal."""
    steps = np.arange((problem.steps or 0) + 1)
    unsafe_sets = [UnsafeSet("avoid", (part,), steps, i) for i, part in enumerate(problem.avoid)]
    if problem.goal is not None and len(problem.goal.q):
        unsafe_sets.append(UnsafeSet("goal", (problem.goal,), steps[-1:]))
    return unsafe_sets


def report(
    problem: Problem,
    method: str,
    sets: list[Polytope],
    clouds: Floats,
    findings: Mapping[UnsafeSet, Finding],
    cause: str,
) -> Reachability:
    """Word the verdict. Reaching a state in no mode is bad input.

    Args:
        cause: Why steps are missing from `sets`, if any are.
    """
    boxes = tuple(extent_of(polytope) for polytope in sets)
    groups = {
        condition: [
            finding for unsafe, finding in findings.items() if unsafe.condition == condition
        ]
        for condition in _CLAIMS
    }
    worst = {condition: _worst(group) for condition, group in groups.items() if group}
    whole = Finding(Verdict.PROVED if len(sets) == problem.steps else Verdict.UNKNOWN)
    decisive = _worst([*worst.values(), whole])
    parts = [(f.verdict, _sentence(problem, c, f, findings)) for c, f in worst.items()]
    parts.append((whole.verdict, _enclosure(problem, boxes, cause)))
    lines = [line for _, line in sorted(parts, key=lambda part: _SEVERITY.index(part[0]))]
    if not problem.avoid and problem.goal is None:
        lines.append("The problem has no `avoid` and no `goal`, so this says nothing about safety.")
    unknown = decisive.verdict == Verdict.UNKNOWN
    verdicts = {condition: finding.verdict for condition, finding in worst.items()}
    return Reachability(
        verdict=decisive.verdict,
        summary="\n".join(lines),
        advice="Try a longer timeout, a smaller tolerance or initial set, or fewer steps."
        if unknown
        else None,
        method=method,
        sets=tuple(sets),
        boxes=boxes,
        avoid=verdicts.get("avoid"),
        goal=None if problem.goal is None else verdicts.get("goal", Verdict.PROVED),
        counterexample=decisive.violation,
        simulations=clouds[:, :_SHOWN_RUNS].copy(),
    )


def _worst(findings: Sequence[Finding]) -> Finding:
    return min(findings, key=lambda finding: _SEVERITY.index(finding.verdict))


def _sentence(
    problem: Problem, condition: str, finding: Finding, findings: Mapping[UnsafeSet, Finding]
) -> str:
    if finding.violation is not None:
        return _failure(problem, finding.violation)
    if finding.verdict == Verdict.PROVED:
        return f"{_CLAIMS[condition].capitalize()}."
    index = next(unsafe.index for unsafe in findings if findings[unsafe] is finding)
    claim = _CLAIMS[condition].replace("every obstacle", f"avoid[{index}]")
    return f"It is open whether {claim}, as {finding.reason}."


def _enclosure(problem: Problem, boxes: tuple[Box, ...], cause: str) -> str:
    if len(boxes) != problem.steps:
        return f"Only {len(boxes)} of {problem.steps} steps were enclosed, as {cause}."
    ends = zip(boxes[-1].lower[:_SHOWN_STATES], boxes[-1].upper, strict=False)
    ranges = [f"[{lower:.6g}, {upper:.6g}]" for lower, upper in ends]
    ranges += ["..."] * (problem.states > _SHOWN_STATES)
    return (
        f"The sets of steps 1 to {len(boxes)} enclose every trajectory from the initial set. "
        f"The last one spans about {' x '.join(ranges)}."
    )


def _failure(problem: Problem, violation: UnsafeTrajectory) -> str:
    start, end = (", ".join(f"{v:.6g}" for v in x) for x in violation.states[[0, -1]])
    where = f"trajectory from ({start}) is at ({end}) at step {violation.step}"
    if violation.condition == "gap":
        raise InputError(
            f"{problem.name}: the modes do not cover the reachable states: the {where}, where no "
            "mode acts. Widen a mode's P and q, or add a mode."
        )
    place = "outside the goal" if violation.obstacle is None else f"in avoid[{violation.obstacle}]"
    check = "in exact arithmetic" if violation.exact else "with its rounding errors bounded"
    given = ", under the uncertain values in `counterexample`" if problem.uncertain else ""
    return f"The {where}, {place}{given}. This was checked {check}."
