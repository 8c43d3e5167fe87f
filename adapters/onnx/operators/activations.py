"""Activations, piecewise linear and smooth, and the larger or smaller of two tensors."""

from collections.abc import Callable
from fractions import Fraction
from functools import reduce

import numpy as np

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.constants import folded
from lyapcert.adapters.onnx.operators.arithmetic import over, plus, raised, times
from lyapcert.adapters.onnx.operators.types import literal
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import MINUS_ONE, ONE, ZERO, Value, broadcast, same_kind
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.functions import FUNCTIONS

_FLOAT32_SLOPE = float(np.float32(0.01))
_FAR = 1e15
"""A limit this large stands for no limit, as float32's largest number does in some exports."""


def extreme(tape: Tape, a: Ints, b: Ints, sign: int) -> Ints:
    """Return references to max(a, b) for `sign` 1, or min(a, b) for -1: one kink each at most."""
    a, b = broadcast(a, b)
    limits.require(a.size, limits.UNITS, "units")
    swap = ((a < 0) & (b >= 0)) | (sign * _stored(tape, a) == -np.inf)
    a, b = np.where(swap, b, a), np.where(swap, a, b)
    undecided = (a != b) & (sign * _stored(tape, b) != -np.inf)
    a[undecided] = _by_relu(tape, a[undecided], b[undecided], sign)
    return a


def _stored(tape: Tape, refs: Ints) -> Floats:
    """Return the entries of the pool, and 0 for signals."""
    return tape.pool.floats(np.minimum(refs, ZERO))


def _by_relu(tape: Tape, a: Ints, b: Ints, sign: int) -> Ints:
    """max(a, b) = b + max(a - b, 0), and likewise for min."""
    slopes = (ZERO, ONE) if sign > 0 else (ONE, ZERO)
    if (sign * _stored(tape, b) < -_FAR).any():
        # Adding and removing so large a number would leave float64 no digit of the other.
        a, b = b, a
    if (b >= 0).any() or tape.pool.inexact(b):
        excess = tape.two_slope(tape.weighted_sum((ONE, a), (MINUS_ONE, b)), *slopes)
        return tape.weighted_sum((ONE, excess), (ONE, b))
    tape.pool.freeze(b)
    limit = tape.pool.finite(b)
    if not limit.any():
        return tape.two_slope(a, *slopes)
    return tape.two_slope(tape.two_slope(a, *slopes, bias=tape.pool.add(-limit)), bias=b)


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
    line = tape.weighted_sum((tape.pool.add(alpha), x.refs), bias=tape.pool.add(beta))
    return x.like(extreme(tape, tape.two_slope(line, ZERO), np.array(ONE), -1))


def relu(tape: Tape, x: Value) -> Value:
    return x.like(tape.two_slope(x.refs, ZERO))


def leaky_relu(tape: Tape, x: Value, *, alpha: float = _FLOAT32_SLOPE) -> Value:
    return x.like(tape.two_slope(x.refs, tape.pool.add(alpha)))


def prelu(tape: Tape, x: Value, slope: Value) -> Value:
    slopes = folded(tape, slope.refs)
    if tape.opset < 7 and slopes.ndim == 1:  # One slope for each channel.
        slopes = slopes.reshape(-1, *[1] * (x.data.ndim - 2))
    return x.like(tape.two_slope(x.refs, slopes))


def absolute(tape: Tape, x: Value) -> Value:
    return x.like(tape.two_slope(x.refs, MINUS_ONE) if x.real else np.abs(x.integers))


_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
_GELU_CUBIC = Fraction("0.044715")


def _elementary(name: str) -> Callable[..., Value]:
    def operator(tape: Tape, x: Value) -> Value:
        return x.like(tape.apply(name, x.refs))

    return operator


def _number(tape: Tape, number: Fraction) -> Ints:
    return tape.pool.add_fractions(np.array([number], object))[0]


