"""Finding the states that a closed loop leaves at rest, and saying why another is not one.

Damped Newton steps find them, and Krawczyk's test proves that a true one lies close by.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.local.derivatives import Derivatives, Interval
from lyapcert.analyses.local.point import Point
from lyapcert.analyses.system.snapping import SnappedFlow, snap_flow
from lyapcert.core.arrays import Floats
from lyapcert.core.balls import Undefined, evaluate_in_balls
from lyapcert.core.budget import Budget
from lyapcert.core.derivatives import Linearisation
from lyapcert.core.intervals import output_range
from lyapcert.core.problem import Problem
from lyapcert.core.rounding import FLOOR, growth
from lyapcert.core.sets import Box
from lyapcert.encoders.dynamics import Flow, closed_loop

STARTS = 64
_STEPS = 40
_DAMPINGS = np.array([1, 0.5, 0.2, 0.03])
_MOST_TRIED = 24
"""How many of the nearest distinct roots are tested in exact arithmetic."""
_NEGLIGIBLE = 1e-9
_APART = 0.01
"""The share of the region within which a proof may count another equilibrium as x* itself."""
_ADVICE_SECONDS = 10.0
_INFLATIONS = 8
"""How often the box of Krawczyk's test is enlarged before the test fails."""


@dataclass(frozen=True, eq=False)
class Rest:
    """A state that every mode holding it fixes, but for a `residual` that rounding explains."""

    x: Floats
    residual: float


def nearest_equilibrium(problem: Problem, budget: Budget) -> Rest | None:
    """Return the equilibrium nearest to the stated one, of those that Newton's method leads to."""
    near = problem.equilibrium
    flows, starts = closed_loop(problem), _starts(problem, near)
    if stated := _at_rest(problem, flows, near):
        return stated
    with np.errstate(all="ignore"):
        roots = np.vstack([_roots(problem, flow, starts, budget) for flow in flows])
    for _ in range(_MOST_TRIED):
        if not len(roots):
            break
        root = roots[np.abs(roots - near).sum(1).argmin()]
        rests = [rest for x in _spellings(root) if (rest := _at_rest(problem, flows, x))]
        if rests:
            least = min(rest.residual for rest in rests)
            return next(rest for rest in rests if rest.residual <= 100 * least)
        roots = roots[np.abs(roots - root).max(1) > _NEGLIGIBLE * np.abs(root).max()]
    return None


def other_equilibrium(problem: Problem, budget: Budget) -> Rest | None:
    """Return an equilibrium in the region well apart from x*, if Newton's method finds one."""
    flows, centre, region = closed_loop(problem), problem.equilibrium, problem.region
    with np.errstate(all="ignore"):
        roots = np.vstack([_roots(problem, f, _starts(problem, centre), budget) for f in flows])
    size = max(1.0, np.abs(centre).max())
    if region is not None:
        roots = roots[region.contains(roots)]
    distances = np.abs((roots - centre) / (region.upper - region.lower if region else size)).max(1)
    nearest_first = np.argsort(distances)[np.sort(distances) > _APART][:_MOST_TRIED]
    tried = (_at_rest(problem, flows, x) for r in roots[nearest_first] for x in _spellings(r))
    return next(filter(None, tried), None)


def enclosure(problem: Problem, x: Floats) -> Box | None:
    """Return a small box about `x` that provably holds a state which a mode leaves at rest."""
    boxes = (_krawczyk(problem, flow, x) for flow in closed_loop(problem))
    return next(filter(None, boxes), None)


@np.errstate(all="ignore")
def _krawczyk(problem: Problem, flow: Flow, x: Floats) -> Box | None:
    """Find a box that y - Y motion(y) maps into itself, for a matrix Y near the inverse Jacobian.

    That map then has a fixed point there, and contracts, so Y is regular and the motion is zero.
    """
    size, target = len(x), problem.discrete * x
    miss = Point(flow.field, x).miss(flow.field.outputs, target)
    if not miss.any():
        rows = evaluate_in_balls(flow.guard, x)
        return Box(x, x) if all(row <= 0 for row in rows) else None
    centre, identity, reach = Interval.exact(x), np.eye(size), np.spacing(np.abs(x)) + FLOOR
    for _ in range(_INFLATIONS):
        jacobian = Derivatives(flow.field, centre, reach[None]).jacobian[0]
        jacobian += Interval.exact(-identity * problem.discrete)
        if not np.isfinite(jacobian.size).all():
            return None
        inverse = Interval.exact(-np.linalg.pinv(jacobian.mid, rtol=0.0))
        terms = (Interval.exact(identity) + inverse @ jacobian).size @ reach + inverse.size @ miss
        if (terms * (1 + growth(size)) < reach).all():
            box = Box(*Interval(x, reach).ends)
            return box if (output_range(flow.guard, box).upper <= 0).all() else None
        reach = np.maximum(reach, 2 * terms)
    return None


def describe(problem: Problem, rest: Rest | None) -> str:
    """Say what to write in the problem file. The line to paste comes last."""
    if rest is None:
        return (
            f"No equilibrium was found, by Newton's method from {STARTS} starts in each mode. "
            "Check the dynamics, and whether the controller can hold the plant within its limits."
        )
    region, remark = problem.region, ""
    if region is not None and not ((region.lower < rest.x) & (rest.x < region.upper)).all():
        remark = " is not inside the region, so change `region` too. It"
    return f"The nearest equilibrium found{remark} is:\nequilibrium: {rest.x.tolist()}"


