"""A range for the slope of each unit, and the Lipschitz bounds that need nothing more.

Those are the product of the layers' norms, and an interval Jacobian. Neither forms a large dense
matrix, so convolutions stay sparse.
"""

from dataclasses import astuple, dataclass, replace
from typing import cast

import numpy as np
from scipy.sparse import diags_array

from lyapcert.core.arrays import Floats, Matrix, dense
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder, affine_graph, compose
from lyapcert.core.definite import largest_eigenvalue
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.intervals import SignalBounds, interval_bounds, part
from lyapcert.core.propagate import Domain, poll, propagate
from lyapcert.core.rounding import growth, magnitude, matrix_magnitude, stage_magnitudes, upward
from lyapcert.core.sets import Box
from lyapcert.core.units import Gated, Product, Secant, Smooth, TwoSlope, Unit
from lyapcert.engines.bounds.propagation import relax

_LEAST_WIDTH = 1e-5
"""Of a range of slopes, relative to its size. A narrower one makes LipSDP ill-conditioned."""
_LARGEST_GRAM = 2048
_PERRON_STEPS = 20
_BATCH_NUMBERS = 4_000_000


@dataclass(frozen=True, eq=False)
class Slopes:
    """A stand-in for a network, in which `left` and `right` bound each unit's secant slopes.

    Attributes:
        unbounded: A unit whose slope has no finite bound, if there is one. Then nothing follows.
    """

    graph: Graph[TwoSlope]
    unbounded: Unit | None = None

    @classmethod
    def on_box(cls, graph: Graph, box: Box | None, budget: Budget) -> Slopes:
        """Narrow the slopes to those taken on `box`, whose fixed coordinates then drop out."""
        builder = Builder(graph.inputs)
        numbers, unbounded = np.arange(graph.signals), None
        if box is not None and not (free := box.free).all():
            numbers[: graph.inputs] = builder.combine((free, builder.input))
        ranges = _ranges(graph, box, budget)
        for stage, span in zip(graph.stages, graph.spans, strict=True):
            z, reads = part(ranges.before, span), numbers[stage.reads]
            slopes = _slope_range(stage.unit, z, ranges.values)
            numbers[span] = builder.add(replace(stage, reads=reads, unit=slopes, origin={}))
            ends = [slopes.left, slopes.right]
            if isinstance(unit := stage.unit, Product):
                # z' w' - z w = w' (z' - z) + z (w' - w), and the second term is a further stage.
                slopes, factors = _between(z.lower, z.upper), numbers[unit.factors]
                ends += [slopes.left, slopes.right]
                second = builder.combine((1.0, factors), left=slopes.left, right=slopes.right)
                numbers[span] = builder.combine((1.0, numbers[span]), (1.0, second))
            if not np.isfinite(ends).all():
                unbounded = unbounded or unit
        return cls(cast(Graph[TwoSlope], builder.finish(numbers[graph.outputs])), unbounded)

    def along(self, directions: Floats) -> Slopes:
        """Return the stand-in for one or several linear functions of the outputs."""
        graph = compose(self.graph, affine_graph(np.atleast_2d(directions)))
        return replace(self, graph=cast(Graph[TwoSlope], graph))


def _ranges(graph: Graph, box: Box | None, budget: Budget) -> SignalBounds:
    """Enclose the z of every unit, and the value of every factor of a product."""
    known = None if box is None else relax(graph, box, budget).known
    if graph.smooth:
        return interval_bounds(graph, box or _unbounded(graph.inputs), known)
    return SignalBounds(known or _unbounded(graph.signals), _unbounded(graph.signals))


def _unbounded(size: int) -> Box:
    return Box(np.full(size, -np.inf), np.full(size, np.inf))


def _slope_range(unit: Unit, z: Box, values: Box) -> TwoSlope:
    """Bound how a change of `z` moves each unit. One with a gate may jump, and has no bound."""
    match unit:
        case TwoSlope():
            left = np.where(z.lower >= 0, unit.right, unit.left)
            return TwoSlope(left, np.where(z.upper <= 0, left, unit.right))
        case Smooth():
            return _between(*unit.function.slopes(z.lower, z.upper))
        case Product():
            return _between(values.lower[unit.factors], values.upper[unit.factors])
        case Gated() | Secant():
            return _between(*astuple(_unbounded(len(z.lower))))


@np.errstate(invalid="ignore")
def _between(least: Floats, most: Floats) -> TwoSlope:
    padding = np.fmax(_LEAST_WIDTH * np.maximum(-least, most) - (most - least), 0.0) / 2
    return TwoSlope(least - padding, most + padding)


def middle_and_radius(unit: TwoSlope | Gated | Secant) -> tuple[Floats, Floats]:
    """Return m and r such that each slope is within r of m. A linear unit has r = 0."""
    middle = np.where(unit.bends, 0.5 * unit.left + 0.5 * unit.right, unit.left)
    radius = 0.5 * np.abs(unit.right - unit.left) + growth(0) * magnitude(unit.steepest)
    return middle, np.where(unit.bends, radius, 0.0)


