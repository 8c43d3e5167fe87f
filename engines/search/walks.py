"""What the two compiled searches share: the goal of a walk, its log and its outcome.

A *walk* is depth-first branch and bound on one box, for a limited number of nodes. It writes a log
of its tree in preorder. Each entry is `kind | upper << 3 | sixteenths << 4 | axis << 8`, where
`axis` counts the free coordinates from 1. A SPLIT halves the axis and is followed by two subtrees,
the upper half first if `upper` is set. A CLIP cuts at `sixteenths` of the axis and goes on with the
upper or lower part; the node's own bounds closed the other. CLOSED, STALLED and OPEN are leaves. In
a joined log, PLAIN says that the subtree after it left the query's secant form for its plain graph.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lyapcert.core.arrays import Floats
from lyapcert.core.sets import Box
from lyapcert.engines.search.simd import inlined

CLOSED, STALLED, OPEN, SPLIT, CLIP, PLAIN = range(6)
"""Splitting gave up on a STALLED leaf; an OPEN one was not reached."""

MAXIMISE, REFUTE, PROVE = range(3)

SIXTEENTHS = 16
MAX_NODES = 2**16
"""The most nodes in one walk."""


class Goal(NamedTuple):
    """When a node closes, and when the walk stops.

    A node closes below `threshold`. To MAXIMISE, the threshold follows the `best` objective, above
    it by the `absolute` or `relative` tolerance. To REFUTE, the walk stops at an objective above
    it. To PROVE, no points are tried. `exact_overhead` is the cost, in nodes, of starting exact
    arithmetic on a box.
    """

    threshold: float
    best: float
    absolute: float
    relative: float
    aim: int
    nodes: int
    exact_overhead: int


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


@inlined
def cut_point(lower: float, upper: float, sixteenths: int) -> float:
    """Return the place of a cut. A certificate's reader repeats exactly these operations."""
    return min(max(lower + (upper - lower) * (sixteenths / SIXTEENTHS), lower), upper)
