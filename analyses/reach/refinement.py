"""The default method: one branch and bound over cells serves every face of every step.

A face's proved position is the furthest that any cell's enclosure reaches. A cell is split while it
reaches beyond what real trajectories are known to attain.
"""

import math
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from lyapcert.analyses.reach.cells import Cells, batches, enclose_cells, round_cost
from lyapcert.analyses.reach.system import ReachProblem
from lyapcert.analyses.reach.templates import RotatedBox, attained, slabs, template, widths
from lyapcert.analyses.system.simulation import Trajectories
from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.sets import Polytope

_DEFAULT_WORK = 4e8
_STORED_NUMBERS = 20_000_000
_SMALLEST_ROUND = 64
_LEG_TOLERANCE = 0.01
_ASTRAY = 0.5
"""The overshoot, as a share of the set's width, at which shorter legs are tried too."""


@dataclass(frozen=True, eq=False)
class _Frontier:
    """Cells, with their (cells, steps, faces) supports and (cells, steps) advice on splitting."""

    cells: Cells
    supports: Floats
    axis: Ints
    ambiguous: Ints

    def __getitem__(self, index: Bools | Ints) -> _Frontier:
        return _Frontier(
            self.cells[index], self.supports[index], self.axis[index], self.ambiguous[index]
        )

    def __add__(self, other: _Frontier) -> _Frontier:
        return _Frontier(
            self.cells + other.cells,
            np.concatenate([self.supports, other.supports]),
            np.concatenate([self.axis, other.axis]),
            np.concatenate([self.ambiguous, other.ambiguous]),
        )

    def worst(self, reached: Floats, states: int) -> tuple[Floats, Ints]:
        """Return each cell's largest overshoot that a split could lessen, and its step."""
        excess = ((self.supports - reached) / widths(reached, states)).max(2)
        helps = (self.supports[:, :, 0] > -np.inf) & self.cells.splittable(
            self.axis, self.ambiguous
        )
        excess = np.where(helps, np.nan_to_num(excess, nan=np.inf), 0.0)
        return excess.max(1), excess.argmax(1)


@dataclass(frozen=True, eq=False)
class _Faces:
    """The directions of each step, and the (steps, faces) supports known to be `attained`."""

    directions: Floats
    attained: Floats

    @classmethod
    def of(cls, runs: Trajectories, budget: Budget) -> _Faces:
        starts, *clouds = runs.states
        directions = np.tile(template(starts, starts), (len(clouds), 1, 1))
        reached = np.full((len(clouds), 2 * directions.shape[1]), -np.inf)
        for step, cloud in enumerate(clouds):
            directions[step] = template(starts, cloud)
            reached[step] = attained(directions[step], cloud)
            if budget.expired:
                break
        return cls(directions, reached)

    def bound(self, system: ReachProblem, cells: Cells, known: Floats, budget: Budget) -> _Frontier:
        """Tighten the `known` supports of `cells`, as far as the budget allows."""
        axis, ambiguous = np.full((2, len(cells), system.steps), -1)
        for batch in batches(system, len(cells)):
            steps = enclose_cells(system, cells[batch])
            next(steps)
            for step, now in enumerate(steps):
                along = now.states.mapped(self.directions[step])
                least, most = along.range
                supports = np.where(now.alive, np.vstack([most, -least]), -np.inf)
                known[batch, step] = np.minimum(known[batch, step], supports.T)
                axis[batch, step], ambiguous[batch, step] = now.axis, now.ambiguous
                # At the best corner of a cell, only the other generators can pull a state back.
                spanned = np.abs(along.terms[:, 1 : 1 + now.tracked]).sum(1)
                sure = supports - np.tile(2 * (along.radius - spanned), (2, 1))
                best = np.fmax.reduce(sure[:, now.certain], axis=1, initial=-np.inf)
                self.attained[step] = np.fmax(self.attained[step], best)
                if budget.expired:
                    return _Frontier(cells, known, axis, ambiguous)
        return _Frontier(cells, known, axis, ambiguous)


def enclose(
    system: ReachProblem, runs: Trajectories, budget: Budget, tolerance: float | None
) -> list[Polytope]:
    """Return a polytope for each step, with faces within `tolerance` of the set's width if it can.

    Without a tolerance it aims at the default one, and stops after a fixed amount of work. The
    list ends where the budget or the range of float64 does.
    """
    faces = _Faces.of(runs, budget.within(0.25 * budget.remaining))
    work = _DEFAULT_WORK if tolerance is None else math.inf
    tolerance = tolerance or system.default_tolerance
    supports = _refine(system, faces, tolerance, work, budget.within(0.7 * budget.remaining))
    excess = (supports - faces.attained) / widths(faces.attained, system.states)
    astray = np.flatnonzero(~(excess.max(1) <= _ASTRAY))
    if len(astray):
        _relay(system, faces, supports, max(1, int(astray[0]) // 2), budget)
    finite = takewhile(lambda row: np.isfinite(row).all(), supports)
    return [slabs(*pair) for pair in zip(faces.directions, finite, strict=False)]


def _relay(
    system: ReachProblem, faces: _Faces, supports: Floats, length: int, budget: Budget
) -> None:
    """Tighten `supports` in legs of `length` steps, each starting from the set before it.

    This forgets how the states of a set came about, but keeps the cells few where disturbances or
    free modes would multiply them at every step.
    """
    for first in range(length, system.steps, length):
        if budget.expired or not np.isfinite(supports[first - 1]).all():
            return
        span = slice(first, first + length)
        entry = RotatedBox.around(faces.directions[first - 1], supports[first - 1])
        leg = replace(system, initial=entry.box, steps=len(supports[span]), entry=entry)
        own = _Faces(faces.directions[span], faces.attained[span].copy())
        work = _DEFAULT_WORK * leg.steps / system.steps
        supports[span] = np.minimum(supports[span], _refine(leg, own, _LEG_TOLERANCE, work, budget))


def _refine(
    system: ReachProblem, faces: _Faces, tolerance: float, work: float, budget: Budget
) -> Floats:
    """Return the proved (steps, faces) supports."""
    overhead = round_cost(system, 0)
    each = round_cost(system, 1) - overhead
    settled = np.full(faces.attained.shape, -np.inf)
    frontier = faces.bound(system, Cells.root(system), -settled[None], budget)
    while work > 0 and frontier.supports.size < _STORED_NUMBERS and not budget.expired:
        worst, steps = frontier.worst(faces.attained, system.states)
        loose = worst > tolerance
        if not loose.any():
            break
        settled = np.maximum(settled, frontier.supports[~loose].max(0, initial=-np.inf))
        order = np.argsort(-worst)[: loose.sum()]
        budget.progress(f"{len(order)} cells reach up to {worst.max():.2%} beyond known states")
        count = int(min(max(_SMALLEST_ROUND, len(order) // 4), work / each / 2 + 1))
        chosen = order[:count]
        at = chosen, steps[chosen]
        parts, parents = frontier.cells[chosen].split(
            frontier.axis[at], frontier.ambiguous[at], len(system.flows)
        )
        known = frontier.supports[chosen[parents]]
        frontier = frontier[order[count:]] + faces.bound(system, parts, known, budget)
        work -= overhead + each * len(parts)
    return np.maximum(settled, frontier.supports.max(0, initial=-np.inf))
