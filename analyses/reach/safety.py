"""Deciding on the true dynamics whether any trajectory enters an unsafe set.

The reachable sets clear most steps. For the others, cells are split until each is clear, while the
most threatening point of each is simulated. What that leaves open, such as a set that just touches
an obstacle, goes to the search, which is exact on piecewise linear systems.
"""

from dataclasses import dataclass, replace
from itertools import batched, islice, product

import numpy as np

from lyapcert.analyses.reach.cells import (
    Cells,
    Enclosures,
    batches,
    enclose_cells,
    round_cost,
)
from lyapcert.analyses.reach.system import ReachProblem, run, spread
from lyapcert.analyses.reach.templates import extent_of
from lyapcert.analyses.reach.witnesses import UnsafeTrajectory, ascend, confirm, query_along, unfold
from lyapcert.analyses.system.simulation import Trajectories
from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box, Polytope
from lyapcert.encoders.trajectories import UnsafeSet
from lyapcert.engines.bounds.zonotopes import Zonotopes

_WORK = 1e9
_MOST_ROUNDS = 64
_MOST_CELLS = 8192
_MOST_QUERIES = 4096
_MOST_INPUTS = 48
"""With more coordinates to split than this, the search has no hope."""
_BOXES_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Finding:
    """Whether an unsafe set is avoided, with the `violation` if not, or the `reason` if unknown."""

    verdict: Verdict
    violation: UnsafeTrajectory | None = None
    reason: str = ""


@dataclass(frozen=True, eq=False)
class _Survey:
    """Cells that may meet the unsafe set.

    Attributes:
        threats: (cells, steps + 1), at which steps.
        possible: (cells, steps, modes), the modes that may act.
        axis, ambiguous, corner: For the first threat, how to split the cell, and where in it to
            look: (cells, coordinates) numbers from -1 to 1.
    """

    cells: Cells
    threats: Bools
    possible: Bools
    axis: Ints
    ambiguous: Ints
    corner: Floats


def narrowed(
    unsafe: UnsafeSet, system: ReachProblem, sets: list[Polytope], budget: Budget
) -> UnsafeSet:
    """Return `unsafe` without the steps whose set is shown to be clear of it."""
    if not all(len(part.q) for part in unsafe.sets):
        return unsafe
    sets = [system.initial.polytope, *sets]
    known = unsafe.steps[unsafe.steps < len(sets)]
    cleared = []
    for group in batched(known.tolist(), _BOXES_AT_ONCE, strict=False):
        if budget.expired:
            break
        boxes = [extent_of(sets[step]) for step in group]
        ends = np.array([(box.lower, box.upper) for box in boxes]).transpose(1, 2, 0)
        threatens, _ = _threat(unsafe, Zonotopes.of_boxes(*ends))
        for step, box, near in zip(group, boxes, threatens, strict=True):
            if not near or (not budget.expired and _is_clear(unsafe, sets[step], box)):
                cleared.append(step)
    return replace(unsafe, steps=np.setdiff1d(unsafe.steps, cleared))


def _is_clear(unsafe: UnsafeSet, enclosure: Polytope, box: Box) -> bool:
    if unsafe.inside:
        return _are_disjoint(enclosure, unsafe.sets[0], box)
    return any(
        all(
            _are_disjoint(enclosure, Polytope(-row[None], -limit[None]), box)
            for row, limit in zip(part.P, part.q, strict=True)
        )
        for part in unsafe.sets
    )


def _are_disjoint(first: Polytope, second: Polytope, box: Box) -> bool:
    """Look for a sum of the faces that is positive on all of `box`, as in Farkas's lemma.

    Least squares proposes the multipliers, and bounds with rounding decide.
    """
    from scipy.optimize import nnls

    rows, limits = np.vstack([first.P, second.P]), np.append(first.q, second.q)
    faces = Zonotopes.of_box(box).mapped(rows, -limits)
    scaled = np.nan_to_num(faces.terms[..., 0] / faces.magnitude)
    weights, _ = nnls(scaled.T, np.eye(scaled.shape[1])[0], maxiter=100 * len(scaled))
    return bool(faces.mapped(weights[None] / faces.magnitude.T).range[0][0, 0] > 0)


def examine(system: ReachProblem, unsafe: UnsafeSet, runs: Trajectories, budget: Budget) -> Finding:
    """Decide whether every trajectory stays out of `unsafe`. `runs` are tried first."""
    if not len(unsafe.steps):
        return Finding(Verdict.PROVED)
    system = replace(system, steps=max(int(unsafe.steps[-1]), 1))
    violation = confirm(system, unsafe, runs, budget)
    if violation is None and unsafe.condition != "gap" and len(unsafe.sets[0].q):
        violation = ascend(system, unsafe, runs, budget)
    if violation is not None:
        return Finding(Verdict.REFUTED, violation)
    rng = np.random.default_rng(0)
    work, cells = _WORK, Cells.root(system)
    while True:
        survey = _survey(system, unsafe, cells, budget)
        if survey is None:
            return Finding(Verdict.UNKNOWN, reason=budget.reason)
        if not len(survey.cells):
            return Finding(Verdict.PROVED)
        if violation := confirm(system, unsafe, _probe(system, survey, rng, budget), budget):
            return Finding(Verdict.REFUTED, violation)
        work -= round_cost(system, len(cells))
        budget.progress(f"{len(survey.cells)} cells are undecided for `{unsafe.condition}`")
        cells, _ = survey.cells.split(survey.axis, survey.ambiguous, len(system.flows))
        spent = round_cost(system, len(cells)) > work or len(cells) > _MOST_CELLS
        single = (survey.cells.lower == survey.cells.upper).all() and survey.ambiguous.max() < 0
        if spent or single or cells.depth.max() > _MOST_ROUNDS:
            return _search(system, unsafe, survey, budget)


