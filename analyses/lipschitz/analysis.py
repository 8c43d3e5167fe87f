"""The Lipschitz constant of a network, bracketed."""

import math
from contextlib import suppress
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

import numpy as np

from lyapcert.analyses.lipschitz import exact
from lyapcert.analyses.lipschitz.lower import Pair, steepest, steepest_pair
from lyapcert.analyses.lipschitz.slopes import Slopes, interval_jacobian
from lyapcert.analyses.lipschitz.upper import METHODS, UpperBound, best_bound
from lyapcert.core.arrays import Floats
from lyapcert.core.balls import Undefined
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError, OutOfTime
from lyapcert.core.graph import Graph
from lyapcert.core.result import Bracket, Result, Verdict
from lyapcert.core.rounding import growth
from lyapcert.core.sets import Box
from lyapcert.core.units import Unit
from lyapcert.engines.attack import refuse_undefined

CHOICES = ("auto", *METHODS, "search")
_SEARCH_SECONDS = 10.0
"""What the default gives the search, where there is no timeout."""
_NORM_NAMES = {1: "1", 2: "2", math.inf: "infinity"}


@dataclass(frozen=True, kw_only=True, eq=False)
class Lipschitz(Result):
    """|f(x) - f(y)| <= lipschitz.upper |x - y|, with the same norm on both sides.

    Attributes:
        lipschitz: Its lower end is attained between the two rows of `points`.
        method: What gave the upper end.
    """

    lipschitz: Bracket
    norm: str
    method: str
    points: Floats


@np.errstate(all="ignore")
def lipschitz(
    graph: Graph, budget: Budget, norm: float = 2, box: Box | None = None, method: str = "auto"
) -> Lipschitz:
    """Bracket the constant of `graph` on `box`, or everywhere."""
    obstacle = exact.obstacle(graph, box, norm)
    if method not in CHOICES:
        raise InputError(f"method must be one of {', '.join(CHOICES)}, not {method!r}.")
    if method == "search" and obstacle:
        raise InputError(f"the method 'search' does not apply, as {obstacle}. Use the default.")
    if box is not None:
        refuse_undefined(graph, box)
    pair = _attained(graph, norm, box, budget.within(0.4 * budget.remaining))
    upper, unbounded = UpperBound(math.inf, method), None
    with suppress(OutOfTime):
        slopes = Slopes.on_box(graph, box, budget.within(0.5 * budget.remaining))
        upper, unbounded = _from_slopes(slopes, norm, method, budget), slopes.unbounded
    loose = upper.value > (1 + exact.TOLERANCE) * pair.slope(norm)
    if box is not None and loose and not obstacle and method in ("auto", "search"):
        patient = method == "search" or math.isfinite(budget.deadline)
        share = budget.within(0.95 * budget.remaining if patient else _SEARCH_SECONDS)
        # A network may have a value where it has no derivative, as a root has at zero.
        with suppress(Undefined):
            value, seeds = exact.search_constant(graph, box, norm, pair, share)
            upper = min(upper, UpperBound(max(value, 0.0), "search"))
            found = _attained(graph, norm, box, budget, seeds)
            pair = max(pair, found, key=lambda p: p.slope(norm))
    return _report(pair, upper, unbounded, norm, box, budget)


def _attained(
    graph: Graph, norm: float, box: Box | None, budget: Budget, seeds: Floats | None = None
) -> Pair:
    """Climb for half of the budget. On a large network, the enclosure may need the rest."""
    with suppress(OutOfTime), budget.applied():
        x, direction = steepest(graph, norm, box, budget.within(budget.remaining / 2), seeds)
        return steepest_pair(graph, x, direction, norm, box)
    return Pair.twice(graph, np.zeros(graph.inputs) if box is None else box.lower)


def _from_slopes(slopes: Slopes, norm: float, method: str, budget: Budget) -> UpperBound:
    """In another norm, a 2-norm bound is scaled, and competes with the interval Jacobian."""
    bounds = []
    if norm != 2 and method not in ("neuron", "layer", "closed-form"):
        share = budget.within(0.5 * budget.remaining)
        bounds.append(UpperBound(interval_jacobian(slopes, norm, share), "norms"))
    euclidean = METHODS.get(method, best_bound)(slopes, budget)
    if math.isinf(euclidean.value) and method in METHODS:
        euclidean = best_bound(slopes, budget)
    size = {1: len(slopes.graph.outputs), 2: 1, math.inf: slopes.graph.inputs}[norm]
    factor = math.sqrt(size) * (1 + growth(0)) if size > 1 else 1.0
    return min([*bounds, UpperBound(factor * euclidean.value, euclidean.method)])


def _report(
    pair: Pair,
    upper: UpperBound,
    unbounded: Unit | None,
    norm: float,
    box: Box | None,
    budget: Budget,
) -> Lipschitz:
    lower, name = pair.slope(norm), _NORM_NAMES[norm]
    subject = f"the Lipschitz constant in the {name}-norm{'' if box is None else ' on the box'}"
    attained = f"{Context(6, ROUND_FLOOR).create_decimal(lower):g} is attained"
    verdict, advice = Verdict.PROVED, None
    if math.isfinite(upper.value):
        shown = Context(6, ROUND_CEILING).create_decimal(upper.value)
        summary = f"{subject} is at most {shown:g} (method: {upper.method}), and {attained}."
    else:
        cause = budget.reason if budget.expired else "its numbers left the range of float64"
        advice = "Try a longer timeout, or the method 'norms'."
        if unbounded is not None:
            cause = f"no bound is known on the slope of {unbounded}"
            advice = f"Give a {'smaller ' * (box is not None)}box, with `lower` and `upper`."
        verdict, summary = Verdict.UNKNOWN, f"{subject} has no bound yet, as {cause}; {attained}."
    return Lipschitz(
        verdict=verdict,
        summary=summary,
        advice=advice,
        lipschitz=Bracket(lower, upper.value),
        norm=name,
        method=upper.method,
        points=pair.points,
    )
