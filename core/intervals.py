"""Interval bounds on every signal of a graph, rounded outwards."""

from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Floats, Ints, entries, with_entries
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.rounding import growth, longest_row, magnitude, stage_magnitudes
from lyapcert.core.sets import Box

_SMOOTH_ERROR = 2.0**-47
"""Over ten times the error of NumPy's tanh, which is a few units in the last place."""


@dataclass(frozen=True, eq=False)
class Intervals:
    """Enclosures of each signal's input z and of its value, as in `Graph.trace`."""

    before: Box
    values: Box


def interval_bounds(graph: Graph, box: Box, known: Box | None = None) -> Intervals:
    """Enclose every signal of `graph`, in real arithmetic on its true numbers, over `box`.

    A bound that overflows is infinite. A gate whose input may be zero allows both slopes.

    Args:
        known: Bounds on each signal's z that hold already. They are intersected stage by stage.
    """
    before = Box(np.empty(graph.signals), np.empty(graph.signals))
    values = Box(np.empty(graph.signals), np.empty(graph.signals))
    _store(before, slice(graph.inputs), box)
    _store(values, slice(graph.inputs), box)
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        z = affine_range(stage, part(values, stage.reads))
        if known is not None:
            z = intersection(z, part(known, span))
        _store(before, span, z)
        gates = None if stage.gates is None else part(before, stage.gates)
        _store(values, span, activation_range(stage, z, gates))
    return Intervals(before, values)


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


@np.errstate(over="ignore", invalid="ignore")
def activation_range(stage: Stage, z: Box, gates: Box | None = None) -> Box:
    """Enclose the values of `stage`, given enclosures of its z and of its gates' inputs."""
    if stage.smooth is not None:
        ends = np.array([z.lower, z.upper])
        ends = np.tanh(ends) if stage.smooth == "tanh" else 0.5 + 0.5 * np.tanh(0.5 * ends)
        return Box(ends[0] - _SMOOTH_ERROR, ends[1] + _SMOOTH_ERROR)
    if gates is None:
        points = np.array([z.lower, np.clip(0.0, z.lower, z.upper), z.upper])
        slopes = np.where(points < 0, stage.left, stage.right)
    else:
        points = np.array([z.lower, z.upper, z.lower, z.upper])
        first = np.where(gates.lower > 0, stage.right, stage.left)
        second = np.where(gates.upper < 0, stage.left, stage.right)
        slopes = np.array([first, first, second, second])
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


def _store(target: Box, span: slice, box: Box) -> None:
    target.lower[span], target.upper[span] = box.lower, box.upper
