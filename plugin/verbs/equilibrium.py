"""`lyapcert.equilibrium`."""

from dataclasses import dataclass

from lyapcert.analyses.system.equilibria import describe, nearest_equilibrium
from lyapcert.core.arrays import Floats
from lyapcert.core.problem import EquilibriumOutside
from lyapcert.core.result import Result, Verdict
from lyapcert.inputs import ProblemLike, load_problem
from lyapcert.session import Progress, session, verb


@dataclass(frozen=True, kw_only=True, eq=False)
class Equilibrium(Result):
    """The answer of `equilibrium`: proved if one was found, and otherwise unknown.

    Attributes:
        x: A state that the other verbs accept as x*. Nothing is claimed about its stability.
        residual: By how much the stored numbers miss it, in exact arithmetic.
    """

    x: Floats | None = None
    residual: float | None = None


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
        rest = nearest_equilibrium(system, budget)
        if rest is None:
            summary = f"None was found: {budget.reason}." if budget.expired else None
            return Equilibrium(verdict=Verdict.UNKNOWN, summary=summary or describe(system, None))
        return Equilibrium(verdict=Verdict.PROVED, summary=describe(system, rest), **vars(rest))
