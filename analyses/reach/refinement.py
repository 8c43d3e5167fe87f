"""The default method: one branch and bound over cells serves every face of every step.

A face's proved position is the furthest that any cell's enclosure reaches. A cell is split while it
reaches beyond what real trajectories are known to attain.

Disturbances and free switching multiply the cells at every step, so over a long horizon the sets
are also carried on in *segments*, each of which starts afresh from the set before it. Once a
segment ends inside the set that it started from, its sets hold for all later steps.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from lyapcert.analyses.reach.cells import Cells, batches, enclose_cells, round_cost
from lyapcert.analyses.reach.system import ReachProblem
from lyapcert.analyses.reach.templates import RotatedBox, attained, slabs, template, widths
from lyapcert.analyses.system.simulation import Trajectories
from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.sets import Polytope

_DEFAULT_WORK = 3e8
"""In the units of `round_cost`: a few seconds."""
_DOUBLINGS = 3
"""The work is spent in stages, each as large as all before it, until one gains little."""
_LEAST_GAIN = 4
"""What a stage must take off the faces of some step on average, in tolerances."""
_FEWEST_STEPS = 16
_FEWEST_ROUNDS = 12
"""One tree spans no more steps than the default work can pass through this often."""
_STORED_NUMBERS = 20_000_000
_MOST_HALVINGS = 7
"""Of one cell in one round."""
_LOOSE = 0.5
"""The overshoot, as a share of the set's width, at which a new segment begins."""
_SEGMENT_TOLERANCE = 0.01
_SEGMENT_ROUNDS = 6
"""A segment gets at least the work of this many passes: with less, its sets tend to diverge."""
_GROWN = 1.1
"""After a segment that gained nothing, the next starts where a set is this much wider."""
_LOOK_AHEAD = 4096
"""The most steps that are skipped at once in that way."""
_WIDENINGS = 3
_SETTLED = 0.02
"""The share of its width by which a set may still change, and is widened to be invariant."""


@dataclass(frozen=True, eq=False)
class _Frontier:
    """Cells, with their (cells, steps, faces) supports and the advice of `Enclosures` by step."""

    cells: Cells
    supports: Floats
    error_shares: Floats
    ambiguous: Ints

    def __getitem__(self, index: Bools | Ints) -> _Frontier:
        return _Frontier(*(part[index] for part in vars(self).values()))

    def __add__(self, other: _Frontier) -> _Frontier:
        _, *arrays = zip(vars(self).values(), vars(other).values(), strict=True)
        return _Frontier(self.cells + other.cells, *map(np.concatenate, arrays))

    def worst(self, reached: Floats, states: int) -> tuple[Floats, Ints]:
        """Return each cell's largest overshoot that a split could lessen, and its step."""
        helps = self.cells.splittable(self.error_shares.any(2), self.ambiguous)
        helps &= self.supports[:, :, 0] > -np.inf
        excess = np.where(helps, _overshoot(self.supports, reached, states), 0.0)
        return excess.max(1), excess.argmax(1)


def _overshoot(supports: Floats, reached: Floats, states: int) -> Floats:
    """Return, for each step, how far a face lies beyond `reached` as a share of that width."""
    return np.nan_to_num(((supports - reached) / widths(reached, states)).max(-1), nan=np.inf)


