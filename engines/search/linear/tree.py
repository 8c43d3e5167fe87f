"""The walk on a piecewise linear graph: depth-first branch and bound, with clipping."""

import math

from lyapcert.engines.search.linear.bounding import bound_outputs, bound_units
from lyapcert.engines.search.linear.clipping import choose_axis, clearance
from lyapcert.engines.search.linear.compaction import compact, room_needed
from lyapcert.engines.search.linear.layout import (
    BLOCK_FIELDS,
    ERROR,
    MAX_DEPTH,
    UNIT_FIELDS,
    NodeGraph,
    Shape,
    Workspace,
)
from lyapcert.engines.search.linear.node_lp import peak, solve_node_lp
from lyapcert.engines.search.linear.probing import probe
from lyapcert.engines.search.simd import Pointer, at, inlined, kernel
from lyapcert.engines.search.walks import (
    CLIP,
    CLOSED,
    MAX_NODES,
    MAXIMISE,
    OPEN,
    PROVE,
    REFUTE,
    SIXTEENTHS,
    SPLIT,
    STALLED,
    Goal,
    cut_point,
)

_WEIGHTS, _BLOCKS, _UNITS, _BLOCK_COUNT, _UNIT_COUNT, _WEIGHT_COUNT = range(6)
_AXIS, _PENDING, _LOGGED, _LEFT_OVER, _COST, _PATIENCE = range(6, 12)
_LEVEL = 16
_COMPACT_BELOW = 0.8
_MAX_STALLED = MAX_DEPTH // 2


@kernel
def exact_cost(kinks: int, free: int, overhead: int) -> int:
    """Estimate the time of the exact path, in nodes, from the pieces that `kinks` can make."""
    pieces = term = 1.0
    for count in range(min(kinks, free)):
        term *= (kinks - count) / (count + 1)
        pieces += term
    return int(min(overhead + pieces * 64 * 2.0 ** (0.5 * min(free, 60)), 2.0**60))


@inlined
def _graph_at(work: Workspace, level: Pointer) -> NodeGraph:
    return NodeGraph(
        at(work.weights, level[_WEIGHTS]),
        at(work.blocks, BLOCK_FIELDS * level[_BLOCKS]),
        at(work.units, UNIT_FIELDS * level[_UNITS]),
        at(work.gates, 2 * level[_UNITS]),
        level[_BLOCK_COUNT],
        level[_UNIT_COUNT],
        level[_WEIGHT_COUNT],
    )


@inlined
def _shrink_graph(
    work: Workspace, shape: Shape, level: Pointer, bounds: Pointer, unsettled: int
) -> None:
    """Compact the level's graph, if enough of it has settled and there is room."""
    graph = _graph_at(work, level)
    weights = graph.weight_count + room_needed(graph, shape.width, unsettled, shape.outputs)
    if (
        unsettled + 1 <= _COMPACT_BELOW * (graph.unit_count - shape.outputs)
        and level[_WEIGHTS] + weights <= work.capacity
        and level[_UNITS] + 2 * graph.unit_count <= work.unit_capacity
        and level[_BLOCKS] + 2 * graph.block_count <= work.block_capacity
    ):
        level[_WEIGHTS] += graph.weight_count
        level[_BLOCKS] += graph.block_count
        level[_UNITS] += graph.unit_count
        graph = compact(work, graph, shape, bounds)
        level[_BLOCK_COUNT], level[_UNIT_COUNT] = graph.block_count, graph.unit_count
        level[_WEIGHT_COUNT] = graph.weight_count


@inlined
def _count_kinks(graph: NodeGraph, bounds: Pointer) -> int:
    """Count the units whose kinks cross the box by more than rounding."""
    kinks = 0
    for unit in range(graph.unit_count):
        row = at(graph.units, UNIT_FIELDS * unit)
        if graph.gates[2 * unit] == unit:
            kinks += not min(-bounds[2 * unit], bounds[2 * unit + 1]) <= 4 * row[ERROR]
    return kinks


