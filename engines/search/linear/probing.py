"""Evaluating a graph at eight points of the box, in search of a large feasible objective."""

import math

from lyapcert.engines.search.linear.layout import (
    BLOCK_FIELDS,
    FIRST,
    FIRST_READ,
    LAST,
    LAST_READ,
    LEFT,
    NONE,
    OFFSET,
    RIGHT,
    STRIDE,
    UNIT_FIELDS,
    NodeGraph,
    Shape,
    Workspace,
)
from lyapcert.engines.search.linear.node_lp import optimum
from lyapcert.engines.search.simd import (
    Lanes,
    Pointer,
    at,
    fused,
    inlined,
    kernel,
    load,
    magnitude,
    splat,
    store,
    where,
)


@kernel
def probe(
    work: Workspace, graph: NodeGraph, shape: Shape, box: Pointer, seed: int, best: float
) -> float:
    """Return the larger of `best` and the best objective found, whose point goes to `work.best`."""
    _place_points(work, shape, box, seed)
    for index in range(graph.block_count):
        _evaluate(work, graph, shape, at(graph.blocks, BLOCK_FIELDS * index))
    outputs = at(work.scaled, 8 * (graph.unit_count - shape.outputs))
    for lane in range(8):
        feasible = best < outputs[lane] < math.inf
        for row in range(1, shape.outputs):
            feasible = feasible and outputs[8 * row + lane] >= 0
        if feasible:
            best = outputs[lane]
            for axis in range(1, shape.free + 1):
                work.best[axis] = work.coefficients[8 * axis + lane]
    return best


@inlined
def _place_points(work: Workspace, shape: Shape, box: Pointer, seed: int) -> None:
    """Take points at and near the planes' optimum, the centre, and three scattered ones."""
    store(work.coefficients, 0, splat(1.0))
    for axis in range(1, shape.free + 1):
        points, lower, upper = at(work.coefficients, 8 * axis), box[axis], box[shape.width + axis]
        points[0], points[1] = optimum(work, shape, axis, 1e-9), optimum(work, shape, axis, 0.02)
        points[2] = optimum(work, shape, axis, 0.2)
        points[3], points[4] = work.centre[axis], 0.5 * (points[1] + work.centre[axis])
        seed = seed * 6364136223846793005 + 1442695040888963407
        for lane in range(5, 8):
            points[lane] = lower + (((seed >> (8 * lane)) & 255) / 128 - 0.5) * (upper - lower)
        for lane in range(8):
            points[lane] = min(points[lane], upper) if points[lane] > lower else lower


@inlined
def _evaluate(work: Workspace, graph: NodeGraph, shape: Shape, block: Pointer) -> None:
    """Put the inputs z of a block in `scaled`, and its values in `coefficients`."""
    stride, low, width = block[STRIDE], block[FIRST_READ], shape.width
    values = at(work.coefficients, 8 * width)
    for start in range(block[FIRST], block[LAST], 4):
        entry = at(graph.weights, block[OFFSET] + start - block[FIRST])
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
        store(values, 8 * unit, _activate(work, graph, unit))


@inlined
def _activate(work: Workspace, graph: NodeGraph, unit: int) -> Lanes:
    """Return the values of a unit whose input is in `scaled`."""
    row, z = at(graph.units, UNIT_FIELDS * unit), load(work.scaled, 8 * unit)
    left, right, gate = splat(row[LEFT]), splat(row[RIGHT]), graph.gates[2 * unit]
    if gate == NONE or gate == unit:  # noqa: SIM109  # a tuple would be built
        return z * where(z > 0.0, right, left)
    start = load(work.scaled, 8 * gate)
    slope = where(start > 0.0, right, left)
    if graph.gates[2 * unit + 1] == unit:
        end = start + z
        return fused(end, where(end > 0.0, right, left), splat(-1.0) * start * slope)
    # Exactly on a kink, slopes chosen one by one may belong to no piece: void the point.
    return z * where(
        magnitude(start) > 0.0, slope, where(magnitude(z) > 0.0, splat(math.nan), slope)
    )
