"""Domain clipping and branching: where the outputs' planes let a box shrink, and where to split it.

A state matters only if every plane is >= 0 there. A plane holds its constant, then one slope for
each free coordinate, and has room in it for the rounding of being evaluated.
"""

import math

from lyapcert.engines.search.linear.layout import Shape, Workspace
from lyapcert.engines.search.linear.node_lp import peak
from lyapcert.engines.search.simd import Pointer, at, inlined
from lyapcert.engines.search.walks import SIXTEENTHS, cut_point


@inlined
def clearance(
    work: Workspace, shape: Shape, plane: Pointer, excess: float, box: Pointer, axis: int
) -> int:
    """Return how many sixteenths of `axis`, from the plane's low end, lie below its threshold.

    `excess` is the plane's peak over that threshold. What is kept of the axis drops by at least
    `excess` along the plane; that is tested on the rounded cut itself.
    """
    slope, lower, upper = plane[axis], box[axis], box[shape.width + axis]
    drop = abs(slope) * (upper - lower)
    if not drop > 1.25 * excess:
        return 0
    sixteenths = min(int(SIXTEENTHS * (1 - excess / drop) - 0.01), SIXTEENTHS - 1)
    cut = cut_point(lower, upper, sixteenths if slope > 0 else SIXTEENTHS - sixteenths)
    kept = upper - cut if slope > 0 else cut - lower
    return sixteenths if abs(slope) * kept * (1 - shape.gamma) > excess else 0


@inlined
def choose_axis(work: Workspace, shape: Shape, box: Pointer, threshold: float) -> int:
    """Return the coordinate to halve, or 0 if none can be.

    It follows the output that is nearest to closing the box, measured against what splitting can
    remove from its bound.
    """
    free, width = shape.free, shape.width
    row, nearest = 0, math.inf
    for other in range(shape.outputs if shape.outputs > 1 else 0):
        plane, gap = at(work.planes, width * other), work.gap_shares[width * other]
        distance = (peak(work, free, plane) - (0.0 if other else threshold)) / gap
        if distance < nearest:
            row, nearest = other, distance
    best, highest, start = 0, -1.0, at(work.boxes, 2 * width)
    for axis in range(1, free + 1):
        lower, upper = box[axis], box[width + axis]
        if lower < cut_point(lower, upper, SIXTEENTHS // 2) < upper:
            slope = abs(work.planes[width * row + axis])
            rate = work.gap_shares[width * row + axis] / work.radius[axis] + 0.1 * slope + 2.0**-600
            # A slight pull towards the axes that were split least keeps any from starving.
            share = (upper - lower) / (start[width + axis] - start[axis])
            score = rate * (upper - lower) * math.sqrt(math.sqrt(share))
            if score > highest:
                best, highest = axis, score
    return best
