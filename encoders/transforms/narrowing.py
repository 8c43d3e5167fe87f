"""A graph rounded to float32, and how far that can move its outputs."""

from dataclasses import replace

import numpy as np

from lyapcert.core.arrays import ROUNDOFF, Floats, dense
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import extent, interval_bounds
from lyapcert.core.sets import Box

_UPWARD = 1 + 2.0**-20
"""Covers the rounding of the sums of positive numbers below."""


def narrowed(graph: Graph) -> Graph:
    """Return an ungated `graph` with every number rounded to float32."""
    stages = (
        stage.with_numbers(
            weight=_single(dense(stage.weight)),
            bias=_single(stage.bias),
            left=_single(stage.unit.left),
            right=_single(stage.unit.right),
            exact={},
            irrational=False,
            origin={},
        )
        for stage in graph.stages
    )
    return replace(graph, stages=tuple(stages))


def narrowing_error(graph: Graph, box: Box) -> Floats:
    """Bound, for each output, the distance between `graph` and `narrowed(graph)` on `box`."""
    ranges, errors = interval_bounds(graph, box), np.zeros(graph.signals)
    inputs, values = extent(ranges.before), extent(ranges.values)
    for old, new, span in zip(graph.stages, narrowed(graph).stages, graph.spans, strict=True):
        weight, unknown = dense(old.weight), 4 * ROUNDOFF * bool(old.exact)
        moved = np.abs(new.weight - weight) + unknown * np.abs(weight)
        z = abs(new.weight) @ errors[old.reads] + moved @ values[old.reads]
        z += np.abs(new.bias - old.bias) + unknown * np.abs(old.bias)
        tilt = np.maximum(
            np.abs(new.unit.left - old.unit.left), np.abs(new.unit.right - old.unit.right)
        )
        errors[span] = _UPWARD * (new.unit.steepest * z + tilt * inputs[span])
    return errors[graph.outputs]


def _single(numbers: Floats) -> Floats:
    sizes, limits = np.abs(numbers[numbers != 0]), np.finfo(np.float32)
    if (sizes > limits.max).any() or (sizes < 2.0**-400).any():
        raise InputError("A weight or constant is far outside float32's range. Rescale it.")
    return numbers.astype(np.float32).astype(float)
