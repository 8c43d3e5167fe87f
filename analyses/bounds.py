"""The range of linear functions of a network's outputs over a box, by one of several methods."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.errors import InputError, OutOfTime
from lyapcert.core.graph import Graph, piecewise_linear
from lyapcert.core.query import Query
from lyapcert.core.result import Result, Verdict
from lyapcert.core.sets import Box
from lyapcert.encoders.relaxation import Layers
from lyapcert.engines.attack import refuse_undefined
from lyapcert.engines.bounds.alpha_crown import optimised
from lyapcert.engines.bounds.crown import Bounder, crown, in_batches, interval, leanest
from lyapcert.engines.bounds.propagation import relax, tightened

_SIGNS = {"both": (1.0, -1.0), "upper": (1.0,), "lower": (-1.0,)}
_SHOWN = 10


@dataclass(frozen=True, kw_only=True, eq=False)
class Bounds(Result):
    """Proved bounds on each function, rounding included, whatever the verdict.

    The verdict is unknown if the method did not finish, which leaves looser bounds.

    Attributes:
        lower, upper: (functions,). A side that was not asked for is infinite.
        solver_lower, solver_upper: What the MILP solver claimed, which is no proof.
    """

    method: str
    lower: Floats
    upper: Floats
    solver_lower: Floats | None = None
    solver_upper: Floats | None = None

    def __str__(self) -> str:
        ranges = zip(self.lower[:_SHOWN].tolist(), self.upper.tolist(), strict=False)
        lines = [f"  {index}: [{low}, {high}]" for index, (low, high) in enumerate(ranges)]
        more = [f"  and {len(self.lower) - _SHOWN} more"] * (len(self.lower) > _SHOWN)
        return "\n".join([super().__str__(), *lines, *more])


@dataclass(frozen=True, eq=False)
class _Task:
    """Bound each of `rows` times the outputs from above."""

    graph: Graph
    box: Box
    rows: Floats
    budget: Budget
    tolerance: float
    device: str

    def relaxed(self, bounder: Bounder | None = crown) -> Layers:
        return relax(self.graph, self.box, self.budget, bounder).layers

    def upper(self, layers: Layers, *bounders: Bounder) -> Floats:
        """Return the best of the `bounders`, and of intervals, which run whatever the budget."""
        found = [in_batches(interval, layers, self.rows, Budget())]
        found += [in_batches(bounder, layers, self.rows, self.budget) for bounder in bounders]
        return np.min(found, axis=0)

    def query(self, row: Floats, level: float = 0.0) -> Query:
        return Query(compose(self.graph, affine_graph(row[None], -level)), self.box)

    def turns(self, upper: Floats) -> Iterator[tuple[int, Floats, float, Budget]]:
        """Yield each row, unless `upper` overflowed, with its absolute tolerance and its time."""
        with np.errstate(over="ignore", invalid="ignore"):
            seen = self.graph(self.box.sample(np.random.default_rng(0), 32)) @ self.rows.T
            sizes = np.nan_to_num(np.ptp(seen, axis=0), posinf=0.0)
        for index in np.flatnonzero(np.isfinite(upper) | self.graph.smooth).tolist():
            if self.budget.expired:
                return
            share = self.budget.within(self.budget.remaining / (len(self.rows) - index))
            yield index, self.rows[index], 1e-3 * self.tolerance * sizes[index], share


@dataclass(frozen=True, eq=False)
class _Found:
    """Proved upper bounds, why they fall short of the method's aim if so, and a solver's claims."""

    upper: Floats
    shortfall: str | None = None
    claims: Floats | None = None


def bound(
    graph: Graph,
    box: Box,
    directions: Floats,
    budget: Budget,
    method: str = "crown",
    *,
    side: str = "both",
    tolerance: float = 1e-3,
    device: str = "cpu",
) -> Bounds:
    """Bound `directions @ graph(x)`, (functions, outputs) by outputs, for every x in `box`."""
    for name, given, known in (("method", method, METHODS), ("side", side, _SIGNS)):
        if not isinstance(given, str) or given not in known:
            raise InputError(f"{name} must be one of {', '.join(known)}, not {given!r}.")
    if device != "cpu" and method != "admm":
        raise InputError(f"Only method 'admm' runs on a device such as {device!r}.")
    rows = np.vstack([sign * directions for sign in _SIGNS[side]])
    if method in ("admm", "milp"):
        piecewise_linear(graph, f"The method {method!r}", "Use the method 'crown' or 'search'.")
    refuse_undefined(graph, box)
    try:
        found = METHODS[method](_Task(graph, box, rows, budget, tolerance, device))
    except OutOfTime:
        found = _Found(np.full(len(rows), np.inf))

    def ends(upper: Floats) -> tuple[Floats, Floats]:
        parts = dict(zip(_SIGNS[side], upper.reshape(-1, len(directions)), strict=True))
        missing = np.full(len(directions), np.inf)
        return -parts.get(-1.0, missing), parts.get(1.0, missing)

    lower, upper = ends(found.upper)
    summary = f"these bounds hold on the whole box, rounding included (method {method})"
    result = Bounds(
        verdict=Verdict.PROVED, summary=summary, method=method, lower=lower, upper=upper
    )
    if found.claims is not None:
        claimed_lower, claimed_upper = ends(found.claims)
        result = replace(result, solver_lower=claimed_lower, solver_upper=claimed_upper)
    if not np.isfinite(found.upper).all() and not budget.expired:
        summary, advice = "some bounds overflow float64", "Scale the weights or the box down."
        if graph.smooth:
            summary += ", or a smooth unit could not be shown to be defined on the whole box"
            advice = "Try the method 'search', or a smaller box."
    elif shortfall := budget.reason if budget.expired else found.shortfall:
        summary += f", but they may be looser than it can give: {shortfall}"
        advice = "Try a longer timeout, a larger tolerance or a cheaper method."
    else:
        return result
    return replace(result, verdict=Verdict.UNKNOWN, summary=summary, advice=advice)


def _interval(task: _Task) -> _Found:
    return _Found(task.upper(task.relaxed(None)))


def _crown(task: _Task) -> _Found:
    return _Found(task.upper(task.relaxed(), crown))


def _alpha_crown(task: _Task) -> _Found:
    layers = task.relaxed()
    plain = task.upper(layers, crown)
    # A smooth unit's lines are fixed when it is relaxed, so its tighter range is needed then.
    layers = task.relaxed(optimised) if task.graph.smooth else layers
    layers = tightened(leanest(layers, task.budget), optimised, task.budget)
    return _Found(np.minimum(plain, task.upper(layers, optimised)))


def _admm(task: _Task) -> _Found:
    from lyapcert.engines.pwl.admm import admm, usable_device

    solver = partial(admm, device=usable_device(task.device), tolerance=task.tolerance / 2)
    layers = task.relaxed()
    plain = task.upper(layers, crown)
    return _Found(np.minimum(plain, task.upper(leanest(layers, task.budget), solver)))


def _sdp(task: _Task) -> _Found:
    from lyapcert.engines.pwl.sdp.bounds import sdp_bounds

    upper = sdp_bounds(task.graph, task.box, task.rows, task.budget)
    return _Found(np.minimum(upper, _crown(task).upper))


def _search(task: _Task) -> _Found:
    from lyapcert.engines.portfolio import SEARCH_INPUTS, for_search
    from lyapcert.engines.search import maximize

    if task.box.dimension > SEARCH_INPUTS:
        raise InputError(
            f"The box varies in {task.box.dimension} inputs, and method 'search' takes "
            f"{SEARCH_INPUTS} at most. Use 'milp' for a tight answer, or 'alpha-crown'."
        )
    upper, shortfall = _crown(task).upper, None
    for index, row, absolute, share in task.turns(upper):
        maximum = maximize([for_search(task.query(row))], share, absolute, task.tolerance)
        upper[index] = min(upper[index], maximum.upper)
        shortfall = share.reason if share.expired else shortfall
    return _Found(upper, shortfall)


def _milp(task: _Task) -> _Found:
    """Take the solver's optimum as a guess, and prove a bound just above it by branching."""
    from lyapcert.engines.portfolio import decide
    from lyapcert.engines.pwl import milp

    upper, claims, shortfall = _crown(task).upper, np.full(len(task.rows), np.inf), None
    for index, row, absolute, share in task.turns(upper):
        optimum = milp.maximize([task.query(row)], share.within(share.remaining / 2))
        claims[index] = optimum.bound
        level = optimum.bound + max(absolute, task.tolerance * abs(optimum.bound))
        if not optimum.finished or optimum.x is None:
            shortfall = f"the solver found no optimum ({optimum.message or optimum.status})"
        if not -np.inf < level < upper[index]:
            continue
        decision = decide([task.query(row, level)], share)
        if decision.verdict == Verdict.PROVED:
            upper[index] = level
        elif decision.verdict == Verdict.REFUTED:
            shortfall = "a state exceeds the solver's optimum"
        else:
            shortfall = f"the solver's optimum was not confirmed, as {decision.reason}"
    return _Found(upper, shortfall, claims)


METHODS: dict[str, Callable[[_Task], _Found]] = {
    "interval": _interval,
    "crown": _crown,
    "alpha-crown": _alpha_crown,
    "admm": _admm,
    "sdp": _sdp,
    "milp": _milp,
    "search": _search,
}
