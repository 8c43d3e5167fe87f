"""Deciding on the true dynamics whether any trajectory meets a hazard.

Cells are split until each is clear of the hazard, while the most threatening point of each is
simulated. What that leaves open, such as a set that just touches an obstacle, goes to the search,
which settles ties exactly.
"""

from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np

from lyapcert.analyses.reach.cells import (
    ROUND_COST,
    Cells,
    Stride,
    batches,
    cell_cost,
    travel,
)
from lyapcert.analyses.reach.system import System, spread
from lyapcert.analyses.reach.witnesses import Violation, confirm, query_along, unfold
from lyapcert.analyses.system.simulation import Trajectories, simulate
from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box
from lyapcert.encoders.trajectories import Hazard
from lyapcert.engines.bounds.zonotopes import Zonotopes

_WORK = 1e9
_MOST_ROUNDS = 64
_MOST_CELLS = 8192
_MOST_QUERIES = 4096
_BOXES_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Finding:
    """Whether a hazard is avoided, with the `violation` if not, or the `reason` if unknown."""

    verdict: Verdict
    violation: Violation | None = None
    reason: str = ""


@dataclass(frozen=True, eq=False)
class _Survey:
    """Cells that may meet the hazard.

    Attributes:
        threats: (cells, steps + 1), at which steps.
        possible: (cells, steps, modes), the modes that may act.
        axis, fork, corner: For the first threat, how to split the cell, and where in it to look:
            (cells, coordinates) numbers from -1 to 1.
    """

    cells: Cells
    threats: Bools
    possible: Bools
    axis: Ints
    fork: Ints
    corner: Floats


def narrowed(hazard: Hazard, boxes: list[Box]) -> Hazard:
    """Return `hazard` without the steps whose enclosing box, from step 0 on, is clear of it."""
    if not all(len(part.q) for part in hazard.sets):
        return hazard
    ends = np.array([(box.lower, box.upper) for box in boxes]).transpose(1, 2, 0)
    threatens = np.concatenate(
        [
            _threat(hazard, Zonotopes.of_boxes(*ends[..., first : first + _BOXES_AT_ONCE]))[0]
            for first in range(0, len(boxes), _BOXES_AT_ONCE)
        ]
    )
    return replace(hazard, steps=np.setdiff1d(hazard.steps, np.flatnonzero(~threatens)))


def examine(system: System, hazard: Hazard, runs: Trajectories, budget: Budget) -> Finding:
    """Decide whether every trajectory stays out of `hazard`. `runs` are tried first."""
    if not len(hazard.steps):
        return Finding(Verdict.PROVED)
    system = replace(system, steps=max(int(hazard.steps[-1]), 1))
    if violation := confirm(system, hazard, runs):
        return Finding(Verdict.REFUTED, violation)
    rng = np.random.default_rng(0)
    allowance = _WORK / cell_cost(system)
    cells = Cells.root(system)
    while True:
        survey = _survey(system, hazard, cells, budget)
        if survey is None:
            return Finding(Verdict.UNKNOWN, reason=budget.reason)
        if not len(survey.cells):
            return Finding(Verdict.PROVED)
        if violation := confirm(system, hazard, _probe(system, survey, rng)):
            return Finding(Verdict.REFUTED, violation)
        allowance -= len(cells) + ROUND_COST
        budget.progress(f"{len(survey.cells)} cells are undecided for `{hazard.condition}`")
        cells, _ = survey.cells.split(survey.axis, survey.fork, len(system.flows))
        spent = len(cells) > min(allowance, _MOST_CELLS) or cells.depth.max() > _MOST_ROUNDS
        if spent or ((survey.cells.lower == survey.cells.upper).all() and survey.fork.max() < 0):
            return _search(system, hazard, survey, budget)


