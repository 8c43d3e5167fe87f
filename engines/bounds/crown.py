"""Linear bounds by back-substitution: CROWN (Zhang et al., 2018), as a Lagrangian dual.

Give each equation z = W v + b a multiplier m, and let a be the total coefficient that the objective
and the later equations put on a unit's value. For every state, the objective equals the sum of
m b + (a * value - m z) over the units. Each bracket is piecewise linear in its own z, so it is
largest at an end of the unit's range or at zero. No property of m is needed: a poor or corrupt
multiplier gives a loose bound, never a wrong one. CROWN, intervals, alpha-CROWN and ADMM differ
only in their multipliers, and all report through `dual_bound`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, vstack

from lyapcert.core.arrays import Floats, Ints, Matrix, entries, with_entries
from lyapcert.core.budget import Budget
from lyapcert.core.folding import compact
from lyapcert.core.intervals import part
from lyapcert.core.rounding import FLOOR, matrix_magnitude, upward
from lyapcert.encoders.relaxation import (
    Layers,
    RelaxedLayer,
    count_unstable,
    count_weights,
    with_rounding,
)

type MultiplierRule = Callable[[int, Matrix], Matrix]
"""From a hidden layer's number and the coefficients on its values, to its multipliers."""
type Bounder = Callable[[Layers, Matrix, Budget], Floats]
"""Proves an upper bound on each row of an objective times the z of the last layer."""

BATCH_ENTRIES = 2**21
"""Rows times units in one backward pass. It caps memory, and the time between polls."""
_NEGLIGIBLE_WEIGHTS = 2**18
"""A pass over this many weights costs less than the Python around it."""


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
def dual_bound(layers: Layers, objective: Matrix, rule: MultiplierRule) -> Dual:
    """Bound each row of `objective` times the z of the last layer, rounding included.

    Rounding in the coefficients and in the sums is proportional to the multipliers, and is paid by
    `RelaxedLayer.slack`. Underflow is paid by a multiple of `FLOOR`.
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


def _peak(layer: RelaxedLayer, a: Matrix, multipliers: Floats) -> Floats:
    """Sum the maxima of a * value - m z over the units' ranges."""
    largest = beside(a, np.where(layer.unstable, 0.0, -np.inf))
    for end, slope in layer.ends:
        largest = np.maximum(largest, (_times(a, slope) - multipliers) * beside(a, end))
    return _row_sums(a, largest)


def _row_sums(a: Matrix, terms: Floats) -> Floats:
    return with_entries(a, terms) @ np.ones(a.shape[1])


def _pass_back(layer: RelaxedLayer, multipliers: Matrix, coefficients: dict[int, Matrix]) -> None:
    if not isinstance(multipliers, np.ndarray):
        multipliers = multipliers.copy()
        multipliers.eliminate_zeros()
    for source, weight in layer.links.items():
        product = multipliers @ weight
        if source in coefficients:
            product = product + coefficients[source]
        coefficients[source] = compact(product)


def crown(layers: Layers, objective: Matrix, budget: Budget) -> Floats:
    """Bound with CROWN's multipliers: each unit's chord on one side, its longer arm opposite."""

    def rule(index: int, a: Matrix) -> Matrix:
        layer = layers[index]
        arm = np.where(layer.leans_right, layer.right, layer.left)
        above = stored(a) * beside(a, layer.bend) > 0
        return with_entries(a, stored(a) * np.where(above, beside(a, layer.chord), beside(a, arm)))

    return dual_bound(layers, objective, rule).upper


def interval(layers: Layers, objective: Matrix, budget: Budget) -> Floats:
    """Bound with multipliers of zero, which lets each unit range over its interval by itself."""
    return dual_bound(layers, objective, lambda _, a: with_entries(a, 0 * stored(a))).upper


def in_batches(bounder: Bounder, layers: Layers, objective: Matrix, budget: Budget) -> Floats:
    """Apply `bounder` to a few rows at a time. Rows that the budget does not reach get infinity."""
    upper = np.full(objective.shape[0], np.inf)
    step = batch_rows(layers)
    for start in range(0, len(upper), step):
        if budget.expired:
            break
        rows = slice(start, start + step)
        upper[rows] = bounder(layers, compact(objective[rows]), budget)
    return upper


def batch_rows(layers: Layers) -> int:
    """Return how many objectives one backward pass should take."""
    return max(2, BATCH_ENTRIES // sum(layer.size for layer in layers))


def selector(units: Ints, size: int) -> csr_array:
    """Return the objectives that pick `units` from a layer of `size`."""
    return csr_array((np.ones(len(units)), units, np.arange(len(units) + 1)), (len(units), size))


def leanest(layers: Layers, budget: Budget) -> Layers:
    """Return `condensed(layers)`, unless that could fill in more weights than they have now."""
    rows = count_unstable(layers) + layers[-1].size
    filled = rows * (layers[0].size + rows // 2)
    affordable = filled <= max(count_weights(layers), _NEGLIGIBLE_WEIGHTS)
    return condensed(layers, budget) if affordable else layers


@np.errstate(over="ignore", invalid="ignore")
def condensed(layers: Layers, budget: Budget) -> Layers:
    """Return the same relaxation with its stable units multiplied out, if the budget allows."""
    signals = sum(layer.size for layer in layers)
    kept = {0: np.arange(layers[0].size)}
    result = layers[:1]
    for index, layer in enumerate(layers[1:], 1):
        last = index == len(layers) - 1
        units = np.flatnonzero(layer.unstable | last)
        if not (last or len(units)):
            continue
        pieces, step = [], batch_rows(layers)
        for start in range(0, len(units), step):
            if budget.expired:
                return layers
            pieces.append(_through_stable(layers[: index + 1], units[start : start + step], kept))
        biases, errors, *weights = zip(*pieces, strict=True)
        blocks = (compact(vstack(block, format="csr")) for block in weights)
        links = {source: block for source, block in enumerate(blocks) if entries(block).any()}
        ranges = part(layer.z, units), part(layer.values, units)
        slopes = layer.left[units], layer.right[units]
        lean = RelaxedLayer(links, np.concatenate(biases), *slopes, *ranges, np.concatenate(errors))
        result = (*result, with_rounding(lean, result, signals))
        kept[index] = units
    return result


def _through_stable(
    layers: Layers, units: Ints, kept: dict[int, Ints]
) -> tuple[Floats, Floats, *tuple[csr_array, ...]]:
    """Return the bias of `units` of the last layer, its error, and their weights on those `kept`.

    A stable unit gets the multiplier that makes its bracket vanish, and an unstable one gets zero.
    """

    def rule(index: int, a: Matrix) -> Matrix:
        layer = layers[index]
        return with_entries(a, stored(a) * beside(a, layer.chord * ~layer.unstable))

    dual = dual_bound(layers, compact(selector(units, layers[-1].size)), rule)
    weights = (csr_array(dual.coefficients[source][:, which]) for source, which in kept.items())
    return dual.constant, dual.error, *weights
