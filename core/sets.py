"""Closed sets of states."""

import math
from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Bools, Floats


@dataclass(frozen=True, eq=False)
class Polytope:
    """The states with P x <= q. With no rows it is the whole space."""

    P: Floats
    q: Floats

    def contains(self, x: Floats) -> Bools:
        """Test the states (..., n) in float64."""
        return np.asarray((x @ self.P.T <= self.q).all(-1))


@dataclass(frozen=True, eq=False)
class Box:
    """The states with lower <= x <= upper."""

    lower: Floats
    upper: Floats

    @classmethod
    def around(cls, points: Floats) -> Box:
        """Return the least box that holds the rows of `points`."""
        return cls(points.min(0), points.max(0))

    @property
    def free(self) -> Bools:
        """Which coordinates vary."""
        return self.lower < self.upper

    @property
    def dimension(self) -> int:
        """The number of coordinates that vary."""
        return int(self.free.sum())

    @property
    def centre(self) -> Floats:
        return 0.5 * self.lower + 0.5 * self.upper

    @property
    def radius(self) -> Floats:
        """Half of each side. It does not overflow."""
        return 0.5 * self.upper - 0.5 * self.lower

    @property
    def volume(self) -> float:
        return math.prod(2 * side for side in self.radius.tolist())

    @property
    def polytope(self) -> Polytope:
        identity = np.eye(len(self.lower))
        return Polytope(np.vstack([identity, -identity]), np.concatenate([self.upper, -self.lower]))

    def scaled(self, factor: float, about: Floats) -> Box:
        """Return the box with its distances from the state `about` multiplied, in float64."""
        return Box(about + factor * (self.lower - about), about + factor * (self.upper - about))

    def times(self, other: Box) -> Box:
        """Return the box of this one's variables followed by those of `other`."""
        return Box(np.append(self.lower, other.lower), np.append(self.upper, other.upper))

    def contains(self, x: Floats) -> Bools:
        """Test the states (..., n)."""
        return np.asarray(((self.lower <= x) & (x <= self.upper)).all(-1))

    def corners(self, rng: np.random.Generator, count: int) -> Floats:
        """Return `count` random corners."""
        return np.where(rng.random((count, len(self.lower))) < 0.5, self.lower, self.upper)

    def sample(self, rng: np.random.Generator, count: int) -> Floats:
        """Return `count` uniform states."""
        x = 2 * rng.uniform(self.lower / 2, self.upper / 2, (count, len(self.lower)))
        return x.clip(self.lower, self.upper)


NO_AXES = Box(np.empty(0), np.empty(0))
"""The box of no variables."""


@dataclass(frozen=True)
class Directions:
    """Every state but the origin: the domain of a positively homogeneous function.

    Such a function has one sign along each ray. Its *values* are taken on the boundary of the
    unit box, where the largest coordinate has magnitude 1.
    """

    size: int

    def faces(self) -> list[Box]:
        """Return the 2 n faces of the unit box."""
        faces = []
        for axis in range(self.size):
            for side in (1.0, -1.0):
                lower, upper = -np.ones(self.size), np.ones(self.size)
                lower[axis] = upper[axis] = side
                faces.append(Box(lower, upper))
        return faces

    def sample(self, rng: np.random.Generator, count: int) -> Floats:
        """Return `count` random states on the boundary of the unit box."""
        x = rng.normal(size=(count, self.size))
        return x / np.abs(x).max(1, keepdims=True)