def suggestion(problem: Problem) -> str:
    """Look for an equilibrium to put in the place of a wrong one."""
    return describe(problem, nearest_equilibrium(problem, Budget().within(_ADVICE_SECONDS)))


def diagnosis(problem: Problem, flows: Sequence[SnappedFlow]) -> str:
    """Explain why x* is no equilibrium, given that one of the `flows` moves it."""
    x, moving = problem.equilibrium, [flow for flow in flows if flow.moves]
    motions = np.array([flow.motion for flow in moving], float)
    subject = f"mode {moving[0].stored.mode}" if len(flows) > 1 else "the system"
    default = "" if x.any() else " (the default `equilibrium`)"
    text = (
        f"{problem.name}: {x.tolist()}{default} is not an equilibrium: {subject} moves it by "
        f"{np.abs(motions[0]).max():.3g}, more than rounding explains. "
    )
    if _cancel(motions):
        modes = ", ".join(str(flow.stored.mode) for flow in moving)
        return text + (
            f"Modes {modes} push against each other there, so only sliding holds it in place, as "
            "under a relay. Every mode that holds the equilibrium must fix it: replace the switch "
            "with a steep saturation."
        )
    if sum(flow.holds for flow in flows) > 1:
        text += "Every mode that holds the equilibrium must fix it. "
    return text + suggestion(problem)


def _cancel(motions: Floats) -> bool:
    """Whether a convex combination of the rows is zero."""
    if len(motions) < 2:
        return False
    from scipy.optimize import nnls

    rows = np.vstack([motions.T / np.abs(motions).max(), np.ones(len(motions))])
    return bool(nnls(rows, np.eye(len(rows))[-1])[1] < _NEGLIGIBLE)


def _starts(problem: Problem, near: Floats) -> Floats:
    """Return `near`, the origin, states at many distances, and some from the region."""
    rng, region = np.random.default_rng(0), problem.region
    size = max(1.0, np.abs(near).max()) if region is None else region.upper - region.lower
    offsets = rng.normal(size=(STARTS, len(near))) * np.geomspace(1e-4, 100, STARTS)[:, None]
    starts = near + size * offsets
    if region is not None:
        starts[::2] = region.sample(rng, STARTS // 2)
    starts[0], starts[1] = near, 0.0
    return starts


def _roots(problem: Problem, flow: Flow, starts: Floats, budget: Budget) -> Floats:
    """Run damped Newton steps, and return the ends that look like zeros in the flow's domain.

    Where a piece is singular the step is the shortest, which finds the nearest of a line of zeros.
    """
    size = problem.states

    def motion(x: Floats) -> Floats:
        return flow.field(x) - x if problem.discrete else flow.field(x)

    def jacobians(x: Floats) -> Floats:
        linear = Linearisation(flow.field, x)
        columns = [linear.forward(np.outer(axis, np.ones(len(x))))[1].T for axis in np.eye(size)]
        matrices = np.stack(columns, -1) - problem.discrete * np.eye(size)
        return np.nan_to_num(matrices, posinf=0.0, neginf=0.0)

    # Without units, the rounding of the largest state would end the steps of the smallest.
    units = problem.region.radius if problem.region else 1.0
    x, moving = starts.copy(), np.arange(len(starts))
    for _ in range(_STEPS):
        miss = motion(x[moving])
        step = (np.linalg.pinv(jacobians(x[moving])) @ miss[..., None])[..., 0]
        tried = x[moving] - _DAMPINGS[:, None, None] * step
        errors = np.nan_to_num(np.linalg.norm(motion(tried) / units, axis=-1), nan=np.inf)
        better = errors.min(0) < np.linalg.norm(miss / units, axis=-1)
        x[moving[better]] = tried[errors.argmin(0), np.arange(len(moving))][better]
        moving = moving[better]
        if not len(moving) or budget.expired:
            break
    scale = np.abs(x).max(1, keepdims=True) + np.abs(starts[0]).max()
    gain = np.abs(jacobians(x)).max((1, 2))[:, None] + problem.discrete
    still = (np.abs(motion(x)) <= 1e-6 * gain * scale).all(1)
    rows = problem.modes[flow.mode].domain.P if problem.modes else np.empty((0, size))
    return x[still & (flow.guard(x) <= _NEGLIGIBLE * scale * np.abs(rows).sum(1)).all(1)]


def _spellings(root: Floats) -> Iterator[Floats]:
    """Yield the states that `root` may stand for, the tidiest first."""
    cleared = np.where(np.abs(root) < _NEGLIGIBLE * np.abs(root).max(), 0.0, root) + 0.0
    yield np.array([float(f"{value:.12g}") for value in cleared])
    yield cleared
    yield root


def _at_rest(problem: Problem, flows: Sequence[Flow], x: Floats) -> Rest | None:
    try:
        snapped = [snap_flow(problem, flow, x) for flow in flows]
    except Undefined:
        return None
    if not any(flow.holds for flow in snapped) or any(flow.moves for flow in snapped):
        return None
    return Rest(x, max(flow.residual for flow in snapped))
