"""Real numbers: rationals, symbols for the rest, and each smooth function as an Arb power series.

Whether x* is an exact equilibrium is a question of equality, which no enclosure settles. So an
irrational number is kept as a rational combination of *atoms*, such as tanh(1/2). Equal atoms
cancel, and everything else is decided by their Arb balls.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from flint import arb, arb_series, ctx, fmpq

ZERO, ONE = fmpq(0), fmpq(1)
PRECISION = 256


@dataclass(frozen=True)
class Series:
    """A smooth function.

    Attributes:
        of: It applied to a power series. The result is NaN or an error where it is undefined.
        even_until: The cells of its table are even up to this size of z, and then grow with z.
    """

    of: Callable[[Any], Any]
    even_until: float = 8.0


def _sigmoid(z: Any) -> Any:
    return 1 / (1 + (-z).exp()) if z[0].mid() > 0 else 1 - 1 / (1 + z.exp())


def _softplus(z: Any) -> Any:
    return z + (1 + (-z).exp()).log() if z[0].mid() > 0 else (1 + z.exp()).log()


SERIES = {
    "reciprocal": Series(lambda z: 1 / z, 2.0**-64),
    "sqrt": Series(lambda z: z.sqrt(), 2.0**-64),
    "log": Series(lambda z: z.log(), 2.0**-64),
    "exp": Series(lambda z: z.exp(), 256.0),
    "sin": Series(lambda z: z.sin(), 2048.0),
    "cos": Series(lambda z: z.cos(), 2048.0),
    "tan": Series(lambda z: z.tan(), 64.0),
    "atan": Series(lambda z: z.atan()),
    "tanh": Series(lambda z: 2 * _sigmoid(2 * z) - 1),
    "sigmoid": Series(_sigmoid),
    "softplus": Series(_softplus),
    "erf": Series(lambda z: z.erf()),
}
"""By the name of a graph's function. A square is a product here."""


def taylor_coefficients(name: str, order: int, z: arb, count: int) -> list[arb]:
    """Enclose the first Taylor coefficients of a function's `order`th derivative, at all of `z`."""
    length = order + count
    ctx.cap = max(ctx.cap, length)
    try:
        series = SERIES[name].of(arb_series([z, 1], prec=length))
    except ValueError, ZeroDivisionError:
        series = None
    if series is None or series.prec < length:
        return [arb("nan")] * count
    return [series[order + k] * math.perm(order + k, order) for k in range(count)]


@dataclass(frozen=True, eq=False)
class Atom:
    """A number in `ball`. It `varies` if it depends on an uncertain parameter."""

    ball: arb
    varies: bool = False


_UNIT = Atom(arb(1))


class Symbolic:
    """The sum of weight * atom over `terms`. It is never zero, nor a plain rational."""

    def __init__(self, terms: dict[Atom, fmpq]) -> None:
        self.terms = terms

    def __add__(self, other: Real) -> Real:
        terms = self.terms.copy()
        for atom, weight in _terms(other).items():
            if total := terms.pop(atom, ZERO) + weight:
                terms[atom] = total
        return Symbolic(terms) if len(terms) > (_UNIT in terms) else terms.get(_UNIT, ZERO)

    def __mul__(self, other: Real) -> Real:
        if isinstance(other, Symbolic):
            return _product(frozenset([_key(self), _key(other)]))
        return Symbolic({a: weight * other for a, weight in self.terms.items()}) if other else ZERO

    def __neg__(self) -> Real:
        return self * -ONE

    def __sub__(self, other: Real) -> Real:
        return self + -other

    def __rsub__(self, other: Real) -> Real:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


type Real = fmpq | Symbolic
type _Key = frozenset[tuple[Atom, fmpq]]


def exact(number: Any) -> fmpq:
    """Return the value of a float, an integer or a `Fraction`."""
    return fmpq(*number.as_integer_ratio())


def unknown_in(enclosure: arb, varies: bool = False) -> Symbolic:
    """Return a new number, of which only an enclosure is known."""
    return Symbolic({Atom(enclosure, varies): ONE})


def ball(number: Real | arb) -> arb:
    if isinstance(number, Symbolic):
        return sum((atom.ball * weight for atom, weight in number.terms.items()), arb(0))
    return arb(number)


def varies(number: Real) -> bool:
    return any(atom.varies for atom in _terms(number))


def sign(number: Real) -> int:
    """Return 1 or -1 if that is surely its sign, else 0."""
    value = ball(number) if isinstance(number, Symbolic) else number
    return int(value > 0) - int(value < 0)


def magnitude(number: Real) -> fmpq:
    """Return a rational at or above the size of a finite `number`."""
    return ball(number).abs_upper().fmpq() if isinstance(number, Symbolic) else abs(number)


def rounded_up(number: fmpq | arb) -> float:
    nearest = float(arb(number).mid())
    return nearest if arb(number) <= nearest else math.nextafter(nearest, math.inf)


def derivative(name: str, order: int, z: Real) -> Real:
    """Return the `order`th derivative of a function at `z`."""
    power = order + {"reciprocal": 1, "log": 0}.get(name, -order)
    if power and isinstance(z, fmpq) and z > 0:
        return -math.factorial(power - 1) / (-z) ** power
    return _derivative(name, order, _key(z))


def _terms(number: Real) -> dict[Atom, fmpq]:
    return number.terms if isinstance(number, Symbolic) else {_UNIT: number}


def _key(number: Real) -> _Key:
    return frozenset(_terms(number).items())


@lru_cache(2**16)
def _derivative(name: str, order: int, key: _Key) -> Real:
    z = Symbolic(dict(key))
    (value,) = taylor_coefficients(name, order, ball(z), 1)
    return value.fmpq() if value.is_finite() and value.is_exact() else unknown_in(value, varies(z))


@lru_cache(2**16)
def _product(keys: frozenset[_Key]) -> Real:
    factors = [Symbolic(dict(key)) for key in keys]
    return unknown_in(ball(factors[0]) * ball(factors[-1]), any(map(varies, factors)))
