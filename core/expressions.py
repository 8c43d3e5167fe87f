"""Building graphs with operators: `1 - y * f.tanh(z)` on vectors of signals, entry by entry."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from lyapcert.core.arrays import Ints, diagonals, entries, with_entries
from lyapcert.core.builder import Builder
from lyapcert.core.functions import FUNCTIONS, ByName, Function
from lyapcert.core.graph import Stage
from lyapcert.core.units import Product, Smooth, TwoSlope, Unit

type Number = int | float | Fraction


@dataclass(frozen=True, eq=False)
class Expression:
    """`constant` plus the sum of coefficient times signals over `terms`, with exact numbers.

    Sums and multiples add no stage. One is added when a unit is applied, or `signals` is read.
    """

    builder: Builder
    size: int
    terms: tuple[tuple[Fraction, Ints], ...] = ()
    constant: Fraction = Fraction(0)

    @classmethod
    def of(cls, builder: Builder, signals: Ints) -> Expression:
        return cls(builder, len(signals), ((Fraction(1), signals),))

    @cached_property
    def signals(self) -> Ints:
        """The signals that hold it."""
        if len(self.terms) == 1 and self.terms[0][0] == 1 and not self.constant:
            return self.terms[0][1]
        return self.through(TwoSlope.identity(self.size)).signals

    def through(self, unit: Unit) -> Expression:
        """Add a stage of `unit` whose z is this expression."""
        coefficients = np.array([Fraction(0), *(factor for factor, _ in self.terms)], object)
        places = diagonals(np.outer(np.arange(1.0, len(coefficients)), np.ones(self.size)))
        true = {
            "weight": coefficients[entries(places).astype(int)],
            "bias": np.full(self.size, self.constant, object),
        }
        weight = with_entries(places, coefficients.astype(float)[entries(places).astype(int)])
        inexact: dict[str, Any] = {"weight": coefficients, "bias": [self.constant]}
        exact = {name: true[name] for name in true if any(float(v) != v for v in inexact[name])}
        reads = np.concatenate([np.empty(0, np.int64), *(signals for _, signals in self.terms)])
        stage = Stage(reads, weight, np.full(self.size, float(self.constant)), unit, exact)
        return Expression.of(self.builder, self.builder.add(stage))

    def bent(self, left: float, right: float) -> Expression:
        """Apply two slopes: (0, 1) is ReLU and (-1, 1) is abs."""
        return self.through(TwoSlope(*np.full((self.size, 2), (left, right), float).T))

    def apply(self, function: Function, label: str = "") -> Expression:
        return self.through(Smooth(function, label))

    def __add__(self, other: Expression | Number) -> Expression:
        if not isinstance(other, Expression):
            return replace(self, constant=self.constant + Fraction(other))
        sums: dict[bytes, tuple[Fraction, Ints]] = {}
        for factor, signals in self.terms + other.terms:
            key = signals.tobytes()
            sums[key] = factor + (sums[key][0] if key in sums else 0), signals
        # A term that cancels stays, with weight 0: it may be undefined.
        return replace(self, terms=tuple(sums.values()), constant=self.constant + other.constant)

    def __mul__(self, other: Expression | Number) -> Expression:
        if not isinstance(other, Expression):
            factor = Fraction(other)
            terms = tuple((factor * coefficient, signals) for coefficient, signals in self.terms)
            return replace(self, terms=terms, constant=factor * self.constant)
        if not other.terms:
            return self * other.constant
        if not self.terms:
            return other * self.constant
        return self.apply(FUNCTIONS["square"]) if other is self else self._times(other)

    def _times(self, other: Expression) -> Expression:
        if len(other.terms) == 1 and not other.constant:
            factor, signals = other.terms[0]
            return (self * factor).through(Product(signals))
        return self.through(Product(other.signals))

    def __pow__(self, exponent: int) -> Expression:
        """Raise to a whole power of at least 1, by squaring."""
        if exponent == 1:
            return self
        half = self ** (exponent // 2)
        return self * (half * half) if exponent % 2 else half * half

    def __truediv__(self, divisor: Number) -> Expression:
        return self * (1 / Fraction(divisor))

    def __neg__(self) -> Expression:
        return self * -1

    def __sub__(self, other: Expression | Number) -> Expression:
        return self + -other

    def __rsub__(self, other: Number) -> Expression:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


def functions(label: str = "") -> ByName:
    """Return the namespace in which `f.sin(z)` adds a stage, which messages call `label`."""
    return ByName(lambda function, z: z.apply(function, label))
