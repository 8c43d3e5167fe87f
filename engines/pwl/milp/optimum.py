"""Maximising queries with a MILP solver: one program for each box or face, with its own bounds."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from types import ModuleType

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.intervals import interval_bounds
from lyapcert.core.query import Query
from lyapcert.core.result import HIDDEN
from lyapcert.core.sets import Box, Directions
from lyapcert.encoders.milp.builder import ProgramBuilder
from lyapcert.encoders.milp.graph import EncodedGraph, add_graph, encodable
from lyapcert.encoders.milp.program import GAP, Program, Solution, Status, power_of_two
from lyapcert.engines.pwl.milp.big_m import BigM, big_m

SOLVERS = ("highs", "gurobi")
_SAMPLES = 64


def adapter(solver: str) -> ModuleType:
    """Import the adapter of `solver`, which has `solve` and `add_to`."""
    if solver not in SOLVERS:
        raise InputError(f"solver must be one of {', '.join(SOLVERS)}, not {solver!r}.")
    return import_module(f"lyapcert.adapters.{solver}")


def solve(program: Program, solver: str, budget: Budget, gap: float = GAP) -> Solution:
    """Solve `program` with its variables, rows and objective brought to sizes near 1."""
    scaled, scales = program.equilibrated()
    unit = float(power_of_two(np.abs(scaled.objective).max()))
    found = adapter(solver).solve(replace(scaled, objective=scaled.objective / unit), budget, gap)
    if found.x is not None and not np.isfinite(found.x).all():
        return Solution(Status.FAILED, "a solution that is not finite", seconds=found.seconds)
    x = None if found.x is None else (found.x * scales).clip(program.lower, program.upper)
    return replace(found, x=x, value=found.value * unit, bound=found.bound * unit, duals=None)


@dataclass(frozen=True, eq=False)
class Optimum:
    """The largest objective of several queries, on a solver's word and within its tolerances.

    Attributes:
        solver, bounds: What solved the programs, and what found their big-M constants.
        status: OPTIMAL or INFEASIBLE only if every program was solved. `message` says why not.
        value: The objective at `x`, in `box` of query `index`; -inf if no state was found.
        bound: The solver's upper bound on the objective, which is no proof.
        sides: For each signal of that query's graph, 1 for its right slope and -1 for its left.
        programs, binaries: How many programs were solved, and their binaries in all.
        seconds, bounding_seconds: Wall time in the solver, and in building the programs.
    """

    solver: str
    bounds: str
    status: Status = Status.INFEASIBLE
    message: str | None = None
    value: float = -np.inf
    bound: float = -np.inf
    x: Floats | None = field(default=None, metadata=HIDDEN)
    index: int | None = field(default=None, metadata=HIDDEN)
    box: Box | None = field(default=None, metadata=HIDDEN)
    sides: Floats | None = field(default=None, metadata=HIDDEN)
    programs: int = 0
    binaries: int = 0
    seconds: float = 0.0
    bounding_seconds: float = 0.0

    @property
    def finished(self) -> bool:
        return self.status in (Status.OPTIMAL, Status.INFEASIBLE)


@dataclass(frozen=True, eq=False)
class Part:
    """One box of query `index`, with bounds on every signal's z if any were found in advance."""

    index: int
    query: Query
    box: Box
    known: Box | None

    def encode(self, method: BigM, floor: float = -np.inf) -> tuple[Program, EncodedGraph]:
        """Return the program of the states in this part whose objective is at least `floor`."""
        builder = ProgramBuilder(tightener=method.tightener)
        x = builder.variables(self.box)
        encoded = add_graph(builder, self.query.graph, x, self.known, constrained=True)
        builder.constrain((1.0, encoded.outputs[:1]), lower=floor)
        return builder.finish(encoded.outputs[:1]), encoded


def maximize(
    queries: Sequence[Query], budget: Budget, solver: str = "highs", bounds: str | BigM = "auto"
) -> Optimum:
    """Maximise `queries`. Each program looks only for states as good as the best so far."""
    adapter(solver)
    start = time.perf_counter()
    method = big_m(bounds, max((query.graph.kinks for query in queries), default=0), budget)
    pending = sorted(parts(queries, method, budget), key=_promise, reverse=True)
    best = Optimum(solver, method.name)
    for done, part in enumerate(pending):
        budget.progress(f"{solver}: MILP {done + 1} of {len(pending)}, best {best.value:.6g}")
        if budget.expired:
            best = _skipped(best, part, budget)
        else:
            best = improved(best, part, method, budget, best.value)
    return replace(best, bounding_seconds=time.perf_counter() - start - best.seconds)


def parts(queries: Sequence[Query], method: BigM, budget: Budget) -> Iterator[Part]:
    """Yield each box of `queries`. Those that share a graph are bounded in one batch."""
    for graph in dict.fromkeys(query.graph for query in queries):
        found = [
            Part(index, query, box, None)
            for index, query in enumerate(queries)
            if query.graph is graph
            for box in boxes_of(query)
        ]
        if method.bounder is not None and not budget.expired:
            bounds = method.bounder(encodable(graph), [part.box for part in found])
            found = [replace(part, known=b) for part, b in zip(found, bounds, strict=True)]
        yield from found


def boxes_of(query: Query) -> list[Box]:
    """Return the boxes on which `query` takes its values."""
    return query.domain.faces() if isinstance(query.domain, Directions) else [query.domain]


def ceiling(query: Query, box: Box, known: Box | None = None) -> float:
    """Bound the objective of `query` on `box` by intervals, with no solver."""
    return float(interval_bounds(query.graph, box, known).values.upper[query.graph.outputs[0]])


def _promise(part: Part) -> float:
    """Samples only order the parts: a good first optimum makes the other programs infeasible."""
    with np.errstate(all="ignore"):
        outputs = part.query.graph(part.box.sample(np.random.default_rng(0), _SAMPLES))
    return float(outputs[(outputs[:, 1:] <= 0).all(1), 0].max(initial=-np.inf))


def improved(
    best: Optimum, part: Part, method: BigM, budget: Budget, floor: float, gap: float = GAP
) -> Optimum:
    """Return `best` updated by the states of `part` whose objective is at least `floor`."""
    program, encoded = part.encode(method, floor)
    found = solve(program, best.solver, budget, gap)
    if found.x is not None and found.value > best.value:
        x = found.x[encoded.values[: encoded.graph.inputs]]
        sides = encoded.sides(found.x)
        best = replace(best, value=found.value, x=x, index=part.index, box=part.box, sides=sides)
    if best.finished and found.status != Status.INFEASIBLE:
        message = None if found.status == Status.OPTIMAL else found.message
        best = replace(best, status=found.status, message=message)
    return replace(
        best,
        bound=max(best.bound, best.value, min(found.bound, program.upper[encoded.outputs[0]])),
        programs=best.programs + 1,
        binaries=best.binaries + program.binaries,
        seconds=best.seconds + found.seconds,
    )


def _skipped(best: Optimum, part: Part, budget: Budget) -> Optimum:
    bound = ceiling(part.query, part.box, part.known)
    return replace(best, status=Status.STOPPED, message=budget.reason, bound=max(best.bound, bound))
