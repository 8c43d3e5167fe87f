"""Linear bounds on a graph over one box: CROWN (Zhang et al., 2018), with rounding error included.

The graph is a sequence of *blocks*, each a dense layer whose *rows* give its units' inputs z: see
`layout`. `bounds` holds a lower and an upper bound on each z, at 2 * unit and 2 * unit + 1.

`bound_units` goes through the blocks in order. It bounds the input z of each unit that may still
take either slope, and encloses the unit between two lines. `bound_outputs` then finds a plane above
each output. Both rest on `back_substitute`, which starts from a unit's row and replaces each
earlier unit by the line that keeps the bound true, until only the box's coordinates are left. Its
eight lanes hold eight rows, or four rows with both signs.

Each unit's stored row gives its true input z to within the unit's ERROR. That number also holds
`gamma` times the row's size, the sum of |weight| |column| over the box. Substituting the row into a
bound with coefficient c rounds by less than |c| gamma size, so a pass that adds |c| ERROR for each
row that it uses stays above the true function. A floor under every error covers underflow, and a
NaN fails every test that would close a node or fix a unit.
"""

import math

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
    Lanes,
    Pointer,
    any_lane,
    at,
    fused,
    gather,
    inlined,
    kernel,
    load,
    magnitude,
    splat,
    store,
    where,
)

_UPPER_SLOPE, _LOWER_SLOPE, _UPPER_OFFSET, _LOWER_OFFSET = range(4)
"""A unit's two lines, in `Workspace.relaxation`."""
_FLOOR = 2.0**-600
_LARGEST = 2.0**360
"""Below this size, all the underflows of a pass together stay under the floor."""
_OFFSET_WEIGHT, _GAP_WEIGHT = 0.7, 0.3
"""How much the line in use and the widest gap count, in the guess at what a unit loosens."""
_LEAN = 6.0
"""How fast the line through a unit's kink turns to the slope of its longer side."""


@inlined
def accumulate(
    sums: Pointer, matrix: Pointer, stride: int, columns: int, scaled: Pointer, rows: int
) -> None:
    """Add matrix.T @ scaled to `sums`, four columns at a time, in registers."""
    for column in range(0, columns, 4):
        entry, total = at(matrix, column * stride), at(sums, 8 * column)
        a, b, c, d = load(total, 0), load(total, 8), load(total, 16), load(total, 24)
        for row in range(rows):
            lanes = load(scaled, 8 * row)
            a = fused(splat(entry[row]), lanes, a)
            b = fused(splat(entry[stride + row]), lanes, b)
            c = fused(splat(entry[2 * stride + row]), lanes, c)
            d = fused(splat(entry[3 * stride + row]), lanes, d)
        store(total, 0, a)
        store(total, 8, b)
        store(total, 16, c)
        store(total, 24, d)


@kernel
def back_substitute(work: Workspace, graph: NodeGraph, width: int, index: int) -> int:
    """Bound sign * z from above for the eight `targets` of block `index`, by back-substitution.

    Leaves each column's coefficient in `coefficients` and the lines' offsets in `totals`. Returns
    the first unit whose coefficient is set; those before it are zero.
    """
    block = at(graph.blocks, BLOCK_FIELDS * index)
    matrix, stride = at(graph.weights, block[OFFSET]), block[STRIDE]
    t, signs, start = work.targets, load(work.signs, 0), block[FIRST]
    rows = (t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7])
    low, high = block[FIRST_READ], block[LAST_READ]
    of_inputs, of_units = work.coefficients, at(work.coefficients, 8 * width)
    for column in range(width):
        store(of_inputs, 8 * column, signs * gather(matrix, column * stride - start, rows))
    for unit in range(low, high):
        store(
            of_units, 8 * unit, signs * gather(matrix, (width + unit - low) * stride - start, rows)
        )
    zero = total = splat(0.0)
    if low == high:
        store(work.totals, 0, zero)
        return start
    for unit in range(high, start + 3):
        store(of_units, 8 * unit, zero)
    for earlier in range(index - 1, -1, -1):
        block = at(graph.blocks, BLOCK_FIELDS * earlier)
        first, last = block[FIRST], block[LAST]
        if last <= low:
            break
        if first >= high:
            continue
        first = max(first, low)
        used = zero
        for unit in range(first, last):
            coefficient, lines = load(of_units, 8 * unit), at(work.relaxation, 4 * unit)
            scaled = coefficient * where(
                coefficient > 0.0, splat(lines[_UPPER_SLOPE]), splat(lines[_LOWER_SLOPE])
            )
            offset = where(
                coefficient > 0.0, splat(lines[_UPPER_OFFSET]), splat(lines[_LOWER_OFFSET])
            )
            total = fused(coefficient, offset, total)
            used = used + magnitude(scaled)
            store(work.scaled, 8 * (unit - first), scaled)
        if not any_lane(used != 0.0):
            continue
        matrix, stride = at(graph.weights, block[OFFSET] + first - block[FIRST]), block[STRIDE]
        accumulate(of_inputs, matrix, stride, width, work.scaled, last - first)
        begin, count = block[FIRST_READ], block[LAST_READ] - block[FIRST_READ]
        if count:
            for unit in range(begin, low):
                store(of_units, 8 * unit, zero)
            low = min(low, begin)
            matrix = at(matrix, width * stride)
            accumulate(at(of_units, 8 * begin), matrix, stride, count, work.scaled, last - first)
    store(work.totals, 0, total)
    return low


