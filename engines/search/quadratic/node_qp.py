"""The quadratic program that the outputs' models make on a box.

The objective's quadratic is maximised where those of the negated constraints are >= 0. Any
multipliers >= 0 give a Lagrangian that lies above it there, and any diagonal shift that makes the
Lagrangian concave gives a bound on that, as in alpha-BB. Nothing rests on how well they are chosen.
"""

import math

from lyapcert.engines.search.quadratic.backward import backward
from lyapcert.engines.search.quadratic.layout import (
    ANCHOR,
    CENTRE,
    CONSTANT,
    DOUBT,
    FLOOR,
    GRADIENT,
    INVERSE,
    LOWER,
    POINT,
    RESIDUAL,
    SCORE,
    SHIFT,
    TRIAL,
    UPPER,
    Context,
    hessian_row,
    quadratic,
    record,
    shares_of,
    vector,
)
from lyapcert.engines.search.simd import (
    Lanes,
    Mask,
    Pointer,
    any_lane,
    inlined,
    kernel,
    magnitude,
    maximum,
    minimum,
    splat,
    where,
)

SCRATCH_QUADRATICS = 3
_SWEEPS = 3
_MULTIPLIER_STEPS = 4
_SLOPE_WEIGHT = 0.03
"""How much an axis counts, in the choice of a split, for the change of a quadratic along it."""


@kernel
def height(c: Context, q: Pointer, t: Pointer) -> Lanes:
    """Evaluate a quadratic."""
    total = q[CONSTANT]
    for row in range(c.axes):
        slope, entries = q[GRADIENT + row], hessian_row(c, q, row)
        for column in range(c.curved_axes):
            slope += entries[column] * t[column]
        total += slope * t[row]
    return total


@inlined
def _slope(c: Context, q: Pointer, t: Pointer, axis: int) -> Lanes:
    entries, total = hessian_row(c, q, axis), splat(0.0)
    for column in range(c.curved_axes):
        total += entries[column] * t[column]
    return q[GRADIENT + axis] + 2 * total


@kernel
def _ascend(c: Context, q: Pointer, t: Pointer) -> None:
    """Climb the quadratic less SHIFT t^2 from `t`, one coordinate at a time."""
    shift, inverse = vector(c, SHIFT), vector(c, INVERSE)
    for axis in range(c.axes):
        inverse[axis] = 0.5 / maximum(shift[axis] - hessian_row(c, q, axis)[axis], FLOOR)
    for _ in range(_SWEEPS):
        for axis in range(c.axes):
            step = (_slope(c, q, t, axis) - 2 * shift[axis] * t[axis]) * inverse[axis]
            t[axis] = minimum(maximum(t[axis] + step, -1.0), 1.0)


@inlined
def _make_concave(c: Context, q: Pointer) -> Lanes:
    """Raise SHIFT until diag(SHIFT) - H has a Cholesky factor, after Gill and Murray.

    Returns the peak over all t of g t + t' (H - diag(SHIFT)) t.
    """
    factor, shift = quadratic(c, c.output_count + 2), vector(c, SHIFT)
    scale, residual = vector(c, INVERSE), vector(c, RESIDUAL)
    for row in range(c.axes):
        source, target = hessian_row(c, q, row), hessian_row(c, factor, row)
        largest = maximum(shift[row] - source[row], FLOOR)
        for column in range(c.axes):
            target[column] = -source[column]
            largest = maximum(magnitude(source[column]), largest)
        target[row] += shift[row]
        scale[row], residual[row] = 1.0 / largest, 0.5 * q[GRADIENT + row]
    top = splat(0.0)
    for step in range(c.axes):
        entries = hessian_row(c, factor, step)
        pivot = maximum(entries[step], FLOOR)
        for row in range(step + 1, c.axes):
            pivot = maximum(entries[row] * entries[row] * scale[row], pivot)
        shift[step] += pivot - entries[step]
        inverse = 1.0 / pivot
        top += residual[step] * inverse * residual[step]
        for row in range(step + 1, c.axes):
            ratio, target = entries[row] * inverse, hessian_row(c, factor, row)
            residual[row] -= ratio * residual[step]
            for column in range(row, c.axes):
                target[column] -= ratio * entries[column]
    return top


@kernel
def peak(c: Context, q: Pointer, t: Pointer) -> Lanes:
    """Bound a quadratic on the box, and leave in `t` a point where it is high.

    Adding SHIFT (1 - t^2) cannot lower it there. Once it is concave, it lies under its free peak
    and under its tangent plane at `t`. The first shifts are the multipliers of the box's faces.
    """
    shift, size, shifts = vector(c, SHIFT), magnitude(q[CONSTANT]), splat(0.0)
    for axis in range(c.axes):
        t[axis], shift[axis] = where(q[GRADIENT + axis] > 0.0, 1.0, -1.0), splat(0.0)
        size += magnitude(q[GRADIENT + axis])
    top = splat(math.inf)
    if c.curved_axes:
        _ascend(c, q, t)
        for axis in range(c.axes):
            shift[axis] = maximum(0.5 * t[axis] * _slope(c, q, t, axis), 0.0)
        top = _make_concave(c, q)
        _ascend(c, q, t)
    tangent = height(c, q, t)
    for axis in range(c.axes):
        slope = _slope(c, q, t, axis) - 2 * shift[axis] * t[axis]
        tangent += shift[axis] * (1.0 - t[axis] * t[axis]) + (magnitude(slope) - slope * t[axis])
        shifts += shift[axis]
        for column in range(c.curved_axes):
            size += magnitude(hessian_row(c, q, axis)[column])
    # The factor's error is at most gamma times the trace, for each of its rows.
    rounding = 4 * c.gamma * (c.curved_axes + 1)
    free_peak = q[CONSTANT] + shifts + top * (1 + rounding)
    return minimum(free_peak, tangent) + rounding * (size + shifts) + FLOOR


