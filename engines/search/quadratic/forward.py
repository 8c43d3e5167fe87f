"""The forward pass: affine arithmetic and intervals, and a second-order model of each unit.

It fills each signal's record (see `layout`). Every REMAINDER holds `gamma` times the size of the
terms that the instruction adds up, which pays for their rounding here and in the backward pass.
"""

import math

from lyapcert.core.functions import VALUE_ERROR
from lyapcert.engines.search.quadratic.backward import tighten
from lyapcert.engines.search.quadratic.elementary import clearance, fifth, value
from lyapcert.engines.search.quadratic.layout import (
    BENDING,
    BIAS,
    CENTRE,
    CURVATURE,
    DEPARTURE,
    ERROR,
    FIRST,
    FIRST_SLOPE,
    FLOOR,
    FOURTH,
    GATE,
    INSTRUCTION_FIELDS,
    KIND,
    KINK,
    LARGEST,
    LEAST,
    LEFT,
    LINEAR,
    LOWER,
    MIDDLE,
    MOST,
    OFFSET,
    PANEL,
    PRODUCT,
    RADIUS,
    REMAINDER,
    RESIDUE,
    RIGHT,
    ROW,
    SECANT,
    SECOND,
    SECOND_SLOPE,
    SIZE,
    SPAN,
    TARGET,
    THIRD,
    TIGHTEN,
    UPPER,
    Context,
    record,
    vector,
)
from lyapcert.engines.search.simd import (
    Lanes,
    Pointer,
    any_lane,
    at,
    inlined,
    kernel,
    magnitude,
    maximum,
    minimum,
    splat,
    where,
)

_REST = 15
"""The batches that a TIGHTEN skips after it has gained little."""
_CANCELLED = 0.3
"""A guess at the share of a forward error that is left in the backward pass."""
_INNER_NODE = math.sqrt(0.5)
_INTERPOLATION = 0.117 / 120
"""The peak on [-1, 1] of the product of (z - node) over the five nodes, over 5!, rounded up."""
_NARROWEST = 2.0**-30
_SMALLEST = 2.0**-200
"""An interpolation is at least `_NARROWEST` times as wide as its place, or as `_SMALLEST`."""
_MISPLACED = 2.0**-43
"""What the rounding of the nodes does, per unit of |middle| / half-width and of the polynomial's
size: 2**-51 for a node, 16 for Markov's bound on the slope, and 16 for its effect on the rest."""


@kernel
def forward(c: Context, start: int, stop: int) -> None:
    """Run the instructions from `start` to `stop`."""
    for index in range(start, stop):
        instruction = at(c.code, INSTRUCTION_FIELDS * index)
        kind = instruction[KIND]
        if kind == ROW:
            _row(c, instruction)
        elif kind == PANEL:
            _panel(c, instruction)
        elif kind == TIGHTEN:
            _tighten(c, instruction, index)
        else:
            _unit(c, instruction)


@inlined
def enclose(c: Context, y: Pointer, lower: Lanes, upper: Lanes) -> None:
    """Complete a record from its affine form, and from an interval whose ends may be NaN."""
    span = splat(0.0)
    for axis in range(c.axes):
        span += magnitude(y[LINEAR + axis])
    centre, reach = y[CENTRE], span + y[ERROR]
    size = magnitude(centre) + reach
    lower, upper = maximum(lower, centre - reach), minimum(upper, centre + reach)
    y[CENTRE] = where(size < LARGEST, centre, math.nan)
    y[SPAN], y[SIZE], y[LOWER], y[UPPER] = span, size, lower, upper
    y[MIDDLE], y[RADIUS] = 0.5 * (lower + upper), 0.5 * (upper - lower)


