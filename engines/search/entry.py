"""The one compiled entry point: searching one box of one program."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from lyapcert.core.arrays import ROUNDOFF, Floats
from lyapcert.core.sets import Box
from lyapcert.engines.search.lanes import pointers
from lyapcert.engines.search.layout import STRIDE, Shape, Workspace
from lyapcert.engines.search.programs import Program
from lyapcert.engines.search.tree import Goal, walk

_SOURCES = ("bounding", "compaction", "lanes", "layout", "mixing", "planes", "probing", "tree")


def _entry_point() -> Any:
    # numba's cache watches this file and the closure, but not the files that the kernel calls.
    texts = (Path(__file__).with_name(f"{name}.py").read_bytes() for name in _SOURCES)
    digest = hashlib.sha256(b"".join(texts)).digest()[:7]
    version = int.from_bytes(digest)

    @njit(cache=True, nogil=True, error_model="numpy")
    def run(
        work: Workspace, shape: Shape, goal: Goal, blocks: int, units: int, weights: int
    ) -> Any:
        return walk(pointers(work), shape, goal, blocks, units, weights), version

    return run


run_walk = _entry_point()


@dataclass(frozen=True, eq=False)
class Leftover:
    """A STALLED or OPEN leaf, with a bound on its objective."""

    kind: int
    bound: float
    box: Box


@dataclass(frozen=True, eq=False)
class Outcome:
    """What one walk found.

    Attributes:
        best, point: The largest objective seen, and where, if it beat the goal's.
        ceiling: A bound on the objective outside the leftovers.
        stopped: The walk stopped at `point` to refute; its log and leftovers are incomplete.
    """

    nodes: int
    log: NDArray[np.int32]
    leftovers: list[Leftover]
    best: float
    point: Floats | None
    ceiling: float
    stopped: bool


def search_box(
    work: Workspace, program: Program, box: Box, bound: float, goal: Goal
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
    answer, _ = run_walk(work, shape, goal, len(program.blocks), units, len(program.weights))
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
