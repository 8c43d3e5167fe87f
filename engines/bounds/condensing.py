"""Multiplying out the stable units of a relaxation, so that later passes touch only the rest."""

import numpy as np
from scipy.sparse import csr_array, vstack

from lyapcert.core.arrays import Floats, Ints, Matrix, entries, with_entries
from lyapcert.core.budget import Budget
from lyapcert.core.folding import compact
from lyapcert.core.intervals import part
from lyapcert.encoders.relaxation import Layer, Layers, count_unstable, count_weights, with_rounding
from lyapcert.engines.bounds.dual import beside, dual_bound, stored
from lyapcert.engines.bounds.propagation import batch_rows, selector

_NEGLIGIBLE_WEIGHTS = 2**18


def leanest(layers: Layers, budget: Budget) -> Layers:
    """Condense `layers`, unless that could fill in more weights than they have now."""
    rows = count_unstable(layers) + layers[-1].size
    filled = rows * (layers[0].size + rows // 2)
    affordable = filled <= max(count_weights(layers), _NEGLIGIBLE_WEIGHTS)
    return condensed(layers, budget) if affordable else layers


@np.errstate(over="ignore", invalid="ignore")
def condensed(layers: Layers, budget: Budget) -> Layers:
    """Return the same relaxation on its unstable units alone, or `layers` if the budget ends."""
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
        lean = Layer(links, np.concatenate(biases), *slopes, *ranges, np.concatenate(errors))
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