@inlined
def _copy(c: Context, mask: Mask, source: Pointer, target: Pointer) -> None:
    for axis in range(c.axes):
        target[axis] = where(mask, source[axis], target[axis])


@inlined
def _add(c: Context, q: Pointer, multiplier: Lanes, other: Pointer, target: Pointer) -> None:
    used = multiplier > 0.0
    for entry in range(c.length):
        target[entry] = where(used, q[entry] + multiplier * other[entry], q[entry])


@inlined
def _score(c: Context, q: Pointer, weight: Lanes) -> None:
    """Add to SCORE what splitting each axis would take from the doubt of a quadratic."""
    score, shares = vector(c, SCORE), shares_of(c, q)
    for axis in range(c.axes):
        change = magnitude(q[GRADIENT + axis])
        for column in range(c.curved_axes):
            change += magnitude(hessian_row(c, q, axis)[column])
        share = weight * (shares[axis] + _SLOPE_WEIGHT * change)
        score[axis] += where(share > 0.0, share, 0.0)


@kernel
def _constrain(c: Context, slack: Pointer, bound: Lanes, threshold: float) -> Lanes:
    """Add the best multiple of a constraint's `slack` to the Lagrangian, and return the new bound.

    The multiplier comes from Kelley's cutting planes: it ties the latest point that breaks the
    constraint with the latest one that keeps it. POINT then moves to where it surely holds.
    """
    lagrangian, trial = quadratic(c, c.output_count), quadratic(c, c.output_count + 1)
    point, anchor, t = vector(c, POINT), vector(c, ANCHOR), vector(c, TRIAL)
    room = peak(c, slack, anchor)
    bound = where(room < 0.0, -math.inf, bound)
    anchor_slack = inner_slack = height(c, slack, anchor)
    inner_value = height(c, lagrangian, anchor)
    outer_value, outer_slack = height(c, lagrangian, point), height(c, slack, point)
    best = splat(0.0)
    for _ in range(_MULTIPLIER_STEPS):
        active = (bound >= threshold) & (outer_slack < 0.0) & (inner_slack > 0.0)
        if not any_lane(active):
            break
        multiplier = where(active, (outer_value - inner_value) / (inner_slack - outer_slack), 0.0)
        _add(c, lagrangian, multiplier, slack, trial)
        tried = peak(c, trial, t)
        better = active & (tried < bound)
        best, bound = where(better, multiplier, best), where(better, tried, bound)
        _copy(c, better, t, point)
        value, kept = height(c, lagrangian, t), height(c, slack, t)
        outer, inner = active & (kept < 0.0), active & (kept >= 0.0)
        outer_value, outer_slack = where(outer, value, outer_value), where(outer, kept, outer_slack)
        inner_value, inner_slack = where(inner, value, inner_value), where(inner, kept, inner_slack)
    _add(c, lagrangian, best, slack, lagrangian)
    _score(c, slack, 1.0 / (room + 0.1 * slack[DOUBT]))
    lacking = 1.25 * slack[DOUBT] - height(c, slack, point)
    share = where(
        lacking > 0.0, minimum(lacking / (anchor_slack - height(c, slack, point)), 1.0), 0.0
    )
    for axis in range(c.axes):
        point[axis] += maximum(share, 0.0) * (anchor[axis] - point[axis])
    return bound


@inlined
def bound_boxes(c: Context, threshold: float) -> tuple[Lanes, Lanes]:
    """Bound the objective on each box after a forward pass: -inf if no state is feasible.

    Also returns what the objective at POINT is at least, if that point is surely feasible, and
    fills SCORE. Boxes on which a unit may be undefined get NaN, unless they are infeasible.
    """
    objective, lagrangian = quadratic(c, 0), quadratic(c, c.output_count)
    y, point, nothing = record(c, c.outputs[0]), vector(c, POINT), splat(-math.inf)
    undefined = 0.0 * y[CENTRE]
    for index in range(c.partial_count):
        undefined += 0.0 * record(c, c.partial[index])[CENTRE]
    bound = y[UPPER] + undefined
    for row in range(1, c.output_count):
        y = record(c, c.outputs[row])
        bound = where(y[LOWER] + 0.0 * y[CENTRE] > 0.0, nothing, bound)
    if not any_lane(~(bound < threshold)):
        return bound, nothing
    backward(c, 0, objective)
    bound = minimum(peak(c, objective, point), bound)
    for entry in range(c.length):
        lagrangian[entry] = objective[entry]
    for axis in range(c.axes):
        vector(c, SCORE)[axis] = splat(0.0)
    for row in range(1, c.output_count):
        y, slack = record(c, c.outputs[row]), quadratic(c, row)
        if any_lane(~(bound < threshold) & ~(y[UPPER] + 0.0 * y[CENTRE] <= 0.0)):
            backward(c, row, slack)
            bound = _constrain(c, slack, bound, threshold)
        else:
            for entry in range(c.length):
                slack[entry] = splat(0.0)
    _score(c, lagrangian, 1.0 / (bound - max(threshold, -1e300) + 0.1 * lagrangian[DOUBT]))
    # A point just inside the box lies on no kink along its faces.
    for axis in range(c.axes):
        point[axis] *= 1 - 2.0**-30
    least = height(c, objective, point) - objective[DOUBT] + undefined
    for row in range(1, c.output_count):
        slack = quadratic(c, row)
        least = where(height(c, slack, point) >= slack[DOUBT], least, nothing)
    return bound, where(bound < threshold, nothing, least)
