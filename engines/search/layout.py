"""How the compiled search holds a graph and its own state in flat arrays.

A *system* is a graph over one box. Its units come in blocks, and a block's matrix is dense, column
by column, with the rows padded to a multiple of 8. The first `width` columns are for the box's free
coordinates and the constant 1; the others are for the units `first_read` to `last_read`, padded to
a multiple of 4. The last block holds the outputs, all signed so that a negative one closes a node.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lyapcert.core.arrays import Floats, Ints, dense
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.rational import integer_product

FIRST, LAST, FIRST_READ, LAST_READ, OFFSET, STRIDE, BLOCK_FIELDS = range(7)
LEFT, RIGHT, ERROR, UNIT_FIELDS = range(4)
NONE = -1

MAX_DEPTH = 320
MAX_WEIGHTS = 2**24
"""The most matrix entries in one system, once dense: 128 MB."""
MAX_NODES = 2**16
"""The most nodes in one call of the kernel."""
_ARENA = 2**19
_MAX_BOXES = 2 * MAX_DEPTH


class System(NamedTuple):
    """Pointers into the workspace.

    `gates` holds two units for each: the one whose input chooses its slope (itself for a plain
    unit, NONE for a linear one), and on a chain of secants the one whose input is that input's step.
    """

    weights: Any
    blocks: Any
    units: Any
    gates: Any
    block_count: int
    unit_count: int
    weight_count: int


class Workspace(NamedTuple):
    """The arrays of one thread. The first four are stacks of systems, the whole graph lowest."""

    weights: Any
    blocks: Any
    units: Any
    gates: Any
    bounds: Any  # by depth and unit: lower and upper bound of z
    boxes: Any  # by depth: lower corner, upper corner; then both again, before clipping
    levels: Any  # by depth: the search's bookkeeping
    ceilings: Any  # by depth: the bound on the objective that the node inherits
    relaxation: Any  # by unit: upper and lower slope, upper and lower offset
    gaps: Any  # by unit: the widest gap between its two lines
    leverage: Any  # by unit and coordinate: how far it moves z
    sizes: Any  # by column: bound on its magnitude
    coefficients: Any  # by column and lane
    scaled: Any  # by unit and lane
    targets: Any  # by lane: unit
    signs: Any  # by lane
    totals: Any  # by lane
    renumber: Any  # by unit
    centre: Any
    radius: Any
    planes: Any  # by output: its linear upper bound
    blame: Any  # by output and coordinate: share of the relaxation's gap
    tableau: Any
    owners: Any  # the constraint of the pivot row, and from `outputs` on, of each column
    scales: Any  # by output
    mixture: Any
    multipliers: Any
    best: Any  # the best point
    log: Any
    leftovers: Any  # by box: kind, bound, lower corner, upper corner
    abort: Any  # one flag, shared by the threads
    capacity: int
    unit_capacity: int
    block_capacity: int


class Shape(NamedTuple):
    """The sizes of a search, and its rounding factor."""

    free: int
    width: int
    outputs: int
    gamma: float


@dataclass(frozen=True, eq=False)
class Program:
    """A query graph in the layout of a system, whose first block reads the inputs."""

    inputs: int
    outputs: int
    width: int
    weights: Floats
    blocks: Ints
    units: Floats
    gates: Ints


def compile_graph(graph: Graph, free: int, secants: bool = False) -> Program:
    """Lay out `graph` for boxes with up to `free` coordinates that are not fixed.

    With `secants`, its gated stages are read as in `Query.secant`.
    """
    width, count = _padded(free + 1, 4), len(graph.outputs)
    inputs = _selection(np.empty(0, np.int64), np.empty((graph.inputs, 0)))
    outputs = _selection(graph.outputs, np.diag(np.where(np.arange(count), -1.0, 1.0)))
    stages = [stage for stage in (inputs, *graph.stages, outputs) if stage.size]
    rows, first, offset = [], 0, 0
    for stage in stages:
        low, high = (
            (int(stage.reads.min()), int(stage.reads.max()) + 1) if len(stage.reads) else (0, 0)
        )
        stride = _padded(stage.size, 8)
        rows.append((first, first + stage.size, low, high, offset, stride))
        first, offset = first + stage.size, offset + stride * (width + _padded(high - low, 4))
    if offset > MAX_WEIGHTS:
        raise InputError(
            f"The networks are too large for the search: they take {offset:,} weights as dense "
            f"matrices, and the limit is {MAX_WEIGHTS:,}. Use a smaller network."
        )
    weights, units = np.zeros(offset), np.zeros((first, UNIT_FIELDS))
    gates = np.full((first, 2), NONE)
    for stage, (start, stop, low, high, offset, stride) in zip(stages, rows, strict=True):
        matrix = weights[offset : offset + stride * (width + high - low)].reshape(-1, stride)
        matrix[0, : stage.size] = stage.bias
        _scatter(stage, matrix[width:, : stage.size], stage.reads - low)
        units[start:stop, LEFT], units[start:stop, RIGHT] = stage.left, stage.right
        bending = np.flatnonzero(stage.bends)
        if stage.gates is None:
            gates[start + bending, 0] = start + bending
        else:
            _link(gates, start + bending, stage.gates[bending], secants)
    return Program(graph.inputs, count, width, weights, np.array(rows), units, gates)


def _link(gates: Ints, units: Ints, choosers: Ints, secants: bool) -> None:
    """Record that the inputs of `choosers` choose the slopes of `units`."""
    if (gates[choosers, 0] != choosers).any() or (gates[choosers, 1] != NONE).any():
        raise ValueError("A gate must be a plain unit that bends, with at most one secant.")
    gates[units, 0] = choosers
    if secants:
        gates[units, 1] = gates[choosers, 1] = units


def _scatter(stage: Stage, matrix: Floats, columns: Ints) -> None:
    """Write the weights of `stage`; a signal that it reads twice gets their sum, rounded once."""
    matrix[columns] = dense(stage.weight).T
    if len(set(columns.tolist())) < len(columns):
        repeated = np.flatnonzero(np.bincount(columns) > 1)
        sums, scale = integer_product(
            stage, (columns[:, None] == repeated).astype(int).astype(object)
        )
        matrix[repeated] = (sums / scale).T


def _selection(reads: Ints, weight: Floats) -> Stage:
    ones = np.ones(len(weight))
    return Stage(reads, weight, np.zeros(len(weight)), ones, ones)


def _padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def allocate(programs: list[Program], abort: Ints) -> Workspace:
    """Return a workspace in which any of `programs` can run. Unused pages are never touched."""
    units = 16 + max(len(program.units) for program in programs)
    blocks = max(len(program.blocks) for program in programs)
    width = max(program.width for program in programs)
    outputs = 8 + max(program.outputs for program in programs)
    largest = max(len(program.weights) for program in programs)
    capacity = _ARENA + largest + min(16 * largest, MAX_WEIGHTS // 2)
    depth, systems = MAX_DEPTH + 2, 32

    def floats(*shape: int) -> Floats:
        return np.empty(shape).ravel()

    def ints(*shape: int) -> Ints:
        return np.empty(shape, np.int64).ravel()

    return Workspace(
        weights=floats(capacity),
        blocks=ints(systems, blocks, BLOCK_FIELDS),
        units=floats(systems, units, UNIT_FIELDS),
        gates=ints(systems, units, 2),
        bounds=floats(depth, units, 2),
        boxes=floats(depth, 4, width),
        levels=ints(depth, 16),
        ceilings=floats(depth),
        relaxation=floats(units, 4),
        gaps=floats(units),
        leverage=floats(units, width),
        sizes=floats(width + units),
        coefficients=floats(width + units, 8),
        scaled=floats(units, 8),
        targets=ints(8),
        signs=floats(8),
        totals=floats(16),
        renumber=ints(2, units),
        centre=floats(width),
        radius=floats(width),
        planes=floats(outputs, width),
        blame=floats(outputs, width),
        tableau=floats(outputs + width, width),
        owners=ints(outputs + width),
        scales=floats(outputs),
        mixture=floats(width),
        multipliers=floats(outputs),
        best=floats(width),
        log=np.empty(4 * MAX_NODES, np.int32),
        leftovers=floats(_MAX_BOXES, 2 + 2 * width),
        abort=abort,
        capacity=capacity,
        unit_capacity=systems * units,
        block_capacity=systems * blocks,
    )
