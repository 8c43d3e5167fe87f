"""The walk on a smooth graph: depth-first branch and bound, on the top eight boxes of the stack."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from lyapcert.core import functions
from lyapcert.core.arrays import ROUNDOFF
from lyapcert.core.builder import affine_graph
from lyapcert.core.errors import InputError
from lyapcert.core.sets import Box
from lyapcert.engines.compiling import Kernel
from lyapcert.engines.search.quadratic.assembly import Instructions, assemble
from lyapcert.engines.search.quadratic.forward import enclose, forward
from lyapcert.engines.search.quadratic.layout import (
    BENDING,
    CENTRE,
    ERROR,
    FLOOR,
    GRADIENT,
    LINEAR,
    LOWER,
    POINT,
    SCORE,
    SIZE,
    UPPER,
    VECTORS,
    Context,
    adjoints,
    record,
    vector,
)
from lyapcert.engines.search.quadratic.node_qp import SCRATCH_QUADRATICS, bound_boxes
from lyapcert.engines.search.simd import (
    WIDTH,
    Pointer,
    aligned,
    at,
    gather,
    inlined,
    lane_of,
    maximum,
    pointers,
    splat,
)
from lyapcert.engines.search.walks import (
    CLOSED,
    MAXIMISE,
    OPEN,
    PROVE,
    REFUTE,
    SIXTEENTHS,
    SPLIT,
    STALLED,
    Goal,
    Leftover,
    Outcome,
    cut_point,
)

MAX_CURVED_AXES = 16
"""With more free coordinates than this, the bounds are planes."""
MAX_CUBIC_AXES = 8
"""With more than this, third-order terms are bounded unit by unit."""
MAX_BYTES = 2**30
"""The most memory for the records of one walk."""
_MAX_OPEN = 2**12
"""A walk ends when this many boxes wait."""


@inlined
def _enter(c: Context) -> None:
    """Fill the records of the inputs from the boxes of the batch."""
    b, step = c.batch, 2 * c.inputs
    rows = (
        b[0] * step,
        b[1] * step,
        b[2] * step,
        b[3] * step,
        b[4] * step,
        b[5] * step,
        b[6] * step,
        b[7] * step,
    )
    axis = 0
    for index in range(c.inputs):
        x = record(c, index)
        lower, upper = gather(c.boxes, index, rows), gather(c.boxes, c.inputs + index, rows)
        for other in range(c.axes):
            x[LINEAR + other] = splat(0.0)
        x[CENTRE], x[ERROR] = lower + 0.5 * (upper - lower), splat(0.0)
        if axis < c.axes and c.free[axis] == index:
            radius = maximum(upper - x[CENTRE], x[CENTRE] - lower)
            x[LINEAR + axis] = radius * (1 + 4 * ROUNDOFF)
            vector(c, BENDING)[axis] = splat(0.0)
            axis += 1
        enclose(c, x, lower, upper)


@inlined
def _choose_axis(c: Context, box: Pointer, lane: int) -> int:
    """Return the free coordinate to halve, or -1 if none can be."""
    chosen, highest = -1, -1.0
    for axis in range(c.axes):
        index = c.free[axis]
        lower, upper = box[index], box[c.inputs + index]
        if (
            upper - lower > c.finest[index]
            and lower < cut_point(lower, upper, SIXTEENTHS // 2) < upper
        ):
            score = lane_of(vector(c, SCORE)[axis], lane) + 1e-9 * lane_of(
                vector(c, BENDING)[axis], lane
            )
            # A slight pull towards the axes that were split least keeps any from starving.
            share = (upper - lower) / (c.boxes[c.inputs + index] - c.boxes[index])
            score = (score + FLOOR) * math.sqrt(math.sqrt(share))
            if score > highest or chosen < 0:
                chosen, highest = axis, score
    return chosen


@inlined
def _split(c: Context, node: int, axis: int, upper: bool, child: int) -> None:
    """Make the nodes `child` and the next the halves of `node`, the upper one first if `upper`."""
    step, index = 2 * c.inputs, c.free[axis]
    box, first, second = (
        at(c.boxes, step * node),
        at(c.boxes, step * child),
        at(c.boxes, step * (child + 1)),
    )
    for entry in range(step):
        first[entry] = second[entry] = box[entry]
    cut = cut_point(box[index], box[c.inputs + index], SIXTEENTHS // 2)
    first[index if upper else c.inputs + index] = second[c.inputs + index if upper else index] = cut
    c.entries[node], c.children[node] = SPLIT | upper << 3 | (axis + 1) << 8, child
    c.entries[child] = c.entries[child + 1] = OPEN
    c.ceilings[child] = c.ceilings[child + 1] = c.ceilings[node]


@inlined
def _keep_point(c: Context, lane: int) -> None:
    for index in range(c.inputs):
        c.best[index] = lane_of(record(c, index)[CENTRE], lane)
    for axis in range(c.axes):
        x = record(c, c.free[axis])
        place = x[CENTRE] + x[LINEAR + axis] * vector(c, POINT)[axis]
        c.best[c.free[axis]] = min(
            max(lane_of(place, lane), lane_of(x[LOWER], lane)), lane_of(x[UPPER], lane)
        )


@inlined
def _normalise(c: Context) -> None:
    """Scale BENDING to a sum of one."""
    bending, total = vector(c, BENDING), splat(FLOOR)
    for axis in range(c.axes):
        total += bending[axis]
    for axis in range(c.axes):
        bending[axis] /= total


@inlined
def _list_nodes(c: Context) -> int:
    """Put the nodes on the stack in preorder, and return their number."""
    waiting, count, depth = c.path, 0, 1
    waiting[0] = 0
    while depth:
        node = c.stack[count] = waiting[depth - 1]
        count, depth = count + 1, depth - 1
        if c.entries[node] & 7 == SPLIT:
            waiting[depth], waiting[depth + 1] = c.children[node] + 1, c.children[node]
            depth += 2
    return count


def _walk(arrays: Context, goal: Goal) -> tuple[int, int, float, float, bool]:
    """Search the box of node 0, until one box stalls at the most.

    Returns the counts of nodes bounded and made, the best objective, a bound on the objective
    outside the leftovers, and whether it stopped to refute.
    """
    c = pointers(arrays)
    best, threshold, ceiling = goal.best, goal.threshold, -math.inf
    for signal in range(c.signals):
        for field in range(c.curved_axes + 1):
            adjoints(c, record(c, signal))[field] = splat(0.0)
    c.stack[0], c.entries[0] = 0, OPEN
    nodes, made, waiting, stalled = 0, 1, 1, False
    while 0 < waiting < _MAX_OPEN and nodes < goal.nodes and not stalled and not c.abort[0]:
        count = min(waiting, WIDTH)
        waiting -= count
        for lane in range(WIDTH):
            c.batch[lane] = c.stack[waiting + min(lane, count - 1)]
        _enter(c)
        forward(c, c.constants if nodes else 0, c.instructions)
        _normalise(c)
        bounds, values = bound_boxes(c, threshold)
        nodes += count
        for lane in range(count if goal.aim != PROVE else 0):
            if lane_of(values, lane) > best:
                best = lane_of(values, lane)
                _keep_point(c, lane)
                if goal.aim == MAXIMISE:
                    rounding = 64 * lane_of(record(c, c.outputs[0])[SIZE], lane) * c.gamma
                    slack = max(goal.absolute, goal.relative * abs(best), min(rounding, abs(best)))
                    threshold = max(threshold, best + slack)
        if goal.aim == REFUTE and best > threshold:
            return nodes, 0, best, ceiling, True
        for lane in range(count):
            node, bound = c.batch[lane], lane_of(bounds, lane)
            if bound < threshold or bound == -math.inf:
                ceiling, c.entries[node] = max(ceiling, bound), CLOSED
                continue
            if bound < c.ceilings[node]:
                c.ceilings[node] = bound
            axis = _choose_axis(c, at(c.boxes, 2 * c.inputs * node), lane)
            if axis < 0:
                c.entries[node], stalled = STALLED, True
                continue
            _split(c, node, axis, lane_of(vector(c, POINT)[axis], lane) > 0, made)
            c.stack[waiting], c.stack[waiting + 1] = made + 1, made
            made, waiting = made + 2, waiting + 2
    return nodes, _list_nodes(c), best, ceiling, False


_SOURCES = ("backward", "elementary", "forward", "layout", "node_qp", "tree")
KERNEL = Kernel(
    _walk, [Path(functions.__file__), *(Path(__file__).with_name(f"{n}.py") for n in _SOURCES)]
)


def first_walk() -> None:
    """Search a trivial query, which makes numba load or compile the kernel."""
    program = assemble(affine_graph(np.zeros((1, 1)), -1.0), np.zeros(1))
    goal = Goal(0.0, 0.0, 0.0, 0.0, PROVE, 1, 1)
    search_box(np.zeros(1, np.int64), program, Box(np.zeros(1), np.ones(1)), 0.0, goal)


def search_box(
    abort: Any, program: Instructions, box: Box, bound: float, goal: Goal
) -> Outcome | None:
    """Search `box`, on which the objective is at most `bound`. Return None if it was aborted."""
    c = _context(abort, program, box, 2 * (goal.nodes + WIDTH) + 1)
    c.boxes[0], c.ceilings[0] = (box.lower, box.upper), bound
    nodes, made, best, ceiling, stopped = KERNEL.run(c, goal)
    if abort[0]:
        return None
    order = c.stack[:made]
    log = c.entries[order]
    left = order[(log == OPEN) | (log == STALLED)]
    rows = zip(c.entries[left].tolist(), c.ceilings[left].tolist(), c.boxes[left], strict=True)
    leftovers = [Leftover(kind, top, Box(*corners)) for kind, top, corners in rows]
    point = c.best if best > goal.best else None
    return Outcome(nodes, log, leftovers, best, point, ceiling, stopped)


def _context(abort: Any, program: Instructions, box: Box, room: int) -> Context:
    """Allocate a walk that makes up to `room` nodes. Unused pages are never touched."""
    free, inputs = np.flatnonzero(box.lower < box.upper), len(box.lower)
    axes, signals, outputs = len(free), len(program.numbers), len(program.outputs)
    curved = axes if axes <= MAX_CURVED_AXES else 0
    cubic = axes if axes <= MAX_CUBIC_AXES else 0
    # An odd stride spreads one field of many records over the whole of the processor's cache.
    stride, length = (LINEAR + axes + 1 + curved) | 1, GRADIENT + (2 + curved) * axes
    if 8 * WIDTH * stride * signals > MAX_BYTES:
        raise InputError(
            f"The networks are too large for the search: {signals:,} signals of {axes:,} inputs "
            f"need more than its limit of {MAX_BYTES >> 20:,} MiB. Use a smaller network."
        )
    return Context(
        code=program.code,
        columns=program.columns,
        weights=program.weights,
        magnitudes=program.magnitudes,
        numbers=program.numbers,
        outputs=program.outputs,
        ends=program.ends,
        partial=program.partial,
        fixed=program.fixed,
        fixed_count=len(program.fixed),
        records=aligned(stride * signals),
        quadratics=aligned(length * (outputs + SCRATCH_QUADRATICS)),
        cubic=aligned(cubic**3),
        vectors=aligned(VECTORS * axes),
        free=np.ascontiguousarray(free),
        finest=program.finest,
        boxes=np.empty((room, 2, inputs)),
        ceilings=np.empty(room),
        entries=np.empty(room, np.int32),
        children=np.empty(room, np.int64),
        stack=np.empty(room, np.int64),
        path=np.empty(room, np.int64),
        rests=np.zeros(len(program.code), np.int64),
        batch=np.empty(WIDTH, np.int64),
        best=np.empty(inputs),
        abort=abort,
        inputs=inputs,
        signals=signals,
        constants=program.constants,
        instructions=len(program.code),
        output_count=outputs,
        partial_count=len(program.partial),
        axes=axes,
        curved_axes=curved,
        cubic_axes=cubic,
        stride=stride,
        length=length,
        gamma=4 * (program.longest_sum + 2 * axes + outputs + 16) * ROUNDOFF,
    )
