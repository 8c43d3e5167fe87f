"""Evaluating graphs in Arb's ball arithmetic: every result encloses the real number."""

import sys
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from flint import arb, arb_mat, ctx, fmpq
from numpy.typing import ArrayLike, NDArray

from lyapcert.core.arrays import entries, entry_rows
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.propagate import Domain, propagate
from lyapcert.core.units import Gated, Secant, Smooth, TwoSlope

type Balls = NDArray[Any]
"""An object array of `arb`s."""

PRECISION = 256
_MOST_BITS = 2**16
"""Caps the exponent of a fraction. That of exp(-1e12) would fill the memory."""
_NUMBERS: WeakKeyDictionary[Stage, tuple[Any, Balls]] = WeakKeyDictionary()


class Undefined(InputError):
    """A unit's input lies outside the domain of its function at the point `x`.

    That is a state, followed by one uncertain value for each of `names`.
    """

    def __init__(self, unit: Smooth, x: ArrayLike, names: Sequence[str] = ()) -> None:
        self.unit, self.x = unit, np.asarray(x, float)
        state, values = (part.tolist() for part in np.split(self.x, [self.x.size - len(names)]))
        pairs = ", ".join(f"{name} = {value}" for name, value in zip(names, values, strict=True))
        super().__init__(
            f"The {unit} is undefined at the state {state}{pairs and f' with {pairs}'}. Shrink "
            "`region` or the box to leave that state out, or correct the model."
        )

    def __reduce__(self) -> tuple[type[InputError], tuple[str]]:
        return InputError, (str(self),)


def balls(values: Iterable[Any]) -> Balls:
    """Return a vector of floats, fractions or balls as balls, at the present precision."""
    numbers = [arb(fmpq(*v.as_integer_ratio()) if isinstance(v, Fraction) else v) for v in values]
    return np.array(numbers, object)


def lower_end(ball: arb) -> Fraction:
    """Return a fraction at or below a finite `ball`."""
    with ctx.workprec(PRECISION):
        mantissa, exponent = map(int, ball.lower().man_exp())
    size = 0 if ball.is_exact() else exponent + mantissa.bit_length()
    if size < -_MOST_BITS:
        mantissa, exponent = -(mantissa < 0), -_MOST_BITS
    elif size >= sys.float_info.max_exp and mantissa > 0:
        mantissa, exponent = 1, sys.float_info.max_exp - 1
    elif size > _MOST_BITS:
        raise InputError("A value overflows float64. Shrink `region` or the box, or rescale.")
    return mantissa * Fraction(2) ** exponent


class BallDomain(Domain[Balls]):
    """Balls. What depends on an undefined unit is NaN, and the first such unit is kept."""

    undefined: Smooth | None = None

    def allocate(self, signals: int, x: Balls) -> Balls:
        return np.empty(signals, object)

    def affine(self, stage: Stage, operand: Balls) -> Balls:
        if stage not in _NUMBERS:
            _NUMBERS[stage] = _numbers(stage)
        weight, bias = _NUMBERS[stage]
        if isinstance(stage.weight, np.ndarray):
            if not len(operand) * stage.size:
                return bias
            return bias + np.array((weight * arb_mat(len(operand), 1, list(operand))).entries())
        z = bias.copy()
        np.add.at(z, entry_rows(stage.weight), weight * operand[stage.weight.indices])
        return z

    def gated(self, unit: TwoSlope | Gated | Secant, z: Balls, gate: Balls) -> Balls:
        """A gate that may be zero allows both slopes."""
        rows = zip(z * unit.left.astype(object), z * unit.right.astype(object), gate, strict=True)
        return balls(a if side < 0 else b if side > 0 else a.union(b) for a, b, side in rows)

    def smooth(self, unit: Smooth, z: Balls) -> Balls:
        values = balls(map(unit.function.ball, z))
        if any(a.is_finite() and not b.is_finite() for a, b in zip(z, values, strict=True)):
            self.undefined = self.undefined or unit
        return values


def _numbers(stage: Stage) -> tuple[Any, Balls]:
    """Return the true weight, as a matrix or as its sparse entries, and the true bias."""
    dense, bias = isinstance(stage.weight, np.ndarray), stage.exact.get("bias", stage.bias)
    weight = np.ravel(stage.exact.get("weight", entries(stage.weight))).tolist()
    bias = balls(bias.tolist())
    # A matrix takes floats as they are, and much more quickly.
    if not dense or stage.irrational or "weight" in stage.exact:
        weight = balls(weight)
    if stage.irrational:
        doubt = arb(1, 2.0**-199)
        weight, bias = weight * doubt, bias * doubt
    return arb_mat(stage.size, len(stage.reads), list(weight)) if dense else weight, bias


def ball_trace(graph: Graph, x: ArrayLike) -> tuple[Balls, Balls, Smooth | None]:
    """Return every signal's input z and value at `x`, and the first undefined unit, if any."""
    domain = BallDomain()
    with ctx.workprec(PRECISION):
        before, values = propagate(graph, domain, balls(np.asarray(x).tolist()))
    return before, values, domain.undefined


def evaluate_in_balls(graph: Graph, x: ArrayLike) -> Balls:
    """Enclose the outputs at the state `x`. Raise `Undefined` if one of them has no value."""
    _, values, undefined = ball_trace(graph, x)
    outputs = values[graph.outputs]
    if undefined is not None and not all(output.is_finite() for output in outputs):
        raise Undefined(undefined, x)
    return outputs
