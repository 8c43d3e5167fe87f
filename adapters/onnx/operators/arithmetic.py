"""Elementwise sums, products, quotients and powers."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.constants import exact_values, folded, reciprocal, square_root
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import MINUS_ONE, ONE, Value, broadcast, same_kind
from lyapcert.core.arrays import Ints, Rationals

Rule = Callable[[Tape, NDArray[Any], NDArray[Any]], NDArray[Any]]

SMOOTH_CONSTANT = 2
"""From this `variability` on, a value may be irrational, and two of a rank multiply as signals."""
_DEEPEST_ROOT = 8
"""Square roots, unlike exp(p log x), are defined at 0. Up to three are nested."""


def plus(tape: Tape, a: Ints, b: Ints) -> Ints:
    """Return references to a + b. A stored constant becomes a bias."""
    if (a < 0).all():
        a, b = b, a
    if not (b < 0).all():
        return tape.weighted_sum((ONE, a), (ONE, b))
    if tape.stage_of(a.max(initial=-1)) in tape.layers:
        tape.pool.mark_trainable(b)
    return tape.two_slope(a, bias=b)


def minus(tape: Tape, a: Ints, b: Ints) -> Ints:
    """Return references to a - b. A stored b is read as a signal, so that it keeps its origin."""
    if (a < 0).all():
        return tape.weighted_sum((MINUS_ONE, b), bias=a)
    return tape.weighted_sum((ONE, a), (MINUS_ONE, b))


def times(tape: Tape, a: Ints, b: Ints) -> Ints:
    """Return references to a * b. The factor that is more nearly constant becomes a weight."""
    a, b = broadcast(a, b)
    limits.require(a.size, limits.UNITS, "units")
    first, second = variability(tape, a), variability(tape, b)
    weights, operands = np.where(first < second, a, b), np.where(first < second, b, a)
    signals = (first == second) & (first >= SMOOTH_CONSTANT)
    if not signals.any():
        return tape.weighted_sum((folded(tape, weights), operands))
    result = np.empty(a.shape, np.int64)
    result[signals] = tape.multiply(a[signals], b[signals])
    result[~signals] = times(tape, a[~signals], b[~signals])
    return result


def variability(tape: Tape, refs: Ints) -> Ints:
    """Rank references: 0 if stored, 1 if computed exactly, 2 if by a smooth unit, 3 if varying."""
    return np.where(tape.varies(refs), 3, (refs >= 0) + tape.smooth(refs).astype(int))


def over(tape: Tape, a: Ints, b: Ints) -> Ints:
    """Return references to a / b."""
    if (variability(tape, b) < SMOOTH_CONSTANT).all():
        return tape.weighted_sum((reciprocal(tape, b), a))
    return times(tape, a, inverted(tape, b))


def inverted(tape: Tape, refs: Ints) -> Ints:
    """Return references to 1 / refs."""
    if (variability(tape, refs) < SMOOTH_CONSTANT).all():
        return reciprocal(tape, refs)
    return tape.apply("reciprocal", refs)


def root(tape: Tape, refs: Ints) -> Ints:
    """Return references to square roots. Those of constants are folded if they are rational."""
    if (variability(tape, refs) < SMOOTH_CONSTANT).all():
        roots = square_root(tape, refs)
        if not tape.pool.irrational(roots):
            return roots
    return tape.apply("sqrt", refs)


def raised(tape: Tape, base: Ints, exponent: Fraction) -> Ints:
    """Return references to a power: by squaring and square roots, or else as exp(p log x)."""
    if exponent in (0, 1):
        return base if exponent else np.full(base.shape, ONE)
    if _DEEPEST_ROOT % exponent.denominator:
        factor = tape.pool.add_fractions(np.array([exponent], object))[0]
        return tape.apply("exp", times(tape, tape.apply("log", base), factor))
    if exponent < 0:
        return inverted(tape, raised(tape, base, -exponent))
    if exponent.denominator > 1:
        return raised(tape, root(tape, base), 2 * exponent)
    half = raised(tape, base, Fraction(exponent // 2))
    if (variability(tape, half) < SMOOTH_CONSTANT).all():
        half = folded(tape, half)
    square = times(tape, half, half)
    return times(tape, square, base) if exponent % 2 else square


def aligned(a: Value, b: Value, axis: int | None) -> list[NDArray[Any]]:
    """Return two operands as NumPy broadcasts them. Opset 6 can name where the second starts."""
    first, second = same_kind(a, b)
    if axis is not None:
        second = second.reshape(b.shape + (1,) * (first.ndim - axis % first.ndim - second.ndim))
    return [first, second]


def _binary(on_refs: Rule, on_integers: Callable[..., Any]) -> Callable[..., Value]:
    def operator(
        tape: Tape, a: Value, b: Value, *, axis: int | None = None, broadcast: int = 0
    ) -> Value:
        operands = aligned(a, b, axis)
        return a.like(on_refs(tape, *operands) if a.real else _mapped(on_integers, operands))

    return operator


def _mapped(function: Callable[..., Any], operands: list[NDArray[Any]]) -> NDArray[Any]:
    with np.errstate(divide="raise"):
        return function(*broadcast(*operands))


def _truncated_quotient(a: Ints, b: Ints) -> Ints:
    return (a - np.fmod(a, b)) // b


def mod(tape: Tape, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return a.like(_mapped(np.fmod if fmod else np.mod, [a.integers, b.integers]))


def neg(tape: Tape, x: Value) -> Value:
    return x.like(tape.weighted_sum((MINUS_ONE, x.refs)) if x.real else -x.integers)


def sum_(tape: Tape, *terms: Value) -> Value:
    return terms[0].like(reduce(lambda a, b: plus(tape, a, b), (term.refs for term in terms)))


def mean(tape: Tape, *terms: Value) -> Value:
    return terms[0].like(over(tape, sum_(tape, *terms).refs, tape.pool.add(len(terms))))


def inverse(tape: Tape, x: Value) -> Value:
    return x.like(inverted(tape, x.refs))


def sqrt(tape: Tape, x: Value) -> Value:
    return x.like(root(tape, x.refs))


def power(
    tape: Tape, x: Value, exponent: Value, *, axis: int | None = None, broadcast: int = 0
) -> Value:
    if not exponent.real:
        exponent = Value(tape.pool.add(exponent.integers), x.dtype)
    base, powers = np.broadcast_arrays(*aligned(x, exponent, axis))
    limits.require(base.size, limits.UNITS, "units")
    if (variability(tape, powers) >= SMOOTH_CONSTANT).any():
        return x.like(tape.apply("exp", times(tape, tape.apply("log", base), powers)))
    numbers, result = exact_values(tape, powers), np.empty(base.shape, np.int64)
    for number in sorted(set(numbers.flat)):
        limits.require(math.ceil(abs(number)), limits.EXPONENT, "in an exponent")
        chosen = np.asarray(numbers == number)
        result[chosen] = raised(tape, base[chosen], Fraction(number))
    return x.like(result)


def _of_constants(function: Callable[[Fraction], int]) -> Callable[..., Value]:
    def operator(tape: Tape, x: Value) -> Value:
        results: Rationals = np.vectorize(function, [object])(exact_values(tape, x.refs))
        return x.like(tape.pool.add_fractions(results))

    return operator


OPERATORS = {
    "Add": _binary(plus, np.add),
    "Ceil": _of_constants(math.ceil),
    "Div": _binary(over, _truncated_quotient),
    "Floor": _of_constants(math.floor),
    "Mean": mean,
    "Mod": mod,
    "Mul": _binary(times, np.multiply),
    "Neg": neg,
    "Pow": power,
    "Reciprocal": inverse,
    "Sqrt": sqrt,
    "Sub": _binary(minus, np.subtract),
    "Sum": sum_,
}
