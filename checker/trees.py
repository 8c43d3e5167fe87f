"""Closing boxes: following the certificate's trees to their leaves, and splitting on from there.

A tree is only a hint. Each cut leaves two parts that cover their box, and every part must be closed
by the checker's own bounds or, on a piecewise linear circuit, in exact arithmetic.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lyapcert.checker.bounds import ForwardPass
from lyapcert.checker.circuits import SMALLEST, Violation
from lyapcert.checker.duality import excluded
from lyapcert.checker.exact import Flat, excluded_exactly
from lyapcert.checker.folding import FloatCircuit
from lyapcert.checker.outcomes import Rejected, require, require_time
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.certificate import Step, Tree
from lyapcert.core.sets import Box

MAX_DEPTH = 4096
MAX_HALVINGS = 100
"""How often, for each axis, the checker halves a leaf that its bounds fail to close."""
MAX_KINKS = 16
"""The most kinks whose pieces it lists, unless the leaf asks for that."""
_BATCH_NUMBERS = 2**20
"""The size of a batch's affine forms. Smaller batches spend their time in the interpreter."""
_FEW = 48
"""A smaller batch takes no less time, so fewer boxes than this are cut more than once."""
_DAMPING, _LEAST_SCORE = 0.5, 0.03
"""A cut scales down its axis's later scores, and no score is far under the best, so that no axis is
left out for long."""
_PROBES, _PROBED_FROM = 16, 8
"""So many open boxes of a batch, once halved so often, are also bounded at their worst point."""


def require_whole(tree: Tree) -> None:
    """Refuse words that are not exactly one tree, in which every part has its leaf."""
    require(bool(((tree & 7) <= max(Step)).all()), "a tree has an unknown step")
    waiting = _waiting(tree)
    require(bool((waiting[:-1] >= 0).all()), "a tree goes on after its last leaf")
    require(len(tree) > 0 and waiting[-1] < 0, "a tree lacks a leaf, so part of its box is open")
    require(waiting.max() < MAX_DEPTH, f"a tree is more than {MAX_DEPTH} splits deep")


def count_leaves(tree: Tree) -> int:
    """Count the leaves and the clipped parts."""
    return int(np.isin(tree & 7, (Step.BOUND, Step.ENUMERATE, Step.CLIP)).sum())


def _waiting(words: Tree) -> Any:
    """After each word, the subtrees that wait for their turn; -1 at the end of a tree."""
    steps = words.astype(np.uint8) & 7
    changes = (steps == Step.SPLIT).astype(np.int8) - (steps <= Step.ENUMERATE)
    return np.cumsum(changes, dtype=np.int32)


@dataclass(frozen=True, eq=False)
class Boxes:
    """Boxes in columns.

    Attributes:
        corners: (2, n, boxes), the lower and the upper one.
        word: The place in the trees of the word that each box has, or descends from.
        cuts: (n, boxes), how often the checker has halved each axis since.
    """

    corners: Floats
    word: Ints
    cuts: Ints

    @property
    def halvings(self) -> Ints:
        return self.cuts.sum(0)

    def __len__(self) -> int:
        return len(self.word)

    def __getitem__(self, which: Any) -> Boxes:
        return Boxes(self.corners[..., which], self.word[which], self.cuts[:, which])

    def box(self, index: int) -> Box:
        return Box(*self.corners[..., index])

    @np.errstate(all="ignore")
    def cut(self, axis: Ints, share: Any) -> tuple[Boxes, Boxes]:
        """Return the lower and the upper parts. Rounding moves a cut, but for both parts alike."""
        boxes, below, above = np.arange(len(self)), self.corners.copy(), self.corners.copy()
        lower, upper = self.corners[:, axis, boxes]
        place = np.fmin(np.fmax(lower + (upper - lower) * share, lower), upper)
        below[1, axis, boxes] = above[0, axis, boxes] = place
        return replace(self, corners=below), replace(self, corners=above)


def _joined(parts: Sequence[Boxes]) -> Boxes:
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    return Boxes(*(np.concatenate(arrays, -1) for arrays in fields))


def _taken(stack: list[Boxes], count: int) -> Boxes:
    """Take up to `count` boxes off the top of `stack`."""
    parts = []
    while stack and count > 0:
        parts.append(top := stack.pop())
        if len(top) > count:
            stack.append(top[:-count])
            parts[-1] = top[-count:]
        count -= len(top)
    return _joined(parts[::-1])


def _leaves(roots: Sequence[Box], trees: Sequence[Tree], words: Tree) -> Iterator[Boxes]:
    """Yield the leaves and the clipped parts of the `trees`, which are joined in `words`."""
    starts = np.cumsum([0, *map(len, trees[:-1])])
    corners = np.array([[root.lower, root.upper] for root in roots]).transpose(1, 2, 0)
    free = corners[0] < corners[1]
    axes = np.argsort(~free, 0, stable=True)
    # A split's second subtree starts at the next word before which as many subtrees wait.
    order, second = (
        np.argsort(np.append(0, _waiting(words)[:-1]), stable=True),
        np.empty(len(words), int),
    )
    second[order[:-1]] = order[1:]
    stack = [Boxes(corners, starts, np.zeros(free.shape, np.int16))]
    while stack:
        boxes = _taken(stack, 2**14)
        step = words[boxes.word] & 7
        yield boxes[step <= Step.ENUMERATE]
        plain, boxes = boxes[step == Step.PLAIN], boxes[np.isin(step, (Step.SPLIT, Step.CLIP))]
        word, root = words[boxes.word].astype(int), np.searchsorted(starts, boxes.word, "right") - 1
        clips, upper, axis = word & 7 == Step.CLIP, word >> 3 & 1 == 1, (word >> 8) - 1
        known = (axis >= 0) & (axis < free.sum(0)[root])
        require(bool(known.all()), "a tree cuts an axis that its box does not have")
        below, above = boxes.cut(axes[axis, root], np.where(clips, word >> 4 & 15, 8) / 16)
        first = replace(boxes, corners=np.where(upper, above.corners, below.corners))
        other = replace(boxes, corners=np.where(upper, below.corners, above.corners))
        yield other[clips]
        following, other = _joined([plain, first]), other[~clips]
        parts = replace(other, word=second[other.word]), replace(following, word=following.word + 1)
        stack += filter(len, parts)