@inlined
def _largest(work: Workspace, free: int) -> Lanes:
    """Return the maximum over the box of the bounds that a pass left."""
    total = load(work.totals, 0) + load(work.coefficients, 0)
    for axis in range(1, free + 1):
        lanes = load(work.coefficients, 8 * axis)
        total = total + fused(
            lanes, splat(work.centre[axis]), magnitude(lanes) * splat(work.radius[axis])
        )
    return total


@kernel
def add_rounding(work: Workspace, graph: NodeGraph, shape: Shape, index: int) -> None:
    """Add gamma times each row's size to the errors of a block, and bound its units' sizes."""
    block = at(graph.blocks, BLOCK_FIELDS * index)
    matrix, stride, low = at(graph.weights, block[OFFSET]), block[STRIDE], block[FIRST_READ]
    sizes = at(work.sizes, shape.width)
    for start in range(block[FIRST], block[LAST], 8):
        total, rows = splat(0.0), at(matrix, start - block[FIRST])
        for column in range(shape.free + 1):
            total = fused(magnitude(load(rows, column * stride)), splat(work.sizes[column]), total)
        for unit in range(low, block[LAST_READ]):
            entries = load(rows, (shape.width + unit - low) * stride)
            total = fused(magnitude(entries), splat(sizes[unit]), total)
        store(work.totals, 0, total)
        for unit in range(start, min(start + 8, block[LAST])):
            row, size = at(graph.units, UNIT_FIELDS * unit), work.totals[unit - start]
            steepest = max(abs(row[LEFT]), abs(row[RIGHT]))
            if not (size < _LARGEST and steepest * size < _LARGEST):
                size = math.inf
            row[ERROR] = (row[ERROR] + shape.gamma * size + _FLOOR) * (1 + shape.gamma)
            sizes[unit] = steepest * (size + row[ERROR]) + _FLOOR


@inlined
def side_of(graph: NodeGraph, bounds: Pointer, unit: int) -> int:
    """Return -1 or 1 if `unit` keeps its left or its right slope on the whole box, else 0."""
    gate, step = graph.gates[2 * unit], graph.gates[2 * unit + 1]
    if gate == NONE:
        return 1
    lower, upper = bounds[2 * gate], bounds[2 * gate + 1]
    if step != NONE:
        lower, upper = lower + min(bounds[2 * step], 0.0), upper + max(bounds[2 * step + 1], 0.0)
    return int(lower > 0) - int(upper < 0)


@inlined
def slope_of(graph: NodeGraph, unit: int, side: int) -> float:
    return graph.units[UNIT_FIELDS * unit + (RIGHT if side > 0 else LEFT)]


