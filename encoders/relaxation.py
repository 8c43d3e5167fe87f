"""The linear relaxation of a graph on a box: each unit becomes the convex hull of its bend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from scipy.sparse import csr_array

from lyapcert.core.arrays import Bools, Floats, Ints, Matrix
from lyapcert.core.folding import compact
from lyapcert.core.intervals import extent
from lyapcert.core.rounding import growth, matrix_magnitude
from lyapcert.core.sets import Box
from lyapcert.core.units import TwoSlope


@dataclass(frozen=True, eq=False)
class RelaxedLayer:
    """Units with z = bias + the sum over `links` of weight @ (the values of an earlier layer).

    Layer 0 is the inputs, as linear units without links. The last layer is the outputs.

    Attributes:
        links: The weight on each earlier layer that is read, by that layer's number.
        z: Bounds on z, (units,), or (rows, units) where each objective has its own.
        values: Bounds on the values.
        slack: How far the true z may be from the formula. It also pays, for each unit of
            multiplier, for all the rounding in `engines.bounds.crown`.
    """

    links: dict[int, Matrix]
    bias: Floats
    left: Floats
    right: Floats
    z: Box
    values: Box
    slack: Floats

    @property
    def size(self) -> int:
        return len(self.bias)

    @cached_property
    def bend(self) -> Floats:
        """Positive for a convex unit, and negative for a concave one."""
        return self.right - self.left

    @cached_property
    def unstable(self) -> Bools:
        """Which units bend between their bounds."""
        return (self.z.lower < 0) & (self.z.upper > 0) & (self.left != self.right)

    @cached_property
    def leans_right(self) -> Bools:
        """Which units take their right slope on most of their range."""
        return self.z.upper > -self.z.lower

    @cached_property
    def _line(self) -> tuple[Floats, Floats]:
        return TwoSlope(self.left, self.right).chord(self.z.lower, self.z.upper)

    @property
    def chord(self) -> Floats:
        """The slope of the line through the two ends of each unit. Exact if it is stable."""
        return self._line[0]

    @property
    def intercept(self) -> Floats:
        """The value of that line at z = 0."""
        return self._line[1]

    @cached_property
    def ends(self) -> list[tuple[Floats, Floats]]:
        """Each end of the range of z, with the slope there."""
        return [(z, np.where(z < 0, self.left, self.right)) for z in (self.z.lower, self.z.upper)]

    @cached_property
    def largest(self) -> float:
        """The largest magnitude of any z or value."""
        return float(max(extent(box).max(initial=0.0) for box in (self.z, self.values)))

    def activation(self, z: Floats) -> Floats:
        """Return the true values at `z`."""
        return z * np.where(z < 0, self.left, self.right)

    def inputs(self, values: list[Floats]) -> Floats:
        """Return z for the (rows, units) `values` of the earlier layers."""
        start = np.tile(self.bias, (len(values[0]), 1))
        return sum((values[source] @ weight.T for source, weight in self.links.items()), start)


type Layers = tuple[RelaxedLayer, ...]


@dataclass(frozen=True, eq=False)
class Relaxation:
    """The layers of a graph on a box.

    Attributes:
        known: Bounds on the z of each signal that is not linear.
        defined: Whether every smooth unit's input is proved to lie in its function's domain.
    """

    layers: Layers
    known: Box
    defined: bool


def count_unstable(layers: Layers) -> int:
    """Return how many units bend between their bounds."""
    return sum(int(layer.unstable.sum()) for layer in layers)


def count_weights(layers: Layers) -> int:
    """Return the number of multiplications in one pass."""
    return sum(weight.size for layer in layers for weight in layer.links.values())


def with_rounding(
    layer: RelaxedLayer, earlier: Sequence[RelaxedLayer], signals: int
) -> RelaxedLayer:
    """Add to the slack of `layer` what a backward pass over `signals` units in all may round.

    A multiplier m meets the bias, the unit's own z, and through the weights the values that it
    reads, each in sums of at most `signals` terms.
    """
    terms = np.abs(layer.bias) + extent(layer.z) + layer.slack
    for source, weight in layer.links.items():
        terms += matrix_magnitude(weight) @ extent(earlier[source].values)
    return replace(layer, slack=layer.slack + 4 * growth(signals) * terms)


def hidden_spans(layers: Layers) -> dict[int, slice]:
    """Return where each hidden layer, by its number, lies in a vector of all hidden units."""
    starts = [0, *accumulate(layer.size for layer in layers[1:-1])]
    return {index: slice(*ends) for index, ends in enumerate(pairwise(starts), 1)}


def hidden_vector(layers: Layers, trait: Callable[[RelaxedLayer], Floats | Bools]) -> Floats:
    """Return a `trait` of all hidden units, in the order of `hidden_spans`."""
    return np.concatenate([np.empty(0), *map(trait, layers[1:-1])])


def input_layer(box: Box) -> RelaxedLayer:
    """Return layer 0."""
    zeros, ones = np.zeros(len(box.lower)), np.ones(len(box.lower))
    return RelaxedLayer({}, zeros, ones, ones, box, box, zeros)


def links(reads: Ints, weight: Matrix, layers: Sequence[RelaxedLayer]) -> dict[int, Matrix]:
    """Divide a `weight` on the increasing signals `reads` among the `layers` that hold them."""
    blocks, start = {}, 0
    for index, layer in enumerate(layers):
        first, last = np.searchsorted(reads, [start, start + layer.size])
        if last > first:
            block = weight if last - first == len(reads) else weight[:, first:last]
            if last - first < layer.size:
                stored = csr_array(block)
                columns = reads[first:last][stored.indices] - start
                block = csr_array(
                    (stored.data, columns, stored.indptr), (weight.shape[0], layer.size)
                )
            blocks[index] = compact(block)
        start += layer.size
    return blocks
