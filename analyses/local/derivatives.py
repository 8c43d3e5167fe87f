"""Enclosing gradients and Hessians on boxes about a state: interval automatic differentiation.

It runs forward, in midpoint-radius arithmetic with rounding included, on a batch of boxes at once.
The range of each signal comes from its own gradient (the mean value form).
"""

from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.core.arrays import Bools, Floats, Matrix
from lyapcert.core.builder import Builder
from lyapcert.core.expressions import Expression, functions
from lyapcert.core.functions import Function
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.propagate import Domain, propagate
from lyapcert.core.rounding import FLOOR, growth, longest_row, stage_magnitudes
from lyapcert.core.sets import NO_AXES, Box
from lyapcert.core.units import Gated, Secant, Smooth, TwoSlope

_ERROR = growth(0)
"""The relative error of a few operations."""
_MOST_NUMBERS = 2**22
"""How many entries, of 32 bytes each, the signals of one batch of Hessians may take."""
_SIZES: WeakKeyDictionary[Stage, Matrix] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Interval:
    """An array of numbers, each within `rad` of `mid`. NaN stands for any number, or none."""

    mid: Floats
    rad: Floats

    @classmethod
    def exact(cls, values: ArrayLike) -> Interval:
        mid = np.asarray(values, float)
        return cls(mid, np.zeros(mid.shape))

    @classmethod
    def between(cls, lower: Floats, upper: Floats) -> Interval:
        return _rounded(0.5 * lower + 0.5 * upper, 0.5 * upper - 0.5 * lower)

    @property
    def size(self) -> Floats:
        """An upper bound on each magnitude."""
        return (np.abs(self.mid) + self.rad) * (1 + _ERROR)

    @property
    def ends(self) -> tuple[Floats, Floats]:
        rad = _rounded(self.mid, self.rad).rad
        return self.mid - rad, self.mid + rad

    @property
    def holds_zero(self) -> Bools:
        return ~(np.abs(self.mid) > self.rad)

    @property
    def T(self) -> Interval:
        return Interval(self.mid.swapaxes(-1, -2), self.rad.swapaxes(-1, -2))

    def widened(self, amount: Floats | float) -> Interval:
        return Interval(self.mid, (self.rad + amount) * (1 + _ERROR))

    def beside(self, columns: Floats) -> Interval:
        """Append exact `columns` to a matrix."""
        return Interval(np.hstack([self.mid, columns]), np.hstack([self.rad, 0 * columns]))

    def reshape(self, *shape: int) -> Interval:
        return Interval(self.mid.reshape(shape), self.rad.reshape(shape))

    def __getitem__(self, index: Any) -> Interval:
        return Interval(self.mid[index], self.rad[index])

    def __setitem__(self, index: Any, other: Interval) -> None:
        self.mid[index], self.rad[index] = other.mid, other.rad

    def __add__(self, other: Interval) -> Interval:
        return _rounded(self.mid + other.mid, self.rad + other.rad)

    def __mul__(self, other: Interval) -> Interval:
        rad = np.abs(self.mid) * other.rad + self.rad * (np.abs(other.mid) + other.rad)
        return _rounded(self.mid * other.mid, rad)

    def __matmul__(self, other: Interval) -> Interval:
        error, size = growth(self.mid.shape[-1]), other.size
        rad = np.abs(self.mid) @ (other.rad + error * size) + self.rad @ size
        return Interval(self.mid @ other.mid, rad * (1 + error) + FLOOR)


def _rounded(mid: Floats, rad: Floats) -> Interval:
    """Allow for one rounding of `mid`, for a few of `rad`, and for underflow."""
    return Interval(mid, rad * (1 + _ERROR) + (_ERROR * np.abs(mid) + FLOOR))