def _survey(
    system: ReachProblem, unsafe: UnsafeSet, cells: Cells, budget: Budget
) -> _Survey | None:
    """Return the cells that are not clear of `unsafe`, or None if the budget ends first."""
    threats = np.zeros((len(cells), system.steps + 1), bool)
    possible = np.zeros((len(cells), system.steps, len(system.flows)), bool)
    axis, ambiguous = np.full((2, len(cells)), -1)
    corner = np.zeros(cells.lower.shape)
    for batch in batches(system, len(cells)):
        fresh = np.ones(len(cells[batch]), bool)
        for step, now in enumerate(enclose_cells(system, cells[batch])):
            if budget.expired:
                return None
            if step:
                possible[batch, step - 1] = now.possible.T
            if step not in unsafe.steps:
                continue
            threatens, slope = _threat(unsafe, now.states)
            threats[batch, step] = threatens = threatens & now.alive
            first, fresh = fresh & threatens, fresh & ~threatens
            rows, slope = batch.start + np.flatnonzero(first), slope[: now.tracked]
            axis[rows], ambiguous[rows] = _axis(now, slope)[first], now.ambiguous[first]
            corner[rows, : now.tracked] = np.sign(np.nan_to_num(slope[:, first].T))
    kept = np.flatnonzero(threats.any(1))
    return _Survey(
        cells[kept], threats[kept], possible[kept], axis[kept], ambiguous[kept], corner[kept]
    )


def _threat(unsafe: UnsafeSet, states: Zonotopes) -> tuple[Bools, Floats]:
    """Say which enclosures may meet `unsafe`, and how each generator leads towards it."""
    members = np.arange(states.terms.shape[2])
    margins, slopes = [], []
    for part in unsafe.sets:
        rows = states.mapped(part.P, -part.q)
        ends = rows.range[0 if unsafe.inside else 1]
        margins.append(ends.max(0))
        deciding = rows.terms[:, 0] if unsafe.inside else ends
        slopes.append(rows.terms[deciding.argmax(0), 1:, members])
    slope = np.array(slopes)[np.argmin(margins, axis=0), members].T
    outside = np.min(margins, axis=0) > 0
    return (~outside, -slope) if unsafe.inside else (outside, slope)


def _axis(now: Enclosures, slope: Floats) -> Ints:
    """Halve what causes errors or, where there are none, what spreads the states the most."""
    spreads = np.abs(now.states.terms[:, 1 : 1 + now.tracked]).sum(0) + np.abs(slope)
    return np.where(now.axis >= 0, now.axis, spreads.argmax(0))


def _probe(
    system: ReachProblem, survey: _Survey, rng: np.random.Generator, budget: Budget
) -> Trajectories:
    """Simulate each cell from its centre and from its most threatening corner."""
    cells = survey.cells + survey.cells
    share = 0.5 + 0.5 * np.vstack([survey.corner, np.zeros_like(survey.corner)])
    points = ((1 - share) * cells.lower + share * cells.upper).clip(cells.lower, cells.upper)
    w = spread(system.uncertainty, rng, system.steps, len(cells))
    starts, chosen = np.hsplit(points, [system.states])
    if chosen.size:
        chosen = chosen.reshape(len(cells), -1, w.shape[2]).swapaxes(0, 1)
        w[: len(chosen)] = chosen
    return run(system, starts, w, budget, cells.modes.T)


def _search(system: ReachProblem, unsafe: UnsafeSet, survey: _Survey, budget: Budget) -> Finding:
    """Put one query for each sequence of modes that may still lead into `unsafe`."""
    from lyapcert.engines.search import decide

    step = survey.threats.any(0).argmax()
    overlap = f"the bounds at step {step} are too loose to show it, yet no failing run was found"
    inputs = system.inputs(system.steps)
    if inputs.dimension > _MOST_INPUTS:
        return Finding(Verdict.UNKNOWN, reason=overlap)
    paths = _paths(survey)
    if len(paths) > _MOST_QUERIES:
        reason = f"over {_MOST_QUERIES} sequences of modes come too close to tell"
        return Finding(Verdict.UNKNOWN, reason=reason)
    for modes, members in paths.items():
        inputs, cells = system.inputs(len(modes)), survey.cells[np.array(members)]
        shared = slice(min(len(inputs.lower), cells.lower.shape[1]))
        inputs.lower[shared] = cells.lower[:, shared].min(0)
        inputs.upper[shared] = cells.upper[:, shared].max(0)
        decision = decide([query_along(system, unsafe, modes, inputs)], budget)
        if decision.witness is not None:
            return Finding(Verdict.REFUTED, unfold(system, unsafe, modes, decision.witness.x))
        if decision.verdict != Verdict.PROVED:
            return Finding(Verdict.UNKNOWN, reason=budget.reason if budget.expired else overlap)
    return Finding(Verdict.PROVED)


def _paths(survey: _Survey) -> dict[tuple[int, ...], list[int]]:
    """Return the cells of each sequence of modes that ends in a threat, or just too many."""
    paths: dict[tuple[int, ...], list[int]] = {}
    patterns, groups = np.unique(survey.possible, axis=0, return_inverse=True)
    for group, pattern in enumerate(patterns):
        members = np.flatnonzero(groups.ravel() == group)
        choices = [np.flatnonzero(modes).tolist() for modes in pattern]
        for step in np.flatnonzero(survey.threats[members].any(0)):
            threatened = members[survey.threats[members, step]].tolist()
            for modes in islice(product(*choices[:step]), _MOST_QUERIES + 1):
                paths.setdefault(modes, []).extend(threatened)
            if len(paths) > _MOST_QUERIES:
                return paths
    return paths
