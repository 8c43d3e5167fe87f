"""Batches of zonotopes, carried through a graph with their rounding errors: affine arithmetic.

Member b of a batch encloses the vectors

    terms[:, 0, b] + terms[:, 1:, b] @ e + s,    |e| <= 1,  |s| <= slack[:, b].

A generator keeps its meaning from one call to the next, so errors that cancel in a feedback loop
cancel here too. After an overflow, or where a unit may be undefined, a range is infinite.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.core.arrays import Bools, Floats, Ints, Matrix
from lyapcert.core.folding import Folded, fold
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.intervals import interval_bounds, part
from lyapcert.core.propagate import Domain, propagate
from lyapcert.core.rounding import growth, matrix_magnitude
from lyapcert.core.sets import Box, Polytope
from lyapcert.core.units import Gated, Secant, Smooth, TwoSlope, partners, renumbered

_UNDERFLOW = 2.0**-900
_PREPARED: WeakKeyDictionary[Graph, Any] = WeakKeyDictionary()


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
    def of_box(cls, box: Box) -> Zonotopes:
        """Return a batch of one."""
        return cls.of_boxes(box.lower[:, None], box.upper[:, None])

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
        size, width, batch = self.terms.shape
        image = weight @ self.terms.reshape(size, width * batch)
        terms, offset = image.reshape(weight.shape[0], width, batch), np.asarray(bias)[..., None]
        terms[:, 0] += offset
        gamma = growth(size + width)
        error = matrix_magnitude(weight) @ (self.slack + gamma * self.magnitude)
        error += gamma * np.abs(offset) + _UNDERFLOW * (1 + self.magnitude.sum(0))
        return Zonotopes(terms, error)

    def placed(self, polytope: Polytope) -> tuple[Bools, Bools]:
        """Say which members may meet `polytope`, and which surely lie in it."""
        least, most = self.mapped(polytope.P, -polytope.q).range
        return np.asarray((least <= 0).all(0)), np.asarray((most <= 0).all(0))

    def beside(self, other: Zonotopes, position: int) -> Zonotopes:
        """Append the entries of `other`, whose generators are new and follow `position` others."""
        size, added = len(self.terms), other.width - 1
        terms = np.zeros((size + len(other.terms), self.width + added, self.terms.shape[2]))
        terms[:size, : 1 + position] = self.terms[:, : 1 + position]
        terms[:size, 1 + position + added :] = self.terms[:, 1 + position :]
        terms[size:, 0] = other.terms[:, 0]
        terms[size:, 1 + position : 1 + position + added] = other.terms[:, 1:]
        slack = np.broadcast_to(other.slack, (len(other.terms), terms.shape[2]))
        return Zonotopes(terms, np.vstack([self.slack, slack]))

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


def join(parts: list[tuple[Bools, Zonotopes]]) -> Zonotopes:
    """Enclose alternatives. Each comes with the mask of the members of the batch that it holds."""
    width = max(member.width for _, member in parts)
    size, batch = len(parts[0][1].terms), len(parts[0][0])
    terms, slack = np.zeros((size, width, batch)), np.zeros((size, batch))
    for mask, member in parts:
        terms[:, : member.width, mask] += member.terms
    terms /= np.maximum(sum(mask.astype(int) for mask, _ in parts), 1)
    for mask, member in parts:
        miss = terms[:, :, mask]
        miss[:, : member.width] -= member.terms
        distance = (np.abs(miss).sum(1) + member.slack) * (1 + growth(width))
        slack[:, mask] = np.maximum(slack[:, mask], distance)
    return Zonotopes(terms, slack)


@np.errstate(all="ignore")
def image(
    graph: Graph, x: Zonotopes, tracked: int = 0, fresh: int = 16
) -> tuple[Zonotopes, Floats]:
    """Enclose the outputs of `graph`. In each stage the `fresh` largest errors get generators.

    Also returns (tracked, batch) numbers that say which generator to split: the units' relaxation
    errors, shared among the first `tracked` generators by how much each widens the unit's input.
    """
    if graph not in _PREPARED:
        _PREPARED[graph] = _prepared(graph)
    lean, constants, errors = _PREPARED[graph]
    intervals = cache(lambda: part(_interval_ranges(graph, x), lean.signals))
    error_shares = np.zeros((tracked, x.terms.shape[2]))
    domain = _ZonotopeDomain(errors, intervals, fresh, x.width, error_shares)
    inputs = x.beside(constants, 0) if len(constants.terms) else x
    values: Any
    _, values = propagate(lean.graph, domain, inputs, domain.enter)
    outputs = values[lean.graph.outputs]
    # Neither a bounded function nor a weight of zero may hide that a unit can be undefined.
    slack = np.where(domain.undefined, np.inf, outputs.slack)
    return Zonotopes(outputs.terms, slack), domain.error_shares


def _prepared(graph: Graph) -> tuple[Folded, Zonotopes, dict[Stage, tuple[Matrix, Floats]]]:
    """Leave as few stages as possible, since a loop passes through them at every step.

    Returns:
        The folded graph, in which signals that depend on no input have become further inputs; the
        enclosure of those; and the errors of each stage's weight and bias.
    """
    varies, read = np.arange(graph.signals) < graph.inputs, np.zeros(graph.signals, bool)
    read[graph.outputs], stages = True, []
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        if varies[needs := np.append(stage.reads, partners(stage.unit))].any():
            varies[span] = read[needs] = True
            stages.append(stage)
    fixed = np.flatnonzero(read & ~varies)
    order = np.insert(np.flatnonzero(varies), graph.inputs, fixed)
    numbers = np.zeros(graph.signals, np.int64)
    numbers[order] = np.arange(len(order))
    moved = (replace(s, reads=numbers[s.reads], unit=renumbered(s.unit, numbers)) for s in stages)
    lean = fold(Graph(graph.inputs + len(fixed), tuple(moved), numbers[graph.outputs]))
    origin = np.zeros(graph.inputs)
    ends = Zonotopes.of_box(part(interval_bounds(graph, Box(origin, origin)).values, fixed))
    errors = zip(lean.weight_errors, lean.bias_errors, strict=True)
    return (
        replace(lean, signals=order[lean.signals]),
        Zonotopes(ends.terms[:, :1], ends.radius * (1 + growth(0))),
        dict(zip(lean.graph.stages, errors, strict=True)),
    )


def _interval_ranges(graph: Graph, x: Zonotopes) -> Box:
    """Return an interval for each z, which holds for the whole batch."""
    lower, upper = x.range
    # A member without a finite range stays so, whatever these intervals say.
    lower, upper = np.where(np.isfinite(lower), lower, 0), np.where(np.isfinite(upper), upper, 0)
    return interval_bounds(graph, Box(lower.min(1), upper.max(1))).before


class _Signals:
    """Zonotopes by signal. Each stage's are kept apart, as later ones have more generators."""

    def __init__(self, signals: int) -> None:
        self._blocks: list[Zonotopes] = []
        self._block, self._row = np.zeros((2, signals), np.int64)

    def __setitem__(self, span: slice, value: Zonotopes) -> None:
        self._block[span], self._row[span] = len(self._blocks), np.arange(len(value.terms))
        self._blocks.append(value)

    def __getitem__(self, signals: Ints) -> Zonotopes:
        homes, rows = self._block[signals], self._row[signals]
        blocks = {home: self._blocks[home] for home in homes.tolist()}
        if len(blocks) == 1 and np.array_equal(rows, np.arange(len(blocks[homes[0]].terms))):
            return blocks[homes[0]]
        width = max((block.width for block in blocks.values()), default=1)
        batch = self._blocks[0].terms.shape[2]
        terms, slack = np.zeros((len(rows), width, batch)), np.empty((len(rows), batch))
        for home, block in blocks.items():
            here = homes == home
            terms[here, : block.width] = block.terms[rows[here]]
            slack[here] = block.slack[rows[here]]
        return Zonotopes(terms, slack)