@inlined
def set_line(work: Workspace, unit: int, slope: float, error: float) -> None:
    """Relax a unit that is linear on the box."""
    lines = at(work.relaxation, 4 * unit)
    lines[_UPPER_SLOPE] = lines[_LOWER_SLOPE] = slope
    lines[_UPPER_OFFSET] = abs(slope) * error + _FLOOR
    lines[_LOWER_OFFSET] = -lines[_UPPER_OFFSET]
    work.gaps[unit] = 0.0


@inlined
def _relax(work: Workspace, graph: NodeGraph, bounds: Pointer, gamma: float, unit: int) -> None:
    """Enclose a unit that may take either slope between two lines.

    Its output is right * z or left * z. A chord lies beyond the larger (or smaller) of the two,
    and any slope between them gives a line through the origin on the other side. A gated unit may
    take either at any z, so it needs the chord on both sides.
    """
    row, lines = at(graph.units, UNIT_FIELDS * unit), at(work.relaxation, 4 * unit)
    lower, upper = bounds[2 * unit], bounds[2 * unit + 1]
    least, most = min(row[LEFT], row[RIGHT]), max(row[LEFT], row[RIGHT])
    pad = max(most, -least) * (row[ERROR] + gamma * (abs(upper) + abs(lower))) + _FLOOR
    below, above = max(-lower, 0.0), max(upper, 0.0)
    share = above / (above + below + _FLOOR)
    rise = (most - least) * max(share * below, (1 - share) * above)
    chord = (most - least) * share
    lean = min(max(0.5 + _LEAN * (share - 0.5), 0.0), 1.0)
    tangent = row[LEFT] + lean * (row[RIGHT] - row[LEFT])
    if graph.gates[2 * unit] != unit:
        lines[_UPPER_SLOPE], lines[_UPPER_OFFSET] = least + chord, rise + pad
        lines[_LOWER_SLOPE], lines[_LOWER_OFFSET] = most - chord, -rise - pad
        work.gaps[unit] = (most - least) * (above + below) * 0.5
    elif row[LEFT] < row[RIGHT]:
        lines[_UPPER_SLOPE], lines[_UPPER_OFFSET] = least + chord, rise + pad
        lines[_LOWER_SLOPE], lines[_LOWER_OFFSET] = tangent, -pad
        work.gaps[unit] = rise
    else:
        lines[_UPPER_SLOPE], lines[_UPPER_OFFSET] = tangent, pad
        lines[_LOWER_SLOPE], lines[_LOWER_OFFSET] = most - chord, -rise - pad
        work.gaps[unit] = rise


@inlined
def _tighten(
    work: Workspace, graph: NodeGraph, shape: Shape, bounds: Pointer, index: int, count: int
) -> None:
    """Bound the first `count` targets, up to four, on both sides, and relax them."""
    for lane in range(4):
        work.targets[lane] = work.targets[lane + 4] = work.targets[min(lane, count - 1)]
    back_substitute(work, graph, shape.width, index)
    store(work.totals, 0, _largest(work, shape.free))
    for lane in range(count):
        unit = work.targets[lane]
        row = at(graph.units, UNIT_FIELDS * unit)
        upper, lower = work.totals[lane] + row[ERROR], -work.totals[lane + 4] - row[ERROR]
        if -math.inf < upper < bounds[2 * unit + 1]:
            bounds[2 * unit + 1] = upper
        if bounds[2 * unit] < lower < math.inf:
            bounds[2 * unit] = lower
        side = side_of(graph, bounds, unit)
        if side:
            set_line(work, unit, slope_of(graph, unit, side), row[ERROR])
            continue
        _relax(work, graph, bounds, shape.gamma, unit)
        # How far each axis moves z; entry 0 is the factor that makes these add up to one.
        sensitivity, total = at(work.sensitivity, shape.width * unit), _FLOOR
        for axis in range(1, shape.free + 1):
            pair = at(work.coefficients, 8 * axis + lane)
            sensitivity[axis] = (abs(pair[0]) + abs(pair[4])) * work.radius[axis]
            total += sensitivity[axis]
        sensitivity[0] = 1 / total


