"""Evaluating a system at eight points of the box, in search of a large feasible objective."""

import math

from lyapcert.engines.search.lanes import (
    Pointer,
    at,
    by_sign,
    fused,
    kernel,
    load,
    magnitude,
    splat,
    store,
)
from lyapcert.engines.search.layout import (
    ALWAYS_LEFT,
    BLOCK_FIELDS,
    FIRST,
    FIRST_READ,
    LAST,
    LAST_READ,
    LEFT,
    OFFSET,
    RIGHT,
    STRIDE,
    UNGATED,
    UNIT_FIELDS,
    Shape,
    System,
    Workspace,
)


@kernel
def probe(
    work: Workspace, system: System, shape: Shape, box: Pointer, seed: int, best: float
) -> float:
    """Return the larger of `best` and the best objective found, whose point goes to `work.best`."""
    _place_points(work, shape, box, seed)
    for index in range(system.block_count):
        _evaluate(work, system, shape, at(system.blocks, BLOCK_FIELDS * index))
    outputs = at(work.scaled, 8 * (system.unit_count - shape.outputs))
    for lane in range(8):
        feasible = best < outputs[lane] < math.inf
        for row in range(1, shape.outputs):
            feasible = feasible and outputs[8 * row + lane] >= 0
        if feasible:
            best = outputs[lane]
            for axis in range(1, shape.free + 1):
                work.best[axis] = work.coefficients[8 * axis + lane]
    return best


@kernel
def _place_points(work: Workspace, shape: Shape, box: Pointer, seed: int) -> None:
    """Take the mixture's highest corner, the centre, a point between, and five scattered ones."""
    store(work.coefficients, 0, splat(1.0))
    for axis in range(1, shape.free + 1):
        points, lower, upper = at(work.coefficients, 8 * axis), box[axis], box[shape.width + axis]
        points[0] = upper if work.mixture[axis] > 0 else lower
        points[1] = 0.5 * (lower + upper)
        points[2] = 0.5 * (points[0] + points[1])
        seed = seed * 6364136223846793005 + 1442695040888963407
        for lane in range(3, 8):
            share = ((seed >> (8 * lane)) & 255) / 128 - 0.5
            points[lane] = min(max(lower + share * (upper - lower), lower), upper)


@kernel
def _evaluate(work: Workspace, system: System, shape: Shape, block: Pointer) -> None:
    """Put the inputs z of a block in `scaled`, and its values in `coefficients`."""
    stride, low, width = block[STRIDE], block[FIRST_READ], shape.width
    values = at(work.coefficients, 8 * width)
    for start in range(block[FIRST], block[LAST], 4):
        entry = at(system.weights, block[OFFSET] + start - block[FIRST])
        a = b = c = d = splat(0.0)
        for step in range(shape.free + 1 + block[LAST_READ] - low):
            column = step if step <= shape.free else step + width - shape.free - 1
            lanes = load(work.coefficients, 8 * (column if step <= shape.free else column + low))
            a = fused(splat(entry[column * stride]), lanes, a)
            b = fused(splat(entry[column * stride + 1]), lanes, b)
            c = fused(splat(entry[column * stride + 2]), lanes, c)
            d = fused(splat(entry[column * stride + 3]), lanes, d)
        store(work.scaled, 8 * start, a)
        store(work.scaled, 8 * start + 8, b)
        store(work.scaled, 8 * start + 16, c)
        store(work.scaled, 8 * start + 24, d)
    for unit in range(block[FIRST], block[LAST]):
        row, gate = at(system.units, UNIT_FIELDS * unit), system.gates[2 * unit]
        side = z = load(work.scaled, 8 * unit)
        if gate >= 0:
            side = load(work.scaled, 8 * gate)
        elif gate != UNGATED:
            side = splat(-1.0 if gate == ALWAYS_LEFT else 1.0)
        slope = by_sign(side, splat(row[RIGHT]), splat(row[LEFT]))
        if gate >= 0:
            # Exactly on a kink, slopes chosen one by one may belong to no piece: void the point.
            void = by_sign(magnitude(z), splat(math.nan), slope)
            slope = by_sign(magnitude(side), slope, void)
        store(values, 8 * unit, z * slope)
