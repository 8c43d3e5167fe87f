"""The smooth functions of one input: one record each, and the bounds that every record gives.

A record's formulas are written once, against a namespace `m` or `f` that the caller chooses, so the
same line serves NumPy, the compiled search and the graph of a derivative.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lyapcert.core.arrays import Floats

VALUE_ERROR = 2.0**-47
"""The relative error allowed to a float64 `value`: 32 units in the last place or more. No library
promises a bound, so a test holds this one against Arb, and the certificate checker ignores it."""
UNDERFLOW = 2.0**-1000
"""The absolute error allowed beside it."""

_SLOPE_ERROR = 16 * VALUE_ERROR
"""The relative error of a derivative."""
_BISECTIONS = 14
_FARTHEST_PERIOD = 2.0**20
"""Beyond this, float64 places the multiples of pi too coarsely."""


@dataclass(frozen=True)
class Places:
    """One point, or with a `period` the points `first + k * period` for every integer k."""

    first: float
    period: float | None = None

    def inside(self, lower: Floats, upper: Floats) -> list[Floats]:
        """Return the first two above `lower`, in order, each clipped to its interval."""
        if self.period is None:
            return [np.clip(self.first, lower, upper)]
        count = np.ceil((lower - self.first) / self.period)
        return [np.clip(self.first + (count + k) * self.period, lower, upper) for k in (0, 1)]

    def too_many(self, lower: Floats, upper: Floats) -> Any:
        """Whether `inside` may miss one."""
        if self.period is None:
            return False
        return ~((upper - lower < 1.99 * self.period) & (np.abs(lower) < _FARTHEST_PERIOD))


def _everywhere(m: Any, lower: Any, upper: Any) -> float:
    return 1.0


@dataclass(frozen=True, eq=False)
class Function:
    """A function that is smooth inside its domain. Its bounds are infinite where it is undefined.

    Attributes:
        name: Its name in `FUNCTIONS`, and in torch.
        value: `(m, z)`, where `m` has NumPy's elementary functions.
        derivative: `(f, z, y)`, where y is the value and `f` has every record by its name.
        fifth: `(m, lower, upper)` bounds the size of the fifth derivative on an interval.
        ball: The value on an Arb ball.
        onnx: The ONNX operator, if there is one.
        least, most: Bounds on every value.
        turns: Where the derivative changes sign.
        inflections: Where the second derivative does.
        clearance: `(m, lower, upper)` is positive only if the interval lies in the domain.
        difference: `(f, z, d, y)` is f(z + d) - f(z), as a product with a factor as small as d.
        operation: What messages call it, if not by its name.
    """

    name: str
    value: Callable[[Any, Any], Any]
    derivative: Callable[[Any, Any, Any], Any]
    fifth: Callable[[Any, Any, Any], Any]
    ball: Callable[[Any], Any]
    onnx: str | None
    least: float = -math.inf
    most: float = math.inf
    turns: Places | None = None
    inflections: Places | None = None
    clearance: Callable[[Any, Any, Any], Any] = _everywhere
    difference: Callable[[Any, Any, Any, Any], Any] | None = None
    operation: str | None = None

    def __str__(self) -> str:
        return self.operation or self.name

    @property
    def partial(self) -> bool:
        """Whether it is undefined somewhere."""
        return self.clearance is not _everywhere

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @np.errstate(all="ignore")
    def __call__(self, z: Any) -> Floats:
        """Evaluate in NumPy. Outside the domain the result is NaN or infinite."""
        return self.value(_NUMPY, z)

    @np.errstate(all="ignore")
    def slope(self, z: Floats, y: Floats | None = None) -> Floats:
        """Return the derivative at `z`, where the value is `y`."""
        return self.derivative(_FLOATS, z, self(z) if y is None else y)

    def _slope_error(self, slope: Floats) -> Floats:
        """Only an S-shaped function's derivative, such as 1 - tanh**2, loses digits when small."""
        return _SLOPE_ERROR * (np.abs(slope) + (self.inflections is not None)) + UNDERFLOW

    @np.errstate(all="ignore")
    def defined(self, lower: Floats, upper: Floats) -> Any:
        """Which intervals surely lie in the domain."""
        return np.broadcast_to(self.clearance(_NUMPY, lower, upper) > 0, np.shape(lower))

    @np.errstate(all="ignore")
    def enclose(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Bound the values on each interval, rounding included. They peak at an end or a turn."""
        values = self(np.array(_cut(lower, upper, self.turns)))
        error = VALUE_ERROR * np.abs(values) + UNDERFLOW
        least, most = (values - error).min(0), (values + error).max(0)
        coarse = self.turns is not None and self.turns.too_many(lower, upper)
        least = np.fmax(np.where(coarse, self.least, least), self.least)
        most = np.fmin(np.where(coarse, self.most, most), self.most)
        return _unless(self.defined(lower, upper), least, most)

    @np.errstate(all="ignore")
    def slopes(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Bound the derivative on each interval. It peaks at an end or an inflection."""
        coarse = self.inflections is not None and self.inflections.too_many(lower, upper)
        if self.turns is not None and self.turns.period is not None:
            lower, upper = np.where(coarse, -0.1, lower), np.where(coarse, 0.1 + math.tau, upper)
            coarse = False
        slopes = self.slope(np.array(_cut(lower, upper, self.inflections)))
        error = self._slope_error(slopes)
        known = self.defined(lower, upper) & np.isfinite(slopes).all(0) & np.logical_not(coarse)
        return _unless(known, (slopes - error).min(0), (slopes + error).max(0))

    @np.errstate(all="ignore")
    def relax(
        self, lower: Floats, upper: Floats, slope: Floats | None = None
    ) -> tuple[Floats, Floats, Floats]:
        """Return s, below and above with s z + below <= f(z) <= s z + above on each interval.

        s is `slope`, or that of the chord; it is 0 where no line of that slope can be placed.
        Between two inflections the derivative is monotone, so f(z) - s z peaks at an end or where
        the derivative crosses s, which bisection brackets.
        """
        if slope is None:
            slope = np.where(upper > lower, (self(upper) - self(lower)) / (upper - lower), 0.0)
        cuts = np.array(_cut(lower, upper, self.inflections))
        before, after = cuts[:-1], cuts[1:]
        steeper = self.slope(before) > slope
        crosses = steeper != (self.slope(after) > slope)
        for _ in range(_BISECTIONS):
            middle = 0.5 * before + 0.5 * after
            same = (self.slope(middle) > slope) == steeper
            before, after = np.where(same, middle, before), np.where(same, after, middle)
        doubt = np.where(crosses, np.abs(self.slope(after) - slope) * (after - before), 0.0)
        points = np.concatenate([cuts, after])
        values, lines = self(points), slope * points
        error = np.concatenate([np.zeros_like(cuts), 2 * doubt]) + UNDERFLOW
        error += 2 * VALUE_ERROR * (np.abs(values) + np.abs(lines))
        error += 4 * self._slope_error(slope) * (upper - lower)
        below, above = (values - lines - error).min(0), (values - lines + error).max(0)
        placed = self.defined(lower, upper) & np.isfinite(above - below)
        if self.inflections is not None:
            placed &= np.logical_not(self.inflections.too_many(lower, upper))
        least, most = self.enclose(lower, upper)
        below, above = np.where(placed, below, least), np.where(placed, above, most)
        return np.where(placed, slope, 0.0), below, above


def _cut(lower: Floats, upper: Floats, places: Places | None) -> list[Floats]:
    return [lower, *(places.inside(lower, upper) if places else ()), upper]


def _unless(known: Any, least: Floats, most: Floats) -> tuple[Floats, Floats]:
    return np.where(known, least, -np.inf), np.where(known, most, np.inf)


class ByName:
    """The namespace `f` of a record's formulas: `f.cos(z)` is `apply(FUNCTIONS["cos"], z)`."""

    def __init__(self, apply: Callable[[Function, Any], Any]) -> None:
        self._apply = apply

    def __getattr__(self, name: str) -> Callable[[Any], Any]:
        return partial(self._apply, FUNCTIONS[name])


class _NumPy:
    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def erf(z: Floats) -> Floats:
        from scipy.special import erf

        return erf(z)


_NUMPY, _FLOATS = _NumPy(), ByName(Function.__call__)


def _from_zero(m: Any, lower: Any, upper: Any) -> Any:
    """The distance of an interval from zero."""
    return m.maximum(m.maximum(lower, -upper), 0.0)


def _least_cosine(m: Any, lower: Any, upper: Any) -> Any:
    """A lower bound on |cos| on an interval, which is positive only if cos has no zero there."""
    first = m.cos(lower)
    ends = m.minimum(m.abs(first), m.copysign(1.0, first) * m.cos(upper))
    # The compiled cos is NaN far from zero, and its `minimum` keeps only a second operand's NaN.
    return m.minimum(3.1415 - (upper - lower), ends + 0.0 * first)


def _tanh_fifth(z: Any) -> Any:
    """The fifth derivative is (16 - 120 tanh^2 + 120 tanh^4) / cosh^2, so at most 16 / cosh^2."""
    return 16 / (1 + z**2 / 2 + z**4 / 24) ** 2


def _tanh_difference(f: Any, z: Any, d: Any, y: Any) -> Any:
    return f.tanh(d) * (1 - y * f.tanh(z + d))


_ZERO, _ZEROS_OF_SIN, _ZEROS_OF_COS = (
    Places(0.0),
    Places(0.0, math.pi),
    Places(math.pi / 2, math.pi),
)

_RECORDS = (
    Function(
        "square",
        value=lambda m, z: z * z,
        derivative=lambda f, z, y: 2 * z,
        fifth=lambda m, lower, upper: 0.0,
        ball=lambda z: z * z,
        onnx=None,
        least=0.0,
        turns=_ZERO,
        difference=lambda f, z, d, y: d * (2 * z + d),
    ),
    Function(
        "reciprocal",
        value=lambda m, z: m.divide(1.0, z),
        derivative=lambda f, z, y: -f.square(y),
        fifth=lambda m, lower, upper: 120 / _from_zero(m, lower, upper) ** 6,
        ball=lambda z: 1 / z,
        onnx="Reciprocal",
        clearance=_from_zero,
        difference=lambda f, z, d, y: -d * (y * f.reciprocal(z + d)),
        operation="division",
    ),
    Function(
        "sqrt",
        value=lambda m, z: m.sqrt(z),
        derivative=lambda f, z, y: f.reciprocal(2 * y),
        fifth=lambda m, lower, upper: 105 / 32 / m.sqrt(lower) ** 9,
        ball=lambda z: z.sqrt(),
        onnx="Sqrt",
        least=0.0,
        clearance=lambda m, lower, upper: lower + math.ulp(0.0),
    ),
    Function(
        "exp",
        value=lambda m, z: m.exp(z),
        derivative=lambda f, z, y: y,
        fifth=lambda m, lower, upper: m.exp(upper),
        ball=lambda z: z.exp(),
        onnx="Exp",
        least=0.0,
        difference=lambda f, z, d, y: y * (f.exp(d) - 1),
    ),
    Function(
        "log",
        value=lambda m, z: m.log(z),
        derivative=lambda f, z, y: f.reciprocal(z),
        fifth=lambda m, lower, upper: 24 / lower**5,
        ball=lambda z: z.log(),
        onnx="Log",
        clearance=lambda m, lower, upper: lower,
        difference=lambda f, z, d, y: f.log(1 + d * f.reciprocal(z)),
    ),
    Function(
        "sin",
        value=lambda m, z: m.sin(z),
        derivative=lambda f, z, y: f.cos(z),
        fifth=lambda m, lower, upper: 1.0,
        ball=lambda z: z.sin(),
        onnx="Sin",
        least=-1.0,
        most=1.0,
        turns=_ZEROS_OF_COS,
        inflections=_ZEROS_OF_SIN,
        difference=lambda f, z, d, y: 2 * f.sin(d / 2) * f.cos(z + d / 2),
    ),
    Function(
        "cos",
        value=lambda m, z: m.cos(z),
        derivative=lambda f, z, y: -f.sin(z),
        fifth=lambda m, lower, upper: 1.0,
        ball=lambda z: z.cos(),
        onnx="Cos",
        least=-1.0,
        most=1.0,
        turns=_ZEROS_OF_SIN,
        inflections=_ZEROS_OF_COS,
        difference=lambda f, z, d, y: -2 * f.sin(d / 2) * f.sin(z + d / 2),
    ),
    Function(
        "tan",
        value=lambda m, z: m.tan(z),
        derivative=lambda f, z, y: 1 + f.square(y),
        fifth=lambda m, lower, upper: 120 / _least_cosine(m, lower, upper) ** 6,
        ball=lambda z: z.tan(),
        onnx="Tan",
        inflections=_ZEROS_OF_SIN,
        clearance=_least_cosine,
    ),
    Function(
        "atan",
        value=lambda m, z: m.atan(z),
        derivative=lambda f, z, y: f.reciprocal(1 + f.square(z)),
        fifth=lambda m, lower, upper: 24 / m.sqrt(1 + _from_zero(m, lower, upper) ** 2) ** 5,
        ball=lambda z: z.atan(),
        onnx="Atan",
        least=-1.5708,
        most=1.5708,
        inflections=_ZERO,
    ),
    Function(
        "tanh",
        value=lambda m, z: m.tanh(z),
        derivative=lambda f, z, y: 1 - f.square(y),
        fifth=lambda m, lower, upper: _tanh_fifth(_from_zero(m, lower, upper)),
        ball=lambda z: z.tanh(),
        onnx="Tanh",
        least=-1.0,
        most=1.0,
        inflections=_ZERO,
        difference=_tanh_difference,
    ),
    Function(
        "sigmoid",
        value=lambda m, z: 1 / (1 + m.exp(-z)),
        derivative=lambda f, z, y: 0.25 - f.square(y - 0.5),
        fifth=lambda m, lower, upper: _tanh_fifth(_from_zero(m, lower, upper) / 2) / 64,
        ball=lambda z: 1 / (1 + (-z).exp()),
        onnx="Sigmoid",
        least=0.0,
        most=1.0,
        inflections=_ZERO,
        difference=lambda f, z, d, y: _tanh_difference(f, z / 2, d / 2, 2 * y - 1) / 2,
    ),
    Function(
        "softplus",
        value=lambda m, z: m.maximum(z, 0.0) + m.log1p(m.exp(-m.abs(z))),
        derivative=lambda f, z, y: f.sigmoid(z),
        fifth=lambda m, lower, upper: 0.13,
        ball=lambda z: z.exp().log1p(),
        onnx="Softplus",
        least=0.0,
        difference=lambda f, z, d, y: f.log(1 + f.sigmoid(z) * (f.exp(d) - 1)),
    ),
    Function(
        "erf",
        value=lambda m, z: m.erf(z),
        # The factor 2 / sqrt(pi) is 1 / sqrt(atan(1)), which a graph can hold exactly.
        derivative=lambda f, z, y: f.exp(-f.square(z)) * f.reciprocal(f.sqrt(f.atan(0 * y + 1))),
        fifth=lambda m, lower, upper: 13.6 / (1 + _from_zero(m, lower, upper) ** 2 / 4) ** 2,
        ball=lambda z: z.erf(),
        onnx="Erf",
        least=-1.0,
        most=1.0,
        inflections=_ZERO,
    ),
)

FUNCTIONS = {function.name: function for function in _RECORDS}


def _named(name: str) -> Function:
    return FUNCTIONS[name]
