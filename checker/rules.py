"""What each kind of unit does on batches of intervals: a polynomial model, and its error.

Smooth functions come from piecewise Taylor polynomials that Arb establishes. No elementary function
of libm is called: after Arb, there are only the operations that IEEE 754 rounds correctly.
"""

import math
import threading
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from flint import arb

from lyapcert.checker.circuits import (
    SMALLEST,
    Difference,
    Gated,
    Kink,
    Layer,
    Numbers,
    Product,
    Ratio,
    Secant,
    Smooth,
)
from lyapcert.checker.reals import SERIES, taylor_coefficients
from lyapcert.core.arrays import Bools, Floats, Ints

_TERMS = 10
"""The terms of a cell's polynomial. The last is Lagrange's remainder, enclosed on the cell."""
_ORDERS = 5
"""A table offers the Taylor coefficients 0 to 4."""
_CELLS = 32
"""The cells in a unit of z, and further out in a doubling of z."""
_LARGEST = 2.0**64
_ROUNDING = 2.0**-46
"""128 roundings: those of Horner's rule, or of any one formula here."""
_LEAN = 6
"""How fast the line through a kink turns to the slope of its longer side."""
_BINOMIALS = np.array([[math.comb(k, j) for k in range(_TERMS)] for j in range(_ORDERS)], float)


class LinearBound(NamedTuple):
    """offset + the sum of slopes[i] z[i], over a unit's first arguments z."""

    slopes: Floats
    offset: Floats


@dataclass(frozen=True, eq=False)
class TaylorModel:
    """Each unit, on each box, is within `error` of a polynomial in its arguments z.

    That is offset + sum of slopes[i] z[i] + sum of q (z[i] - centre[i]) (z[j] - centre[j]) over
    each (q, i, j) of `curvature`. The caller adds the rounding of these numbers themselves.

    Attributes:
        error: Infinite or NaN where the unit may be undefined.
        planes: For a piecewise linear unit, one above it and one below. Each is closer on its own
            side than the polynomial is.
    """

    slopes: Floats
    offset: Floats
    error: Floats
    curvature: tuple[tuple[Floats, int, int], ...] = ()
    planes: tuple[LinearBound, ...] = ()


def model(layer: Layer, centre: Floats, radius: Floats) -> TaylorModel:
    """Return the model of `layer`, for arguments within `radius` of `centre`.

    Both are (arguments, units, boxes).
    """
    lower, upper = centre - radius, centre + radius
    match layer:
        case Kink():
            return _kink(layer.slopes[..., None], lower[0], upper[0])
        case Gated():
            return _gated(layer.slopes[..., None], lower, upper)
        case Secant():
            return _secant(layer.slopes[..., None], lower, upper)
        case Difference():
            return _difference(table(layer.name, layer.order), centre, radius)
        case Smooth():
            return _smooth(table(layer.name, layer.order), centre[0], radius[0])
        case Product():
            slopes = centre[::-1] if len(centre) == 2 else 2 * centre
            ones = np.ones_like(centre[0])
            return TaylorModel(
                slopes, -centre[0] * centre[-1], 0 * ones, ((ones, 0, len(centre) - 1),)
            )
        case Ratio(least=least):
            return _ratio(least, np.maximum(lower[0], least), np.maximum(upper[0], least))
    raise TypeError(f"There is no rule for a {type(layer).__name__} layer.")


def _ratio(least: float, lower: Floats, upper: Floats) -> TaylorModel:
    """least / z lies under its chord, and over the tangent of the same slope."""
    slope = -least / lower / upper
    above, below = least / lower + least / upper, 2 * np.sqrt(least / lower * (least / upper))
    return TaylorModel(slope[None], (above + below) / 2, abs(above - below) / 2)


