"""Activations, and the larger or smaller of two tensors."""

from functools import reduce

import numpy as np

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.constants import folded
from lyapcert.adapters.onnx.operators.types import literal
from lyapcert.adapters.onnx.pool import MINUS_ONE, ONE, ZERO
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import Value, broadcast, same_kind
from lyapcert.core.arrays import Floats, Ints

_FLOAT32_SLOPE = float(np.float32(0.01))
_FAR = 1e15
"""A limit this large stands for no limit, as float32's largest number does in some exports."""


def extreme(tape: Tape, a: Ints, b: Ints, sign: int) -> Ints:
    """Return references to max(a, b) for `sign` 1, or min(a, b) for -1: one kink each at most."""
    a, b = broadcast(a, b)
    limits.require(a.size, limits.UNITS, "units")
    swap = ((a < 0) & (b >= 0)) | (sign * _stored(tape, a) == -np.inf)
    a, b = np.where(swap, b, a), np.where(swap, a, b)
    contested = (a != b) & (sign * _stored(tape, b) != -np.inf)
    a[contested] = _contest(tape, a[contested], b[contested], sign)
    return a


def _stored(tape: Tape, refs: Ints) -> Floats:
    """Return the entries of the pool, and 0 for signals."""
    return tape.pool.floats(np.minimum(refs, ZERO))


def _contest(tape: Tape, a: Ints, b: Ints, sign: int) -> Ints:
    """max(a, b) = b + max(a - b, 0), and likewise for min."""
    slopes = (ZERO, ONE) if sign > 0 else (ONE, ZERO)
    if (sign * _stored(tape, b) < -_FAR).any():
        # Adding and removing so large a number would leave float64 no digit of the other.
        a, b = b, a
    if (b >= 0).any() or tape.pool.inexact(b):
        excess = tape.bend(tape.combine((ONE, a), (MINUS_ONE, b)), *slopes)
        return tape.combine((ONE, excess), (ONE, b))
    tape.pool.freeze(b)
    limit = tape.pool.finite(b)
    if not limit.any():
        return tape.bend(a, *slopes)
    return tape.bend(tape.bend(a, *slopes, bias=tape.pool.add(-limit)), bias=b)


def _extreme_of(tape: Tape, operands: tuple[Value, ...], sign: int) -> Value:
    def pair(a: Ints, b: Ints) -> Ints:
        if operands[0].real:
            return extreme(tape, a, b, sign)
        return (np.maximum if sign > 0 else np.minimum)(*broadcast(a, b))

    return operands[0].like(reduce(pair, same_kind(*operands)))


def maximum(tape: Tape, *operands: Value) -> Value:
    return _extreme_of(tape, operands, 1)


def minimum(tape: Tape, *operands: Value) -> Value:
    return _extreme_of(tape, operands, -1)


def clip(
    tape: Tape,
    x: Value,
    lower: Value | None = None,
    upper: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Value:
    for operand, attribute, sign in ((lower, min, 1), (upper, max, -1)):
        if attribute is not None:
            operand = literal(tape, np.array(attribute, x.dtype))
        if operand is not None:
            x = _extreme_of(tape, (x, operand), sign)
    return x


def hard_sigmoid(
    tape: Tape, x: Value, *, alpha: float = float(np.float32(0.2)), beta: float = 0.5
) -> Value:
    line = tape.combine((tape.pool.add(alpha), x.refs), bias=tape.pool.add(beta))
    return x.like(extreme(tape, tape.bend(line, ZERO), np.array(ONE), -1))


def relu(tape: Tape, x: Value) -> Value:
    return x.like(tape.bend(x.refs, ZERO))


def leaky_relu(tape: Tape, x: Value, *, alpha: float = _FLOAT32_SLOPE) -> Value:
    return x.like(tape.bend(x.refs, tape.pool.add(alpha)))


def prelu(tape: Tape, x: Value, slope: Value) -> Value:
    slopes = folded(tape, slope.refs)
    if tape.opset < 7 and slopes.ndim == 1:  # One slope for each channel.
        slopes = slopes.reshape(-1, *[1] * (x.data.ndim - 2))
    return x.like(tape.bend(x.refs, slopes))


def absolute(tape: Tape, x: Value) -> Value:
    return x.like(tape.bend(x.refs, MINUS_ONE) if x.real else np.abs(x.integers))


OPERATORS = {
    "Abs": absolute,
    "Clip": clip,
    "HardSigmoid": hard_sigmoid,
    "LeakyRelu": leaky_relu,
    "Max": maximum,
    "Min": minimum,
    "PRelu": prelu,
    "Relu": relu,
}
