"""Smooth activations: the records of `FUNCTIONS`, and what ONNX composes from them."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np
from flint import arb, ctx

from lyapcert.adapters.onnx.constants import WORKING_BITS, midpoint
from lyapcert.adapters.onnx.operators.arithmetic import over, plus, raised, times
from lyapcert.adapters.onnx.operators.kinks import hard_sigmoid
from lyapcert.adapters.onnx.pool import MINUS_ONE, ONE, ZERO
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import Value
from lyapcert.core.arrays import Ints
from lyapcert.core.functions import FUNCTIONS

_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
_GELU_CUBIC = Fraction("0.044715")


def _elementary(name: str) -> Callable[..., Value]:
    def operator(tape: Tape, x: Value) -> Value:
        return x.like(tape.apply(name, x.refs))

    return operator


def _number(tape: Tape, number: Fraction, irrational: bool = False) -> Ints:
    return tape.pool.add_fractions(np.array([number], object), irrational)[0]


def _exponential_linear(
    tape: Tape, x: Ints, right: Fraction, scale: Fraction, rate: Fraction = Fraction(1)
) -> Ints:
    """Return right * max(x, 0) + scale * (exp(rate * min(x, 0)) - 1)."""
    negative = tape.bend(x, ONE, ZERO)
    exponent = negative if rate == 1 else times(tape, negative, _number(tape, rate))
    # max(x, 0) is x - min(x, 0), which saves a second unit that bends.
    terms = (right, x), (-right, negative), (scale, tape.apply("exp", exponent))
    return tape.combine(*((_number(tape, w), z) for w, z in terms), bias=_number(tape, -scale))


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
    with ctx.workprec(WORKING_BITS):
        gain = midpoint((2 / arb.pi() if approximate == "tanh" else arb(0.5)).sqrt())
    terms = [(_number(tape, gain, True), x.refs)]
    if approximate == "tanh":
        terms.append((_number(tape, gain * _GELU_CUBIC, True), raised(tape, x.refs, Fraction(3))))
    step = tape.apply("tanh" if approximate == "tanh" else "erf", tape.combine(*terms))
    half = tape.pool.add(0.5)
    return x.like(times(tape, x.refs, tape.combine((half, step), bias=half)))


def swish(tape: Tape, x: Value, *, alpha: float = 1.0) -> Value:
    z = x.refs if alpha == 1 else times(tape, x.refs, tape.pool.add(alpha))
    return x.like(times(tape, x.refs, tape.apply("sigmoid", z)))


def hard_swish(tape: Tape, x: Value) -> Value:
    step = hard_sigmoid(tape, x, alpha=float(np.float32(1 / 6)))
    return x.like(times(tape, x.refs, step.refs))


def mish(tape: Tape, x: Value) -> Value:
    return x.like(times(tape, x.refs, tape.apply("tanh", tape.apply("softplus", x.refs))))


def softsign(tape: Tape, x: Value) -> Value:
    return x.like(over(tape, x.refs, plus(tape, tape.bend(x.refs, MINUS_ONE), np.array(ONE))))


def _hyperbolic(sign: int) -> Callable[..., Value]:
    def operator(tape: Tape, x: Value) -> Value:
        up, down = (tape.apply("exp", z) for z in (x.refs, tape.combine((MINUS_ONE, x.refs))))
        return x.like(tape.combine((tape.pool.add(0.5), up), (tape.pool.add(sign / 2), down)))

    return operator


OPERATORS = {
    # `arithmetic` has Reciprocal and Sqrt, whose constants may be rational.
    f.onnx: _elementary(name)
    for name, f in FUNCTIONS.items()
    if f.onnx and f.onnx not in ("Reciprocal", "Sqrt")
} | {
    "Celu": celu,
    "Cosh": _hyperbolic(1),
    "Elu": elu,
    "Gelu": gelu,
    "HardSwish": hard_swish,
    "Mish": mish,
    "Selu": selu,
    "Sinh": _hyperbolic(-1),
    "Softsign": softsign,
    "Swish": swish,
}
