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
from lyapcert.core.rounding import FLOOR, matrix_magnitude, upward
from lyapcert.encoders.relaxation import Layer, Layers

Rule = Callable[[int, Matrix], Matrix]
"""From a hidden layer's number and the coefficients on its values, to its multipliers."""


@dataclass(frozen=True, eq=False)
class Dual:
    """Each objective is within `error` of `constant` plus its brackets, whose maxima sum to `peak`.

    Attributes:
        constant, error, peak: (rows,).
        coefficients: (rows, units), on the values of each layer, by its number.
    """

    constant: Floats
    error: Floats
    peak: Floats
    coefficients: dict[int, Matrix]

    @property
    @np.errstate(over="ignore", invalid="ignore")
    def upper(self) -> Floats:
        """The proved bounds. Overflow gives infinity."""
        return upward(self.constant + self.peak + self.error)


@np.errstate(over="ignore", invalid="ignore")
def dual_bound(layers: Layers, objective: Matrix, rule: Rule) -> Dual:
    """Bound each row of `objective` times the z of the last layer, rounding included.

    Rounding in the coefficients and in the sums is proportional to the multipliers, and is paid by
    `Layer.slack`. Underflow is paid by a multiple of `FLOOR`.
    """
    rows, last = objective.shape[0], len(layers) - 1
    zeros = np.zeros if isinstance(objective, np.ndarray) else csr_array
    coefficients = {last: objective}
    constant, peak = np.zeros((2, rows))
    error = np.full(rows, FLOOR * sum(1 + layer.largest for layer in layers))
    for index in range(last, 0, -1):
        layer = layers[index]
        a = multipliers = coefficients.setdefault(index, zeros((rows, layer.size)))
        if index < last:
            multipliers = rule(index, a)
            peak += _peak(layer, a, stored(multipliers))
        constant += multipliers @ layer.bias
        error += matrix_magnitude(multipliers) @ layer.slack
        _pass_back(layer, multipliers, coefficients)
    a, box = coefficients.setdefault(0, zeros((rows, layers[0].size))), layers[0].z
    peak += _row_sums(a, np.maximum(_times(a, box.lower), _times(a, box.upper)))
    return Dual(constant, error, peak, coefficients)


def stored(a: Matrix) -> Floats:
    """Return a dense matrix as it is, and the entries of a sparse one."""
    return a if isinstance(a, np.ndarray) else a.data


def beside(a: Matrix, by_unit: Floats) -> Floats:
    """Return a property of the units, arranged to broadcast against `stored(a)`."""
    return by_unit if isinstance(a, np.ndarray) else by_unit[a.indices]


def _times(a: Matrix, by_unit: Floats) -> Floats:
    return stored(a) * beside(a, by_unit)


def _peak(layer: Layer, a: Matrix, multipliers: Floats) -> Floats:
    """Sum the maxima of a * value - m z over the units' ranges."""
    largest = beside(a, np.where(layer.unstable, 0.0, -np.inf))
    for end, slope in layer.ends:
        largest = np.maximum(largest, (_times(a, slope) - multipliers) * beside(a, end))
    return _row_sums(a, largest)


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
