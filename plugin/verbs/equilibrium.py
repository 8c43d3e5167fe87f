"""`lyapcert.equilibrium`."""

from dataclasses import dataclass
from pathlib import Path

from lyapcert.adapters.problem_file import build_problem
from lyapcert.analyses.system.equilibria import describe, enclosure, nearest_equilibrium
from lyapcert.core.arrays import Floats
from lyapcert.core.problem import EquilibriumOutside, Problem
from lyapcert.core.result import Result, Verdict
from lyapcert.core.rounding import shortened
from lyapcert.core.sets import Box
from lyapcert.inputs import ProblemLike, load_problem
from lyapcert.session import Progress, session, verb


@dataclass(frozen=True, kw_only=True, eq=False)
class Equilibrium(Result):
    """The answer of `equilibrium`: proved if one was enclosed, and otherwise unknown.

    Attributes:
        x: A state that the other verbs accept as x*. Nothing is claimed about its stability.
        residual: By how much the stored numbers miss it, in exact or ball arithmetic.
        box: It holds `x` and a true equilibrium of the stored system. The verdict proved needs one.
    """

    x: Floats | None = None
    residual: float | None = None
    box: Box | None = None


@verb
def equilibrium(
    problem: ProblemLike,
    *,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Equilibrium:
    """Find a state that the closed loop leaves at rest, nearest to the problem's `equilibrium`."""
    with session(timeout, threads, progress) as budget:
        try:
            system = load_problem(problem)
        except EquilibriumOutside as error:
            system = error.problem
        rest = nearest_equilibrium(system.without_gain, budget)
        if rest is None:
            summary = f"None was found: {budget.reason}." if budget.expired else None
            return Equilibrium(verdict=Verdict.UNKNOWN, summary=summary or describe(system, None))
        box = enclosure(_centred_at(system, rest.x), rest.x)
        return Equilibrium(
            verdict=Verdict.UNKNOWN if box is None else Verdict.PROVED,
            summary=f"{_accuracy(box)} {describe(system, rest)}",
            box=box,
            **vars(rest),
        )


def _centred_at(problem: Problem, x: Floats) -> Problem:
    """A gain acts on x - x*, so its loop depends on which state is x*."""
    if problem.without_gain is problem:
        return problem
    try:
        return build_problem({**problem.keys, "equilibrium": x}, problem.name, Path())
    except EquilibriumOutside as error:
        return error.problem


def _accuracy(box: Box | None) -> str:
    if box is None:
        return (
            "The state below is at rest up to rounding, but no exact equilibrium was shown next to "
            "it: the Jacobian is singular there, or it lies on the boundary of a mode."
        )
    if not box.radius.any():
        return "The state below is exactly at rest."
    distance = shortened(1.01 * float(box.radius.max()), 2, up=True)
    return f"An exact equilibrium lies within {distance:g} of the state below, on each axis."
