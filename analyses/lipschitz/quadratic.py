"""Incremental quadratic constraints, of which a Lipschitz bound is the simplest."""

from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.lipschitz.lower import Pair, points_along, starting_points
from lyapcert.analyses.lipschitz.slopes import Slopes
from lyapcert.analyses.lipschitz.upper import least_shift
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.derivatives import Linearisation
from lyapcert.core.graph import Graph
from lyapcert.core.result import Result, Verdict
from lyapcert.core.rounding import FLOOR, growth
from lyapcert.core.sets import Box

_WORK = 1e9
"""The multiplications that the search for a violation may take."""


@dataclass(frozen=True, kw_only=True, eq=False)
class IncrementalConstraint(Result):
    """Whether v @ Q @ v >= 0 for v = (x - y, f(x) - f(y)) and all inputs x and y.

    Attributes:
        margin: v @ Q @ v >= margin |x - y|**2 is proved, whatever its sign.
        points: If refuted, the rows x and y.
    """

    margin: float
    points: Floats | None = None


@np.errstate(all="ignore")
def certify(graph: Graph, form: Floats, box: Box | None, budget: Budget) -> IncrementalConstraint:
    """Prove the constraint with the matrix `form` by LipSDP's multipliers, or refute it."""
    margin = -least_shift(Slopes.on_box(graph, box, budget), budget, form=form)
    if margin >= 0:
        summary = f"the constraint holds, with a margin of about {margin:.4g} |x - y|^2."
        return IncrementalConstraint(verdict=Verdict.PROVED, summary=summary, margin=margin)
    pair = _worst_pair(graph, form, box, budget)
    if pair is not None and _violates(pair, form):
        return IncrementalConstraint(
            verdict=Verdict.REFUTED,
            summary="the constraint fails between the two rows of `points`.",
            margin=margin,
            points=pair.points,
        )
    return IncrementalConstraint(
        verdict=Verdict.UNKNOWN,
        summary=f"no violation was found, and the best proved margin is {margin:.4g} |x - y|^2.",
        advice="Try a smaller box, or a slightly weaker constraint: the proof needs some slack.",
        margin=margin,
    )


def _worst_pair(graph: Graph, form: Floats, box: Box | None, budget: Budget) -> Pair | None:
    """Return a close pair, along the worst direction of the worst of some sampled Jacobians."""
    n = graph.inputs
    free = np.eye(n) if box is None else np.eye(n)[:, box.free]
    count = int(np.clip(_WORK / (n * (graph.signals + n) ** 2), 4, 512))
    worst, x, direction = 0.0, None, None
    for point in starting_points(n, box, np.random.default_rng(0), count):
        lifted = np.vstack([free, Linearisation(graph, point[None]).forward(free)[1]])
        values, vectors = np.linalg.eigh(np.nan_to_num(lifted.T @ (form + form.T) @ lifted))
        if values.min(initial=0.0) < worst:
            worst, x, direction = values[0], point, free @ vectors[:, 0]
        if budget.expired:
            break
    if x is None or direction is None:
        return None
    others, rises, noise = points_along(graph, x, direction, box)
    v = np.hstack([others - x, rises])
    ceilings = _ceiling(v, np.append(np.zeros(n), noise), form) / np.square(others - x).sum(1)
    best = np.nan_to_num(ceilings, nan=np.inf).argmin()
    return Pair.of(graph, np.array([x, others[best]])) if ceilings[best] < 0 else None


def _violates(pair: Pair, form: Floats) -> bool:
    lower, upper = np.hstack([(box.lower, box.upper) for box in (pair.run, pair.rise)])
    return bool(_ceiling(lower, upper - lower, form) < 0)


def _ceiling(v: Floats, radius: Floats, form: Floats) -> Floats:
    """Bound the quadratic form from above, within `radius` of the vectors (..., size)."""
    reach = np.abs(v) + radius
    spread = radius + growth(2 * len(form)) * reach
    doubt = (spread @ (np.abs(form) + np.abs(form.T)) * reach).sum(-1)
    return np.asarray((v @ form * v).sum(-1) + doubt + FLOOR)