@dataclass(frozen=True, eq=False)
class _Faces:
    """The directions of each step, with (steps, faces) supports that are `attained` or `proved`."""

    directions: Floats
    attained: Floats
    proved: Floats

    @classmethod
    def of(cls, runs: Trajectories, budget: Budget) -> _Faces:
        starts, *clouds = runs.states
        directions = np.tile(template(starts, starts), (len(clouds), 1, 1))
        reached = np.full((len(clouds), 2 * directions.shape[1]), -np.inf)
        proved = -reached
        for step, cloud in enumerate(clouds):
            directions[step] = template(starts, cloud)
            reached[step] = attained(directions[step], cloud)
            if budget.expired:
                break
        return cls(directions, reached, proved)

    def __getitem__(self, steps: slice) -> _Faces:
        """Return a view, through which these faces can be tightened."""
        return _Faces(self.directions[steps], self.attained[steps], self.proved[steps])

    @property
    def upright(self) -> Bools:
        """Which faces lie across a coordinate."""
        _, count, states = self.directions.shape
        return np.arange(2 * count) % count < states

    @property
    def sides(self) -> Floats:
        """The (steps, n) sides of each set's box."""
        return np.add(*np.hsplit(self.proved[:, self.upright], 2))

    def gained(self, before: Floats, share: float) -> bool:
        """Whether the faces of some step have moved in by this `share` of its width, on average."""
        moved = (before - self.proved) / widths(self.proved, self.directions.shape[2])
        return not moved.mean(1).max() < share

    @property
    def overshoot(self) -> Floats:
        return _overshoot(self.proved, self.attained, self.directions.shape[2])

    @property
    def steady(self) -> bool:
        """Whether the first half of these steps spans about the same box as the second half."""
        early, late = (half.max(0) for half in np.array_split(self.proved[:, self.upright], 2))
        return bool((np.abs(early - late) <= _SETTLED * np.tile(self.sides[-1], 2)).all())

    def tight_steps(self) -> int:
        """Return the number of steps before the first loose one."""
        return int(np.append(self.overshoot > _LOOSE, True).argmax())

    def bound(self, system: ReachProblem, cells: Cells, known: Floats, budget: Budget) -> _Frontier:
        """Tighten the `known` supports of `cells`, as far as the budget allows."""
        ambiguous = np.full((len(cells), system.steps), -1)
        error_shares = np.zeros((*ambiguous.shape, cells.lower.shape[1]))
        for batch in batches(system, len(cells)):
            steps = enclose_cells(system, cells[batch])
            next(steps)
            for step, now in enumerate(steps):
                along = now.states.mapped(self.directions[step])
                least, most = along.range
                supports = np.where(now.alive, np.vstack([most, -least]), -np.inf)
                known[batch, step] = np.minimum(known[batch, step], supports.T)
                error_shares[batch, step] = now.error_shares.T
                ambiguous[batch, step] = now.ambiguous
                # At the best corner of a cell, only the other generators can pull a state back.
                spanned = np.abs(along.terms[:, 1 : 1 + now.tracked]).sum(1)
                sure = supports - np.tile(2 * (along.radius - spanned), (2, 1))
                best = np.fmax.reduce(sure[:, now.certain], axis=1, initial=-np.inf)
                self.attained[step] = np.fmax(self.attained[step], best)
                if budget.expired:
                    return _Frontier(cells, known, error_shares, ambiguous)
                if (supports == np.inf).all():
                    break
        return _Frontier(cells, known, error_shares, ambiguous)


