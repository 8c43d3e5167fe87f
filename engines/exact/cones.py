"""Polyhedral cones with integer generators, cut by the double description method.

A polytope is the cone over its vertices, each with a last coordinate w > 0 that divides the others.
"""

import itertools
import math
from dataclasses import dataclass
from fractions import Fraction
from operator import mul

from lyapcert.core.arrays import Rationals
from lyapcert.core.rational import integers

type Vector = tuple[int, ...]


def dot(a: Vector, b: Vector) -> int:
    return sum(map(mul, a, b, strict=True))


def negated(vector: Vector) -> Vector:
    return tuple(-entry for entry in vector)


def _blend(p: int, a: Vector, q: int, b: Vector) -> Vector:
    """Return p a + q b, divided by its entries' common factor."""
    vector = [p * x + q * y for x, y in zip(a, b, strict=True)]
    factor = math.gcd(*vector)
    return tuple(entry // factor for entry in vector)


@dataclass(frozen=True)
class Cone:
    """All sums of any multiples of `lines` and nonnegative multiples of `rays`.

    Attributes:
        tight: For each ray, a bit for each of the `cuts` so far whose plane holds it.
        dimension: That of the space in which the cuts were made.
    """

    lines: tuple[Vector, ...]
    rays: tuple[Vector, ...]
    tight: tuple[int, ...]
    cuts: int
    dimension: int

    @property
    def empty(self) -> bool:
        """Whether it holds the origin alone."""
        return not self.lines and not self.rays

    def signs(self, form: Vector) -> tuple[bool, bool]:
        """Return whether a linear form is negative somewhere on the cone, and whether positive."""
        if any(dot(form, line) for line in self.lines):
            return True, True
        values = [dot(form, ray) for ray in self.rays]
        return any(value < 0 for value in values), any(value > 0 for value in values)

    def halves(self, form: Vector) -> tuple[Cone, Cone]:
        """Return the closed parts on which a linear form is <= 0 and >= 0."""
        for index, line in enumerate(self.lines):
            if rate := dot(form, line):
                return self._across(form, index, line if rate > 0 else negated(line), abs(rate))
        values = [dot(form, ray) for ray in self.rays]
        below = [i for i, value in enumerate(values) if value < 0]
        above = [i for i, value in enumerate(values) if value > 0]
        rays, tight, bit = self.rays, self.tight, 1 << self.cuts
        shared = [(rays[i], tight[i] | bit) for i, value in enumerate(values) if value == 0]
        shared += [
            (_blend(values[j], rays[i], -values[i], rays[j]), tight[i] & tight[j] | bit)
            for i, j in itertools.product(below, above)
            if self._adjacent(tight[i] & tight[j])
        ]
        lower, upper = ([(rays[i], tight[i]) for i in side] + shared for side in (below, above))
        return self._after_cut(self.lines, lower), self._after_cut(self.lines, upper)

    def _adjacent(self, common: int) -> bool:
        """Two rays span an edge if no third lies on all the planes that hold both."""
        if common.bit_count() < self.dimension - len(self.lines) - 2:
            return False
        return sum(bits & common == common for bits in self.tight) == 2

    def _across(self, form: Vector, index: int, line: Vector, rate: int) -> tuple[Cone, Cone]:
        """Cut through a line: slide all else onto the plane, and keep half of the line."""

        def slid(vector: Vector) -> Vector:
            return _blend(rate, vector, -dot(form, vector), line)

        bit = 1 << self.cuts
        lines = tuple(slid(other) for i, other in enumerate(self.lines) if i != index)
        shared = [(slid(ray), bits | bit) for ray, bits in zip(self.rays, self.tight, strict=True)]
        lower, upper = ([*shared, (ray, bit - 1)] for ray in (negated(line), line))
        return self._after_cut(lines, lower), self._after_cut(lines, upper)

    def _after_cut(self, lines: tuple[Vector, ...], rays: list[tuple[Vector, int]]) -> Cone:
        vectors, tight = zip(*rays, strict=True) if rays else ((), ())
        return Cone(lines, vectors, tight, self.cuts + 1, self.dimension)


def space(dimension: int, length: int) -> Cone:
    """Return the span of the first `dimension` axes, in vectors of `length` entries."""
    lines = tuple(tuple(int(i == j) for j in range(length)) for i in range(dimension))
    return Cone(lines, (), (), 0, dimension)


def over_box(lower: Rationals, upper: Rationals) -> Cone:
    """Return the cone over a box, which may be flat or a point."""
    (low, high), denominator = integers([lower, upper])
    choices = [
        [(a, 1 << 2 * axis), (b, 2 << 2 * axis)] if a < b else [(a, 0)]
        for axis, (a, b) in enumerate(zip(low, high, strict=True))
    ]
    corners = [tuple(zip(*corner, strict=True)) for corner in itertools.product(*choices)]
    rays = tuple((*coordinates, denominator) for coordinates, _ in corners)
    tight = tuple(sum(bits) for _, bits in corners)
    return Cone((), rays, tight, 2 * len(low), 1 + sum(len(choice) - 1 for choice in choices))


def scale_of(vector: Vector) -> int:
    """Return what divides `vector` to give its state: w, or for a direction its largest entry."""
    return vector[-1] or max(map(abs, vector))


def state_of(vector: Vector) -> list[Fraction]:
    scale = scale_of(vector)
    return [Fraction(entry, scale) for entry in vector[:-1]]
