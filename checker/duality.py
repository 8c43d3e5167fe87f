"""Showing that quadratics on the box [-1, 1]^n are never all >= 0, by Lagrangian duality.

The multipliers, the factors and the points here are guesses, and any values are sound. A box is
closed only by `_peak`, which bounds a sum of the quadratics with weights >= 0.
"""

from dataclasses import dataclass

import numpy as np

from lyapcert.checker.bounds import QuadraticBound
from lyapcert.checker.circuits import SMALLEST
from lyapcert.core.arrays import ROUNDOFF, Bools, Floats, Ints

_SWEEPS, _NEWTON_STEPS = 2, 4
_RETRIES = 3
_HEED, _HEED_SLOPE = 0.01, 0.2
"""What an unweighted row, and the sum's slope and convexity, count in the score of an axis."""
_OVERSHOOT = 1.6
"""Polyak's step aims at a bound of zero, which has to be passed."""


@dataclass(frozen=True, eq=False)
class _Rows:
    """Quadratics on each box, each scaled to vary by at most 1. The axes are (rows, ..., boxes).

    Only the rows numbered in `curved` have one of the `curvatures`.
    """

    constants: Floats
    slopes: Floats
    slacks: Floats
    curvatures: Floats
    curved: list[int]

    def __getitem__(self, boxes: Ints) -> _Rows:
        constants, slopes = self.constants[:, boxes], self.slopes[..., boxes]
        return _Rows(
            constants, slopes, self.slacks[..., boxes], self.curvatures[..., boxes], self.curved
        )


@np.errstate(all="ignore")
def excluded(bounds: list[QuadraticBound]) -> tuple[Bools, Floats, Floats]:
    """Mark the boxes on which the `bounds` are nowhere all >= 0.

    For the others, return a score for cutting each axis, and a t at which a violation is likely.
    One row leads the sum, with weight 1: first the objective, then the tightest constraint.
    """
    size, count = bounds[0].slopes.shape
    gamma = 8 * (size**2 + len(bounds) + 8) * ROUNDOFF
    rows, closed = _scaled(bounds, gamma)
    (scores, points), nearest = np.zeros((2, size, count)), np.full(count, np.inf)
    for attempt in range(1 + (len(bounds) > 2)):
        if len(rest := np.flatnonzero(~closed)):
            leaders = 1 + rows.constants[1:, rest].argmin(0) if attempt else 0 * rest
            closed[rest], bound, found, t = _weighted(rows[rest], leaders, gamma)
            distance = bound / found.sum(0)
            better = ~(distance >= nearest[rest]) if attempt else slice(None)
            scores[:, rest[better]], nearest[rest] = found[:, better], distance
            points[:, rest[better]] = t[:, better]
    return closed, scores, np.nan_to_num(points)


def _scaled(bounds: list[QuadraticBound], gamma: float) -> tuple[_Rows, Bools]:
    """Stack and scale the rows, and mark the boxes that one of them closes alone.

    The constants are raised by the rounding of any weighted sum. A row that may be undefined
    becomes 1, which constrains nothing.
    """
    constants, slopes, slacks = (
        np.array([getattr(row, name) for row in bounds]) for name in ("constant", "slopes", "slack")
    )
    curved = [index for index, row in enumerate(bounds) if row.curvature is not None]
    shape = len(curved), slopes.shape[1], *slopes.shape[1:]
    curvatures = np.array([bounds[index].curvature for index in curved]).reshape(shape)
    curvatures, reach = (curvatures + curvatures.swapaxes(1, 2)) / 2, np.abs(slopes).sum(1)
    reach[curved] += np.abs(curvatures).sum((1, 2))
    constants += gamma * (np.abs(constants) + reach) + SMALLEST
    usable = np.isfinite(constants + reach)
    closed = (usable & (constants + reach < 0)).any(0)
    scale = usable / (reach + ROUNDOFF * np.abs(constants) + SMALLEST)
    constants = np.where(usable, constants * scale, 1.0)
    slacks, scale = slacks * np.where(usable, scale, 1.0)[:, None], np.nan_to_num(scale)[:, None]
    curvatures *= scale[curved, None]
    return _Rows(constants, slopes * scale, slacks, curvatures, curved), closed


def _weighted(rows: _Rows, leaders: Ints, gamma: float) -> tuple[Bools, Floats, Floats, Floats]:
    """Search for weights that close each box. Return also the first bound, its scores and its t.

    The weights that suit the linear parts are improved by Polyak's subgradient steps.
    """
    leads = np.arange(len(rows.constants))[:, None] == leaders
    weights, rest = _multipliers(rows, leads), np.arange(len(leaders))
    closed = np.zeros(len(rest), bool)
    for attempt in range(1 + _RETRIES * (len(leads) > 1)):
        slope, curved = np.einsum("rb,rnb->nb", weights, rows.slopes), rows.curved
        bend = np.einsum("rb,rijb->ijb", weights[curved], rows.curvatures) if curved else None
        bound, t, shifts = _peak((weights * rows.constants).sum(0), slope, bend, gamma)
        closed[rest] = (-np.inf < bound) & (bound < 0)
        if not attempt:
            slack = np.einsum("rb,rnb->nb", weights + _HEED * (rows.constants < 1), rows.slacks)
            first = bound, slack + _HEED_SLOPE * (shifts + np.abs(slope)), t
        values = rows.constants + np.einsum("rnb,nb->rb", rows.slopes, t)
        values[curved] += ((rows.curvatures * t).sum(2) * t).sum(1)
        values = np.where(~leads & ((weights > 0) | (values < 0)), values, 0.0)
        step = (_OVERSHOOT * bound + ROUNDOFF) / ((values**2).sum(0) + ROUNDOFF)
        going = np.flatnonzero(~closed[rest] & values.any(0))
        if not len(going):
            break
        weights = np.maximum(weights - step * values, 0.0)[:, going]
        rows, leads, rest = rows[going], leads[:, going], rest[going]
    return closed, *first


