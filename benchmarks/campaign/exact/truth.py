"""The best eps1 and eps2 of a generated problem, in fractions. It uses nothing of lyapcert.

States are offsets d from the equilibrium, and y = T d. V is a weighted 1-norm of y: convex, and
linear on each orthant. So over a cone or a box inside one orthant, both ratios that define the
constants are worst at a generator, and a few evaluations give them exactly.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike


def exact(values: ArrayLike) -> np.ndarray:
    """Return `values` as an array of fractions."""
    return np.frompyfunc(Fraction, 1, 1)(np.asarray(values).astype(object))


def forward(layers: tuple[list[np.ndarray], list[np.ndarray]], x: np.ndarray) -> np.ndarray:
    """Return the exact outputs of the ReLU network with these weights and biases."""
    for depth, (weight, bias) in enumerate(zip(*layers, strict=True)):
        x = exact(weight) @ (np.maximum(x, 0) if depth else x) + exact(bias)
    return x


def inverse_columns(matrix: np.ndarray) -> np.ndarray:
    """Return, as rows, the columns of the exact inverse of `matrix`."""
    size = len(matrix)
    rows = exact(np.hstack([matrix, np.eye(size)]))
    for column in range(size):
        pivot = column + np.flatnonzero(rows[column:, column])[0]
        rows[[column, pivot]] = rows[[pivot, column]]
        rows[column] /= rows[column, column]
        for row in np.flatnonzero(rows[:, column]):
            if row != column:
                rows[row] -= rows[row, column] * rows[column]
    return rows[:, size:].T


@dataclass(frozen=True, eq=False)
class Dent:
    """depth * relu(width * u[0] - |u[1:]|_1), where u = frame @ d: a tent about one ray."""

    frame: np.ndarray
    width: Fraction
    depth: Fraction

    def __call__(self, d: np.ndarray) -> Fraction:
        u = self.frame @ d
        return self.depth * max(self.width * u[0] - abs(u[1:]).sum(), 0)


@dataclass(frozen=True, eq=False)
class Candidate:
    """W = rising @ relu(y) + falling @ relu(-y) - dent, and V = W + relu(W - knee).

    A `dent` lies inside one orthant, and is only paired with dynamics that keep each ray. The
    `knee` is convex in W, so it changes neither constant of a homogeneous system that is stable.
    """

    T: np.ndarray
    rising: np.ndarray
    falling: np.ndarray
    dent: Dent | None = None
    knee: Fraction | None = None

    @cached_property
    def rays(self) -> np.ndarray:
        """The generators of the orthants: y = e_1, ..., e_n, -e_1, ..., -e_n."""
        columns = inverse_columns(self.T)
        return np.vstack([columns, -columns])

    def homogeneous(self, d: np.ndarray) -> Fraction:
        y = self.T @ d
        norm = np.where(y > 0, self.rising, -self.falling) @ y
        return norm - self.dent(d) if self.dent else norm

    def __call__(self, d: np.ndarray) -> Fraction:
        value = self.homogeneous(d)
        return value if self.knee is None else value + max(value - self.knee, 0)

    def derivative(self, d: np.ndarray, velocity: np.ndarray) -> Fraction:
        """Return the largest gradient times `velocity`, over the pieces that touch `d`."""
        y, motion = self.T @ d, self.T @ velocity
        slope = np.where(np.where(y == 0, motion, y) > 0, self.rising, -self.falling) @ motion
        if self.dent:
            slope -= self.dent(d) * (velocity @ d) / (d @ d)
        if self.knee is None or (value := self.homogeneous(d)) < self.knee:
            return slope
        return 2 * slope if value > self.knee else max(slope, 2 * slope)

    @property
    def extreme_rays(self) -> list[np.ndarray]:
        """The generators and the ridge of the dent, where any convex function / W is largest."""
        return [*self.rays, *(inverse_columns(self.dent.frame)[:1] if self.dent else ())]

    def best_eps1(self) -> Fraction:
        return min(self.homogeneous(d) / abs(d).sum() for d in self.extreme_rays)


@dataclass(frozen=True, eq=False)
class Law:
    """d' = A d + c wherever P d <= q.

    Attributes:
        corners: The rays or vertices that generate its domain's part of each orthant.
    """

    A: np.ndarray
    c: np.ndarray
    P: np.ndarray
    q: np.ndarray
    corners: np.ndarray

    def rate(self, V: Candidate, d: np.ndarray, discrete: bool) -> Fraction:
        """Return -dV / V at `d`."""
        successor = self.A @ d + self.c
        return 1 - V(successor) / V(d) if discrete else -V.derivative(d, successor) / V(d)

    def rates(self, V: Candidate, discrete: bool) -> list[Fraction]:
        """Return the rate at each corner. The least is the best eps2 of this law."""
        return [self.rate(V, d, discrete) for d in self.corners]
