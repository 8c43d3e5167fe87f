"""The linear relaxation of a graph on a box: each unit becomes the convex hull of its bend."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from scipy.sparse import csr_array

from lyapcert.core.arrays import Bools, Floats, Matrix
from lyapcert.core.folding import compact
from lyapcert.core.graph import Stage
from lyapcert.core.intervals import extent
from lyapcert.core.rounding import growth, matrix_magnitude
from lyapcert.core.sets import Box


@dataclass(frozen=True, eq=False)
class Layer:
    """Units with z = bias + the sum over `links` of weight @ (the values of an earlier layer).

    Layer 0 is the inputs, as linear units without links. The last layer is the outputs.

    Attributes:
        links: The weight on each earlier layer that is read, by that layer's number.
        z: Bounds on z, (units,), or (rows, units) where each objective has its own.
        values: Bounds on the values.
        slack: How far the true z may be from the formula. It also pays, for each unit of
            multiplier, for all the rounding in `engines.bounds.dual`.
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
    @np.errstate(over="ignore", invalid="ignore")
    def share(self) -> Floats:
        """The part of each unit's range in which it takes its right slope."""
        width = np.where(self.unstable, self.z.upper - self.z.lower, 1.0)
        return np.where(self.unstable, self.z.upper / width, self.z.upper > 0)

    @cached_property
    def chord(self) -> Floats:
        """The slope of the line through the two ends of each unit. Exact if it is stable."""
        return np.where(self.share == 1, self.right, self.left + self.share * self.bend)

    @cached_property
    def intercept(self) -> Floats:
        """The value of that line at z = 0."""
        return np.where(self.unstable, -self.share * self.bend * self.z.lower, 0.0)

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


Layers = tuple[Layer, ...]


@dataclass(frozen=True, eq=False)
class Relaxation:
    """The layers of a graph, and the bounds `known` on the z of each signal that bends."""

    layers: Layers
    known: Box


def count_unstable(layers: Layers) -> int:
    """Return how many units bend between their bounds."""
    return sum(int(layer.unstable.sum()) for layer in layers)


def count_weights(layers: Layers) -> int:
    """Return the number of multiplications in one pass."""
    return sum(weight.size for layer in layers for weight in layer.links.values())


def with_rounding(layer: Layer, earlier: Layers, signals: int) -> Layer:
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


def hidden_vector(layers: Layers, trait: Callable[[Layer], Floats | Bools]) -> Floats:
    """Return a `trait` of all hidden units, in the order of `hidden_spans`."""
    return np.concatenate([np.empty(0), *map(trait, layers[1:-1])])


def input_layer(box: Box) -> Layer:
    """Return layer 0."""
    zeros, ones = np.zeros(len(box.lower)), np.ones(len(box.lower))
    return Layer({}, zeros, ones, ones, box, box, zeros)


def links(stage: Stage, layers: Layers) -> dict[int, Matrix]:
    """Divide the weight of a folded `stage` among the `layers` that it reads."""
    blocks, start = {}, 0
    for index, layer in enumerate(layers):
        first, last = np.searchsorted(stage.reads, [start, start + layer.size])
        if last > first:
            block = stage.weight[:, first:last]
            if last - first < layer.size:
                stored = csr_array(block)
                columns = stage.reads[first:last][stored.indices] - start
                block = csr_array((stored.data, columns, stored.indptr), (stage.size, layer.size))
            blocks[index] = compact(block)
        start += layer.size
    return blocks