def _chord(lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Return s in [0, 1] and h, with s z <= relu(z) <= s z + h on each interval."""
    below, above = np.maximum(-lower, 0.0), np.maximum(upper, 0.0)
    share = above / (above + below + SMALLEST**2)
    return share, np.maximum(share * below, (1 - share) * above)


def _kink(slopes: Floats, lower: Floats, upper: Floats) -> TaylorModel:
    """On the convex side, any line through the kink will do. It leans to the longer part."""
    (left, right), (share, height) = slopes, _chord(lower, upper)
    bend = right - left
    chord, offset = left + bend * share, (bend / 2) * height
    tangent, error = left + bend * (0.5 + _LEAN * (share - 0.5)).clip(0, 1), np.abs(offset)
    above = LinearBound(np.where(bend > 0, chord, tangent)[None], offset + error)
    below = LinearBound(np.where(bend > 0, tangent, chord)[None], offset - error)
    return TaylorModel(chord[None], offset, error, planes=(above, below))


def _gated(slopes: Floats, lower: Floats, upper: Floats) -> TaylorModel:
    """d times a slope that the kink has over the other arguments: middle * d +- spread * |d|."""
    left, right = slopes
    side = np.subtract(lower[1:].min(0) > 0, upper[1:].max(0) < 0, dtype=float)
    middle = (left + right) / 2 + side * ((right - left) / 2)
    spread, (share, height) = (side == 0) * (abs(right - left) / 2), _chord(lower[0], upper[0])
    # |d| = 2 relu(d) - d.
    tilt, rise = spread * (2 * share - 1), 2 * spread * height
    planes = LinearBound((middle + tilt)[None], rise), LinearBound((middle - tilt)[None], -rise)
    error = spread * np.maximum(-lower[0], upper[0])
    return TaylorModel(middle[None], 0 * error, error, planes=planes)


def _secant(slopes: Floats, lower: Floats, upper: Floats) -> TaylorModel:
    """Take the model of a gated unit or the difference of two kinks', whichever is closer."""
    gated = _gated(slopes, lower, upper)
    before, after = (_kink(slopes, lower[end], upper[end]) for end in (1, 2))

    def chosen(apart: Bools, step: LinearBound | TaylorModel, change: LinearBound) -> LinearBound:
        gains = np.where(apart, change.slopes, np.concatenate([step.slopes, 0 * step.slopes]))
        return LinearBound(gains, np.where(apart, change.offset, step.offset))

    def difference(end: LinearBound | TaylorModel, start: LinearBound | TaylorModel) -> LinearBound:
        gains = np.concatenate([end.slopes, end.slopes - start.slopes])
        return LinearBound(gains, end.offset - start.offset)

    def peak(plane: LinearBound, side: int) -> Floats:
        ends = (side * plane.slopes * end[: len(plane.slopes)] for end in (lower, upper))
        return side * plane.offset + np.maximum(*ends).sum(0)

    # A plane above the change takes one below the kink before it, and the other way round.
    sides = zip((1, -1), gated.planes, after.planes, before.planes[::-1], strict=True)
    planes = []
    for side, step, end, start in sides:
        change = difference(end, start)
        planes.append(chosen(peak(change, side) < peak(step, side), step, change))
    error = before.error + after.error
    middle = chosen(error < gated.error, gated, difference(after, before))
    return TaylorModel(*middle, np.minimum(error, gated.error), planes=tuple(planes))


def _smooth(function: TaylorTable, centre: Floats, radius: Floats) -> TaylorModel:
    """Taylor's polynomial, with the terms of degree 3 and 4 economised as Chebyshev did.

    On a wide interval the range of the values may be better.
    """
    (value, slope, bend, cubic), errors = function.coefficients(centre, 4)
    middles, spreads = function.ranges(centre - radius, centre + radius)
    square = radius * radius
    quartic = middles[4] * square
    slope, bend = slope + 0.75 * cubic * square, bend + quartic
    error = abs(cubic) * radius / 4 + abs(quartic) / 8 + spreads[4] * square
    error = error * square + _horner(errors, radius)
    close = error + abs(bend) * square / 4 < spreads[0]
    offset = np.where(close, value - quartic * square / 8 - slope * centre, middles[0])
    slope, bend = np.where(close, [slope, bend], 0.0)
    return TaylorModel(slope[None], offset, np.where(close, error, spreads[0]), ((bend, 0, 0),))


def _difference(function: TaylorTable, centre: Floats, radius: Floats) -> TaylorModel:
    """Taylor's polynomial of f(z + d) - f(z) in (d, z), whose remainder shrinks with d.

    On a wide interval, d times the range of the derivative may be better.
    """
    ends = np.array([centre[1], centre[0] + centre[1]])
    moved = _ROUNDING * np.abs(ends).sum(0)
    reach = np.maximum(radius[1], radius[2] + abs(centre[2] - ends[1])) + moved
    step = abs(centre[0]) + radius[0]
    terms, errors = function.coefficients(ends, 3)
    middles, spreads = function.ranges(ends.min(0) - reach, ends.max(0) + reach)
    (value, slope, bend), sizes = terms[:, 1] - terms[:, 0], abs(middles) + spreads
    error = (3 * sizes[3] * (radius[0] + moved) + 4 * sizes[4] * reach * (step + moved)) * reach**2
    error += _horner(errors.sum(1), reach) + (sizes[1] + 4 * sizes[2] * (reach + step)) * moved
    close = error < spreads[1] * step
    offset = value - terms[1, 1] * centre[0] - slope * centre[1]
    offset, slope, bend, last = np.where(close, [offset, slope, bend, terms[2, 1]], 0.0)
    slopes = np.array([np.where(close, terms[1, 1], middles[1]), slope])
    curvature = (last, 0, 0), (2 * last, 0, 1), (bend, 1, 1)
    return TaylorModel(slopes, offset, np.where(close, error, spreads[1] * step), curvature)


def _horner(coefficients: Floats, z: Floats) -> Floats:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * z + coefficient
    return total


@dataclass(frozen=True, eq=False)
class _Cells:
    """Consecutive cells of a table, with one of NaN at each end for all that lies outside.

    Attributes:
        knots: Cell i runs from knots[i - 1] to knots[i].
        rows: For each cell its centre, its polynomial, and the errors of each order.
        peaks: A sparse table. At [k, i], for the 2**k cells from i on, upper bounds on the negated
            Taylor coefficients and then on the coefficients.
    """

    knots: Floats
    rows: Floats
    peaks: Floats

    def find(self, z: Floats) -> Ints:
        return np.searchsorted(self.knots, z)


class TaylorTable:
    """The `order`th derivative of a function. Its cells are made when they are first needed.

    An answer is NaN where the function may be undefined.
    """

    def __init__(self, name: str, order: int) -> None:
        self._function, reach = (name, order), SERIES[name].even_until
        even = np.arange(0, reach, min(reach, 1) / _CELLS)
        octaves = np.ldexp(reach, np.arange(math.frexp(_LARGEST / reach)[1] - 1))
        positive = np.append(even, np.outer(octaves, 1 + np.arange(_CELLS) / _CELLS))
        self._knots = np.append(-positive[:0:-1], positive)
        self._terms: dict[int, tuple[Floats, Floats]] = {}
        self._lock, self._span = threading.Lock(), (len(self._knots), 0)

    def coefficients(self, z: Floats, count: int) -> tuple[Floats, Floats]:
        """Return the first Taylor coefficients at each `z`, and bounds on their errors."""
        cells = self._covering(z, z)
        rows = cells.rows[: 1 + _TERMS + count].take(cells.find(z), 1)
        step, terms = z - rows[0], rows[1 : 1 + _TERMS]
        for order in range(count):
            for term in range(_TERMS - 2, order - 1, -1):
                terms[term] += step * terms[term + 1]
        return terms[:count], rows[1 + _TERMS :]

    def ranges(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Return the middle and the half-width of each Taylor coefficient on each interval."""
        cells = self._covering(lower, upper)
        first, last = cells.find(lower), cells.find(upper)
        level = np.frexp(abs(last - first) + 1)[1] - 1
        peaks = cells.peaks[level, first]
        np.maximum(peaks, cells.peaks[level, last + 1 - (1 << level)], out=peaks)
        negated, highest = np.moveaxis(peaks, -1, 0).reshape(2, _ORDERS, *first.shape)
        return (highest - negated) / 2, (highest + negated) / 2

    def _covering(self, lower: Floats, upper: Floats) -> _Cells:
        inside = (lower > -_LARGEST) & (upper < _LARGEST)
        ends = (
            lower.min(where=inside, initial=math.inf),
            upper.max(where=inside, initial=-math.inf),
        )
        first, last = sorted(np.searchsorted(self._knots, ends if inside.any() else (1.0, 1.0)))
        first, last = max(first - 1, 0), min(last, len(self._knots) - 1)
        with self._lock:
            if first < self._span[0] or last > self._span[1]:
                first, last = max(first - _CELLS, 0), min(last + _CELLS, len(self._knots) - 1)
                span = min(first, self._span[0]), max(last, self._span[1])
                self._cells, self._span = self._tabulate(*span), span
            return self._cells

    def _tabulate(self, first: int, last: int) -> _Cells:
        knots = self._knots[first : last + 1]
        centres, widths = (knots[1:] + knots[:-1]) / 2, (knots[1:] - knots[:-1]) / 2
        for cell in set(range(first, last)) - self._terms.keys():
            centre, width = centres[cell - first], widths[cell - first]
            terms = taylor_coefficients(*self._function, arb(centre), _TERMS)
            terms[-1] = taylor_coefficients(*self._function, arb(centre, width), _TERMS)[-1]
            self._terms[cell] = Numbers(np.array(terms, object)).floats
        terms, radii = np.array([self._terms[cell] for cell in range(first, last)]).transpose(
            1, 2, 0
        )
        doubts = (radii + _ROUNDING * abs(terms) + SMALLEST) * (1 + _ROUNDING)
        errors, changes = np.empty((2, _ORDERS, last - first))
        for order, binomials in enumerate(_BINOMIALS[..., None]):
            errors[order] = _horner((binomials * doubts)[order:], widths)
            changes[order] = widths * _horner((binomials * abs(terms))[order + 1 :], widths)
        spreads = changes + 2 * errors
        peaks = [np.vstack([spreads - terms[:_ORDERS], spreads + terms[:_ORDERS]]).T]
        peaks[0] = np.pad(peaks[0], ((1, 1), (0, 0)), constant_values=np.nan)
        for level in range(len(peaks[0]).bit_length() - 1):
            peaks.append(np.maximum(peaks[-1], np.roll(peaks[-1], -(1 << level), 0)))
        rows = np.pad(np.vstack([centres, terms, errors]), ((0, 0), (1, 1)), constant_values=np.nan)
        return _Cells(knots, rows, np.array(peaks))


table = cache(TaylorTable)