def _multipliers(rows: _Rows, leads: Bools) -> Floats:
    """Lower the peak of the linear parts, one weight at a time. It bends where a slope is 0."""
    weights, active = leads.astype(float), ~leads & (rows.constants < 1)
    order = np.flatnonzero(active.any(1)).tolist()
    for row in order * min(len(order), 2):
        at = np.flatnonzero(active[row])
        weights[row, at], slopes = 0.0, rows.slopes[row][:, at]
        others = np.einsum("rb,rnb->nb", weights, rows.slopes)[:, at]
        trials = np.vstack([0 * at, np.nan_to_num(-others / slopes, posinf=0.0).clip(0.0)])
        peaks = trials * rows.constants[row, at] + np.abs(others + trials[:, None] * slopes).sum(1)
        weights[row, at] = trials[peaks.argmin(0), np.arange(len(at))]
    return weights


def _peak(
    constant: Floats, slope: Floats, curvature: Floats | None, gamma: float
) -> tuple[Floats, Floats, Floats]:
    """Bound the quadratic. Return also a point near its maximum, and each axis's convexity.

    For any L, the curvature is R - L L', and t'R t is at most the sum of the sizes in R. For any v,
    -|L't|^2 <= |v|^2 - 2 v'L't. What is left is linear.
    """
    plain = constant + np.abs(slope).sum(0)
    if curvature is None:
        return plain + SMALLEST, np.sign(slope), 0 * slope
    factor = _cholesky(-curvature)
    concave = np.einsum("ikb,jkb->ijb", factor, factor)
    t = _ascent(slope, concave, np.zeros_like(slope))
    shifts = np.abs(curvature + concave).sum(1)
    constant = constant + shifts.sum(0) + 4 * gamma * (np.abs(factor).sum(0) ** 2).sum(0)
    bound, reached = _tangent(constant, slope, factor, t)
    for _ in range(_NEWTON_STEPS):
        if not len(at := np.flatnonzero((reached < 0) & (bound >= 0))):
            break
        t[:, at] = _ascent(
            slope[:, at], concave[..., at], _newton(slope[:, at], concave[..., at], t[:, at])
        )
        bound[at], reached[at] = _tangent(constant[at], slope[:, at], factor[..., at], t[:, at])
    return np.fmin(bound, plain + np.abs(curvature).sum((0, 1))) + SMALLEST, t, shifts


def _tangent(constant: Floats, slope: Floats, factor: Floats, t: Floats) -> tuple[Floats, Floats]:
    """Return the bound that v = L't gives, and the value at `t`, under which no bound can lie."""
    v = (factor * t[:, None]).sum(0)
    bound = constant + (np.abs(slope - 2 * (factor * v).sum(1)) + v * v).sum(0)
    return bound, constant + (slope * t - v * v).sum(0)


def _ascent(slope: Floats, concave: Floats, t: Floats) -> Floats:
    """Climb slope . t - t . concave . t, one coordinate at a time."""
    for axis in list(range(len(slope))) * _SWEEPS:
        pull = slope[axis] / 2 - (concave[axis] * t).sum(0)
        t[axis] = (t[axis] + pull / concave[axis, axis]).clip(-1, 1)
    return t


def _newton(slope: Floats, concave: Floats, t: Floats) -> Floats:
    """Go towards the maximum over the coordinates that are not at a wall, until one meets it."""
    free, identity = np.abs(t) < 1, np.eye(len(t))[..., None]
    matrix = np.where(free & free[:, None], concave * (1 + 1e-9 * identity), identity)
    pull = free * (slope / 2 - (concave * t).sum(1))
    step = np.linalg.solve(matrix.T, pull.T[..., None])[..., 0].T
    room = np.where(step != 0, (np.sign(step) - t) / step, 1.0)
    return (t + step * room.min(0).clip(0, 1)).clip(-1, 1)


def _cholesky(matrix: Floats) -> Floats:
    """Factor `matrix` plus whatever its diagonal needs, as Gill and Murray do."""
    rest, factor = matrix.copy(), np.zeros_like(matrix)
    sizes = np.abs(matrix)
    sizes = np.maximum(np.einsum("iib->ib", sizes), sizes.mean(1)) + SMALLEST
    for j in range(len(matrix)):
        column = rest[j + 1 :, j]
        least = (column**2 / sizes[j + 1 :]).max(0, initial=SMALLEST)
        factor[j, j] = np.sqrt(np.maximum(rest[j, j], least))
        factor[j + 1 :, j] = column = column / factor[j, j]
        rest[j + 1 :, j + 1 :] -= column[:, None] * column
    return factor
