"""The closed form: an ellipsoid of increments, carried through one stage at a time.

A matrix P stands for the claim that (c @ ds)**2 <= c @ P @ c for every c, where ds is the change in
the signals still to be read, when the input moves by 1 in the 2-norm. On a plain network this is
ECLipsE-Fast: LipSDP with multipliers chosen by a formula. Skip connections only enlarge P.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.lipschitz.slopes import Slopes, middle_and_radius
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.definite import is_negative_definite, largest_eigenvalue
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.rounding import FLOOR, growth, magnitude, stage_magnitudes, upward
from lyapcert.core.units import TwoSlope
from lyapcert.engines.bounds.propagation import enclosed_outputs

LARGEST_WIDTH = 4096
"""The most signals that P may cover."""

CHEAP_FLOPS = 3e10
LEAST_SPARE = 0.01
"""The least share by which E exceeds P[z, z]: see `_through_units`."""

_UNDERFLOW = 2.0**-720


@dataclass(frozen=True)
class MultiplierFormula:
    """How multipliers are chosen.

    Attributes:
        ease: At 1, no stage does worse than its norm. Less is usually tighter in a deep network.
        by_unit: Each unit's multiplier follows its own scale. Otherwise a stage shares one.
    """

    ease: float = 1.0
    by_unit: bool = False


_RULES = (
    MultiplierFormula(),
    MultiplierFormula(0.4, True),
    MultiplierFormula(0.4),
    MultiplierFormula(1.0, True),
    MultiplierFormula(0.15, True),
)


@dataclass(frozen=True, eq=False)
class Ellipsoid:
    """The matrix P of the outputs, and the reciprocal of the multiplier used at each signal."""

    shape: Floats
    allowances: Floats

    @property
    def constant(self) -> float:
        """A proved Lipschitz constant."""
        return float(upward(np.sqrt(max(largest_eigenvalue(self.shape), 0.0))))


def places(graph: Graph) -> Iterator[tuple[Ints, Ints]]:
    """Yield, for each stage, where P holds what it reads and what is still needed after it.

    P then holds those, followed by the stage's own units. A last pair locates the outputs.
    """
    last = np.full(graph.signals, -1)
    for index, stage in enumerate(graph.stages):
        last[stage.reads] = index
    last[graph.outputs] = len(graph.stages)
    signals = np.arange(graph.inputs)
    for index, (stage, span) in enumerate(zip(graph.stages, graph.spans, strict=True)):
        kept = np.flatnonzero(last[signals] > index)
        yield np.searchsorted(signals, stage.reads), kept
        signals = np.append(signals[kept], np.arange(span.start, span.stop))
    yield np.searchsorted(signals, graph.outputs), np.empty(0, np.int64)


def sweep_flops(graph: Graph) -> float:
    """Return the rough cost of a sweep: infinite if it would pass `LARGEST_WIDTH`."""
    widths = [s.size + len(kept) for s, (_, kept) in zip(graph.stages, places(graph), strict=False)]
    if max([graph.inputs, *widths]) > LARGEST_WIDTH:
        return math.inf
    pairs = zip(graph.stages, widths, strict=True)
    return sum((16.0 if stage.bends.any() else 1.0) * width**3 for stage, width in pairs)


def refuse_wide(graph: Graph) -> None:
    """Raise InputError if `graph` is too wide for a sweep."""
    if math.isinf(sweep_flops(graph)):
        raise InputError(
            f"the closed form takes layers of at most {LARGEST_WIDTH} units, skip connections "
            "included. A wider network gets a Lipschitz bound only from the method 'norms'."
        )


def sweeps(slopes: Slopes, budget: Budget) -> list[Ellipsoid]:
    """Sweep with the rule that never loses to the norms, and with the others if that is cheap."""
    refuse_wide(slopes.graph)
    rules = _RULES[: 1 + int(CHEAP_FLOPS // (sweep_flops(slopes.graph) + 1))]
    return [ellipsoid for rule in rules if (ellipsoid := sweep(slopes, rule, budget))]


def sweep(slopes: Slopes, rule: MultiplierFormula, budget: Budget) -> Ellipsoid | None:
    """Return the ellipsoid of the outputs, or None if it overflows or the budget is too short."""
    graph = slopes.graph
    if slopes.unbounded or not budget.affords(sweep_flops(graph)):
        return None
    shape, allowances = np.eye(graph.inputs), np.zeros(graph.signals)
    *steps, (outputs, _) = places(graph)
    for stage, span, step in zip(graph.stages, graph.spans, steps, strict=True):
        shape = _through_weights(shape, stage, *step)
        if budget.expired or not np.isfinite(shape).all():
            return None
        shape, allowances[span] = _through_units(shape, stage, rule)
    shape = shape[np.ix_(outputs, outputs)]
    return Ellipsoid(shape, allowances) if np.isfinite(shape).all() else None


def _through_weights(shape: Floats, stage: Stage, reads: Ints, kept: Ints) -> Floats:
    """Return P for the `kept` signals and the stage's inputs."""
    mixed = stage.weight @ shape[reads]
    own = stage.weight @ mixed.T[reads]
    across = mixed[:, kept]
    image = np.block([[shape[np.ix_(kept, kept)], across.T], [across, 0.5 * (own + own.T)]])
    lengths = magnitude(np.sqrt(np.diag(shape)))
    sizes = np.append(lengths[kept], stage_magnitudes(stage)[0] @ lengths[reads])
    return _padded(image, sizes, growth(2 * len(reads)))


