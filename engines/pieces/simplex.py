"""The simplex method on a batch of small programs, each started from a feasible point."""

import numpy as np

from lyapcert.core.arrays import Floats

_FLAT = 1e-10
"""A rate of change below this share of its natural size counts as zero."""
_PIVOTS_PER_STATE = 10


def maximize_ratios(
    top: Floats, bottom: Floats, normals: Floats, slack: Floats
) -> tuple[Floats, Floats]:
    """Maximise top(d) / bottom(d) over the bounded polytope normals @ d <= slack, from d = 0.

    Such a ratio is monotone along every edge, so it peaks at a vertex as a linear function does.
    The basis starts as n free rows that hold each coordinate still, and needs no first phase.

    Args:
        top, bottom: (batch, 1 + n), a value and then a gradient. `bottom` stays positive.
        normals: (batch, rows, n).
        slack: (batch, rows), not negative.

    Returns:
        The maximisers (batch, n) and the duals (batch, rows).
    """
    batch, rows, size = normals.shape
    lengths = np.sqrt(np.einsum("brn,brn->br", normals, normals))
    top, bottom, slack = top.copy(), bottom.copy(), slack.copy()
    moves = np.zeros((batch, size))
    basis = np.full((batch, size), rows)
    edges = np.tile(np.eye(size), (batch, 1, 1))  # edges[b, i] raises basis row i alone, by one
    live = np.arange(batch)
    for _ in range(_PIVOTS_PER_STATE * size):
        improvable, leaving, direction = _best_edges(
            top[live], bottom[live], edges[live], basis[live] == rows
        )
        live, leaving, direction = live[improvable], leaving[improvable], direction[improvable]
        if not len(live):
            break
        rates = (normals[live] @ direction[:, :, None])[:, :, 0]
        blocks = rates > _FLAT * lengths[live]
        distances = np.divide(slack[live], rates, out=np.full_like(rates, np.inf), where=blocks)
        entering, step = distances.argmin(1), distances.min(1)[:, None]
        moves[live] += step * direction
        slack[live] = np.maximum(slack[live] - step * rates, 0.0)
        for form in (top, bottom):
            form[live, 0] += (form[live, 1:] * step * direction).sum(1)
        basis[live, leaving] = entering
        edges[live] = _pivoted(edges[live], leaving, normals[live, entering])
    duals = np.zeros((batch, rows + 1))
    np.put_along_axis(duals, basis, (edges @ _gradient(top, bottom)[:, :, None])[:, :, 0], 1)
    return moves, duals[:, :rows]


def _gradient(top: Floats, bottom: Floats) -> Floats:
    return (top[:, 1:] - top[:, :1] / bottom[:, :1] * bottom[:, 1:]) / bottom[:, :1]


def _best_edges(
    top: Floats, bottom: Floats, edges: Floats, free: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Floats]:
    """Return whether some edge ascends, the row that the steepest leaves, and its direction."""
    gradient = _gradient(top, bottom)
    units = edges / np.sqrt(np.einsum("bin,bin->bi", edges, edges))[:, :, None]
    ascents = (units @ gradient[:, :, None])[:, :, 0]
    gains = np.where(free, np.abs(ascents), -ascents)
    leaving = gains.argmax(1)
    chosen = np.arange(len(edges)), leaving
    improvable = gains[chosen] * bottom[:, 0] > _FLAT * np.abs(top[:, 1:]).max(1)
    return improvable, leaving, units[chosen] * np.sign(ascents[chosen])[:, None]


def _pivoted(edges: Floats, leaving: np.ndarray, normal: Floats) -> Floats:
    """Return the edges of the basis in which `normal` replaces row `leaving`."""
    chosen = np.arange(len(edges)), leaving
    rates = edges @ normal[:, :, None]
    edge = edges[chosen] / rates[chosen]
    edges = edges - rates * edge[:, None, :]
    edges[chosen] = edge
    return edges
