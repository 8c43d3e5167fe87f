"""Dropping the units that a box has fixed, so that the nodes inside it cost less."""

from lyapcert.engines.search.linear.bounding import (
    add_rounding,
    back_substitute,
    limit_size,
    set_line,
    side_of,
    slope_of,
)
from lyapcert.engines.search.linear.layout import (
    BLOCK_FIELDS,
    ERROR,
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
from lyapcert.engines.search.simd import (
    Pointer,
    any_lane,
    at,
    inlined,
    kernel,
    load,
    splat,
    store,
)


@kernel
def room_needed(graph: NodeGraph, width: int, unsettled: int, outputs: int) -> int:
    """Return a bound on the weights that `compact` writes."""
    return (unsettled + outputs + 7 * graph.block_count) * (width + unsettled + 4)


@kernel
def compact(work: Workspace, old: NodeGraph, shape: Shape, bounds: Pointer) -> NodeGraph:
    """Stack on `old` a graph of its unsettled units and outputs, and renumber `bounds` to match.

    A new row is a back_substitute that passes through the settled units and stops at the others.
    """
    new = NodeGraph(
        at(old.weights, old.weight_count),
        at(old.blocks, BLOCK_FIELDS * old.block_count),
        at(old.units, UNIT_FIELDS * old.unit_count),
        at(old.gates, 2 * old.unit_count),
        0,
        0,
        0,
    )
    kept = _keep_units(work, old, new, shape, bounds)
    for unit in range(kept):
        source = work.renumber[old.unit_count + unit]
        bounds[2 * unit], bounds[2 * unit + 1] = bounds[2 * source], bounds[2 * source + 1]
    for lane in range(8):
        work.signs[lane] = 1.0
    blocks = first = offset = 0
    for index in range(old.block_count):
        last = first
        while (
            last < kept
            and work.renumber[old.unit_count + last] < old.blocks[BLOCK_FIELDS * index + LAST]
        ):
            last += 1
        if last > first:
            block = at(new.blocks, BLOCK_FIELDS * blocks)
            block[FIRST], block[LAST], block[OFFSET] = first, last, offset
            block[STRIDE] = (last - first + 7) & -8
            _fill_block(work, old, new, shape.width, index, block)
            offset += _trim_block(new, shape.width, block)
            add_rounding(work, new, shape, blocks)
            for unit in range(first, last):
                limit_size(work, new, shape.width, bounds, unit)
            blocks, first = blocks + 1, last
    return NodeGraph(new.weights, new.blocks, new.units, new.gates, blocks, kept, offset)


@inlined
def _keep_units(
    work: Workspace, old: NodeGraph, new: NodeGraph, shape: Shape, bounds: Pointer
) -> int:
    """Copy the units that stay. `renumber` maps old numbers to new, and after that new to old."""
    kept = 0
    for unit in range(old.unit_count):
        side = side_of(old, bounds, unit)
        if side and unit < old.unit_count - shape.outputs:
            set_line(work, unit, slope_of(old, unit, side), old.units[UNIT_FIELDS * unit + ERROR])
            continue
        work.renumber[unit], work.renumber[old.unit_count + kept] = kept, unit
        set_line(work, unit, 0.0, 0.0)
        for field in (LEFT, RIGHT, ERROR):
            new.units[UNIT_FIELDS * kept + field] = old.units[UNIT_FIELDS * unit + field]
        kept += 1
    # The units that a gate links settle together, so a kept unit's links are kept too.
    for entry in range(2 * kept):
        link = old.gates[2 * work.renumber[old.unit_count + entry // 2] + entry % 2]
        new.gates[entry] = NONE if link == NONE else work.renumber[link]
    return kept


@inlined
def _fill_block(
    work: Workspace, old: NodeGraph, new: NodeGraph, width: int, index: int, block: Pointer
) -> None:
    """Write the rows of a new block, with a column for every earlier unit."""
    sources, stride = at(work.renumber, old.unit_count), block[STRIDE]
    for start in range(block[FIRST], block[LAST], 8):
        if work.abort[0]:
            return
        for lane in range(8):
            work.targets[lane] = sources[min(start + lane, block[LAST] - 1)]
        low = back_substitute(work, old, width, index)
        rows = at(new.weights, block[OFFSET] + start - block[FIRST])
        for column in range(width):
            store(rows, column * stride, load(work.coefficients, 8 * column))
        for unit in range(block[FIRST]):
            lanes = splat(0.0)
            if sources[unit] >= low:
                lanes = load(work.coefficients, 8 * (width + sources[unit]))
            store(rows, (width + unit) * stride, lanes)
        for unit in range(start, min(start + 8, block[LAST])):
            new.units[UNIT_FIELDS * unit + ERROR] += work.totals[unit - start]


@inlined
def _trim_block(graph: NodeGraph, width: int, block: Pointer) -> int:
    """Drop the leading and trailing columns of zeros, and return the block's weight count."""
    stride = block[STRIDE]
    columns = at(graph.weights, block[OFFSET] + width * stride)
    low, high = 0, block[FIRST]
    while low < high and _is_zero(at(columns, low * stride), stride):
        low += 1
    while low < high and _is_zero(at(columns, (high - 1) * stride), stride):
        high -= 1
    block[FIRST_READ], block[LAST_READ] = low, high
    used, padded = (high - low) * stride, ((high - low + 3) & -4) * stride
    for entry in range(0, padded, 8):
        store(columns, entry, load(columns, low * stride + entry) if entry < used else splat(0.0))
    return width * stride + padded


@inlined
def _is_zero(column: Pointer, length: int) -> bool:
    row = 0
    while row < length and not any_lane(load(column, row) != 0.0):
        row += 8
    return row >= length