class Derivatives(Domain[Interval]):
    """The signals of a graph of (x, w) on the boxes |x - centre| <= reach, for every w.

    Each is an array (signals, boxes, columns). Its columns hold a signal's value at the centre, its
    gradient in x anywhere in the box, and if asked its Hessian. A kink that crosses a box gives
    both of its slopes, and no Hessian. The jump of a gated unit widens its value.

    Args:
        reach: (boxes, states).
        doubt: A relative error to allow in every weight and bias.

    Attributes:
        before, values: Each signal's input z, and its value.
        slopes: For each stage, the derivatives of its units in their inputs: (units, boxes).
    """

    def __init__(
        self,
        graph: Graph,
        centre: Interval,
        reach: Floats,
        uncertainty: Box = NO_AXES,
        *,
        hessian: bool = False,
        doubt: float = 0.0,
    ) -> None:
        boxes, states = reach.shape
        self.graph, self.reach, self._doubt = graph, reach, doubt
        self._gradient, self._hessian = slice(1, 1 + states), slice(1 + states, None)
        self._second_order = hessian
        self.slopes: list[Interval] = []
        x = Interval.exact(np.zeros((graph.inputs, boxes, 1 + states + hessian * states**2)))
        x[:states, :, 0] = centre.reshape(states, -1)
        x[states:, :, 0] = Interval.between(uncertainty.lower, uncertainty.upper)[:, None]
        x.mid[:states, :, self._gradient] = np.eye(states)[:, None]
        with np.errstate(all="ignore"):
            self.before, self.values = propagate(graph, self, x)

    @property
    def jacobian(self) -> Interval:
        """(boxes, outputs, states)."""
        rows = self.gradient(self.values[self.graph.outputs])
        return Interval(rows.mid.swapaxes(0, 1), rows.rad.swapaxes(0, 1))

    def gradient(self, signals: Interval) -> Interval:
        return signals[..., self._gradient]

    def change(self, signals: Interval) -> Floats:
        """Bound how far `signals` get from their values at the centre, jumps apart."""
        terms = self.gradient(signals).size * self.reach
        return terms.sum(-1) * (1 + growth(terms.shape[-1])) + FLOOR

    def range(self, signals: Interval) -> Interval:
        """Enclose `signals` on each box."""
        return signals[..., 0].widened(self.change(signals))

    def allocate(self, signals: int, x: Interval) -> Interval:
        return Interval(*np.empty((2, signals, *x.mid.shape[1:])))

    def affine(self, stage: Stage, operand: Interval) -> Interval:
        shape = operand.mid.shape[1:]
        operand = operand.reshape(len(stage.reads), shape[0] * shape[1])
        z = weighted(stage, operand, self._doubt).reshape(stage.size, *shape)
        if stage.bias.any():
            bias = stage.bias[:, None]
            z[..., 0] += Interval(bias, np.abs(bias) * (_ERROR + self._doubt))
        return z

    def two_slope(self, unit: TwoSlope | Secant, z: Interval) -> Interval:
        if not unit.bends.any():
            slopes = Interval.exact(np.outer(unit.right, np.ones(len(self.reach))))
            self.slopes.append(slopes)
            return z if (unit.right == 1).all() else z * slopes[..., None]
        span = self.range(z)
        y = self._chain(z, _slopes_on(unit, span))
        y[..., 0] = z[..., 0] * _slopes_on(unit, z[..., 0])
        y.rad[unit.bends[:, None] & span.holds_zero, self._hessian] = np.nan
        return y

    def gated(self, unit: TwoSlope | Gated | Secant, z: Interval, gate: Interval) -> Interval:
        return self._chain(z, _slopes_on(unit, self.range(gate)))

    def smooth(self, unit: Smooth, z: Interval) -> Interval:
        span = self.range(z)
        y = self._chain(z, Interval.between(*unit.function.slopes(*span.ends)))
        y[..., 0] = Interval.between(*unit.function.enclose(*z[..., 0].ends))
        if self._second_order:
            y[..., self._hessian] += self._outer(z * curvature(unit.function, span)[..., None], z)
        return y

    def product(self, z: Interval, factor: Interval) -> Interval:
        y = self._chain(z, self.range(factor)) + factor * self.range(z)[..., None]
        y[..., 0] = z[..., 0] * factor[..., 0]
        if self._second_order:
            y[..., self._hessian] += self._outer(z, factor) + self._outer(factor, z)
        return y

    def _chain(self, z: Interval, slopes: Interval) -> Interval:
        self.slopes.append(slopes)
        return z * slopes[..., None]

    def _outer(self, first: Interval, second: Interval) -> Interval:
        product = self.gradient(first)[..., :, None] * self.gradient(second)[..., None, :]
        return product.reshape(*first.mid.shape[:2], -1)


def weight_sizes(stage: Stage) -> Matrix:
    """Return the magnitudes of a stage's weights. They are zero only where the true ones are."""
    if stage not in _SIZES:
        _SIZES[stage] = stage_magnitudes(stage)[0]
    return _SIZES[stage]


def weighted(stage: Stage, operand: Interval, doubt: float = 0.0) -> Interval:
    """Multiply a matrix by the true weight of `stage`, or any within the relative `doubt` of it."""
    error = growth(longest_row(stage.weight)) + doubt
    rad = weight_sizes(stage) @ ((1 + error) * operand.rad + error * np.abs(operand.mid))
    return Interval(stage.weight @ operand.mid, rad + FLOOR)


def _slopes_on(unit: TwoSlope | Gated | Secant, z: Interval) -> Interval:
    """Enclose the slopes that units have where their deciding inputs lie in `z` (units, boxes)."""
    left, right = unit.left[:, None], unit.right[:, None]
    both = z.holds_zero & unit.bends[:, None]
    hull = Interval.between(np.minimum(left, right), np.maximum(left, right))
    return Interval(np.where(both, hull.mid, np.where(z.mid < 0, left, right)), both * hull.rad)


def hessians(graph: Graph, centre: Interval, reach: Floats) -> Interval:
    """Enclose the Hessian of a graph's one output on each box: (boxes, states, states)."""
    boxes, states = reach.shape
    found = Interval(*np.empty((2, boxes, states, states)))
    step = max(1, _MOST_NUMBERS // (graph.signals * states**2))
    for start in range(0, boxes, step):
        batch = slice(start, start + step)
        values = Derivatives(graph, centre, reach[batch], hessian=True).values
        found[batch] = values[graph.outputs[0], :, 1 + states :].reshape(-1, states, states)
    return found


def curvature(function: Function, z: Interval) -> Interval:
    """Enclose the second derivative, as the slope of the first."""
    flat = z.reshape(-1, 1)
    slope = Derivatives(_first_derivative(function), Interval.exact(flat.mid.T), flat.rad)
    return slope.jacobian.reshape(*z.mid.shape)


@cache
def _first_derivative(function: Function) -> Graph:
    builder = Builder(1)
    z = Expression.of(builder, builder.input)
    return builder.finish(function.derivative(functions(), z, z.apply(function)).signals)
