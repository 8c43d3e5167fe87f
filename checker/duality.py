"""Showing that quadratics on the box [-1, 1]^n are never all >= 0, by Lagrangian duality.

The multipliers, the factors and the points here are guesses, and any values are sound. A box is
closed only by `_peak`, which bounds a sum of the quadratics with weights >= 0.
"""

import numpy as np

from lyapcert.checker.bounds import Quadratic
from lyapcert.checker.circuits import SMALLEST
from lyapcert.core.arrays import ROUNDOFF, Bools, Floats

_SWEEPS = 5
_RETRIES = 3
_OVERSHOOT = 1.6
"""Polyak's step aims at a bound of zero, which has to be passed."""


@np.errstate(all="ignore")
def excluded(rows: list[Quadratic]) -> tuple[Bools, Floats]:
    """Mark the boxes on which the `rows` are nowhere all >= 0, and score a cut of each axis."""
    size, count = rows[0].slopes.shape
    constants, slopes = np.array([r.constant for r in rows]), np.array([r.slopes for r in rows])
    slacks, curvatures = np.array([row.slack for row in rows]), None
    if any(row.curvature is not None for row in rows):
        flat = np.zeros((size, size, count))
        curvatures = np.array([flat if row.curvature is None else row.curvature for row in rows])
        curvatures = (curvatures + curvatures.swapaxes(1, 2)) / 2
    reach = np.abs(slopes).sum(1) + (0 if curvatures is None else np.abs(curvatures).sum((1, 2)))
    gamma = 8 * (size**2 + len(rows) + 8) * ROUNDOFF
    constants += gamma * (np.abs(constants) + reach) + SMALLEST
    closed, scores = (constants + reach < 0).any(0), np.zeros((size, count))
    # A row that is undefined somewhere gets no weight.
    usable = np.isfinite(constants + reach)
    constants, scales = np.where(usable, constants, 0.0), np.where(usable, reach + SMALLEST, 1.0)
    slopes = np.where(usable[:, None], slopes, 0.0)
    weights = np.zeros_like(constants)
    weights[0] = usable[0]
    rest = np.flatnonzero(~closed)
    weights[:, rest] = _multipliers(constants[:, rest], slopes[..., rest], weights[:, rest])
    for attempt in range(1 + _RETRIES * (len(rows) > 1)):
        if not len(rest):
            break
        weight, offsets, planes = weights[:, rest], constants[:, rest], slopes[..., rest]
        slope = np.einsum("rb,rnb->nb", weight, planes)
        bends = None if curvatures is None else curvatures[..., rest]
        bend = None if bends is None else np.einsum("rb,rijb->ijb", weight, bends)
        bound, t, shifts = _peak((weight * offsets).sum(0), slope, bend, gamma)
        if not attempt:
            slack = np.einsum(
                "rb,rnb->nb", weight + 0.01 * scales[0, rest] / scales[:, rest], slacks[..., rest]
            )
            scores[:, rest] = slack + shifts + 0.1 * np.abs(slope)
        closed[rest] = (-np.inf < bound) & (bound < 0)
        planes = planes if bends is None else planes + (bends * t).sum(2)
        values = (offsets + (planes * t).sum(1)) / scales[:, rest]
        values = np.where((weight > 0) | (values < 0), values, 0.0)[1:]
        step = (_OVERSHOOT * bound + SMALLEST) / ((values**2).sum(0) + ROUNDOFF)
        weights[1:, rest] = np.maximum(weight[1:] - step * values / scales[1:, rest], 0.0)
        rest = rest[~closed[rest] & values.any(0)]
    return closed, scores


def _multipliers(constants: Floats, slopes: Floats, weights: Floats) -> Floats:
    """Lower the peak of the linear parts, one constraint at a time. It bends where a slope is 0."""
    boxes = np.arange(weights.shape[1])
    active = [
        row for row in range(1, len(weights)) if (constants[row] < abs(slopes[row]).sum(0)).any()
    ]
    for row in active * min(len(active), 2):
        weights[row] = 0.0
        others = np.einsum("rb,rnb->nb", weights, slopes)
        trials = np.nan_to_num(-others / slopes[row], posinf=0.0).clip(0.0)
        trials = np.vstack([weights[row], trials])
        peaks = trials * constants[row] + np.abs(others + trials[:, None] * slopes[row]).sum(1)
        weights[row] = trials[peaks.argmin(0), boxes]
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
    t, diagonal = np.zeros_like(slope), np.einsum("iib->ib", concave)
    for axis in list(range(len(slope))) * _SWEEPS:
        pull = slope[axis] / 2 - (concave[axis] * t).sum(0)
        t[axis] = (t[axis] + pull / diagonal[axis]).clip(-1, 1)
    v, shifts = (factor * t[:, None]).sum(0), np.abs(curvature + concave).sum(1)
    bound = constant + (np.abs(slope - 2 * (factor * v).sum(1)) + v * v + shifts).sum(0)
    bound += 4 * gamma * (np.abs(factor).sum(0) ** 2).sum(0)
    return np.fmin(bound, plain + np.abs(curvature).sum((0, 1))) + SMALLEST, t, shifts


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