@inlined
def _tighten(c: Context, instruction: Pointer, index: int) -> None:
    """Lower the errors of some signals by a backward pass, unless that has lately gained little."""
    if c.rests[index]:
        c.rests[index] -= 1
        return
    gained = False
    for start in range(instruction[FIRST], instruction[SECOND], c.curved_axes + 1):
        count = min(c.curved_axes + 1, instruction[SECOND] - start)
        gained |= tighten(c, at(c.columns, start), count, index)
    c.rests[index] = 0 if gained else _REST
    for entry in range(instruction[FIRST], instruction[SECOND]):
        y = record(c, c.columns[entry])
        enclose(c, y, y[LOWER], y[UPPER])


@inlined
def _finish_row(c: Context, signal: int, least: Lanes) -> None:
    """Add the bias and the rounding to a record that holds the weighted sums."""
    y, bias = record(c, signal), c.numbers[2 * signal + BIAS]
    rounding = c.gamma * (y[SIZE] + abs(bias)) + FLOOR
    y[CENTRE], y[ERROR] = y[CENTRE] + bias, y[ERROR] + rounding
    y[REMAINDER] = y[DEPARTURE] = rounding
    middle, radius = y[MIDDLE] + bias, y[RADIUS] + rounding
    enclose(c, y, maximum(least, middle - radius), middle + radius)


@inlined
def _row(c: Context, instruction: Pointer) -> None:
    signal = instruction[TARGET]
    y, offset = record(c, signal), instruction[THIRD] - instruction[FIRST]
    centre = middle = radius = error = size = splat(0.0)
    for axis in range(c.axes):
        y[LINEAR + axis] = splat(0.0)
    # A sum of terms that are not negative keeps its lower end of 0, as a square root needs.
    signs = splat(math.copysign(1.0, c.numbers[2 * signal + BIAS]))
    for entry in range(instruction[FIRST], instruction[SECOND]):
        p, weight = record(c, c.columns[entry]), c.weights[offset + entry]
        centre, middle = centre + weight * p[CENTRE], middle + weight * p[MIDDLE]
        radius, error = radius + abs(weight) * p[RADIUS], error + abs(weight) * p[ERROR]
        size += abs(weight) * p[SIZE]
        signs = minimum(signs, p[LOWER] if weight > 0 else -p[UPPER])
        for axis in range(c.axes):
            y[LINEAR + axis] += weight * p[LINEAR + axis]
    y[CENTRE], y[MIDDLE], y[RADIUS], y[ERROR], y[SIZE] = centre, middle, radius, error, size
    _finish_row(c, signal, where(signs >= 0.0, 0.0, -math.inf))


@inlined
def _panel(c: Context, instruction: Pointer) -> None:
    """Multiply four rows into one field at a time: their sums just fit in AVX2's registers."""
    columns, step = at(c.columns, instruction[FIRST]), c.stride
    for index in range(SIZE + 1 + c.axes):
        field = index if index <= SIZE else index - SIZE - 1 + LINEAR
        weights = c.magnitudes if RADIUS <= field <= SIZE else c.weights
        for row in range(0, instruction[FOURTH], 4):
            w = at(weights, instruction[THIRD] + row)
            s0 = s1 = s2 = s3 = splat(0.0)
            for entry in range(instruction[SECOND] - instruction[FIRST]):
                x = record(c, columns[entry])[field]
                s0, s1, s2, s3 = s0 + w[0] * x, s1 + w[1] * x, s2 + w[2] * x, s3 + w[3] * x
                w = at(w, 8)
            y = at(record(c, instruction[TARGET] + row), field)
            y[0], y[step], y[2 * step], y[3 * step] = s0, s1, s2, s3
    for row in range(instruction[FOURTH]):
        _finish_row(c, instruction[TARGET] + row, splat(-math.inf))


