"""Cells: bundles of trajectories, enclosed from the initial box through all steps at once.

A cell is a box of *coordinates*, the initial state followed by the w of the first steps,
with the modes of some steps fixed. Splitting a cell tightens every step, since the parts are
enclosed again from the start.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.reach.system import ReachProblem
from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.sets import Polytope
from lyapcert.core.units import Smooth
from lyapcert.engines.bounds.zonotopes import Zonotopes, image, join, shares

_FREE = -1
"""In place of a mode: any whose domain holds the state."""

_DEEPEST = 200
_UNCERTAIN_COORDINATES = 64
_FREE_GENERATORS = 512
"""A batch with this many generators in all costs little more than the calls to NumPy."""
_BATCH_NUMBERS = 1_000_000


@dataclass(frozen=True, eq=False)
class Cells:
    """`lower` and `upper` are (cells, coordinates), `modes` (cells, steps), `depth` (cells,)."""

    lower: Floats
    upper: Floats
    modes: Ints
    depth: Ints

    @classmethod
    def root(cls, system: ReachProblem) -> Cells:
        """Return the one cell that holds every trajectory."""
        each = max(len(system.uncertainty.lower), 1)
        box = system.inputs(min(system.steps, _UNCERTAIN_COORDINATES // each))
        modes = np.full((1, system.steps), _FREE)
        return cls(box.lower[None], box.upper[None], modes, np.zeros(1, np.int64))

    def __len__(self) -> int:
        return len(self.depth)

    def __getitem__(self, index: Bools | Ints | slice) -> Cells:
        return Cells(self.lower[index], self.upper[index], self.modes[index], self.depth[index])

    def __add__(self, other: Cells) -> Cells:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Cells(*(np.concatenate(pair) for pair in pairs))

    def splittable(self, has_error: Bools, ambiguous: Ints) -> Bools:
        """Say at which of the (cells, steps) a split could help."""
        return np.asarray((has_error | (ambiguous >= 0)) & (self.depth[:, None] < _DEEPEST))

    def divided(
        self, error_shares: Floats, ambiguous: Ints, modes: int, halvings: Ints
    ) -> tuple[Cells, Ints]:
        """`split` each cell, and then halve its parts until that makes `halvings` in a row."""
        parts, parents, left = self, np.arange(len(self)), error_shares.copy()
        for level in range(halvings.max()):
            axis = np.where(left.any(1), left.argmax(1), -1)
            left[np.arange(len(left)), axis] /= 2
            again = (halvings[parents] > level) & ((axis[parents] >= 0) | (level == 0))
            own = parents[again]
            steps = ambiguous[own] if level == 0 else np.full(len(own), -1)
            finer, origins = parts[again].split(axis[own], steps, modes)
            parts, parents = parts[~again] + finer, np.append(parents[~again], own[origins])
        return parts, parents

    def split(self, axis: Ints, ambiguous: Ints, modes: int) -> tuple[Cells, Ints]:
        """Return the parts, and the cell that each came from.

        A cell is halved along `axis`, or takes each mode at step `ambiguous`; -1 rules either out.
        Where both are possible they take turns.
        """
        forks = (ambiguous >= 0) & ((axis < 0) | (self.depth % 2 == 1))
        counts = np.where(forks, modes, 2)
        parents = np.repeat(np.arange(len(self)), counts)
        rank = np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents]
        parts, forked = self[parents], forks[parents]
        parts.depth[:] += 1
        parts.modes[forked, ambiguous[parents[forked]]] = rank[forked]
        middle = (0.5 * parts.lower + 0.5 * parts.upper).clip(parts.lower, parts.upper)
        for side, ends in enumerate((parts.upper, parts.lower)):
            rows = np.flatnonzero(~forked & (rank == side))
            ends[rows, axis[parents[rows]]] = middle[rows, axis[parents[rows]]]
        return parts, parents


@dataclass(frozen=True, eq=False)
class Enclosures:
    """Where a batch of cells is after some steps. The arrays have one entry for each cell.

    Attributes:
        states: The enclosures. The first `tracked` generators are the cells' coordinates.
        possible: (modes, cells), the modes that may have acted in the last step.
        certain: Every point of the cell starts a real trajectory that `states` encloses.
        error_shares: (coordinates, cells), how much of the error so far each coordinate has caused.
        ambiguous: The first step at which several modes may act, or -1.
    """

    states: Zonotopes
    tracked: int
    possible: Bools
    certain: Bools
    error_shares: Floats
    ambiguous: Ints

    @property
    def alive(self) -> Bools:
        """Which cells may hold a trajectory this long."""
        return np.asarray(self.possible.any(0))

    @property
    def axis(self) -> Ints:
        """The coordinate to halve, or -1 where that would not help."""
        return np.where(self.error_shares.any(0), self.error_shares.argmax(0), -1)


def batches(system: ReachProblem, count: int) -> Iterator[slice]:
    """Divide `count` cells into batches that fit the processor's cache."""
    signals = max(flow.field.signals for flow in system.flows)
    size = max(1, _BATCH_NUMBERS // (signals * (2 * system.states + _spare(system) + 16)))
    return (slice(start, start + size) for start in range(0, count, size))


def round_cost(system: ReachProblem, cells: int) -> int:
    """Return the work of enclosing some `cells`, in units of roughly ten nanoseconds.

    The constants are fitted to timings. Work is counted, not timed, so that results are repeatable.
    """
    fields = [flow.field for flow in system.flows]
    weights = max(sum(stage.weight.size for stage in field.stages) for field in fields)
    signals = max(field.signals for field in fields) + 20 * len(fields) + 10 * system.states
    generators = Cells.root(system).lower.shape[1] // 2 + system.states + _spare(system) // 2 + 16
    stages = [stage for field in fields for stage in field.stages if stage.bends.any()]
    calls = 50_000 + sum(50_000 if isinstance(s.unit, Smooth) else 10_000 for s in stages)
    return system.steps * (calls + cells * generators * (signals + weights // 100) // 2)


def enclose_cells(system: ReachProblem, cells: Cells) -> Iterator[Enclosures]:
    """Enclose the states of `cells` at steps 0, 1, and so on to the last."""
    size, count = system.states, len(cells)
    x = Zonotopes.of_boxes(cells.lower.T[:size], cells.upper.T[:size])
    alive, certain = np.ones((2, count), bool)
    error_shares = np.zeros(cells.lower.T.shape)
    if system.entry is not None:
        x = x.mapped(system.entry.axes.T)
        alive, certain, error_shares[:size] = _meets(x, system.entry.within, size)
    now = Enclosures(x, size, alive[None], certain, error_shares, ambiguous=np.full(count, -1))
    yield now
    for step in range(system.steps):
        now = _advance(system, cells, now, step)
        yield now


def _spare(system: ReachProblem) -> int:
    """Return how many errors, and w that are no coordinates, keep generators of their own."""
    untracked = system.steps * len(system.uncertainty.lower) - _UNCERTAIN_COORDINATES
    errors = min(max(2 * system.states**2, 8), max(64, 4 * system.states))
    return errors + min(max(untracked, 0), _UNCERTAIN_COORDINATES)


def _advance(system: ReachProblem, cells: Cells, last: Enclosures, step: int) -> Enclosures:
    x, fixed = last.states, cells.modes[:, step]
    arguments, tracked = _with_uncertainty(system, cells, x, last.tracked)
    error_shares = last.error_shares.copy()
    possible, sure = np.zeros((2, len(system.flows), len(cells)), bool)
    parts = []
    for flow, domain in zip(system.flows, system.domains, strict=True):
        acts = sure[flow.mode] = last.alive & ((fixed == _FREE) | (fixed == flow.mode))
        if len(domain.q):
            meets, inside, straddle = _meets(x, domain, last.tracked)
            acts, sure[flow.mode] = acts & meets, acts & inside
            error_shares[: last.tracked] += np.where(acts & np.isfinite(straddle), straddle, 0.0)
        possible[flow.mode] = acts
        if acts.any():
            own = arguments if acts.all() else arguments.select(acts)
            successors, errors = image(flow.field, own, tracked)
            # Where a bound is infinite, what spreads the states the most is taken for the cause.
            spreads = np.nan_to_num(np.abs(own.terms[:, 1 : 1 + tracked]).sum(0), posinf=0.0)
            error_shares[:tracked, acts] += np.where(np.isfinite(errors).all(0), errors, spreads)
            parts.append((acts, successors))
    if len(parts) == 1 and parts[0][0].all():
        x = parts[0][1]
    else:
        x = join(parts) if parts else Zonotopes(arguments.terms[: len(x.terms)], x.slack)
    ambiguous = np.where((last.ambiguous < 0) & (possible.sum(0) > 1), step, last.ambiguous)
    certain = last.certain & sure.any(0)
    x = x.reduced(tracked, max(_spare(system), _FREE_GENERATORS // len(cells)))
    return Enclosures(x, tracked, possible, certain, error_shares, ambiguous)


def _meets(x: Zonotopes, polytope: Polytope, tracked: int) -> tuple[Bools, Bools, Floats]:
    """Say which enclosures may meet `polytope`, which lie in it, and what makes others straddle."""
    rows = x.mapped(polytope.P, -polytope.q)
    return *x.placed(polytope), shares(rows, np.where(rows.range[1] > 0, rows.radius, 0), tracked)


def _with_uncertainty(
    system: ReachProblem, cells: Cells, x: Zonotopes, tracked: int
) -> tuple[Zonotopes, int]:
    """Return the enclosures of (x, w), and how many of their generators are coordinates."""
    if not (size := len(system.uncertainty.lower)):
        return x, tracked
    if tracked == cells.lower.shape[1]:
        return x.beside(Zonotopes.of_box(system.uncertainty), tracked), tracked
    own = slice(tracked, tracked + size)
    return x.beside(Zonotopes.of_boxes(cells.lower.T[own], cells.upper.T[own]), tracked), own.stop
