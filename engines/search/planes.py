"""What the outputs' linear bounds say about a box: closing it, shrinking it and splitting it.

A state matters only if every plane is >= 0 there. A plane holds its constant, then one slope for
each free coordinate, and has room in it for the rounding of being evaluated.
"""

import math

from lyapcert.engines.search.lanes import Pointer, at, kernel
from lyapcert.engines.search.layout import Shape, Workspace

SIXTEENTHS = 16


@kernel
def peak(work: Workspace, free: int, plane: Pointer) -> float:
    """Return the maximum of `plane` over the box."""
    total = plane[0]
    for axis in range(1, free + 1):
        total += plane[axis] * work.centre[axis] + abs(plane[axis]) * work.radius[axis]
    return total


@kernel
def _size(work: Workspace, free: int, plane: Pointer) -> float:
    total = 0.0
    for column in range(free + 1):
        total += abs(plane[column]) * work.sizes[column]
    return total


@kernel
def mix(work: Workspace, shape: Shape) -> float:
    """Bound the objective where the constraints hold, by adding multiples of their planes.

    Any multipliers >= 0 give a bound; these come from exact line searches. The sum is left in
    `mixture`. Returns -inf if the constraints cannot hold.
    """
    free, mixture = shape.free, work.mixture
    for column in range(free + 1):
        mixture[column] = work.planes[column]
    for row in range(1, shape.outputs):
        work.multipliers[row] = 0.0
        if peak(work, free, at(work.planes, shape.width * row)) < 0:
            return -math.inf
    size = _size(work, free, mixture)
    for _ in range(1 if shape.outputs <= 2 else 3):
        moved = False
        for row in range(1, shape.outputs):
            plane = at(work.planes, shape.width * row)
            step = _line_search(work, free, plane, work.multipliers[row])
            if step != 0:
                moved = True
                work.multipliers[row] += step
                size += abs(step) * _size(work, free, plane)
                for column in range(free + 1):
                    mixture[column] += step * plane[column]
        if not moved:
            break
    mixture[0] += shape.gamma * size
    return peak(work, free, mixture)


@kernel
def _line_search(work: Workspace, free: int, plane: Pointer, multiplier: float) -> float:
    """Return the multiple of `plane`, at least -`multiplier`, that lowers the mixture's peak most."""
    middle, spread, slope = plane[0], 0.0, 0.0
    for axis in range(1, free + 1):
        middle += plane[axis] * work.centre[axis]
        spread += abs(work.mixture[axis]) * work.radius[axis]
        slope += abs(plane[axis]) * work.radius[axis]
    if multiplier == 0 and middle >= slope:
        return 0.0
    best, lowest = 0.0, spread
    for axis in range(free + 1):
        step = max(-work.mixture[axis] / plane[axis], -multiplier) if axis else -multiplier
        if step != 0 and abs(step) < math.inf:
            total = step * middle
            for other in range(1, free + 1):
                total += abs(work.mixture[other] + step * plane[other]) * work.radius[other]
            if total < lowest:
                best, lowest = step, total
    return best


@kernel
def cut_point(lower: float, upper: float, sixteenths: int) -> float:
    """Return the place of a cut. A certificate's reader repeats exactly these operations."""
    return min(max(lower + (upper - lower) * (sixteenths / SIXTEENTHS), lower), upper)


@kernel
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


@kernel
def choose_axis(work: Workspace, shape: Shape, box: Pointer, threshold: float) -> int:
    """Return the coordinate to halve, or 0 if none can be.

    It follows the output that is nearest to closing the box, measured against what splitting can
    remove from its bound.
    """
    free, width = shape.free, shape.width
    row, nearest = 0, math.inf
    for other in range(shape.outputs if shape.outputs > 1 else 0):
        plane, gap = at(work.planes, width * other), work.blame[width * other]
        distance = (peak(work, free, plane) - (0.0 if other else threshold)) / gap
        if distance < nearest:
            row, nearest = other, distance
    best, highest = 0, -1.0
    for axis in range(1, free + 1):
        lower, upper = box[axis], box[width + axis]
        if lower < cut_point(lower, upper, SIXTEENTHS // 2) < upper:
            shrunk = 0.5 * (upper - lower) / work.radius[axis]
            slope = abs(work.planes[width * row + axis]) * work.radius[axis]
            score = (work.blame[width * row + axis] + work.knobs[0] * slope) * shrunk
            if nearest == math.inf and work.blame[0] == 0:
                score = upper - lower
            if score > highest:
                best, highest = axis, score
    return best
