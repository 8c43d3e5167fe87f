"""The bound that any multipliers prove: every linear method reports through this file.

Give each equation z = W v + b a multiplier m, and let a be the total coefficient that the objective
and the later equations put on a unit's value. For every state, the objective equals the sum of
m b + (a * value - m z) over the units. Each bracket is piecewise linear in its own z, so it is
largest at an end of the unit's range or at zero. No property of m is needed: a poor or corrupt
multiplier gives a loose bound, never a wrong one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from lyapcert.core.arrays import Floats, Matrix, with_entries
from lyapcert.core.folding import compact
from lyapcert.core.rounding import FLOOR, upward
from lyapcert.encoders.relaxation import Layer, Layers

Rule = Callable[[int, Matrix], Matrix]
"""From a hidden layer's number and the coefficients on its values, to its multipliers."""


@dataclass(frozen=True, eq=False)
class Dual:
    """Proved bounds (rows,), and the coefficients (rows, units) on each layer's values."""

    upper: Floats
    coefficients: dict[int, Matrix]


@np.errstate(over="ignore", invalid="ignore")
def dual_bound(layers: Layers, objective: Matrix, rule: Rule) -> Dual:
    """Bound each row of `objective` times the z of the last layer, rounding included.

    Rounding in the coefficients and in the sum is proportional to the multipliers, and is paid by
    `Layer.slack`. Underflow is paid by a multiple of `FLOOR`. Overflow gives infinity.
    """
    last = len(layers) - 1
    coefficients = {last: objective}
    total = np.zeros(objective.shape[0])
    for index in range(last, -1, -1):
        layer = layers[index]
        if index not in coefficients:
            zeros = np.zeros if isinstance(objective, np.ndarray) else csr_array
            coefficients[index] = zeros((len(total), layer.size))
        a = coefficients[index]
        if index == 0:
            ends = layer.z
            total += _row_sums(a, np.maximum(_times(a, ends.lower), _times(a, ends.upper)))
        else:
            multipliers = a if index == last else rule(index, a)
            # Not abs(multipliers): SciPy would sort, in place, the indices that `a` shares.
            sizes = with_entries(a, np.abs(stored(multipliers)))
            total += multipliers @ layer.bias + sizes @ layer.slack
            if index < last:
                total += _row_sums(a, _brackets(layer, a, stored(multipliers)))
            _pass_back(layer, multipliers, coefficients)
        total += FLOOR * (1 + layer.largest)
    return Dual(upward(total), coefficients)


def stored(a: Matrix) -> Floats:
    """Return a dense matrix as it is, and the entries of a sparse one."""
    return a if isinstance(a, np.ndarray) else a.data


def beside(a: Matrix, by_unit: Floats) -> Floats:
    """Return a property of the units, arranged to broadcast against `stored(a)`."""
    return by_unit if isinstance(a, np.ndarray) else by_unit[a.indices]


def _times(a: Matrix, by_unit: Floats) -> Floats:
    return stored(a) * beside(a, by_unit)


def _brackets(layer: Layer, a: Matrix, multipliers: Floats) -> Floats:
    """Return the maximum of a * value - m z over each unit's range."""
    largest = beside(a, np.where(layer.unstable, 0.0, -np.inf))
    for end, slope in layer.ends:
        largest = np.maximum(largest, (_times(a, slope) - multipliers) * beside(a, end))
    return largest


def _row_sums(a: Matrix, terms: Floats) -> Floats:
    return with_entries(a, terms) @ np.ones(a.shape[1])


def _pass_back(layer: Layer, multipliers: Matrix, coefficients: dict[int, Matrix]) -> None:
    if not isinstance(multipliers, np.ndarray):
        multipliers = multipliers.copy()
        multipliers.eliminate_zeros()
    for source, weight in layer.links.items():
        product = multipliers @ weight
        if source in coefficients:
            product = product + coefficients[source]
        coefficients[source] = compact(product)