@inlined
def _unit(c: Context, instruction: Pointer) -> None:
    """Model a unit as CENTRE + FIRST_SLOPE u_p + SECOND_SLOPE u_q + CURVATURE u_p u_q."""
    kind, y = instruction[KIND], record(c, instruction[TARGET])
    p, q = record(c, instruction[FIRST]), record(c, instruction[SECOND])
    numbers = at(c.numbers, 2 * instruction[TARGET])
    y[SECOND_SLOPE] = y[CURVATURE] = y[REMAINDER] = splat(0.0)
    if kind == KINK:
        _kink(c, y, p, numbers)
    elif kind == PRODUCT:
        _product(c, y, p, q, instruction[FIRST] == instruction[SECOND])
    elif kind == GATE:
        _gate(c, y, p, q[LOWER], q[UPPER], numbers)
    elif kind == SECANT:
        _secant(c, y, p, q, record(c, instruction[THIRD]), numbers)
    else:
        _function(c, y, p, instruction[THIRD], instruction[FOURTH], numbers)
    _finish_unit(c, y, p, q, instruction[FIRST] == instruction[SECOND], kind >= PRODUCT)


@inlined
def _finish_unit(c: Context, y: Pointer, p: Pointer, q: Pointer, same: bool, curved: bool) -> None:
    """Turn a unit's model into its record.

    u_p u_q lies within `spread` of `mean`. The backward pass gets it as a curvature instead, if
    that promises to be closer. A unit whose model is worse than its interval becomes that interval.
    """
    reach_p, reach_q = p[SPAN] + p[ERROR], q[SPAN] + q[ERROR]
    first, second, curvature = y[FIRST_SLOPE], y[SECOND_SLOPE], y[CURVATURE]
    bend = magnitude(curvature)
    size = (magnitude(first) + bend * reach_q) * reach_p + magnitude(second) * reach_q
    own = y[REMAINDER] + c.gamma * (magnitude(y[CENTRE]) + 2 * size) + FLOOR
    centre, remainder, offset = y[CENTRE], own, splat(0.0)
    if curved:
        mean, spread = _product_range(c, p, q, same)
        square = p[ERROR] * q[ERROR]
        full = p[SPAN] * q[ERROR] + p[ERROR] * q[SPAN]
        cross = _CANCELLED * full
        keep = square + cross < (spread if c.curved_axes else splat(0.0))
        centre, offset = centre + curvature * mean, where(keep, -curvature * mean, 0.0)
        remainder, own = own + bend * where(keep, square, spread), own + bend * spread
        width = 0.5 * (y[UPPER] - y[LOWER])
        useful = remainder + where(keep, bend * cross, 0.0) < width
        width += c.gamma * (magnitude(y[LOWER]) + magnitude(y[UPPER])) + FLOOR
        centre = where(useful, centre, 0.5 * (y[LOWER] + y[UPPER]))
        first, second = where(useful, first, 0.0), where(useful, second, 0.0)
        curvature, offset = where(useful & keep, curvature, 0.0), where(useful, offset, 0.0)
        remainder, own = where(useful, remainder, width), where(useful, own, width)
        y[RESIDUE] = remainder + magnitude(curvature) * full
    y[CENTRE] = centre + 0.0 * (p[CENTRE] + q[CENTRE])
    y[FIRST_SLOPE], y[SECOND_SLOPE], y[CURVATURE] = first, second, curvature
    y[OFFSET], y[REMAINDER], y[DEPARTURE] = offset, remainder, own
    y[ERROR] = magnitude(first) * p[ERROR] + magnitude(second) * q[ERROR] + own
    for axis in range(c.axes):
        y[LINEAR + axis] = first * p[LINEAR + axis] + second * q[LINEAR + axis]
    enclose(c, y, y[LOWER], y[UPPER])
    # BENDING says which axes feed the units that are far from affine, or undefined.
    blur = minimum(own / (y[SPAN] + y[ERROR]), 1.0)
    blur = where(y[SIZE] < LARGEST, blur * blur, 1e6) / (reach_p + FLOOR)
    known, bending = p[SIZE] < LARGEST, vector(c, BENDING)
    if any_lane(known):
        for axis in range(c.axes):
            bending[axis] += where(known, blur * magnitude(p[LINEAR + axis]), 0.0)