def _survey(system: System, hazard: Hazard, cells: Cells, budget: Budget) -> _Survey | None:
    """Return the cells that are not clear of `hazard`, or None if the budget ends first."""
    threats = np.zeros((len(cells), system.steps + 1), bool)
    possible = np.zeros((len(cells), system.steps, len(system.flows)), bool)
    axis, fork = np.full((2, len(cells)), -1)
    corner = np.zeros(cells.lower.shape)
    for batch in batches(system, len(cells)):
        fresh = np.ones(len(cells[batch]), bool)
        for step, stride in enumerate(travel(system, cells[batch])):
            if budget.expired:
                return None
            if step:
                possible[batch, step - 1] = stride.possible.T
            if step not in hazard.steps:
                continue
            threatens, slope = _threat(hazard, stride.states)
            threats[batch, step] = threatens = threatens & stride.alive
            first, fresh = fresh & threatens, fresh & ~threatens
            rows, slope = batch.start + np.flatnonzero(first), slope[: stride.watched]
            axis[rows], fork[rows] = _axis(stride, slope)[first], stride.fork[first]
            corner[rows, : stride.watched] = np.sign(np.nan_to_num(slope[:, first].T))
    kept = np.flatnonzero(threats.any(1))
    return _Survey(cells[kept], threats[kept], possible[kept], axis[kept], fork[kept], corner[kept])


def _threat(hazard: Hazard, states: Zonotopes) -> tuple[Bools, Floats]:
    """Say which enclosures may meet `hazard`, and how each generator leads towards it."""
    members = np.arange(states.terms.shape[2])
    margins, slopes = [], []
    for part in hazard.sets:
        rows = states.mapped(part.P, -part.q)
        ends = rows.range[0 if hazard.inside else 1]
        margins.append(ends.max(0))
        deciding = rows.terms[:, 0] if hazard.inside else ends
        slopes.append(rows.terms[deciding.argmax(0), 1:, members])
    slope = np.array(slopes)[np.argmin(margins, axis=0), members].T
    outside = np.min(margins, axis=0) > 0
    return (~outside, -slope) if hazard.inside else (outside, slope)


def _axis(stride: Stride, slope: Floats) -> Ints:
    """Halve what causes errors or, where there are none, what spreads the states the most."""
    spreads = np.abs(stride.states.terms[:, 1 : 1 + stride.watched]).sum(0) + np.abs(slope)
    return np.where(stride.axis >= 0, stride.axis, spreads.argmax(0))


def _probe(system: System, survey: _Survey, rng: np.random.Generator) -> Trajectories:
    """Simulate each cell from its centre and from its most threatening corner."""
    cells = survey.cells + survey.cells
    share = 0.5 + 0.5 * np.vstack([survey.corner, np.zeros_like(survey.corner)])
    points = ((1 - share) * cells.lower + share * cells.upper).clip(cells.lower, cells.upper)
    starts, *chosen = points.reshape(len(cells), -1, system.states).transpose(1, 0, 2)
    pushes = None
    if system.disturbance is not None:
        pushes = spread(system.disturbance, rng, system.steps, len(cells))
        pushes[: len(chosen)] = np.reshape(chosen, (-1, *starts.shape))
    wishes = cells.modes.T
    return simulate(system.flows, starts, system.steps, disturbance=pushes, wishes=wishes, seed=rng)


def _search(system: System, hazard: Hazard, survey: _Survey, budget: Budget) -> Finding:
    """Put one query for each sequence of modes that may still lead into `hazard`."""
    from lyapcert.engines.search import decide

    paths = _paths(survey)
    if len(paths) > _MOST_QUERIES:
        reason = f"over {_MOST_QUERIES} sequences of modes come too close to tell"
        return Finding(Verdict.UNKNOWN, reason=reason)
    for modes, members in paths.items():
        inputs, cells = system.inputs(len(modes)), survey.cells[np.array(members)]
        shared = slice(min(len(inputs.lower), cells.lower.shape[1]))
        inputs.lower[shared] = cells.lower[:, shared].min(0)
        inputs.upper[shared] = cells.upper[:, shared].max(0)
        decision = decide([query_along(system, hazard, modes, inputs)], budget)
        if decision.witness is not None:
            return Finding(Verdict.REFUTED, unfold(system, hazard, modes, decision.witness.x))
        if decision.verdict != Verdict.PROVED:
            return Finding(Verdict.UNKNOWN, reason=decision.reason)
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
