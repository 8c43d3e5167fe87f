"""Verification in which a MILP solver answers first, and the search only confirms."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lyapcert.analyses.verification.analysis import Verification, verify
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.query import Decision
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.lyapunov import Name
from lyapcert.encoders.milp.conditions import require_encodable
from lyapcert.engines.pwl.milp.big_m import given_big_m
from lyapcert.engines.pwl.milp.decision import Opinion, decide
from lyapcert.engines.pwl.milp.optimum import Optimum

_ADVICE = "Use --engine search, which is faster and has no tolerances."


@dataclass(frozen=True, eq=False, kw_only=True)
class SolverRun(Optimum):
    """The worst violation of one condition at one eps, on the solver's word."""

    condition: Name
    eps: float | None

    def __str__(self) -> str:
        return (
            f"{self.solver} on {self.condition} at eps {self.eps or 0}: {self.status}, worst "
            f"violation {self.value:.6g}, bound {self.bound:.6g}, {self.seconds:.3g} s "
            f"({self.bounds} bounds)."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class MilpVerification(Verification):
    """A verification, with each run of the solver in order."""

    milp: tuple[SolverRun, ...]


def verify_by_milp(
    problem: Problem,
    network: Network,
    budget: Budget,
    *,
    solver: str = "highs",
    bounds: Any = "auto",
    level: float | None = None,
    best_rate: bool = False,
) -> MilpVerification:
    """Verify with the MILP engine. The summary gives the solver's last run on each condition."""
    require_encodable(problem, network.graph)
    if not isinstance(bounds, str):
        x = problem.equilibrium
        bounds = given_big_m(bounds, network, problem.region or Box(x - 1.0, x + 1.0), x)
    runs = []

    def record(condition: Name, eps: float | None, decision: Decision) -> None:
        if isinstance(decision, Opinion):
            runs.append(SolverRun(**vars(decision.optimum), condition=condition, eps=eps))

    engine = partial(decide, solver=solver, bounds=bounds)
    result = verify(
        problem, network, budget, level=level, best_rate=best_rate, engine=engine, observe=record
    )
    last = {run.condition: str(run) for run in runs}
    result = replace(result, summary="\n".join([result.summary, *last.values()]))
    if result.verdict == Verdict.UNKNOWN and runs:
        result = replace(result, advice=_ADVICE)
    return MilpVerification(**vars(result), milp=tuple(runs))
