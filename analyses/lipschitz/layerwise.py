"""The closed form: an ellipsoid of increments, carried through one stage at a time.

A matrix P stands for the claim that (c @ ds)**2 <= c @ P @ c for every c, where ds is the change in
the signals still to be read, when the input moves by 1 in the 2-norm. On a plain network this is
ECLipsE-Fast: LipSDP with multipliers chosen by a formula. Skip connections only enlarge P.
"""

import math
from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.lipschitz.slopes import Slopes, middle_and_radius
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.definite import is_negative_definite, largest_eigenvalue
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.rounding import FLOOR, growth, magnitude, stage_magnitudes, upward

LARGEST_WIDTH = 4096
"""The most signals that P may cover."""


@dataclass(frozen=True)
class Rule:
    """How multipliers are chosen.

    Attributes:
        ease: At 1, no stage does worse than its norm. Less is usually tighter in a deep network.
        by_unit: Each unit's multiplier follows its own scale. Otherwise a stage shares one.
    """

    ease: float = 1.0
    by_unit: bool = False


RULES = (Rule(), Rule(0.4, True), Rule(0.4), Rule(1.0, True), Rule(0.15, True))


@dataclass(frozen=True, eq=False)
class Ellipsoid:
    """The matrix P of the outputs, and the reciprocal of the multiplier used at each signal."""

    shape: Floats
    allowances: Floats

    @property
    def constant(self) -> float:
        """A proved Lipschitz constant."""
        return float(upward(np.sqrt(max(largest_eigenvalue(self.shape), 0.0))))


def survivors(graph: Graph) -> list[Ints]:
    """Return, for each stage, the earlier signals that are still needed after it."""
    last = np.full(graph.signals, -1)
    for index, stage in enumerate(graph.stages):
        last[stage.reads] = index
    last[graph.outputs] = len(graph.stages)
    return [np.flatnonzero(last[: span.start] > i) for i, span in enumerate(graph.spans)]


def sweep_flops(graph: Graph) -> float:
    """Return the rough cost of a sweep: infinite if it would pass `LARGEST_WIDTH`."""
    widths = [len(kept) + s.size for kept, s in zip(survivors(graph), graph.stages, strict=True)]
    if max([graph.inputs, *widths]) > LARGEST_WIDTH:
        return math.inf
    return sum(20.0 * width**3 for width in widths)


def sweep(slopes: Slopes, rule: Rule, budget: Budget) -> Ellipsoid | None:
    """Return the ellipsoid of the outputs, or None if it overflows or the budget ends."""
    graph = slopes.graph
    signals, shape = np.arange(graph.inputs), np.eye(graph.inputs)
    allowances = np.zeros(graph.signals)
    for stage, span, kept in zip(graph.stages, graph.spans, survivors(graph), strict=True):
        places = np.searchsorted(signals, stage.reads), np.searchsorted(signals, kept)
        shape = _through_weights(shape, stage, *places)
        if budget.expired or not np.isfinite(shape).all():
            return None
        shape, allowances[span] = _through_units(shape, stage, rule)
        signals = np.append(kept, np.arange(span.start, span.stop))
    outputs = np.searchsorted(signals, graph.outputs)
    shape = shape[np.ix_(outputs, outputs)]
    return Ellipsoid(shape, allowances) if np.isfinite(shape).all() else None


def _through_weights(shape: Floats, stage: Stage, reads: Ints, kept: Ints) -> Floats:
    """Return P for the `kept` signals and the stage's inputs."""
    mixed = stage.weight @ shape[reads]
    own = stage.weight @ mixed[:, reads].T
    across = mixed[:, kept]
    image = np.block([[shape[np.ix_(kept, kept)], across.T], [across, 0.5 * (own + own.T)]])
    lengths = magnitude(np.sqrt(np.diag(shape)))
    sizes = np.append(lengths[kept], stage_magnitudes(stage)[0] @ lengths[reads])
    return _padded(image, sizes, growth(2 * len(reads)))


def _through_units(shape: Floats, stage: Stage, rule: Rule) -> tuple[Floats, Floats]:
    """Return P after the units, whose inputs are the last signals of `shape`, and the allowances.

    A unit changes by m dz + v with |v| <= r |dz|. For any diagonal E above P[z, z], the S-procedure
    gives m (P + P[:, z] inv(E - P[z, z]) P[z, :]) m + r**2 E.
    """
    middle, radius = middle_and_radius(stage)
    earlier, bends = len(shape) - stage.size, stage.bends
    allowances = np.zeros(stage.size)
    if bends.any():
        bent = earlier + np.flatnonzero(bends)
        own = shape[np.ix_(bent, bent)]
        room = _room(own, middle[bends], radius[bends], rule)
        shape = shape + _coupling(shape[bent], room, own)
        allowances[bends] = upward(radius[bends] ** 2 * room * (1 + growth(0)))
    factors = np.append(np.ones(earlier), middle)
    image = shape * np.outer(factors, factors) + np.diag(np.append(np.zeros(earlier), allowances))
    return _padded(image, np.sqrt(np.diag(image)), growth(0)), allowances


def _room(own: Floats, middle: Floats, radius: Floats, rule: Rule) -> Floats:
    """Choose the diagonal E."""
    scale = np.sqrt(np.diag(own)) if rule.by_unit else np.ones(len(own))
    top = np.linalg.eigvalsh(own / np.outer(scale, scale))[-1]
    room = top * scale**2 * (1 + np.maximum(rule.ease * np.abs(middle) / radius, 0.01))
    return room if rule.by_unit else (radius**2 * room).max() / radius**2


def _coupling(rows: Floats, room: Floats, own: Floats) -> Floats:
    """Return a matrix proved to be above rows.T @ inv(diag(room) - own) @ rows, or infinity."""
    pivot = np.diag(room) - own
    estimate = rows.T @ np.linalg.solve(pivot, rows)
    estimate = 0.5 * (estimate + estimate.T)
    order = len(estimate) + len(pivot)
    estimate += np.diag(512 * order * growth(order) * np.diag(estimate) + FLOOR**2)
    pivot -= np.diag(growth(0) * room)
    proved = is_negative_definite(-np.block([[estimate, rows.T], [rows, pivot]]))
    return estimate if proved else np.full_like(estimate, np.inf)


def _padded(shape: Floats, sizes: Floats, error: float) -> Floats:
    """Cover an error of at most `error * outer(sizes, sizes)` in each entry by the diagonal."""
    shape[np.diag_indices_from(shape)] += 2 * len(shape) * error * sizes**2 + FLOOR**1.6
    return shape