@inlined
def _enter(work: Workspace, shape: Shape, box: Pointer) -> None:
    """Set the centre, radius and size of each coordinate."""
    work.sizes[0] = 1.0
    for axis in range(1, shape.free + 1):
        lower, upper = box[axis], box[shape.width + axis]
        work.centre[axis], work.radius[axis] = 0.5 * (lower + upper), 0.5 * (upper - lower)
        work.sizes[axis] = max(abs(lower), abs(upper)) + 2.0**-600


@inlined
def _clip(
    work: Workspace, shape: Shape, box: Pointer, bound: float, threshold: float, logged: int
) -> int:
    """Cut from `box` the slabs that a plane closes. Return the new length of the log."""
    for row in range(shape.outputs):
        plane = at(work.planes, shape.width * row) if row else work.lagrangian
        excess = peak(work, shape.free, plane) if row else bound - threshold
        for axis in range(1, shape.free + 1):
            sixteenths = clearance(work, shape, plane, excess, box, axis)
            if sixteenths and logged < 3 * MAX_NODES:
                upper = plane[axis] > 0
                sixteenths = sixteenths if upper else SIXTEENTHS - sixteenths
                cut = cut_point(box[axis], box[shape.width + axis], sixteenths)
                box[axis if upper else shape.width + axis] = cut
                work.log[logged] = CLIP | upper << 3 | sixteenths << 4 | axis << 8
                logged += 1
    return logged