def _exponential_linear(
    tape: Tape, x: Ints, right: Fraction, scale: Fraction, rate: Fraction = Fraction(1)
) -> Ints:
    """Return right * max(x, 0) + scale * (exp(rate * min(x, 0)) - 1)."""
    negative = tape.two_slope(x, ONE, ZERO)
    exponent = negative if rate == 1 else times(tape, negative, _number(tape, rate))
    # max(x, 0) is x - min(x, 0), which saves a second unit that bends.
    terms = (right, x), (-right, negative), (scale, tape.apply("exp", exponent))
    return tape.weighted_sum(*((_number(tape, w), z) for w, z in terms), bias=_number(tape, -scale))


def elu(tape: Tape, x: Value, *, alpha: float = 1.0) -> Value:
    return x.like(_exponential_linear(tape, x.refs, Fraction(1), Fraction(alpha)))


def selu(tape: Tape, x: Value, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Value:
    gain = Fraction(gamma)
    return x.like(_exponential_linear(tape, x.refs, gain, gain * Fraction(alpha)))


def celu(tape: Tape, x: Value, *, alpha: float = 1.0) -> Value:
    scale = Fraction(alpha)
    return x.like(_exponential_linear(tape, x.refs, Fraction(1), scale, 1 / scale))


def gelu(tape: Tape, x: Value, *, approximate: str = "none") -> Value:
    """x (1 + erf(x / sqrt(2))) / 2, or with tanh(sqrt(2 / pi) (x + 0.044715 x^3)) for the erf."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"unknown approximation {approximate!r}")
    if approximate == "none":
        step = tape.apply("erf", times(tape, x.refs, tape.apply("sqrt", tape.pool.add(0.5))))
    else:
        half_pi = times(tape, tape.apply("atan", np.array(ONE)), tape.pool.add(2))
        cube = raised(tape, x.refs, Fraction(3))
        z = tape.weighted_sum((ONE, x.refs), (_number(tape, _GELU_CUBIC), cube))
        step = tape.apply("tanh", over(tape, z, tape.apply("sqrt", half_pi)))
    half = tape.pool.add(0.5)
    return x.like(times(tape, x.refs, tape.weighted_sum((half, step), bias=half)))


def swish(tape: Tape, x: Value, *, alpha: float = 1.0) -> Value:
    z = x.refs if alpha == 1 else times(tape, x.refs, tape.pool.add(alpha))
    return x.like(times(tape, x.refs, tape.apply("sigmoid", z)))


def hard_swish(tape: Tape, x: Value) -> Value:
    step = hard_sigmoid(tape, x, alpha=float(np.float32(1 / 6)))
    return x.like(times(tape, x.refs, step.refs))


def mish(tape: Tape, x: Value) -> Value:
    return x.like(times(tape, x.refs, tape.apply("tanh", tape.apply("softplus", x.refs))))


def softsign(tape: Tape, x: Value) -> Value:
    return x.like(over(tape, x.refs, plus(tape, tape.two_slope(x.refs, MINUS_ONE), np.array(ONE))))


def _hyperbolic(sign: int) -> Callable[..., Value]:
    def operator(tape: Tape, x: Value) -> Value:
        up, down = (tape.apply("exp", z) for z in (x.refs, tape.weighted_sum((MINUS_ONE, x.refs))))
        return x.like(tape.weighted_sum((tape.pool.add(0.5), up), (tape.pool.add(sign / 2), down)))

    return operator


OPERATORS = {
    # `arithmetic` has Reciprocal and Sqrt, whose constants may be rational.
    f.onnx: _elementary(name)
    for name, f in FUNCTIONS.items()
    if f.onnx and f.onnx not in ("Reciprocal", "Sqrt")
} | {
    "Abs": absolute,
    "Celu": celu,
    "Clip": clip,
    "Cosh": _hyperbolic(1),
    "Elu": elu,
    "Gelu": gelu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": hard_swish,
    "LeakyRelu": leaky_relu,
    "Max": maximum,
    "Min": minimum,
    "Mish": mish,
    "PRelu": prelu,
    "Relu": relu,
    "Selu": selu,
    "Sinh": _hyperbolic(-1),
    "Softsign": softsign,
    "Swish": swish,
}
