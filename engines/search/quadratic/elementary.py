"""The formulas of the records in `core.functions`, as instructions on lanes.

A formula runs once, at compile time, on `_Traced` numbers that emit what is done to them. exp,
tanh, sin and cos are Taylor polynomials after Cody and Waite's range reduction, on all lanes at
once; the rarer functions call the C library lane by lane. A test holds them all against Arb.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, partialmethod
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lyapcert.core.functions import FUNCTIONS
from lyapcert.engines.search.simd import ARITHMETIC, LANES, VECTOR, WIDTH, call_llvm

CODES = {name: code for code, name in enumerate(FUNCTIONS)}

_PI = Fraction("3.14159265358979323846264338327950288419716939937510")
_LOG_2 = Fraction("0.69314718055994530941723212145817656807550013436025")
_LARGEST_EXPONENT = 700.0
"""exp is taken at most this far from zero, where it is far beyond the search's range of sizes."""
_LARGEST_ANGLE = 2.0**20
"""Beyond this, sin and cos give NaN."""
_ROUNDER = 1.5 * 2.0**52
"""Adding this rounds a float to an integer, which then stands in its lowest bits."""
_BITS = ir.VectorType(ir.IntType(64), WIDTH)


class _Traced:
    """Lanes in a function that is being compiled."""

    def __init__(self, m: _Namespace, value: Any) -> None:
        self.m, self.value = m, value

    def _with(self, operation: str, other: Any) -> _Traced:
        return self.m.binary(operation, self, other)

    def _reflected(self, operation: str, other: Any) -> _Traced:
        return self.m.binary(operation, other, self)

    __add__ = __radd__ = partialmethod(_with, "add")
    __mul__ = __rmul__ = partialmethod(_with, "mul")
    __sub__, __rsub__ = partialmethod(_with, "sub"), partialmethod(_reflected, "sub")
    __truediv__ = partialmethod(_with, "truediv")
    __rtruediv__ = partialmethod(_reflected, "truediv")

    def __neg__(self) -> Any:
        return self._with("mul", -1.0)

    def __pow__(self, exponent: int) -> Any:
        return self if exponent == 1 else self._with("mul", self ** (exponent - 1))


class _Namespace:
    """The `m` of a record's formulas."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder
        self.maximum, self.minimum, self.divide = (
            partial(self.binary, name) for name in ("maximum", "minimum", "truediv")
        )
        self.abs, self.sqrt, self.copysign = (
            partial(self._instruction, name) for name in ("fabs", "sqrt", "copysign")
        )

    def raw(self, number: Any) -> Any:
        return number.value if isinstance(number, _Traced) else VECTOR([float(number)] * WIDTH)

    def binary(self, operation: str, a: Any, b: Any) -> Any:
        return _Traced(self, ARITHMETIC[operation](self.builder, self.raw(a), self.raw(b)))

    def _instruction(self, name: str, *numbers: Any) -> Any:
        return _Traced(self, call_llvm(self.builder, name, *map(self.raw, numbers)))

    def __getattr__(self, name: str) -> Callable[[Any], Any]:
        return partial(self._from_c_library, name)

    def _from_c_library(self, name: str, z: _Traced) -> Any:
        builder, double, result = self.builder, ir.DoubleType(), z.value
        kind = ir.FunctionType(double, [double])
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        for lane in map(ir.IntType(32), range(WIDTH)):
            value = builder.call(function, [builder.extract_element(z.value, lane)])
            result = builder.insert_element(result, value, lane)
        return _Traced(self, result)

    def _shifted(self, rounded: _Traced, places: int) -> Any:
        """Return the float whose bits are those of `rounded`, moved up by `places`."""
        bits = self.builder.bitcast(rounded.value, _BITS)
        shifted = self.builder.shl(bits, _BITS([places] * WIDTH))
        return _Traced(self, self.builder.bitcast(shifted, VECTOR))

    def _exp_parts(self, z: Any) -> tuple[Any, Any]:
        """Return 2**k and expm1(r), where z = k log 2 + r and |r| < 0.35."""
        z = self.minimum(_LARGEST_EXPONENT, self.maximum(-_LARGEST_EXPONENT, z))
        rounded = z * float(1 / _LOG_2) + _ROUNDER
        r = _reduced(z, rounded - _ROUNDER, _LOG_2)
        series = _polynomial(r, [1 / math.factorial(k) for k in range(1, 14)])
        return self._shifted(rounded + 1023.0, 52), r * series

    def exp(self, z: Any) -> Any:
        scale, rest = self._exp_parts(z)
        return scale * rest + scale

    def tanh(self, z: Any) -> Any:
        scale, rest = self._exp_parts(-2.0 * self.abs(z))
        expm1 = scale * rest + (scale - 1.0)
        return self.copysign(expm1 / (expm1 + 2.0), z)

    def sin(self, z: Any, half_turns: float = 0.0) -> Any:
        """Return sin(z + half_turns pi) as (-1)**k sin(r), where |r| <= pi / 2."""
        rounded = (z * float(1 / _PI) + half_turns) + _ROUNDER
        r = _reduced(z, (rounded - _ROUNDER) - half_turns, _PI)
        series = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)])
        sine = self.copysign(1.0, self._shifted(rounded, 63)) * r * series
        near = self.builder.fcmp_ordered("<", self.abs(z).value, self.raw(_LARGEST_ANGLE))
        return _Traced(self, self.builder.select(near, sine.value, self.raw(math.nan)))

    def cos(self, z: Any) -> Any:
        return self.sin(z, 0.5)


def _reduced(z: Any, k: Any, period: Fraction) -> Any:
    """Return z - k period. Pieces of 30 bits make the leading products exact."""
    for bits in (28, 58, 88):
        piece = Fraction(math.floor(period * 2**bits), 2**bits)
        z, period = z - k * float(piece), period - piece
    return z - k * float(period)


def _polynomial(z: Any, coefficients: Sequence[float]) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * z + coefficient
    return total


def _switch(signature: Any, field: str) -> Any:
    """Return the intrinsic that runs one `field` of the record whose code is its first argument."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        (code, *lanes), m = arguments, _Namespace(builder)
        cases = [builder.append_basic_block(name) for name in FUNCTIONS]
        end = builder.append_basic_block("end")
        switch, results = builder.switch(code, cases[0]), []
        for case, (name, record) in zip(cases, FUNCTIONS.items(), strict=True):
            switch.add_case(code.type(CODES[name]), case)
            builder.position_at_end(case)
            results.append(m.raw(getattr(record, field)(m, *(_Traced(m, v) for v in lanes))))
            builder.branch(end)
        builder.position_at_end(end)
        result = builder.phi(VECTOR)
        for value, case in zip(results, cases, strict=True):
            result.add_incoming(value, case)
        return result

    return signature, generate


@intrinsic
def value(_: Any, code: Any, z: Any) -> Any:
    return _switch(LANES(types.int64, LANES), "value")


@intrinsic
def fifth(_: Any, code: Any, lower: Any, upper: Any) -> Any:
    return _switch(LANES(types.int64, LANES, LANES), "fifth")


@intrinsic
def clearance(_: Any, code: Any, lower: Any, upper: Any) -> Any:
    return _switch(LANES(types.int64, LANES, LANES), "clearance")