@inlined
def _product_range(c: Context, p: Pointer, q: Pointer, same: bool) -> tuple[Lanes, Lanes]:
    """Return the middle and the radius of a range for u_p u_q."""
    if same:
        reach = maximum(p[UPPER] - p[CENTRE], p[CENTRE] - p[LOWER])
        return 0.5 * reach * reach, 0.5 * reach * reach
    signed = unsigned = splat(0.0)
    for axis in range(c.axes):
        term = p[LINEAR + axis] * q[LINEAR + axis]
        signed, unsigned = signed + term, unsigned + magnitude(term)
    return 0.5 * signed, (p[SPAN] + p[ERROR]) * (q[SPAN] + q[ERROR]) - 0.5 * unsigned


@inlined
def _set_range(c: Context, y: Pointer, a: Lanes, b: Lanes, d: Lanes, e: Lanes) -> None:
    """Set the interval to the hull of four rounded products."""
    lower, upper = minimum(minimum(a, b), minimum(d, e)), maximum(maximum(a, b), maximum(d, e))
    y[LOWER] = lower - (c.gamma * magnitude(lower) + FLOOR)
    y[UPPER] = upper + (c.gamma * magnitude(upper) + FLOOR)


@inlined
def _product(c: Context, y: Pointer, p: Pointer, q: Pointer, same: bool) -> None:
    y[CENTRE], y[FIRST_SLOPE], y[SECOND_SLOPE] = p[CENTRE] * q[CENTRE], q[CENTRE], p[CENTRE]
    y[CURVATURE] = splat(1.0)
    low, high = p[LOWER], p[UPPER]
    _set_range(c, y, low * q[LOWER], low * q[UPPER], high * q[LOWER], high * q[UPPER])
    positive = (low >= 0.0) & (q[LOWER] >= 0.0)
    y[LOWER] = maximum(y[LOWER], splat(0.0) if same else where(positive, 0.0, -math.inf))


@inlined
def _chord(c: Context, p: Pointer, left: float, right: float) -> tuple[Lanes, Lanes, Lanes]:
    """Return s, b and r such that a two-slope unit of `p` lies within r of s p + b.

    s is the slope of the chord. What is left over peaks at the ends or at zero.
    """
    below, above = maximum(-p[LOWER], 0.0), maximum(p[UPPER], 0.0)
    crosses = (below > 0.0) & (above > 0.0)
    slope = where(below > 0.0, left, right)
    slope = where(crosses, left + (right - left) * (above / (above + below)), slope)
    first, last = (slope - left) * below, (right - slope) * above
    least, most = minimum(minimum(first, last), 0.0), maximum(maximum(first, last), 0.0)
    rounding = c.gamma * (abs(left) + abs(right)) * p[SIZE]
    return slope, 0.5 * (least + most), 0.5 * (most - least) + rounding


@inlined
def _kink(c: Context, y: Pointer, p: Pointer, slopes: Pointer) -> None:
    left, right = slopes[LEFT], slopes[RIGHT]
    slope, offset, y[REMAINDER] = _chord(c, p, left, right)
    y[CENTRE], y[FIRST_SLOPE] = slope * p[CENTRE] + offset, slope
    low, high = p[LOWER], p[UPPER]
    first, last = low * where(low < 0.0, left, right), high * where(high < 0.0, left, right)
    _set_range(c, y, first, last, where((low < 0.0) & (high > 0.0), 0.0, first), last)
    if left <= 0 <= right:
        y[LOWER] = maximum(y[LOWER], 0.0)


@inlined
def _gate(c: Context, y: Pointer, p: Pointer, lower: Lanes, upper: Lanes, slopes: Pointer) -> None:
    """The unit takes either slope unless its gate, from `lower` to `upper`, keeps off zero."""
    first = where(lower > 0.0, slopes[RIGHT], slopes[LEFT])
    second = where(upper < 0.0, slopes[LEFT], slopes[RIGHT])
    y[FIRST_SLOPE] = 0.5 * (first + second)
    y[CENTRE] = y[FIRST_SLOPE] * p[CENTRE]
    y[REMAINDER] = (0.5 + c.gamma) * magnitude(first - second) * maximum(p[UPPER], -p[LOWER])
    _set_range(c, y, first * p[LOWER], first * p[UPPER], second * p[LOWER], second * p[UPPER])


