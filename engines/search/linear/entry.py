"""The compiled entry point of the piecewise linear search: one walk on one box."""

from pathlib import Path
from typing import Any

import numpy as np

from lyapcert.core.arrays import ROUNDOFF, Floats
from lyapcert.core.builder import affine_graph
from lyapcert.core.sets import Box
from lyapcert.engines.compiling import Kernel
from lyapcert.engines.search.linear.layout import STRIDE, Shape, Workspace
from lyapcert.engines.search.linear.packing import PackedGraph, allocate, pack
from lyapcert.engines.search.linear.tree import walk
from lyapcert.engines.search.simd import pointers
from lyapcert.engines.search.walks import PROVE, Goal, Leftover, Outcome


def _run(work: Workspace, shape: Shape, goal: Goal, blocks: int, units: int, weights: int) -> Any:
    return walk(pointers(work), shape, goal, blocks, units, weights)


_SOURCES = ("bounding", "clipping", "compaction", "entry", "layout", "node_lp", "probing", "tree")
KERNEL = Kernel(_run, [Path(__file__).with_name(f"{name}.py") for name in _SOURCES])


def first_walk() -> None:
    """Search a trivial query, which makes numba load or compile the kernel."""
    program = pack(affine_graph(np.zeros((1, 1)), -1.0), 1)
    work, goal = allocate([program], np.zeros(1, np.int64)), Goal(0.0, 0.0, 0.0, 0.0, PROVE, 1, 1)
    search_box(work, program, Box(np.zeros(1), np.ones(1)), 0.0, goal)


def search_box(
    work: Workspace, program: PackedGraph, box: Box, bound: float, goal: Goal
) -> Outcome | None:
    """Search `box`, on which the objective is at most `bound`. Return None if it was aborted."""
    free, width = np.flatnonzero(box.lower < box.upper), program.width
    count, units = len(free), len(program.units)
    work.weights[: len(program.weights)] = program.weights
    work.blocks[: program.blocks.size] = program.blocks.ravel()
    work.units[: program.units.size] = program.units.ravel()
    work.gates[: program.gates.size] = program.gates.ravel()
    work.weights[: program.inputs] = box.lower
    work.weights[free] = 0.0
    work.weights[free + program.blocks[0, STRIDE] * np.arange(1, count + 1)] = 1.0
    work.boxes[1 : count + 1] = box.lower[free]
    work.boxes[width + 1 : width + count + 1] = box.upper[free]
    work.ceilings[0] = bound
    # No sum has more terms than this, and each error is charged to it up to four times.
    gamma = 4 * (units + width + 4 * program.outputs + 8) * ROUNDOFF
    shape = Shape(count, width, program.outputs, gamma)
    answer = KERNEL.run(work, shape, goal, len(program.blocks), units, len(program.weights))
    nodes, logged, left_over, best, ceiling, stopped = answer
    if work.abort[0]:
        return None

    def state(coordinates: Floats) -> Floats:
        x = box.lower.copy()
        x[free] = coordinates[1 : count + 1]
        return x

    rows = work.leftovers[: left_over * (2 + 2 * width)].reshape(left_over, 2 + 2 * width)
    leftovers = [
        Leftover(int(row[0]), float(row[1]), Box(state(row[2:]), state(row[2 + width :])))
        for row in rows
    ]
    point = state(work.best) if best > goal.best else None
    return Outcome(nodes, work.log[:logged].copy(), leftovers, best, point, ceiling, stopped)
