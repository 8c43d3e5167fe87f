"""Laying out a graph for the compiled search, and allocating the arrays that it runs in."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from lyapcert.core.arrays import Bools, Floats, Ints, dense
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage, piecewise_linear
from lyapcert.core.rational import integer_product
from lyapcert.core.units import Secant, Sloped, TwoSlope
from lyapcert.engines.search.linear.layout import (
    BLOCK_FIELDS,
    LEFT,
    MAX_DEPTH,
    NONE,
    RIGHT,
    UNIT_FIELDS,
    Workspace,
)
from lyapcert.engines.search.walks import MAX_NODES

MAX_WEIGHTS = 2**24
"""The most matrix entries in one graph, once dense: 128 MB."""
_ARENA = 2**19
_MAX_BOXES = 2 * MAX_DEPTH


@dataclass(frozen=True, eq=False)
class PackedGraph:
    """A query graph in the layout of a `NodeGraph`, whose first block reads the inputs."""

    inputs: int
    outputs: int
    width: int
    weights: Floats
    blocks: Ints
    units: Floats
    gates: Ints

    @property
    def cost(self) -> int:
        """The time of one node, in weights."""
        return len(self.weights)


def pack(graph: Graph, free: int) -> PackedGraph:
    """Lay out `graph` for boxes with up to `free` coordinates that are not fixed."""
    if graph.smooth:
        piecewise_linear(graph, "A linear bound")
    # Secants are not `Sloped`, since no other engine reads them.
    own = cast(tuple[Stage[Sloped | Secant], ...], graph.stages)
    width, count = _padded(free + 1, 4), len(graph.outputs)
    signs = -np.eye(count)
    signs[0, 0] = 1.0
    outputs: Stage[Sloped | Secant] = Stage(
        graph.outputs, signs, np.zeros(count), TwoSlope.identity(count)
    )
    stages = [stage for stage in (*own, outputs) if stage.size]
    stride = _padded(graph.inputs, 8)
    blocks, first, size = [(0, graph.inputs, 0, 0, 0, stride)], graph.inputs, stride * width
    for stage in stages:
        reads, stride = stage.reads.tolist(), _padded(stage.size, 8)
        low, high = (min(reads), max(reads) + 1) if reads else (0, 0)
        blocks.append((first, first + stage.size, low, high, size, stride))
        first, size = first + stage.size, size + stride * (width + _padded(high - low, 4))
    if size > MAX_WEIGHTS:
        raise InputError(
            f"The networks are too large for the search: they take {size:,} weights as dense "
            f"matrices, and the limit is {MAX_WEIGHTS:,}. Use a smaller network."
        )
    weights, units = np.zeros(size), np.zeros((first, UNIT_FIELDS))
    for stage, (_, _, low, high, offset, stride) in zip(stages, blocks[1:], strict=True):
        matrix = weights[offset : offset + stride * (width + high - low)].reshape(-1, stride)
        matrix[0, : stage.size] = stage.bias
        _scatter(stage, matrix[width:, : stage.size], low)
    units[: graph.inputs, LEFT] = units[: graph.inputs, RIGHT] = 1.0
    units[graph.inputs :, LEFT] = np.concatenate([stage.unit.left for stage in stages])
    units[graph.inputs :, RIGHT] = np.concatenate([stage.unit.right for stage in stages])
    gates = _gates(own, graph.spans, units[:, LEFT] != units[:, RIGHT])
    return PackedGraph(graph.inputs, count, width, weights, np.array(blocks), units, gates)


def _gates(stages: Sequence[Stage[Sloped | Secant]], spans: Sequence[slice], bends: Bools) -> Ints:
    """Return `NodeGraph.gates`."""
    gates = np.full((len(bends), 2), NONE)
    gates[bends, 0] = bends.nonzero()[0]
    for stage, span in zip(stages, spans, strict=True):
        if stage.unit.gates is None:
            continue
        units, choosers = span.start + bends[span].nonzero()[0], stage.unit.gates[bends[span]]
        if (gates[choosers, 0] != choosers).any() or (gates[choosers, 1] != NONE).any():
            raise ValueError("A gate must be a plain unit that bends, with at most one secant.")
        gates[units, 0] = choosers
        if isinstance(stage.unit, Secant):
            gates[units, 1] = gates[choosers, 1] = units
    return gates


def _scatter(stage: Stage, matrix: Floats, low: int) -> None:
    """Write the weights of `stage`; a signal that it reads twice gets their sum, rounded once."""
    columns, reads = stage.reads - low, stage.reads.tolist()
    repeats = 1 if len(set(reads)) == len(reads) else max(Counter(reads).values())
    if repeats == 2 and "weight" not in stage.exact:
        with np.errstate(over="ignore"):
            np.add.at(matrix, columns, dense(stage.weight).T)
        return
    matrix[columns] = dense(stage.weight).T
    if repeats > 1:
        repeated = np.flatnonzero(np.bincount(columns) > 1)
        choices = (columns[:, None] == repeated).astype(int).astype(object)
        sums, scale = integer_product(stage, choices)
        matrix[repeated] = (sums / scale).T


def _padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def allocate(programs: list[PackedGraph], abort: Ints) -> Workspace:
    """Return a workspace in which any of `programs` can run. Unused pages are never touched."""
    units = 16 + max(len(program.units) for program in programs)
    blocks = max(len(program.blocks) for program in programs)
    width = max(program.width for program in programs)
    outputs = 8 + max(program.outputs for program in programs)
    largest = max(len(program.weights) for program in programs)
    capacity = _ARENA + largest + min(16 * largest, MAX_WEIGHTS // 2)
    depth, graphs = MAX_DEPTH + 2, 32

    def floats(*shape: int) -> Floats:
        return np.empty(shape).ravel()

    def ints(*shape: int) -> Ints:
        return np.empty(shape, np.int64).ravel()

    return Workspace(
        weights=floats(capacity),
        blocks=ints(graphs, blocks, BLOCK_FIELDS),
        units=floats(graphs, units, UNIT_FIELDS),
        gates=ints(graphs, units, 2),
        bounds=floats(depth, units, 2),
        boxes=floats(depth, 4, width),
        levels=ints(depth, 16),
        ceilings=floats(depth),
        relaxation=floats(units, 4),
        gaps=floats(units),
        sensitivity=floats(units, width),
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
        gap_shares=floats(outputs, width),
        tableau=floats(outputs + width, width),
        owners=ints(outputs + width),
        scales=floats(outputs),
        lagrangian=floats(width),
        multipliers=floats(outputs),
        best=floats(width),
        log=np.empty(4 * MAX_NODES, np.int32),
        leftovers=floats(_MAX_BOXES, 2 + 2 * width),
        abort=abort,
        capacity=capacity,
        unit_capacity=graphs * units,
        block_capacity=graphs * blocks,
    )
