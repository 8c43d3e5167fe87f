"""Elementwise sums, and products and quotients with constants."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.constants import exact_values, folded, reciprocal, square_root
from lyapcert.adapters.onnx.pool import MINUS_ONE, ONE
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import Value, broadcast, same_kind
from lyapcert.core.arrays import Ints, Rationals
from lyapcert.core.errors import InputError

Rule = Callable[[Tape, NDArray[Any], NDArray[Any]], NDArray[Any]]


def plus(tape: Tape, a: Ints, b: Ints) -> Ints:
    """Return references to a + b. A stored constant becomes a bias."""
    if (a < 0).all():
        a, b = b, a
    if not (b < 0).all():
        return tape.combine((ONE, a), (ONE, b))
    if tape.stage_of(a.max(initial=-1)) in tape.products:
        tape.pool.mark_trainable(b)
    return tape.bend(a, bias=b)


def minus(tape: Tape, a: Ints, b: Ints) -> Ints:
    """Return references to a - b. A stored b is read as a signal, so that it keeps its origin."""
    if (a < 0).all():
        return tape.combine((MINUS_ONE, b), bias=a)
    return tape.combine((ONE, a), (MINUS_ONE, b))


def times(tape: Tape, a: Ints, b: Ints) -> Ints:
    """Return references to a * b. The weight is a stored factor, or else a computed constant."""
    a, b = broadcast(a, b)
    limits.require(a.size, limits.UNITS, "units")
    swap = tape.varies(b) | ((a < 0) & (b >= 0))
    return tape.combine((folded(tape, np.where(swap, a, b)), np.where(swap, b, a)))


def over(tape: Tape, a: Ints, b: Ints) -> Ints:
    """Return references to a / b."""
    return tape.combine((reciprocal(tape, b), a))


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
    return x.like(tape.combine((MINUS_ONE, x.refs)) if x.real else -x.integers)


def sum_(tape: Tape, *terms: Value) -> Value:
    return terms[0].like(reduce(lambda a, b: plus(tape, a, b), (term.refs for term in terms)))


def mean(tape: Tape, *terms: Value) -> Value:
    return terms[0].like(over(tape, sum_(tape, *terms).refs, tape.pool.add(len(terms))))


def inverse(tape: Tape, x: Value) -> Value:
    return x.like(reciprocal(tape, x.refs))


def sqrt(tape: Tape, x: Value) -> Value:
    return x.like(square_root(tape, x.refs))


def power(tape: Tape, x: Value, exponent: Value) -> Value:
    distinct = np.unique(exponent.data)
    numbers = set((exact_values(tape, distinct) if exponent.real else distinct).tolist())
    base, _ = broadcast(x.refs, exponent.data)
    if numbers == {1}:
        return x.like(base)
    base = folded(tape, base)
    if numbers == {2}:
        return x.like(times(tape, base, base))
    if numbers == {0.5}:
        return x.like(square_root(tape, base))
    raise InputError("only the exponents 1, 2 and 1/2 are supported; store the result instead")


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