def _through_units(
    shape: Floats, stage: Stage[TwoSlope], rule: MultiplierFormula
) -> tuple[Floats, Floats]:
    """Return P after the units, whose inputs are the last signals of `shape`, and the allowances.

    A unit changes by m dz + v with |v| <= r |dz|. For any diagonal E above P[z, z], the S-procedure
    gives m (P + P[:, z] inv(E - P[z, z]) P[z, :]) m + r**2 E.
    """
    middle, radius = middle_and_radius(stage.unit)
    earlier, bends = len(shape) - stage.size, stage.bends
    allowances = np.zeros(stage.size)
    if bends.any():
        bent = earlier + np.flatnonzero(bends)
        roots, clearance = _room(shape[bent].take(bent, 1), middle[bends], radius[bends], rule)
        shape = shape + _coupling(shape[bent] / roots[:, None], bent, roots, clearance)
        allowances[bends] = upward((radius[bends] * roots) ** 2 * (1 + growth(0)))
    factors = np.append(np.ones(earlier), middle)
    image = shape * np.outer(factors, factors) + np.diag(np.append(np.zeros(earlier), allowances))
    return _padded(image, np.sqrt(np.diag(image)), growth(0)), allowances


def _room(
    own: Floats, middle: Floats, radius: Floats, rule: MultiplierFormula
) -> tuple[Floats, float]:
    """Choose the roots of E, and return a share of E by which it should exceed P[z, z]."""
    scale = np.sqrt(np.diag(own)) if rule.by_unit else np.ones(len(own))
    spare = np.maximum(rule.ease * np.abs(middle) / radius, LEAST_SPARE)
    top = np.linalg.eigvalsh(own / np.outer(scale, scale))[-1]
    roots = scale * np.sqrt(top * (1 + spare))
    if not rule.by_unit:
        roots = (radius * roots).max() / radius
    return roots, 0.5 * spare.min() / (1 + spare.min())


def _coupling(rows: Floats, bent: Ints, roots: Floats, clearance: float) -> Floats:
    """Return a matrix above rows.T @ inv(K) @ rows, for K = I - rows[:, bent] / roots, or inf.

    For any X that product is rows.T @ X + rows.T @ inv(K) @ (rows - K @ X), and a proof that K is
    above `clearance` bounds the second term.
    """
    identity = np.eye(len(bent))
    pivot = identity - rows.take(bent, 1) / roots
    if not is_negative_definite(clearance * identity - pivot, growth(0)):
        return np.full((rows.shape[1],) * 2, np.inf)
    solution = np.linalg.solve(pivot, rows)
    estimate = rows.T @ solution
    sizes, solved, missed = (
        np.linalg.norm(m, axis=0) + FLOOR for m in (rows, solution, rows - pivot @ solution)
    )
    missed += growth(len(bent)) * (sizes + (np.linalg.norm(pivot) + len(bent) ** 0.5) * solved)
    sizes += _UNDERFLOW**0.5
    return _padded(0.5 * (estimate + estimate.T), sizes, 2 * (missed / sizes).max() / clearance)


def _padded(shape: Floats, sizes: Floats, error: float) -> Floats:
    """Cover an error of at most `error * outer(sizes, sizes)` in each entry by the diagonal."""
    shape[np.diag_indices_from(shape)] += 2 * len(shape) * error * sizes**2 + _UNDERFLOW
    return shape


def check_samples(graph: Graph, shape: tuple[int, ...], labels: np.ndarray) -> None:
    """Raise InputError unless samples of `shape` and their `labels` suit the classifier."""
    classes = len(graph.outputs)
    if classes < 2:
        raise InputError("a classifier needs one output for each class, and at least two.")
    if len(shape) < 2 or not shape[0] or math.prod(shape[1:]) != graph.inputs:
        raise InputError(f"inputs have shape {shape}, not (samples, {graph.inputs}).")
    if labels.shape != shape[:1] or not np.isin(labels, np.arange(classes)).all():
        raise InputError(f"labels must be {shape[0]} class numbers, from 0 to {classes - 1}.")


@np.errstate(all="ignore")
def proved_radii(graph: Graph, x: Floats, labels: Ints, budget: Budget) -> Floats:
    """Return, for each row of `x`, a 2-norm distance within which its label's output is largest.

    The lead over each other class is divided by a Lipschitz constant of that difference. A sample
    that is not classified correctly gets 0.
    """
    classes = len(graph.outputs)
    constants = np.full((classes, classes), np.inf)
    for ellipsoid in sweeps(Slopes.on_box(graph, None, budget), budget):
        own = np.diag(ellipsoid.shape)
        squares = (own + own[:, None]) * (1 + growth(0)) - 2 * ellipsoid.shape
        constants = np.minimum(constants, np.sqrt(squares))
    radii = np.zeros(len(x))
    for index, (sample, label) in enumerate(zip(x, labels, strict=True)):
        logits = enclosed_outputs(graph, sample)
        leads = (logits.lower[label] - logits.upper) / constants[label]
        radii[index] = np.delete(leads, label).min() * (1 - growth(0))
    return np.fmax(radii, 0.0)