@inlined
def _descend(work: Workspace, shape: Shape, depth: int, stride: int, upper: bool) -> None:
    """Make level `depth` + 1 one half of level `depth`."""
    level, box = at(work.levels, _LEVEL * depth), at(work.boxes, 4 * shape.width * depth)
    bounds, width = at(work.bounds, stride * depth), shape.width
    for field in range(_WEIGHT_COUNT + 1):
        level[_LEVEL + field] = level[field]
    for entry in range(2 * level[_UNIT_COUNT]):
        bounds[stride + entry] = bounds[entry]
    for entry in range(2 * width):
        box[4 * width + entry] = box[entry]
    axis = level[_AXIS]
    cut = cut_point(box[axis], box[width + axis], SIXTEENTHS // 2)
    box[4 * width + (axis if upper else width + axis)] = cut


@inlined
def _leave(work: Workspace, width: int, depth: int, kind: int, logged: int, count: int) -> None:
    """Log a level as a leaf of `kind`, and hand back its box as it was before any clipping."""
    box = at(work.boxes, (4 * depth + (2 if kind == STALLED else 0)) * width)
    entry = at(work.leftovers, (2 + 2 * width) * count)
    entry[0], entry[1], work.log[logged] = kind, work.ceilings[depth], kind
    for index in range(2 * width):
        entry[2 + index] = box[index]


@inlined
def _remember(
    work: Workspace, shape: Shape, goal: Goal, depth: int, nodes: int, kinks: int
) -> None:
    """Keep what giving up at this level would need: its box before clipping, and its cost."""
    level, box = at(work.levels, _LEVEL * depth), at(work.boxes, 4 * shape.width * depth)
    for entry in range(2 * shape.width):
        box[2 * shape.width + entry] = box[entry]
    level[_COST] = exact_cost(kinks, shape.free, goal.exact_overhead)
    level[_PATIENCE] = nodes + level[_COST]
    if depth:
        level[_PATIENCE] = min(level[_PATIENCE], level[_PATIENCE - _LEVEL])


@inlined
def _start_at_root(work: Workspace, blocks: int, units: int, weights: int) -> None:
    """Make level 0 that of the whole graph, with nothing known of its units."""
    level = work.levels
    level[_WEIGHTS] = level[_BLOCKS] = level[_UNITS] = 0
    level[_BLOCK_COUNT], level[_UNIT_COUNT], level[_WEIGHT_COUNT] = blocks, units, weights
    for unit in range(units):
        work.bounds[2 * unit], work.bounds[2 * unit + 1] = -math.inf, math.inf


@inlined
def _closes(bound: float, threshold: float) -> bool:
    return bound < threshold or bound == -math.inf


@kernel
def walk(
    work: Workspace, shape: Shape, goal: Goal, blocks: int, units: int, weights: int
) -> tuple[int, int, int, float, float, bool]:
    """Search the box at level 0 on the graph at the bottom of the stacks.

    Returns the counts of nodes, log entries and leftover boxes, the best objective, a bound on the
    objective outside the leftovers, and whether it stopped to refute.

    A subtree is given up for exact arithmetic when splitting cannot go on, or once it has cost as
    much as that would.
    """
    _start_at_root(work, blocks, units, weights)
    width, stride = shape.width, 2 * units
    best, threshold, ceiling = goal.best, goal.threshold, -math.inf
    nodes = logged = left_over = depth = 0
    while depth >= 0 and nodes < goal.nodes and left_over < _MAX_STALLED:
        level, box = at(work.levels, _LEVEL * depth), at(work.boxes, 4 * width * depth)
        graph, bounds, nodes = _graph_at(work, level), at(work.bounds, stride * depth), nodes + 1
        _enter(work, shape, box)
        unsettled = bound_units(work, graph, shape, bounds, depth == 0)
        if work.abort[0]:
            break
        bound_outputs(work, graph, shape)
        bound = solve_node_lp(work, shape)
        if goal.aim != PROVE and not _closes(bound, threshold):
            best = probe(work, graph, shape, box, nodes, best)
            error = graph.units[UNIT_FIELDS * (graph.unit_count - shape.outputs) + ERROR]
            if goal.aim == REFUTE and best > threshold + error:
                return nodes, logged, left_over, best, ceiling, True
            slack = max(goal.absolute, goal.relative * abs(best), 16 * error)
            if goal.aim == MAXIMISE and threshold < best + slack < math.inf:
                threshold = best + slack
        if _closes(bound, threshold):
            ceiling, work.log[logged] = max(ceiling, bound), CLOSED
            logged, depth = logged + 1, _backtrack(work, shape, depth, stride)
            continue
        level[_LOGGED], level[_LEFT_OVER] = logged, left_over
        _remember(work, shape, goal, depth, nodes, _count_kinks(graph, bounds))
        logged = _clip(work, shape, box, bound, threshold, logged)
        ceiling = max(ceiling, threshold) if logged > level[_LOGGED] else ceiling
        axis = choose_axis(work, shape, box, threshold)
        if axis and depth < MAX_DEPTH and bound < math.inf and nodes <= level[_PATIENCE]:
            upper = work.lagrangian[axis] > 0
            work.log[logged] = SPLIT | upper << 3 | axis << 8
            level[_AXIS], level[_PENDING] = axis, -1 if upper else 1
            work.ceilings[depth + 1] = min(bound, work.ceilings[depth])
            _shrink_graph(work, shape, level, bounds, unsettled)
            _descend(work, shape, depth, stride, upper)
            logged, depth = logged + 1, depth + 1
            continue
        depth = _give_up_at(work, depth, nodes)
        level = at(work.levels, _LEVEL * depth)
        logged, left_over = level[_LOGGED], level[_LEFT_OVER]
        _leave(work, width, depth, STALLED, logged, left_over)
        logged, left_over, depth = logged + 1, left_over + 1, _backtrack(work, shape, depth, stride)
    while depth >= 0:
        _leave(work, width, depth, OPEN, logged, left_over)
        logged, left_over, depth = logged + 1, left_over + 1, _backtrack(work, shape, depth, stride)
    return nodes, logged, left_over, best, ceiling, False


@inlined
def _give_up_at(work: Workspace, depth: int, nodes: int) -> int:
    """Return the highest level that has outlasted its patience or costs little more to decide."""
    cost = work.levels[_LEVEL * depth + _COST]
    for higher in range(depth):
        level = at(work.levels, _LEVEL * higher)
        if nodes > level[_PATIENCE] or level[_COST] <= 2 * cost:
            return higher
    return depth


@inlined
def _backtrack(work: Workspace, shape: Shape, depth: int, stride: int) -> int:
    """Move to the next half that waits, and return its depth; -1 if there is none."""
    for higher in range(depth - 1, -1, -1):
        level = at(work.levels, _LEVEL * higher)
        if level[_PENDING]:
            _descend(work, shape, higher, stride, level[_PENDING] > 0)
            level[_PENDING] = 0
            return higher + 1
    return -1
