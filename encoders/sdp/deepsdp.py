"""DeepSDP: a bound on a network's output from quadratic constraints on its units.

The vector v holds the inputs and the hidden values, each scaled to [-1, 1], and then a 1. Every
constraint is a product of two affine forms in v that is nonnegative, or zero, at every state.
Adding them to the objective with multipliers gives a quadratic form that lies above it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import eye_array

from lyapcert.core.arrays import Bools, Floats, Ints, Matrix, dense
from lyapcert.core.definite import largest_eigenvalue
from lyapcert.core.rounding import FLOOR, growth, magnitude, upward
from lyapcert.core.sets import Box, Polytope
from lyapcert.encoders.relaxation import Layers, RelaxedLayer
from lyapcert.encoders.sdp.lmi import LMI

_MOST_PAIRED_FACES = 32


@dataclass(frozen=True, eq=False)
class EnclosedForms:
    """Quantities that are within `error` (count,) of `rows @ v` at every state."""

    rows: Floats
    error: Floats

    @property
    def extent(self) -> Floats:
        return magnitude(np.abs(self.rows).sum(1) + self.error)

    def __getitem__(self, which: Ints) -> EnclosedForms:
        return EnclosedForms(self.rows[which], self.error[which])

    def __add__(self, other: EnclosedForms) -> EnclosedForms:
        error = self.error + other.error + growth(1) * (self.extent + other.extent)
        return EnclosedForms(self.rows + other.rows, error)

    def times(self, factors: ArrayLike) -> EnclosedForms:
        """Scale each form. A single form is repeated for each factor."""
        factors = np.atleast_1d(np.asarray(factors, float))
        error = magnitude(factors) * (self.error + growth(1) * self.extent)
        return EnclosedForms(factors[:, None] * self.rows, error)

    def mapped(self, weight: Matrix) -> EnclosedForms:
        """Return `weight @ self`."""
        weight = dense(weight)
        error = magnitude(weight) @ (self.error + growth(len(self.error)) * self.extent)
        return EnclosedForms(weight @ self.rows, error)

    def normalised(self) -> EnclosedForms:
        """Scale each form to a size near 1, unless it is mostly error. That keeps its sign."""
        return self.times(1 / (np.linalg.norm(self.rows, axis=1) + 1e6 * self.error + FLOOR))


@dataclass(frozen=True, eq=False)
class Abstraction:
    """At every state `first * second` is nonnegative, and zero where it is an `equality`."""

    first: EnclosedForms
    second: EnclosedForms
    equality: Bools
    outputs: EnclosedForms

    def lmi(self, direction: Floats) -> LMI:
        """Return the program for the largest `direction @ outputs`, centred and scaled.

        Its variables are one multiplier for each constraint, then the bound.
        """
        objective, _, _ = self._objective(direction)
        terms, size = self.first.rows.shape
        one = np.eye(size)[-1]
        last = np.arange(terms + 1) == terms
        return LMI(
            first=np.vstack([self.first.rows, -one, objective]),
            second=np.vstack([self.second.rows, one, one]),
            offset=np.append(np.zeros(terms + 1), 1.0),
            weights=eye_array(terms + 2, terms + 1, format="csr"),
            cost=last.astype(float),
            nonnegative=np.append(~self.equality, False),
        )

    @np.errstate(over="ignore", invalid="ignore")
    def bound(self, direction: Floats, y: Floats) -> float:
        """Return the upper bound on `direction @ outputs` that any variables `y` prove.

        What the matrix lacks of being negative semidefinite is charged at |v|^2 <= its size, and
        the errors of the forms at their multipliers.
        """
        lmi = self.lmi(direction)
        y = np.where(lmi.nonnegative, y.clip(0), y)
        excess = np.maximum(largest_eigenvalue(*lmi.matrix(y)), 0.0) * lmi.size
        first, second = self.first, self.second
        slips = np.abs(y[:-1]) @ (first.error * second.extent + second.error * first.extent)
        _, scale, centre = self._objective(direction)
        error = self.outputs.mapped(direction[None]).error[0]
        parts = np.array([centre, error, scale * y[-1], scale * (excess + slips + FLOOR)])
        return float(upward(parts.sum() + growth(len(y) + lmi.size) * magnitude(parts).sum()))

    def _objective(self, direction: Floats) -> tuple[Floats, float, float]:
        """Return (row, scale, centre), where the objective is `scale * row @ v + centre`."""
        row = self.outputs.mapped(direction[None]).rows[0]
        scale = np.ldexp(1.0, np.frexp(np.abs(row[:-1]).sum())[1])
        return np.append(row[:-1] / scale, 0.0), scale, row[-1]


def _order(layers: Layers) -> int:
    """Return the length of v."""
    return 1 + sum(layer.values.dimension for layer in layers[:-1])


def abstraction(layers: Layers, within: Polytope | None = None) -> Abstraction:
    """Return the quadratic constraints of `layers`, on the states that also lie `within`."""
    size = _order(layers)
    axes = EnclosedForms(np.eye(size), np.zeros(size))
    one, scaled = axes[np.array([-1])], axes[np.arange(size - 1)]
    products = [(one + scaled, one + scaled.times(-1.0), False)]
    values: list[EnclosedForms] = []
    start = 0
    for layer in layers[:-1]:
        values.append(_value_forms(layer.values, start, size))
        start += layer.values.dimension
        if len(values) > 1:
            products += _unit_products(layer, _input_forms(layer, values, one), values[-1], one)
    if within is not None:
        faces = one.times(within.q) + values[0].mapped(-within.P)
        products.append((faces, one.times(np.ones(len(within.q))), False))
        if len(within.q) <= _MOST_PAIRED_FACES:
            first, second = np.triu_indices(len(within.q), 1)
            products.append((faces[first], faces[second], False))
    firsts, seconds, _ = zip(*products, strict=True)
    equality = np.concatenate([np.full(len(forms.error), flag) for forms, _, flag in products])
    outputs = _input_forms(layers[-1], values, one)
    return Abstraction(_joined(firsts), _joined(seconds), equality, outputs)


def _unit_products(
    layer: RelaxedLayer, z: EnclosedForms, value: EnclosedForms, one: EnclosedForms
) -> list[tuple[EnclosedForms, EnclosedForms, bool]]:
    """A unit lies on one of its arms and beyond the other, within its range and under its chord."""
    sign, ones = np.sign(layer.bend), one.times(np.ones(layer.size))
    left = (value + z.times(-layer.left)).times(sign)
    right = (value + z.times(-layer.right)).times(sign)
    above, below = z + one.times(-layer.z.lower), one.times(layer.z.upper) + z.times(-1.0)
    # The chord is left / reach + right / depth <= |bend|, here cleared of fractions.
    reach, depth = layer.z.upper.clip(0), (-layer.z.lower).clip(0)
    area = one.times(reach).times(depth)
    corner = area.times(layer.right) + area.times(-layer.left)
    chord = corner.times(sign) + left.times(-depth) + right.times(-reach)
    return [
        (left, right, True),
        (left, ones, False),
        (right, ones, False),
        (above, below, False),
        (chord, ones, False),
    ]


def _value_forms(box: Box, start: int, size: int) -> EnclosedForms:
    """Define the coordinates of v from `start` on, so that they stay within [-1, 1]."""
    varying = np.flatnonzero(box.free)
    centre = box.centre.clip(box.lower, box.upper)
    radius = upward(np.maximum(box.upper - centre, centre - box.lower))
    rows = np.zeros((len(centre), size))
    rows[varying, start + np.arange(len(varying))] = radius[varying]
    rows[:, -1] = centre
    return EnclosedForms(rows, np.zeros(len(centre)))


def _input_forms(
    layer: RelaxedLayer, values: list[EnclosedForms], one: EnclosedForms
) -> EnclosedForms:
    start = EnclosedForms(layer.bias[:, None] * one.rows, layer.slack)
    return sum((values[source].mapped(weight) for source, weight in layer.links.items()), start)


def _joined(parts: tuple[EnclosedForms, ...]) -> EnclosedForms:
    rows, errors = [forms.rows for forms in parts], [forms.error for forms in parts]
    return EnclosedForms(np.vstack(rows), np.concatenate(errors)).normalised()
