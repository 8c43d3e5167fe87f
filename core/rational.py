"""Evaluating graphs without rounding.

Sums of `Fraction`s spend their time on greatest common divisors, so products with a weight matrix
run on integers over one common denominator.
"""

import math
from fractions import Fraction
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.core.arrays import Floats, Rationals, entries, entry_rows
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.propagate import Domain, propagate
from lyapcert.core.sets import Box
from lyapcert.core.units import Gated, Secant, Sloped, Smooth, TwoSlope

_MANY = 64
"""From this many floats on, array operations beat a loop."""
_INTEGER_WEIGHTS: WeakKeyDictionary[Stage, tuple[Rationals, int]] = WeakKeyDictionary()


def rationals(values: ArrayLike) -> Rationals:
    """Return `values` as an object array of `Fraction`s."""
    array = np.asarray(values)
    return np.array([Fraction(v) for v in array.ravel().tolist()], object).reshape(array.shape)


def integers(values: ArrayLike) -> tuple[Rationals, int]:
    """Return integers and one positive denominator whose quotients are `values`."""
    array = np.asarray(values)
    if array.size >= _MANY and array.dtype == np.float64 and np.isfinite(array).all():
        return _dyadic(array)
    ratios = [value.as_integer_ratio() for value in array.ravel().tolist()]
    common = math.lcm(*{denominator for _, denominator in ratios})
    numerators = [numerator * (common // denominator) for numerator, denominator in ratios]
    return np.array(numerators, object).reshape(array.shape), common


def _dyadic(array: Floats) -> tuple[Rationals, int]:
    """Return `integers(array)`, from each float as an odd number times a power of two."""
    fractions, exponents = np.frexp(array)
    whole = np.ldexp(fractions, 53).astype(np.int64)
    zeros = np.maximum(np.frexp(whole & -whole)[1] - 1, 0)
    powers = np.where(whole, exponents - 53 + zeros, 0)
    least = min(0, int(powers.min()))
    return (whole >> zeros).astype(object) << (powers - least).astype(object), 1 << -least


def round_up(value: Fraction) -> float:
    """Return the least float64 that is not below `value`."""
    return _rounded(value, 1)


def round_down(value: Fraction) -> float:
    """Return the greatest float64 that is not above `value`."""
    return _rounded(value, -1)


def _rounded(value: Fraction, side: int) -> float:
    numerator, denominator = value.as_integer_ratio()
    nearest = numerator / denominator
    top, bottom = nearest.as_integer_ratio()
    beyond = side * (top * denominator - numerator * bottom) >= 0
    return nearest if beyond else math.nextafter(nearest, side * math.inf)


def box_within(x: Floats, reach: Rationals) -> Box | None:
    """Return the largest box of floats within `reach` of `x`, if `x` lies in its interior."""
    lower = np.array([round_up(end) for end in rationals(x) - reach])
    upper = np.array([round_down(end) for end in rationals(x) + reach])
    return Box(lower, upper) if ((lower < x) & (x < upper)).all() else None


def exact_bias(stage: Stage) -> Rationals:
    """Return the true bias of `stage`."""
    return rationals(stage.exact.get("bias", stage.bias))


def integer_product(stage: Stage, operand: Rationals) -> tuple[Rationals, int]:
    """Return the true `stage.weight @ operand` of a matrix of integers, and its denominator."""
    if stage not in _INTEGER_WEIGHTS:
        _INTEGER_WEIGHTS[stage] = integers(stage.exact.get("weight", entries(stage.weight)))
    numerators, denominator = _INTEGER_WEIGHTS[stage]
    weight = stage.weight
    if isinstance(weight, np.ndarray):
        return numerators.reshape(weight.shape).dot(operand), denominator
    product = np.zeros((stage.size, operand.shape[1]), object)
    np.add.at(product, entry_rows(weight), numerators[:, None] * operand[weight.indices])
    return product, denominator


def stage_input(stage: Stage, values: Rationals) -> Rationals:
    """Return the exact z of `stage`, given the values of the signals before it."""
    return _affine(stage, values[stage.reads])


def _affine(stage: Stage, values: Rationals) -> Rationals:
    operand, scale = integers(values)
    product, denominator = integer_product(stage, operand[:, None])
    bias, bias_scale = integers(stage.exact.get("bias", stage.bias))
    scale *= denominator
    totals = product[:, 0] * bias_scale + bias * scale
    return np.array([Fraction(total, scale * bias_scale) for total in totals], object)


def stage_output(stage: Stage[Sloped], z: Rationals, side: Rationals) -> Rationals:
    """Return the exact values of `stage`, with the slopes that the signs of `side` choose."""
    return _Fractions().gated(stage.unit, z, side)


class _Fractions(Domain[Rationals]):
    def allocate(self, signals: int, x: Rationals) -> Rationals:
        return np.empty(signals, object)

    def affine(self, stage: Stage, operand: Rationals) -> Rationals:
        return _affine(stage, operand)

    def gated(self, unit: TwoSlope | Gated | Secant, z: Rationals, gate: Rationals) -> Rationals:
        slopes = np.where(gate < 0, unit.left, unit.right) if unit.bends.any() else unit.right
        pairs = zip(z, slopes.tolist(), strict=True)
        return np.array([v if slope == 1 else v * Fraction(slope) for v, slope in pairs], object)

    def smooth(self, unit: Smooth, z: Rationals) -> Rationals:
        raise InputError(f"Exact arithmetic needs rational values, but this problem has {unit}.")


def exact_trace(graph: Graph, x: ArrayLike) -> tuple[Rationals, Rationals]:
    """Return every signal's exact input z and value at the state `x`. Refuse a smooth unit."""
    return propagate(graph, _Fractions(), rationals(x))


def evaluate_exactly(graph: Graph, x: ArrayLike) -> Rationals:
    """Return the outputs of `graph` at the state `x`, as `Fraction`s."""
    return exact_trace(graph, x)[1][graph.outputs]