class Walker:
    """Closes boxes on the threads of `pool`, and reports progress out of `total` leaves.

    Attributes:
        leaves, refined: The leaves that were closed, and those that needed more than one bound.
    """

    def __init__(self, budget: Budget, pool: Executor, total: int) -> None:
        self.budget, self._pool, self._total = budget, pool, total
        self.leaves, self.refined = 0, 0

    def close(
        self, violation: Violation, hints: Sequence[tuple[Box, Tree]], patience: float = math.inf
    ) -> None:
        """Return only if none of the boxes holds a violation. Give up after `patience` bounds."""
        if not hints:
            return
        roots, trees = zip(*hints, strict=True)
        words, folded = np.concatenate(trees), FloatCircuit(violation.circuit, violation.rows)
        size = max(_FEW, _BATCH_NUMBERS // (folded.columns * (1 + folded.inputs)))
        bound = partial(self._bound, violation, folded, words)
        leaves, done = _leaves(roots, trees, words), 0.0
        stack: list[Boxes] = []
        while True:
            wanted, fresh = size * self.budget.threads - sum(map(len, stack)), []
            while wanted > 0 and (boxes := next(leaves, None)) is not None:
                fresh.append(boxes)
                wanted -= len(boxes)
            stack[:0] = [boxes for boxes in fresh if len(boxes)]
            batches = [_taken(stack, size) for _ in range(self.budget.threads) if stack]
            if not batches:
                break
            require_time(self.budget)
            require((patience := patience - sum(map(len, batches))) > 0, "it takes too many boxes")
            results = (self._pool.map if len(batches) > 1 else map)(bound, batches)
            for batch, (parts, refined) in zip(batches, results, strict=True):
                done += np.ldexp(1.0, -batch.halvings).sum() - np.ldexp(1.0, -parts.halvings).sum()
                self.refined += refined
                stack += [parts] if len(parts) else []
            reached = self.leaves + round(done)
            self.budget.progress(f"{min(reached, self._total):,} of {self._total:,} leaves checked")
        self.leaves += sum(map(count_leaves, trees))

    def _bound(
        self, violation: Violation, folded: FloatCircuit, words: Tree, boxes: Boxes
    ) -> tuple[Boxes, int]:
        """Return the parts that stay open, and how many leaves are cut for the first time.

        A box in which even a single point does not close is stuck: no cut can help it.
        """
        bounds = ForwardPass(folded, *boxes.corners)
        closed, scores, t = excluded(bounds.quadratics())
        stuck, remaining = np.zeros(len(boxes), bool), ~closed
        if len(deep := np.flatnonzero(remaining & (boxes.halvings >= _PROBED_FROM))):
            probed = deep[:: 1 + len(deep) // _PROBES]
            (lower, upper), share = boxes.corners[..., probed], (1 + t[:, probed]) / 2
            points = (lower * (1 - share) + upper * share).clip(lower, upper)
            stuck[probed] = ~excluded(ForwardPass(folded, points, points).quadratics())[0]
        hopeless = boxes.halvings >= MAX_HALVINGS * folded.inputs
        if remaining.any() and violation.circuit.rational:
            kinks, asked = (
                bounds.open_kinks(),
                words[boxes.word] & 7 == Step.ENUMERATE,
            )
            affordable = np.where(stuck, MAX_KINKS, boxes.halvings // folded.inputs - 1)
            affordable = np.maximum(affordable, 3 if stuck.any() else -1).clip(None, MAX_KINKS)
            for index in np.flatnonzero(remaining & (asked | (kinks <= affordable))).tolist():
                flat, box = Flat(violation, bounds.signs(index)), boxes.box(index)
                if not excluded_exactly(flat, box, self.budget):
                    raise Rejected(f"the condition fails on {_described(box)}")
                remaining[index] = False
        else:
            hopeless |= stuck
        for index in np.flatnonzero(remaining & hopeless)[:1]:
            raise Rejected(f"the bounds do not close on {_described(boxes.box(index))}")
        refined = int((remaining & (boxes.halvings == 0)).sum())
        return _halved(boxes[remaining], scores[:, remaining]), refined


def _described(box: Box) -> str:
    return f"the box from {box.lower.tolist()} to {box.upper.tolist()}"


@np.errstate(all="ignore")
def _halved(boxes: Boxes, scores: Floats) -> Boxes:
    """Cut each box where its score is highest."""
    scores = np.nan_to_num(scores)
    scores = (scores + _LEAST_SCORE * scores.max(0) + SMALLEST) * _DAMPING**boxes.cuts
    while len(boxes):
        lower, upper = boxes.corners
        middle = lower / 2 + upper / 2
        axis = np.where((lower < middle) & (middle < upper), scores, -1.0).argmax(0)
        chosen = np.arange(len(scores))[:, None] == axis
        boxes = _joined(replace(boxes, cuts=boxes.cuts + chosen).cut(axis, 0.5))
        scores = np.tile(np.where(chosen, scores * _DAMPING / 2, scores), 2)
        if 2 * len(boxes) > _FEW:
            break
    return boxes