@dataclass
class _ZonotopeDomain(Domain[Any]):
    """Each unit becomes a line, and the distance from that line becomes a new generator.

    Attributes:
        stage_errors: How far each stage's weight and bias may be from the true ones.
        width: One more than the generators in use so far.
        intervals: Returns bounds on each z, which can show what a zonotope cannot, such as that a
            sum of squares is never negative.
        span: The signals of the present stage.
        undefined: Which members have met a smooth unit that has no finite bounds.
    """

    stage_errors: dict[Stage, tuple[Matrix, Floats]]
    intervals: Callable[[], Box]
    fresh: int
    width: int
    error_shares: Floats
    span: slice = slice(0)
    undefined: Any = False

    def enter(self, span: slice, z: Zonotopes) -> Zonotopes:
        self.span = span
        return z

    def allocate(self, signals: int, x: Zonotopes) -> _Signals:
        return _Signals(signals)

    def affine(self, stage: Stage, operand: Zonotopes) -> Zonotopes:
        z = operand.mapped(stage.weight, stage.bias)
        weight_error, bias_error = self.stage_errors[stage]
        z.slack[:] += 2 * (weight_error @ operand.magnitude + bias_error[:, None])
        return z

    def two_slope(self, unit: TwoSlope | Secant, z: Zonotopes) -> Zonotopes:
        """The line is halfway between the chord and its parallel through the origin."""
        if (unit.left == 1).all() and (unit.right == 1).all():
            return z
        slope, height = (array.T for array in unit.chord(z.range[0].T, z.range[1].T))
        shift = 0.5 * height
        return self._line(z, slope, shift, np.abs(shift), unit.steepest[:, None] * z.magnitude)

    def gated(self, unit: TwoSlope | Gated | Secant, z: Zonotopes, gate: Zonotopes) -> Zonotopes:
        raise TypeError("Zonotopes take no gates, which only derivatives have.")

    def smooth(self, unit: Smooth, z: Zonotopes) -> Zonotopes:
        lower, upper = z.range
        finite = np.isfinite(lower)
        if not unit.function.defined(lower, upper)[finite].all():
            known = part(self.intervals(), self.span)
            lower = np.maximum(lower, known.lower[:, None])
            upper = np.minimum(upper, known.upper[:, None])
        slope, below, above = unit.function.relax(lower, upper)
        error = np.where(finite, 0.5 * above - 0.5 * below, np.inf)
        self.undefined |= ~np.isfinite(error).all(0)
        size = np.abs(slope) * z.magnitude + np.abs(below) + np.abs(above)
        return self._line(z, slope, 0.5 * below + 0.5 * above, error, size)

    def product(self, z: Zonotopes, factor: Zonotopes) -> Zonotopes:
        """Expand about the centres. A generator's square lies in [0, 1], so half of it is known."""
        centre, other_centre = z.terms[:, 0], factor.terms[:, 0]
        shared = min(z.width, factor.width)
        squares = 0.5 * z.terms[:, 1:shared] * factor.terms[:, 1:shared]
        error = np.abs(z.radius * factor.radius - np.abs(squares).sum(1))
        terms = self._room(error)
        terms[:, : z.width] = z.terms * other_centre[:, None]
        terms[:, 1 : factor.width] += factor.terms[:, 1:] * centre[:, None]
        terms[:, 0] += squares.sum(1)
        slack = np.abs(centre) * factor.slack + np.abs(other_centre) * z.slack + _UNDERFLOW
        slack += 4 * growth(self.width) * z.magnitude * factor.magnitude
        return self._with_errors(terms, slack, error, z, factor)

    def _line(
        self, z: Zonotopes, slope: Floats, shift: Floats, error: Floats, size: Floats
    ) -> Zonotopes:
        """Enclose slope z + shift, give or take `error`. Every term is within `size` of zero."""
        terms = self._room(error)
        np.multiply(z.terms, slope[:, None], out=terms[:, : z.width])
        terms[:, 0] += shift
        slack = np.abs(slope) * z.slack + growth(8) * size + _UNDERFLOW
        return self._with_errors(terms, slack, error, z)

    def _room(self, error: Floats) -> Floats:
        """Return terms of zero, with a new generator for each error that is to have one."""
        count = min(int(np.count_nonzero(error, axis=0).max()), self.fresh)
        return np.zeros((len(error), self.width + count, error.shape[1]))

    def _with_errors(
        self, terms: Floats, slack: Floats, error: Floats, *causes: Zonotopes
    ) -> Zonotopes:
        """Write each member's largest errors into the new generators, and the rest into `slack`."""
        if count := terms.shape[1] - self.width:
            for cause in causes:
                self.error_shares += shares(cause, error / len(causes), len(self.error_shares))
            units = np.argpartition(-error, count - 1, axis=0)[:count]
            members = np.arange(error.shape[1])
            terms[units, self.width + np.arange(count)[:, None], members] = error[units, members]
            error[units, members] = 0.0
            self.width += count
        return Zonotopes(terms, slack + error)


def shares(z: Zonotopes, amounts: Floats, tracked: int) -> Floats:
    """Divide each entry's (size, batch) amount among the first `tracked` generators, and sum."""
    rows = amounts.any(1)
    widths = np.abs(z.terms[rows, 1 : 1 + tracked])
    total = np.zeros((tracked, amounts.shape[1]))
    weights = amounts[rows] / (widths.sum(1) + _UNDERFLOW)
    total[: widths.shape[1]] = np.einsum("ugb,ub->gb", widths, weights)
    return total