@inlined
def _secant(
    c: Context, y: Pointer, step: Pointer, gate: Pointer, moved: Pointer, slopes: Pointer
) -> None:
    """Take the step times a slope on its way, or the difference of two chords if that is closer."""
    lower, upper = minimum(gate[LOWER], moved[LOWER]), maximum(gate[UPPER], moved[UPPER])
    _gate(c, y, step, lower, upper, slopes)
    before, before_offset, before_error = _chord(c, gate, slopes[LEFT], slopes[RIGHT])
    after, after_offset, after_error = _chord(c, moved, slopes[LEFT], slopes[RIGHT])
    centre = after * step[CENTRE] + (after - before) * gate[CENTRE] + (after_offset - before_offset)
    closer = before_error + after_error < y[REMAINDER]
    y[CENTRE] = where(closer, centre, y[CENTRE]) + 0.0 * moved[CENTRE]
    y[FIRST_SLOPE] = where(closer, after, y[FIRST_SLOPE])
    y[SECOND_SLOPE] = where(closer, after - before, 0.0)
    y[REMAINDER] = where(closer, before_error + after_error, y[REMAINDER])


@kernel
def _value(code: int, z: Lanes) -> Lanes:
    return value(code, z)


@inlined
def _function(
    c: Context, y: Pointer, p: Pointer, code: int, monotone: int, limits: Pointer
) -> None:
    """Interpolate at five Chebyshev-Lobatto nodes, and keep the terms up to the second degree."""
    lower = p[LOWER]
    upper = maximum(p[UPPER], lower + _NARROWEST * (magnitude(lower) + _SMALLEST))
    middle, half = 0.5 * (lower + upper), 0.5 * (upper - lower)
    first, last, central = _value(code, lower), _value(code, upper), _value(code, middle)
    left, right = (
        _value(code, middle - _INNER_NODE * half),
        _value(code, middle + _INNER_NODE * half),
    )
    even, inner_even = 0.25 * (first + last), 0.25 * (left + right)
    odd, inner_odd = 0.25 * (last - first), 0.5 * _INNER_NODE * (right - left)
    mean = 0.5 * even + 0.25 * central
    c0, c1, c2 = mean + inner_even, odd + inner_odd, even - 0.5 * central
    error = magnitude(odd - inner_odd) + magnitude(mean - inner_even)
    error += _INTERPOLATION * fifth(code, lower, upper) * (half * half) * (half * half) * half
    inverse, swing = 1.0 / half, magnitude(c1) + magnitude(c2)
    error += _MISPLACED * (magnitude(middle) * inverse + 1.0) * (swing + error)
    error += 16 * VALUE_ERROR * (magnitude(c0) + swing + error) + FLOOR
    if monotone:
        pad_first = 2 * VALUE_ERROR * magnitude(first) + FLOOR
        pad_last = 2 * VALUE_ERROR * magnitude(last) + FLOOR
        least = minimum(first - pad_first, last - pad_last)
        most = maximum(first + pad_first, last + pad_last)
    else:
        least, most = c0 - (swing + error), c0 + (swing + error)
    defined = clearance(code, lower, upper) > 0.0
    y[LOWER] = where(defined, maximum(least, limits[LEAST]), math.nan)
    y[UPPER] = minimum(most, limits[MOST])
    slope, curvature, away = c1 * inverse, 2 * c2 * inverse * inverse, p[CENTRE] - middle
    y[CENTRE] = (c0 - c2) + (slope + curvature * away) * away
    y[FIRST_SLOPE], y[CURVATURE] = slope + 2 * curvature * away, curvature
    reach = magnitude(away) + p[SPAN] + p[ERROR]
    y[REMAINDER] = error + c.gamma * (magnitude(slope) + magnitude(curvature) * reach) * reach