@inlined
def limit_size(work: Workspace, graph: NodeGraph, width: int, bounds: Pointer, unit: int) -> None:
    """Lower the bound on a unit's magnitude to what the bounds on its input allow."""
    row = at(graph.units, UNIT_FIELDS * unit)
    size = max(abs(row[LEFT]), abs(row[RIGHT])) * max(-bounds[2 * unit], bounds[2 * unit + 1])
    if size < work.sizes[width + unit]:
        work.sizes[width + unit] = size + _FLOOR


@kernel
def bound_units(
    work: Workspace, graph: NodeGraph, shape: Shape, bounds: Pointer, fresh: bool
) -> int:
    """Tighten `bounds` and relax every unit. Return how many may still take either slope.

    The errors of a `fresh` graph do not hold its rounding yet.
    """
    # Lanes 0 to 3 bound z from above, and lanes 4 to 7 bound -z.
    for lane in range(8):
        work.signs[lane] = 1.0 if lane < 4 else -1.0
    unsettled = 0
    for index in range(graph.block_count):
        block, count = at(graph.blocks, BLOCK_FIELDS * index), 0
        if fresh:
            add_rounding(work, graph, shape, index)
        for unit in range(block[FIRST], block[LAST]):
            row, side = at(graph.units, UNIT_FIELDS * unit), side_of(graph, bounds, unit)
            if side:
                set_line(work, unit, slope_of(graph, unit, side), row[ERROR])
            else:
                work.targets[count] = unit
                count += 1
            if count == 4 or (count and unit + 1 == block[LAST]):
                if work.abort[0]:
                    return 0
                _tighten(work, graph, shape, bounds, index, count)
                count = 0
        for unit in range(block[FIRST], block[LAST]):
            unsettled += side_of(graph, bounds, unit) == 0
            if fresh:
                limit_size(work, graph, shape.width, bounds, unit)
    return unsettled


@kernel
def bound_outputs(work: Workspace, graph: NodeGraph, shape: Shape) -> None:
    """Fill `planes` with each output's linear upper bound, and `gap_shares` with what loosens it.

    Each relaxed unit's gap is shared among the coordinates that move its input (or its gate's).
    gap_shares[0] is the sum.
    """
    first, width = graph.unit_count - shape.outputs, shape.width
    for start in range(0, shape.outputs, 8):
        count = min(8, shape.outputs - start)
        for lane in range(8):
            work.targets[lane], work.signs[lane] = first + start + min(lane, count - 1), 1.0
        low = back_substitute(work, graph, width, graph.block_count - 1)
        for lane in range(count):
            plane = at(work.planes, width * (start + lane))
            for column in range(shape.free + 1):
                plane[column] = work.coefficients[8 * column + lane]
            plane[0] += work.totals[lane] + graph.units[UNIT_FIELDS * work.targets[lane] + ERROR]
        for column in range(shape.free + 1):
            store(work.coefficients, 8 * column, splat(0.0))
        for unit in range(low, first):
            if work.gaps[unit] > 0:
                _share_gap(work, graph, shape, unit)
        for lane in range(count):
            for column in range(shape.free + 1):
                work.gap_shares[width * (start + lane) + column] = work.coefficients[
                    8 * column + lane
                ]


@inlined
def _share_gap(work: Workspace, graph: NodeGraph, shape: Shape, unit: int) -> None:
    """Add what one unit loosens the outputs by to the shares, which `coefficients` holds."""
    coefficient = load(work.coefficients, 8 * (shape.width + unit))
    lines = at(work.relaxation, 4 * unit)
    offset = where(coefficient > 0.0, splat(lines[_UPPER_OFFSET]), splat(-lines[_LOWER_OFFSET]))
    gap = magnitude(coefficient) * fused(
        splat(_OFFSET_WEIGHT), offset, splat(_GAP_WEIGHT * work.gaps[unit])
    )
    store(work.coefficients, 0, load(work.coefficients, 0) + gap)
    gate = graph.gates[2 * unit]
    sensitivity = at(work.sensitivity, shape.width * (gate if work.gaps[gate] > 0 else unit))
    gap = gap * splat(sensitivity[0])
    for axis in range(1, shape.free + 1):
        total = fused(gap, splat(sensitivity[axis]), load(work.coefficients, 8 * axis))
        store(work.coefficients, 8 * axis, total)
