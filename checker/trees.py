"""Following a tree over a box. Each cut leaves two parts, and both must be closed."""

from collections.abc import Callable

import numpy as np

from lyapcert.checker.bounds import Bounds
from lyapcert.checker.pieces import exclude_in_box
from lyapcert.checker.programs import Program
from lyapcert.checker.rejection import Rejected, require, require_time
from lyapcert.core.budget import Budget
from lyapcert.core.certificate import Step, Tree
from lyapcert.core.sets import Box

MAX_DEPTH = 4096
MAX_HALVINGS = 12
"""How deep the checker splits a leaf that its bounds fail to close."""
MAX_KINKS = 16
"""The most kinks that it then enumerates, unless the leaf asks for enumeration."""
_FEW_KINKS = 3


def require_whole(tree: Tree) -> None:
    """Refuse words that are not exactly one tree, in which every part has its leaf."""
    steps = tree.astype(np.uint8) & 7
    require(bool((steps <= max(Step)).all()), "a tree has an unknown step")
    changes = (steps == Step.SPLIT).astype(np.int8) - (steps <= Step.ENUMERATE)
    waiting = np.cumsum(changes, dtype=np.int32)
    require(bool((waiting[:-1] >= 0).all()), "a tree goes on after its last leaf")
    require(len(tree) > 0 and waiting[-1] < 0, "a tree lacks a leaf, so part of its box is open")
    require(waiting.max() < MAX_DEPTH, f"a tree is more than {MAX_DEPTH} splits deep")


class Walker:
    """Checks trees, and counts the `leaves` and clipped parts, and those that it `refined`."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.leaves, self.refined = budget, 0, 0

    def follow(self, tree: Tree, root: Box, program: Program, plain: Callable[[], Program]) -> None:
        """Close `root`, starting on `program`. `plain` gives the same without secants."""
        require_whole(tree)
        free = np.flatnonzero(root.lower < root.upper)
        waiting: list[tuple[Box, Program, Bounds | None]] = [(root, program, None)]
        clipped = False
        for word in map(int, tree):
            step, upper, sixteenths, axis = word & 7, word >> 3 & 1, word >> 4 & 15, word >> 8
            box, program, bounds = waiting.pop()
            if step == Step.PLAIN:
                waiting.append((box, plain(), None))
                clipped = False
                continue
            if bounds is None or not clipped:
                bounds = self._bound(program, box, bounds)
            clipped = step == Step.CLIP
            if step in (Step.BOUND, Step.ENUMERATE):
                self._close(box, bounds, plain, asked=step == Step.ENUMERATE)
                continue
            require(1 <= axis <= len(free), "a tree cuts an axis that its box does not have")
            parts = _cut(box, free[axis - 1], sixteenths if clipped else 8)
            if clipped:
                self._close(parts[1 - upper], bounds, plain, asked=False)
            else:
                waiting.append((parts[1 - upper], program, bounds))
            waiting.append((parts[upper], program, bounds))

    def _bound(self, program: Program, box: Box, parent: Bounds | None) -> Bounds:
        require_time(self.budget)
        return Bounds(program, box, parent)

    def _close(self, box: Box, bounds: Bounds, plain: Callable[[], Program], asked: bool) -> None:
        self.leaves += 1
        self.budget.progress(f"{self.leaves:,} leaves checked")
        if not bounds.exclude(box):
            self.refined += not asked
            self._refine(box, bounds, plain, 0 if asked else MAX_HALVINGS, asked)

    def _refine(
        self, box: Box, parent: Bounds, plain: Callable[[], Program], halvings: int, asked: bool
    ) -> None:
        bounds = self._bound(parent.program, box, parent)
        if bounds.exclude(box):
            return
        free = np.flatnonzero(box.lower < box.upper)
        if halvings and len(free) and bounds.kinks > _FEW_KINKS:
            for half in _cut(box, free[halvings % len(free)], 8):
                self._refine(half, bounds, plain, halvings - 1, asked)
            return
        if bounds.program is not plain():
            bounds = self._bound(plain(), box, None)
        within_reach = asked or bounds.kinks <= MAX_KINKS
        if not (within_reach and exclude_in_box(bounds, box, self.budget)):
            fault = "the condition fails" if within_reach else "the bounds do not close"
            raise Rejected(f"{fault} on the box from {box.lower.tolist()} to {box.upper.tolist()}")


def _cut(box: Box, axis: int, sixteenths: int) -> tuple[Box, Box]:
    """Return the lower and the upper part. Rounding moves the cut, but for both parts alike."""
    lower, upper = float(box.lower[axis]), float(box.upper[axis])
    below, above = np.array(box.upper), np.array(box.lower)
    cut = lower + (upper - lower) * (sixteenths / 16)
    below[axis] = above[axis] = min(cut, upper) if cut > lower else lower
    return Box(box.lower, below), Box(above, box.upper)
