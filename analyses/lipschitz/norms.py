"""Bounds that need no large dense matrix: products of norms, and an interval Jacobian."""

import numpy as np
from scipy.sparse import diags_array

from lyapcert.analyses.lipschitz.slopes import Slopes, middle_and_radius
from lyapcert.core.arrays import Floats, Matrix, dense
from lyapcert.core.budget import Budget
from lyapcert.core.definite import largest_eigenvalue
from lyapcert.core.rounding import growth, magnitude, matrix_magnitude, stage_magnitudes, upward

_LARGEST_GRAM = 2048
_PERRON_STEPS = 20
_BATCH_NUMBERS = 4_000_000


def product_of_norms(slopes: Slopes, budget: Budget) -> float:
    """Bound the 2-norm constant by the spectral norms of the stages, summed over branches."""
    graph = slopes.graph
    stops = [graph.inputs, *(span.stop for span in graph.spans)]
    gains = [1.0]
    for stage in graph.stages:
        sizes, _ = stage_magnitudes(stage)
        scaling = diags_array(magnitude(stage.unit.steepest), format="csr")
        owners = np.searchsorted(stops, stage.reads, side="right")
        total = 0.0
        for owner in np.unique(owners):
            columns = np.flatnonzero(owners == owner)
            weight, size = (scaling @ m[:, columns] for m in (stage.weight, sizes))
            norm = _spectral_norm(weight, matrix_magnitude(size), budget) * _repetition(
                stage.reads[columns]
            )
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
    for _ in range(1 if budget.expired else _PERRON_STEPS):
        image = sizes.T @ magnitude(sizes @ vector)
        # Collatz and Wielandt: any positive vector bounds the top eigenvalue of sizes.T @ sizes.
        square = (image / vector).max() * (1 + rounding)
        vector = image / (image.max() or 1.0) + 1e-9
    if square and min(weight.shape) <= _LARGEST_GRAM and not budget.expired:
        gram = dense(weight @ weight.T if len(vector) > weight.shape[0] else weight.T @ weight)
        square = min(square, largest_eigenvalue(np.maximum(gram, gram.T)) + 2 * rounding * square)
    return float(np.sqrt(square) * (1 + rounding))


def interval_jacobian(slopes: Slopes, norm: float, budget: Budget) -> float:
    """Bound the constant in the 1-norm or the infinity-norm, from an enclosure of the Jacobian."""
    graph = slopes.graph
    n = graph.inputs
    whole = _largest_increments(slopes, np.zeros((n, 1)), np.ones((n, 1)))
    best = whole.sum() if norm == 1 else whole.max()
    rows, column = np.zeros(len(graph.outputs)), 0.0
    batch = max(1, _BATCH_NUMBERS // graph.signals)
    for first in range(0, n, batch):
        if budget.expired:
            break
        directions = np.eye(n, min(batch, n - first), -first)
        entries = _largest_increments(slopes, directions, np.zeros_like(directions))
        rows, column = rows + entries.sum(1), max(column, entries.sum(0).max())
    else:
        best = min(best, column if norm == 1 else rows.max())
    return float(upward(best * (1 + growth(n + len(rows)))))


def partial_bounds(slopes: Slopes) -> Floats:
    """Return (outputs, inputs) Lipschitz constants of each output in each input alone."""
    identity = np.eye(slopes.graph.inputs)
    return upward(_largest_increments(slopes, identity, np.zeros_like(identity)))


def _largest_increments(slopes: Slopes, centre: Floats, radius: Floats) -> Floats:
    """Bound |dy|, (outputs, batch), for dx in the (inputs, batch) boxes."""
    graph = slopes.graph
    centres, radii = np.empty((2, graph.signals, centre.shape[1]))
    centres[: graph.inputs], radii[: graph.inputs] = centre, radius
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        centre, radius = centres[stage.reads], radii[stage.reads]
        rounding = growth(len(stage.reads)) * magnitude(np.abs(centre) + radius)
        z, spread = stage.weight @ centre, stage_magnitudes(stage)[0] @ magnitude(radius + rounding)
        middle, width = (vector[:, None] for vector in middle_and_radius(stage))
        centres[span] = middle * z
        radii[span] = magnitude(np.abs(middle) + width) * magnitude(spread) + width * magnitude(z)
    bound = np.abs(centres[graph.outputs]) + radii[graph.outputs]
    return np.where(np.isnan(bound), np.inf, bound)
