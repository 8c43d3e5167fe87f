"""Cells: bundles of trajectories, enclosed from the initial box through all steps at once.

A cell is a box of *coordinates*, the initial state followed by the disturbances of the first steps,
with the modes of some steps fixed. Splitting a cell tightens every step, since the parts are
enclosed again from the start.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.reach.system import System
from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.sets import Polytope
from lyapcert.engines.bounds.zonotopes import Zonotopes, join, propagate, shares

_FREE = -1
"""In place of a mode: any whose domain holds the state."""

ROUND_COST = 16
"""What one pass through the steps costs before its first cell, in cells."""

_DEEPEST = 200
_DISTURBANCE_COORDINATES = 128
_BATCH_NUMBERS = 1_000_000


@dataclass(frozen=True, eq=False)
class Cells:
    """`lower` and `upper` are (cells, coordinates), `modes` (cells, steps), `depth` (cells,)."""

    lower: Floats
    upper: Floats
    modes: Ints
    depth: Ints

    @classmethod
    def root(cls, system: System) -> Cells:
        """Return the one cell that holds every trajectory."""
        box = system.inputs(min(system.steps, _DISTURBANCE_COORDINATES // system.states))
        modes = np.full((1, system.steps), _FREE)
        return cls(box.lower[None], box.upper[None], modes, np.zeros(1, np.int64))

    def __len__(self) -> int:
        return len(self.depth)

    def __getitem__(self, index: Bools | Ints | slice) -> Cells:
        return Cells(self.lower[index], self.upper[index], self.modes[index], self.depth[index])

    def __add__(self, other: Cells) -> Cells:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Cells(*(np.concatenate(pair) for pair in pairs))

    def splittable(self, axis: Ints, fork: Ints) -> Bools:
        """Say which of the (cells, k) pieces of advice can be followed."""
        return np.asarray(((axis >= 0) | (fork >= 0)) & (self.depth[:, None] < _DEEPEST))

    def split(self, axis: Ints, fork: Ints, modes: int) -> tuple[Cells, Ints]:
        """Return the parts, and the cell that each came from.

        A cell is halved along `axis`, or takes each mode at step `fork`; -1 rules either out.
        Where both are possible they take turns.
        """
        forks = (fork >= 0) & ((axis < 0) | (self.depth % 2 == 1))
        counts = np.where(forks, modes, 2)
        parents = np.repeat(np.arange(len(self)), counts)
        rank = np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents]
        parts, forked = self[parents], forks[parents]
        parts.depth[:] += 1
        parts.modes[forked, fork[parents[forked]]] = rank[forked]
        middle = (0.5 * parts.lower + 0.5 * parts.upper).clip(parts.lower, parts.upper)
        for side, ends in enumerate((parts.upper, parts.lower)):
            rows = np.flatnonzero(~forked & (rank == side))
            ends[rows, axis[parents[rows]]] = middle[rows, axis[parents[rows]]]
        return parts, parents


@dataclass(frozen=True, eq=False)
class Stride:
    """Where a batch of cells is after some steps. The arrays have one entry for each cell.

    Attributes:
        states: The enclosures. The first `watched` generators are the cells' coordinates.
        possible: (modes, cells), the modes that may have acted in the last step.
        certain: Every point of the cell starts a real trajectory that `states` encloses.
        blame: (coordinates, cells), how much of the error so far each coordinate has caused.
        fork: The first step at which several modes may act, or -1.
    """

    states: Zonotopes
    watched: int
    possible: Bools
    certain: Bools
    blame: Floats
    fork: Ints

    @property
    def alive(self) -> Bools:
        """Which cells may hold a trajectory this long."""
        return np.asarray(self.possible.any(0))

    @property
    def axis(self) -> Ints:
        """The coordinate to halve, or -1 where that would not help."""
        blame = np.nan_to_num(self.blame, nan=1.0)
        return np.where(blame.max(0) > 0, blame.argmax(0), -1)


def batches(system: System, count: int) -> Iterator[slice]:
    """Divide `count` cells into batches that fit the processor's cache."""
    signals = max(flow.field.signals for flow in system.flows)
    size = max(1, _BATCH_NUMBERS // (signals * (2 * system.states + _spare(system) + 16)))
    return (slice(start, start + size) for start in range(0, count, size))


def cell_cost(system: System) -> int:
    """Return the work of enclosing one cell, in units of roughly ten nanoseconds."""
    fields = [flow.field for flow in system.flows]
    weights = max(sum(stage.weight.size for stage in field.stages) for field in fields)
    signals = max(field.signals for field in fields) + 20 * len(fields) + 10 * system.states
    generators = Cells.root(system).lower.shape[1] // 2 + system.states + _spare(system) // 2 + 16
    return system.steps * generators * (signals + weights // 100)


def travel(system: System, cells: Cells) -> Iterator[Stride]:
    """Enclose the states of `cells` at steps 0, 1, and so on to the last."""
    size, count = system.states, len(cells)
    x = Zonotopes.of_boxes(cells.lower.T[:size], cells.upper.T[:size])
    alive, certain = np.ones((2, count), bool)
    blame = np.zeros(cells.lower.T.shape)
    if system.entry is not None:
        x = x.mapped(system.entry.axes.T)
        alive, certain, blame[:size] = _meets(x, system.entry.within, size)
    stride = Stride(x, size, alive[None], certain, blame, fork=np.full(count, -1))
    yield stride
    for step in range(system.steps):
        stride = _advance(system, cells, stride, step)
        yield stride


def _spare(system: System) -> int:
    """Return how many errors keep generators of their own from one step to the next."""
    return int(np.clip(2 * system.states**2, 8, max(64, 4 * system.states)))


def _advance(system: System, cells: Cells, last: Stride, step: int) -> Stride:
    x, watched, fixed = last.states, last.watched, cells.modes[:, step]
    blame = last.blame.copy()
    possible, sure = np.zeros((2, len(system.flows), len(cells)), bool)
    parts = []
    for flow, domain in zip(system.flows, system.domains, strict=True):
        acts = sure[flow.mode] = last.alive & ((fixed == _FREE) | (fixed == flow.mode))
        if len(domain.q):
            meets, inside, straddle = _meets(x, domain, watched)
            acts, sure[flow.mode] = acts & meets, acts & inside
            blame[:watched] += np.where(acts, straddle, 0.0)
        possible[flow.mode] = acts
        if acts.any():
            image, errors = propagate(flow.field, x if acts.all() else x.select(acts), watched)
            blame[:watched, acts] += errors
            parts.append((acts, image))
    if parts:
        x = parts[0][1] if len(parts) == 1 and parts[0][0].all() else join(parts)
    x, watched = _disturbed(system, cells, x, watched)
    fork = np.where((last.fork < 0) & (possible.sum(0) > 1), step, last.fork)
    certain = last.certain & sure.any(0)
    return Stride(x.reduced(watched, _spare(system)), watched, possible, certain, blame, fork)


def _meets(x: Zonotopes, polytope: Polytope, watched: int) -> tuple[Bools, Bools, Floats]:
    """Say which enclosures may meet `polytope`, which lie in it, and what makes others straddle."""
    rows = x.mapped(polytope.P, -polytope.q)
    return *x.placed(polytope), shares(rows, np.where(rows.range[1] > 0, rows.radius, 0), watched)


def _disturbed(system: System, cells: Cells, x: Zonotopes, watched: int) -> tuple[Zonotopes, int]:
    if system.disturbance is None:
        return x, watched
    if watched == cells.lower.shape[1]:
        box = system.disturbance
        return x.plus(Zonotopes.of_boxes(box.lower[:, None], box.upper[:, None]), watched), watched
    own = slice(watched, watched + system.states)
    return x.plus(Zonotopes.of_boxes(cells.lower.T[own], cells.upper.T[own]), watched), own.stop
