"""Interval bounds on every signal of a graph, rounded outwards."""

from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Floats, Ints, entries, with_entries
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.propagate import Domain, propagate
from lyapcert.core.rounding import growth, longest_row, magnitude, stage_magnitudes
from lyapcert.core.sets import Box
from lyapcert.core.units import Gated, Secant, Smooth, TwoSlope


@dataclass(frozen=True, eq=False)
class SignalBounds:
    """Enclosures of each signal's input z and of its value, as in `Graph.trace`."""

    before: Box
    values: Box


def interval_bounds(graph: Graph, box: Box, known: Box | None = None) -> SignalBounds:
    """Enclose every signal of `graph`, in real arithmetic on its true numbers, over `box`.

    A bound that overflows is infinite. A gate whose input may be zero allows both slopes.

    Args:
        known: Bounds on each signal's z that hold already. They are intersected stage by stage.
    """

    def refine(span: slice, z: Floats) -> Floats:
        return z if known is None else as_pairs(intersection(_box(z), part(known, span)))

    return SignalBounds(*map(_box, propagate(graph, IntervalDomain(), as_pairs(box), refine)))


class IntervalDomain(Domain[Floats]):
    """Arrays of shape (signals, 2), which hold the lower and the upper end."""

    def allocate(self, signals: int, x: Floats) -> Floats:
        return np.empty((signals, 2))

    def affine(self, stage: Stage, operand: Floats) -> Floats:
        return as_pairs(affine_range(stage, _box(operand)))

    def two_slope(self, unit: TwoSlope | Secant, z: Floats) -> Floats:
        return as_pairs(two_slope_range(unit, _box(z)))

    def gated(self, unit: TwoSlope | Gated | Secant, z: Floats, gate: Floats) -> Floats:
        first = np.where(gate[:, 0] > 0, unit.right, unit.left)
        second = np.where(gate[:, 1] < 0, unit.left, unit.right)
        return self.product(z, np.column_stack([first, second]))

    def secant(self, unit: Secant, z: Floats, gate: Floats) -> Floats:
        """The difference is z times a slope between those on the way from the gate's input."""
        return self.gated(unit, z, gate + np.column_stack([z[:, 0].clip(max=0), z[:, 1].clip(0)]))

    def smooth(self, unit: Smooth, z: Floats) -> Floats:
        return np.column_stack(unit.function.enclose(*z.T))

    def product(self, z: Floats, factor: Floats) -> Floats:
        return as_pairs(_hull_of_products(np.repeat(factor.T, 2, 0), np.tile(z.T, (2, 1))))


def as_pairs(box: Box) -> Floats:
    """Return `box` as an `IntervalDomain` holds it."""
    return np.array([box.lower, box.upper], float).T


def _box(ends: Floats) -> Box:
    return Box(ends[:, 0], ends[:, 1])


def output_range(graph: Graph, box: Box) -> Box:
    """Enclose the outputs of `graph` over `box`."""
    return part(interval_bounds(graph, box).values, graph.outputs)


@np.errstate(over="ignore", invalid="ignore")
def affine_range(stage: Stage, operand: Box) -> Box:
    """Enclose the z of `stage`, given an enclosure of the signals that it reads.

    Each end is padded in proportion to its own terms, so a sum of ReLUs keeps its lower end of 0.
    """
    weights = entries(stage.weight)
    sizes, bias_size = stage_magnitudes(stage)
    # The sign bit survives when a true weight underflows to zero.
    negative = np.signbit(weights)
    ends = np.column_stack([operand.lower, operand.upper])

    def total(numbers: Floats, columns: Floats) -> Floats:
        rising = with_entries(stage.weight, numbers * ~negative) @ columns
        return rising + with_entries(stage.weight, numbers * negative) @ columns[:, ::-1]

    z = total(weights, ends) + stage.bias[:, None]
    scale = total(entries(sizes), magnitude(ends)) + bias_size[:, None]
    return _padded(z[:, 0], z[:, 1], growth(longest_row(stage.weight)) * scale.T)


def two_slope_range(unit: TwoSlope | Secant, z: Box) -> Box:
    """Enclose the values of two-slope units, given an enclosure of their z."""
    points = np.array([z.lower, np.clip(0.0, z.lower, z.upper), z.upper])
    return _hull_of_products(np.where(points < 0, unit.left, unit.right), points)


@np.errstate(over="ignore", invalid="ignore")
def _hull_of_products(slopes: Floats, points: Floats) -> Box:
    """Enclose, in each column, the products of the rows."""
    corners = np.where(slopes == 0, 0.0, slopes * points)
    rounds = (slopes != 0) & (np.abs(slopes) != 1)
    errors = np.where(rounds, growth(1) * magnitude(slopes) * magnitude(points), 0.0)
    enclosed = _padded(corners, corners, np.array([errors, errors]))
    return Box(enclosed.lower.min(0), enclosed.upper.max(0))


def part(box: Box, which: Ints | slice) -> Box:
    """Return the coordinates `which` of `box`."""
    return Box(box.lower[which], box.upper[which])


def intersection(first: Box, second: Box) -> Box:
    """Return the common part of two boxes. Its ends cross where it is empty."""
    return Box(np.maximum(first.lower, second.lower), np.minimum(first.upper, second.upper))


def extent(box: Box) -> Floats:
    """Return the largest `magnitude` of each coordinate."""
    return magnitude(np.maximum(np.abs(box.lower), np.abs(box.upper)))


def _padded(lower: Floats, upper: Floats, errors: Floats) -> Box:
    lower, upper = lower - errors[0], upper + errors[1]
    return Box(
        np.where(np.isfinite(lower), lower, -np.inf), np.where(np.isfinite(upper), upper, np.inf)
    )
