"""How the compiled search holds a graph and its own state in flat arrays.

A `NodeGraph` is the graph over one box, less the units that are linear there. Its units come in
blocks, and a block's matrix is dense, column by column, with the rows padded to a multiple of 8.
The first `width` columns are for the box's free coordinates and the constant 1; the others are for
the units `first_read` to `last_read`, padded to a multiple of 4. The last block holds the outputs,
all signed so that a negative one closes a node.
"""

from typing import Any, NamedTuple

FIRST, LAST, FIRST_READ, LAST_READ, OFFSET, STRIDE, BLOCK_FIELDS = range(7)
LEFT, RIGHT, ERROR, UNIT_FIELDS = range(4)
"""A unit's two slopes, and how far its stored row may be from its true input z."""
NONE = -1

MAX_DEPTH = 320


class NodeGraph(NamedTuple):
    """Pointers into the workspace.

    `gates` holds two units for each: the one whose input chooses its slope (itself for a plain
    unit, NONE for a linear one), and with secants the one whose input is that input's step.
    """

    weights: Any
    blocks: Any
    units: Any
    gates: Any
    block_count: int
    unit_count: int
    weight_count: int


class Workspace(NamedTuple):
    """The arrays of one thread. The first four are stacks of graphs, the whole graph lowest."""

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
    sensitivity: Any  # by unit and coordinate: how far it moves z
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
    gap_shares: Any  # by output and coordinate: share of the relaxation's gap
    tableau: Any
    owners: Any  # the constraint of the pivot row, and from `outputs` on, of each column
    scales: Any  # by output
    lagrangian: Any
    multipliers: Any
    best: Any  # the best point
    log: Any
    leftovers: Any  # by box: kind, bound, lower corner, upper corner
    abort: Any  # one flag, shared by the threads
    capacity: int
    unit_capacity: int
    block_capacity: int


class Shape(NamedTuple):
    """The sizes of a search.

    Attributes:
        free: The coordinates of the box that vary. Their columns follow that of the constant.
        width: `free` + 1, padded to a multiple of 4.
        gamma: Four times the relative rounding error of the longest sum.
    """

    free: int
    width: int
    outputs: int
    gamma: float
