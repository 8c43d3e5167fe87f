"""Batches of zonotopes, carried through a graph with their rounding errors.

Member b of a batch encloses the vectors

    terms[:, 0, b] + terms[:, 1:, b] @ e + s,    |e| <= 1,  |s| <= slack[:, b].

A generator keeps its meaning from one call to the next, so errors that cancel in a feedback loop
cancel here too. After an overflow, a range is infinite.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.core.arrays import Bools, Floats, Ints, Matrix
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.rounding import growth, matrix_magnitude
from lyapcert.core.sets import Polytope

_UNDERFLOW = 2.0**-900
_FRESH_GENERATORS = 16
"""The most units of one stage whose relaxation errors get generators; the rest go to the slack."""


@dataclass(frozen=True, eq=False)
class Zonotopes:
    """Enclosures of one vector: `terms` is (size, 1 + generators, batch), `slack` (size, batch)."""

    terms: Floats
    slack: Floats

    @classmethod
    def of_boxes(cls, lower: Floats, upper: Floats) -> Zonotopes:
        """Enclose the (size, batch) boxes, with one generator for each coordinate."""
        radii = np.eye(len(lower))[:, :, None] * (0.5 * upper - 0.5 * lower)
        terms = np.concatenate([(0.5 * lower + 0.5 * upper)[:, None], radii], axis=1)
        return cls(terms, growth(0) * np.maximum(-lower, upper) + _UNDERFLOW)

    @classmethod
    def of_points(cls, points: Floats) -> Zonotopes:
        """Return the (size, batch) points."""
        return cls(points[:, None], np.zeros_like(points))

    @property
    def width(self) -> int:
        return self.terms.shape[1]

    @cached_property
    def radius(self) -> Floats:
        """How far each entry can be from its centre, up to the rounding of this sum."""
        return np.abs(self.terms[:, 1:]).sum(1) + self.slack

    @cached_property
    def magnitude(self) -> Floats:
        return np.abs(self.terms[:, 0]) + self.radius

    @cached_property
    def range(self) -> tuple[Floats, Floats]:
        """Proved lower and upper bounds, each (size, batch)."""
        reach = self.radius + growth(self.width) * self.magnitude
        finite, centre = np.isfinite(reach), self.terms[:, 0]
        return np.where(finite, centre - reach, -np.inf), np.where(finite, centre + reach, np.inf)

    def select(self, members: Bools | Ints) -> Zonotopes:
        return Zonotopes(self.terms[:, :, members], self.slack[:, members])

    def mapped(self, weight: Matrix, bias: ArrayLike = 0.0) -> Zonotopes:
        """Enclose `weight @ x + bias`, even if those are the roundings of the true numbers."""
        return _affine(weight, np.asarray(bias), self.terms, self.slack, self.magnitude)

    def placed(self, polytope: Polytope) -> tuple[Bools, Bools]:
        """Say which members may meet `polytope`, and which surely lie in it."""
        least, most = self.mapped(polytope.P, -polytope.q).range
        return np.asarray((least <= 0).all(0)), np.asarray((most <= 0).all(0))

    def plus(self, other: Zonotopes, position: int) -> Zonotopes:
        """Enclose the sum with `other`, whose generators go after the first `position`."""
        shape = (len(self.terms), other.width - 1, self.terms.shape[2])
        before, after = np.split(self.terms, [1 + position], axis=1)
        terms = np.concatenate([before, np.broadcast_to(other.terms[:, 1:], shape), after], axis=1)
        terms[:, 0] += other.terms[:, 0]
        return Zonotopes(
            terms, (self.slack + other.slack + growth(0) * abs(terms[:, 0])) * (1 + growth(0))
        )

    def reduced(self, kept: int, spare: int) -> Zonotopes:
        """Keep the first `kept` generators and the `spare` largest others, and box the rest.

        The box, which takes in the slack, lies along the coordinates or along the principal axes
        of what it replaces, whichever is smaller.
        """
        size = len(self.terms)
        loose = np.concatenate([self.terms[:, 1 + kept :], np.eye(size)[..., None] * self.slack], 1)
        if loose.shape[1] <= spare + size:
            terms = np.concatenate([self.terms[:, : 1 + kept], loose], axis=1)
            return Zonotopes(terms, np.zeros_like(self.slack))
        order = np.argsort(-np.abs(loose).sum(0), axis=0)
        loose = np.take_along_axis(loose, order[None], axis=1)
        box, slack = _covering_box(loose[:, spare:].transpose(2, 0, 1))
        parts = [self.terms[:, : 1 + kept], loose[:, :spare], box.transpose(1, 2, 0)]
        return Zonotopes(np.concatenate(parts, axis=1), slack.T)


def _covering_box(generators: Floats) -> tuple[Floats, Floats]:
    """Cover (batch, size, k) generators by `size` of them and a slack, whatever axes are found."""
    _, size, count = generators.shape
    scaled = np.nan_to_num(generators / np.abs(generators).max((1, 2), keepdims=True))
    axes = np.linalg.eigh(scaled @ scaled.mT).eigenvectors
    upright, turned = (np.log(np.abs(g).sum(2)).sum(1) for g in (scaled, axes.mT @ scaled))
    axes[upright <= turned] = np.eye(size)
    along = axes.mT @ generators
    box = axes * np.abs(along).sum(2)[:, None, :]
    missed = np.abs(generators - axes @ along).sum(2)
    return box, missed + growth(size + count) * (missed + np.abs(box).sum(2)) + _UNDERFLOW


def _affine(
    weight: Matrix, bias: Floats, terms: Floats, slack: Floats, magnitude: Floats
) -> Zonotopes:
    reads, width, batch = terms.shape
    image = (weight @ terms.reshape(reads, width * batch)).reshape(weight.shape[0], width, batch)
    image[:, 0] += bias[..., None]
    gamma = growth(reads + width)
    error = matrix_magnitude(weight) @ (slack + gamma * magnitude) + gamma * np.abs(bias)[..., None]
    return Zonotopes(image, error + _UNDERFLOW * (1 + magnitude.sum(0)))


def join(parts: list[tuple[Bools, Zonotopes]]) -> Zonotopes:
    """Enclose alternatives. Each comes with the mask of the members of the batch that it holds."""
    width = max(part.width for _, part in parts)
    size, batch = len(parts[0][1].terms), len(parts[0][0])
    terms, slack = np.zeros((size, width, batch)), np.zeros((size, batch))
    for mask, part in parts:
        terms[:, : part.width, mask] += part.terms
    terms /= np.maximum(sum(mask.astype(int) for mask, _ in parts), 1)
    for mask, part in parts:
        miss = terms[:, :, mask]
        miss[:, : part.width] -= part.terms
        distance = (np.abs(miss).sum(1) + part.slack) * (1 + growth(width))
        slack[:, mask] = np.maximum(slack[:, mask], distance)
    return Zonotopes(terms, slack)


def propagate(graph: Graph, x: Zonotopes, watched: int) -> tuple[Zonotopes, Floats]:
    """Enclose the outputs of a piecewise linear graph without gates.

    Also returns the (watched, batch) blame: the units' relaxation errors, shared out among the
    first `watched` generators by how much each widens the unit's input.
    """
    batch, width = x.terms.shape[2], x.width
    room = width + sum(min(int(s.bends.sum()), _FRESH_GENERATORS) for s in graph.stages)
    terms = np.zeros((graph.signals, room, batch))
    slack, magnitude = np.empty((2, graph.signals, batch))
    blame = np.zeros((watched, batch))
    inputs = slice(graph.inputs)
    terms[inputs, :width], slack[inputs], magnitude[inputs] = x.terms, x.slack, x.magnitude
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        reads = stage.reads
        z = _affine(stage.weight, stage.bias, terms[reads, :width], slack[reads], magnitude[reads])
        if (stage.unit.left == 1).all() and (stage.unit.right == 1).all():
            terms[span, :width], slack[span], magnitude[span] = z.terms, z.slack, z.magnitude
            continue
        slope, error = _relax(stage, *z.range)
        np.multiply(z.terms, slope[:, None], out=terms[span, :width])
        terms[span, 0] += error
        error = np.abs(error)
        rounding = growth(8) * stage.unit.steepest[:, None] * z.magnitude + _UNDERFLOW
        slack[span] = np.abs(slope) * z.slack + rounding
        magnitude[span] = np.abs(slope) * z.magnitude + 2 * error + rounding
        if error.any():
            blame += shares(z, error, watched)
            width += _record(error, terms[span, width:], slack[span])
    return Zonotopes(terms[graph.outputs, :width], slack[graph.outputs]), blame


def shares(z: Zonotopes, amounts: Floats, watched: int) -> Floats:
    """Divide each entry's (size, batch) amount among the first `watched` generators, and sum."""
    rows = amounts.any(1)
    widths = np.abs(z.terms[rows, 1 : 1 + watched])
    return np.einsum("ugb,ub->gb", widths, amounts[rows] / (widths.sum(1) + _UNDERFLOW))


def _relax(stage: Stage, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Return a and h such that each unit is within |h| of a z + h: a is its chord's slope."""
    left, right = stage.unit.left[:, None], stage.unit.right[:, None]
    above, below = np.maximum(upper, 0), np.maximum(-lower, 0)
    share = 0.5 * above / (0.5 * above + 0.5 * below)
    slope = np.where(below == 0, right, left + (right - left) * share)
    return slope, np.where(left == right, 0.0, 0.5 * (right - left) * share * below)


def _record(error: Floats, columns: Floats, slack: Floats) -> int:
    """Write each member's largest errors into `columns`, add the rest to `slack`, and count."""
    count = min(int(np.count_nonzero(error, axis=0).max()), _FRESH_GENERATORS)
    units = np.argpartition(-error, count - 1, axis=0)[:count]
    members = np.arange(error.shape[1])
    columns[units, np.arange(count)[:, None], members] = error[units, members]
    error[units, members] = 0.0
    slack += error
    return count