class _Tree:
    """The cells of one stretch of steps. It tightens `faces` in place."""

    def __init__(self, system: ReachProblem, faces: _Faces, budget: Budget) -> None:
        self._system, self._faces = system, faces
        self._overhead = round_cost(system, 0)
        self._each = round_cost(system, 1) - self._overhead
        self._spent = self._overhead
        self._closed = np.full(faces.proved.shape, -np.inf)
        self._open = faces.bound(system, Cells.root(system), faces.proved[None].copy(), budget)
        self._publish()

    def refine(self, tolerance: float, work: float, budget: Budget) -> bool:
        """Split cells until `work` is spent in all. Return whether any is left to split."""
        system, faces = self._system, self._faces
        while self._spent < work and not budget.expired:
            cells = self._open
            np.minimum(cells.supports, faces.proved, out=cells.supports)
            worst, steps = cells.worst(faces.attained, system.states)
            loose = worst > tolerance
            if not loose.any() or cells.supports.size > _STORED_NUMBERS:
                return False
            self._closed = np.maximum(self._closed, cells.supports[~loose].max(0, initial=-np.inf))
            order = np.argsort(-worst)[: loose.sum()]
            budget.progress(f"{len(order)} cells reach up to {worst.max():.2%} beyond known states")
            # A round makes at least as many cells as cost what the round itself does.
            room = max(self._overhead // self._each, 16)
            room = int(max(room, min(len(order) / 2, (work - self._spent) / self._each)))
            chosen = order[: room // 2]
            needed = np.log2(worst[chosen] / tolerance).clip(1, _MOST_HALVINGS)
            halvings = np.minimum(needed.round(), np.log2(room // len(chosen))).astype(int)
            at = chosen, steps[chosen]
            parts, parents = cells.cells[chosen].divided(
                cells.error_shares[at], cells.ambiguous[at], len(system.flows), halvings
            )
            known = cells.supports[chosen[parents]]
            self._open = cells[order[len(chosen) :]] + faces.bound(system, parts, known, budget)
            self._spent += self._overhead + self._each * len(parts)
            self._publish()
        return True

    def _publish(self) -> None:
        furthest = np.maximum(self._closed, self._open.supports.max(0, initial=-np.inf))
        np.minimum(self._faces.proved, furthest, out=self._faces.proved)


def enclose(
    system: ReachProblem, runs: Trajectories, budget: Budget, tolerance: float | None
) -> list[Polytope]:
    """Return a polytope for each step, with faces within `tolerance` of the set's width if it can.

    Without a tolerance it aims at the default one, and stops once more work gains little. The list
    ends where the budget or the range of float64 does.
    """
    faces = _Faces.of(runs, budget.within(0.25 * budget.remaining))
    head = replace(system, steps=min(system.steps, _longest(system)))
    aim = tolerance or system.default_tolerance
    share = 1.0 if head.steps == system.steps else 0.5
    _refine_in_stages(head, faces[: head.steps], aim, budget.within(share * budget.remaining))
    if head.steps < system.steps:
        _Tree(system, faces, budget)  # Where the loop is nearly linear, one cell is enough.
        _in_segments(system, faces, head.steps, _DEFAULT_WORK / 2 / head.steps, budget)
    if tolerance is not None:
        _Tree(system, faces, budget).refine(tolerance, math.inf, budget)
    count = np.append(np.isfinite(faces.proved).all(1), False).argmin()
    return list(map(slabs, faces.directions[:count], faces.proved[:count], strict=True))


def _longest(system: ReachProblem) -> int:
    """Return the most steps that one tree may span."""
    each = round_cost(system, 0) / system.steps
    return max(int(_DEFAULT_WORK / _FEWEST_ROUNDS / each), _FEWEST_STEPS)


def _refine_in_stages(system: ReachProblem, faces: _Faces, aim: float, budget: Budget) -> None:
    tree, segments_help = _Tree(system, faces, budget), True
    for stage in range(-_DOUBLINGS, 1):
        work, before = _DEFAULT_WORK * 2.0**stage, faces.proved.copy()
        unfinished = tree.refine(aim, work, budget)
        if segments_help and (tight := faces.tight_steps()) < system.steps:
            from_tree = faces.proved.copy()
            _in_segments(system, faces, max(tight // 2, 1), work / 2 / system.steps, budget)
            segments_help = faces.gained(from_tree, _LEAST_GAIN * aim)
        if not (unfinished and faces.gained(before, _LEAST_GAIN * aim)):
            return


def _in_segments(
    system: ReachProblem, faces: _Faces, first: int, work: float, budget: Budget
) -> None:
    """Tighten the faces from step `first` on, with `work` for each step.

    A segment forgets how the states of a set came about, which a long one pays for least. So the
    next one is twice as long if this one stayed tight, and otherwise as long as it did.
    """
    length, longest = first, min(_longest(system), system.steps)
    tried = 0
    while first < system.steps and not budget.expired:
        entry, own = faces[first - 1 : first], faces[first : first + length]
        if not np.isfinite(entry.proved).all():
            break
        # These states may be attained from the entry, though not from the initial set.
        own, before = replace(own, attained=own.attained.copy()), own.proved.copy()
        _segment(system, entry.directions[0], entry.proved[0], own, work, budget)
        tight = max(own.tight_steps(), 1)
        first += tight
        rest = faces[first - 1 : first - 1 + _LOOK_AHEAD]
        if not own.gained(before, _SEGMENT_TOLERANCE / 10):
            # What was known is as good as a fresh start, until the sets grow or fall behind.
            sides, overshoot = rest.sides, rest.overshoot
            worse = (sides > _GROWN * sides[0]).any(1) | (overshoot > _GROWN * overshoot[0] + 1)
            first += max(int(np.append(worse, True).argmax()) - 1, 0)
        elif tried + longest <= first < system.steps - longest:
            tried = first
            if faces[first - longest : first].steady and _settle(
                system, faces[first - 1 :], tight, work, budget
            ):
                return
        length = min(2 * length, longest) if tight == length else tight


def _segment(
    system: ReachProblem,
    directions: Floats,
    supports: Floats,
    faces: _Faces,
    work: float,
    budget: Budget,
) -> None:
    """Tighten `faces` for the steps that follow the set `slabs(directions, supports)`."""
    entry = RotatedBox.around(directions, supports)
    segment = replace(system, initial=entry.box, steps=len(faces.proved), entry=entry)
    work = max(work * segment.steps, _SEGMENT_ROUNDS * round_cost(segment, 0))
    _Tree(segment, faces, budget).refine(_SEGMENT_TOLERANCE, work, budget)


def _settle(system: ReachProblem, rest: _Faces, length: int, work: float, budget: Budget) -> bool:
    """If the first set of `rest`, widened a little, returns into itself, bound all by its tube."""
    directions, supports, upright = rest.directions[0], rest.proved[0], rest.upright
    margin = _SETTLED * widths(supports, system.states)
    for _ in range(_WIDENINGS):
        supports = supports + margin
        tube = _Faces(
            np.tile(directions, (length, 1, 1)),
            np.tile(rest.attained[0], (length, 1)),
            np.full((length, len(supports)), np.inf),
        )
        _segment(system, directions, supports, tube, work, budget)
        if (tube.proved[-1] <= supports).all():
            later = rest[1:]
            later.proved[:, ~upright] = np.inf
            np.minimum(later.proved, np.resize(tube.proved, later.proved.shape), out=later.proved)
            later.directions[:], later.attained[:] = directions, rest.attained[0]
            return True
        supports = np.maximum(supports, tube.proved[-1])
        if not np.isfinite(supports).all():
            break
    return False