def product_of_norms(slopes: Slopes, budget: Budget) -> float:
    """Bound the 2-norm constant by the spectral norms of the stages, summed over branches."""
    if slopes.unbounded:
        return np.inf
    graph = slopes.graph
    stops = [graph.inputs, *(span.stop for span in graph.spans)]
    gains = [1.0]
    for stage in graph.stages:
        poll(stage)
        sizes, _ = stage_magnitudes(stage)
        scaling = diags_array(magnitude(stage.unit.steepest), format="csr")
        owners = np.searchsorted(stops, stage.reads, side="right")
        total, share = 0.0, budget.within(budget.remaining / len(graph.stages))
        for owner in np.unique(owners):
            columns = np.flatnonzero(owners == owner)
            whole = len(columns) == len(owners)
            weight, size = (
                scaling @ (m if whole else m[:, columns]) for m in (stage.weight, sizes)
            )
            norm = _spectral_norm(weight, matrix_magnitude(size), share)
            norm *= _repetition(stage.reads[columns])
            total += float(magnitude(norm) * magnitude(gains[owner]))
        gains.append(total * (1 + growth(len(stops))))
    owners = np.searchsorted(stops, graph.outputs, side="right")
    total = np.hypot.reduce(np.array(gains)[np.unique(owners)]) * _repetition(graph.outputs)
    return float(np.nan_to_num(total * (1 + growth(len(stops))), nan=np.inf, posinf=np.inf))


def _repetition(signals: np.ndarray) -> float:
    """Return the norm of the map that picks `signals`, some perhaps more than once."""
    return float(np.sqrt(np.unique(signals, return_counts=True)[1].max()))


def _spectral_norm(weight: Matrix, sizes: Matrix, budget: Budget) -> float:
    """Bound the norm of a matrix that is a few roundings from `weight`, and below `sizes`."""
    rounding = growth(sum(weight.shape))
    vector = np.ones(sizes.shape[1])
    for _ in range(_PERRON_STEPS):
        image = sizes.T @ magnitude(sizes @ vector)
        # Collatz and Wielandt: any positive vector bounds the top eigenvalue of sizes.T @ sizes.
        square = (image / vector).max() * (1 + rounding)
        vector = image / (image.max() or 1.0) + 1e-9
        if budget.expired:
            break
    order = min(weight.shape)
    if square and order <= _LARGEST_GRAM and budget.affords(10.0 * order * np.prod(weight.shape)):
        gram = dense(weight @ weight.T if len(vector) > weight.shape[0] else weight.T @ weight)
        square = min(square, largest_eigenvalue(np.maximum(gram, gram.T)) + 2 * rounding * square)
    return float(np.sqrt(square) * (1 + rounding))


def interval_jacobian(slopes: Slopes, norm: float, budget: Budget) -> float:
    """Bound the constant in the 1-norm or the infinity-norm, from an enclosure of the Jacobian."""
    graph = slopes.graph
    if slopes.unbounded:
        return np.inf
    n = graph.inputs
    whole = _largest_increments(slopes, np.zeros((n, 1)), np.ones((n, 1)))
    best = float(whole.sum() if norm == 1 else whole.max())
    rows, column = np.zeros(len(graph.outputs)), 0.0
    batch = max(1, _BATCH_NUMBERS // (graph.signals + graph.weights // 256))
    for first in range(0, n, batch):
        if budget.expired:
            break
        directions = np.eye(n, min(batch, n - first), -first)
        entries = _largest_increments(slopes, directions, np.zeros_like(directions))
        rows, column = rows + entries.sum(1), max(column, entries.sum(0).max())
    else:
        best = min(best, column if norm == 1 else rows.max())
    return float(upward(np.array(best * (1 + growth(n + len(rows))))))


def partial_bounds(slopes: Slopes) -> Floats:
    """Return (outputs, inputs) Lipschitz constants of each output in each input alone."""
    identity = np.eye(slopes.graph.inputs)
    return upward(_largest_increments(slopes, identity, np.zeros_like(identity)))


def _largest_increments(slopes: Slopes, centre: Floats, radius: Floats) -> Floats:
    """Bound |dy|, (outputs, batch), for dx in the (inputs, batch) boxes."""
    _, changes = propagate(slopes.graph, _IncrementDomain(), np.stack([centre, radius], 1))
    bound = np.abs(changes[slopes.graph.outputs]).sum(1)
    return np.where(np.isnan(bound), np.inf, bound)


class _IncrementDomain(Domain[Floats]):
    """Changes of the signals of a stand-in, as (signals, centre or radius, batch)."""

    def allocate(self, signals: int, x: Floats) -> Floats:
        return np.empty((signals, *x.shape[1:]))

    def affine(self, stage: Stage, operand: Floats) -> Floats:
        centre, radius = operand.swapaxes(0, 1)
        rounding = growth(len(stage.reads)) * magnitude(np.abs(centre) + radius)
        spread = stage_magnitudes(stage)[0] @ magnitude(radius + rounding)
        return np.stack([stage.weight @ centre, spread], 1)

    def gated(self, unit: TwoSlope | Gated | Secant, z: Floats, gate: Floats) -> Floats:
        centre, spread = z.swapaxes(0, 1)
        middle, width = (vector[:, None] for vector in middle_and_radius(unit))
        radius = magnitude(np.abs(middle) + width) * magnitude(spread) + width * magnitude(centre)
        return np.stack([middle * centre, radius], 1)

    def smooth(self, unit: Smooth, z: Floats) -> Floats:
        raise TypeError("A stand-in has only two-slope units.")
