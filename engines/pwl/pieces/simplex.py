"""The simplex method on a batch of small programs, each started from a feasible point."""

import numpy as np
from numba import guvectorize, njit

from lyapcert.core.arrays import Floats, Ints

_FLAT = 1e-10
"""A rate of change below this share of its natural size counts as zero."""
_PIVOTS_PER_STATE = 10
_FREE = -1

_kernel = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_kernel
def _dot(first: Floats, second: Floats) -> float:
    total = 0.0
    for axis in range(len(first)):
        total += first[axis] * second[axis]
    return total


@_kernel
def _differentiate(top: Floats, bottom: Floats, move: Floats, gradient: Floats) -> float:
    """Write the gradient of the ratio at `move`, and return the least slope that is not flat."""
    divisor, steepest = bottom[0] + _dot(bottom[1:], move), 0.0
    ratio = (top[0] + _dot(top[1:], move)) / divisor
    for axis in range(len(move)):
        gradient[axis] = (top[1 + axis] - ratio * bottom[1 + axis]) / divisor
        steepest = max(steepest, abs(top[1 + axis]))
    return _FLAT * steepest / divisor


@_kernel
def _best_edge(gradient: Floats, edges: Floats, basis: Ints, least: float) -> tuple[int, float]:
    """Return the steepest edge and the factor that makes it a unit ascent, or a factor of 0."""
    best, factor = 0, 0.0
    for edge in range(len(edges)):
        length = np.sqrt(_dot(edges[edge], edges[edge]))
        ascent = _dot(edges[edge], gradient) / length
        gain = abs(ascent) if basis[edge] == _FREE else -ascent
        if gain > least:
            best, factor, least = edge, np.sign(ascent) / length, gain
    return best, factor


@_kernel
def _advance(normals: Floats, slack: Floats, edge: Floats, factor: float, move: Floats) -> int:
    """Go along `edge` to the first row that blocks it, and return that row if there is one.

    `normals` is (n, rows), so that the loops over rows run in SIMD.
    """
    rates = np.zeros(len(slack))
    for axis in range(len(move)):
        speed = factor * edge[axis]
        for row in range(len(slack)):
            rates[row] += speed * normals[axis, row]
    entering, room, pace = _FREE, 1.0, 0.0
    for row in range(len(slack)):
        if slack[row] * pace < room * rates[row]:
            normal = normals[:, row]
            if rates[row] > _FLAT * np.sqrt(_dot(normal, normal)):
                entering, room, pace = row, slack[row], rates[row]
    if entering != _FREE:
        step = room / pace
        for row in range(len(slack)):
            slack[row] = max(slack[row] - step * rates[row], 0.0)
        for axis in range(len(move)):
            move[axis] += step * factor * edge[axis]
    return entering


@_kernel
def _pivot(edges: Floats, leaving: int, normal: Floats) -> None:
    """Change to the edges of the basis in which `normal` replaces row `leaving`."""
    pivot = _dot(edges[leaving], normal)
    for axis in range(len(edges)):
        edges[leaving, axis] /= pivot
    for edge in range(len(edges)):
        rate = 0.0 if edge == leaving else _dot(edges[edge], normal)
        for axis in range(len(edges)):
            edges[edge, axis] -= rate * edges[leaving, axis]


@guvectorize(
    ["f8[:], f8[:], f8[:, :], f8[:], f8[:], f8[:]"], "(m),(m),(r,n),(r)->(n),(r)", cache=True
)
def maximize_ratios(
    top: Floats, bottom: Floats, normals: Floats, slack: Floats, move: Floats, duals: Floats
) -> None:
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
    size = len(move)
    normals, slack, gradient = normals.T.copy(), slack.copy(), np.empty(size)
    basis, edges = np.full(size, _FREE), np.eye(size)  # edges[i] raises basis row i alone, by one
    move[:] = 0.0
    for _ in range(_PIVOTS_PER_STATE * size):
        least = _differentiate(top, bottom, move, gradient)
        leaving, factor = _best_edge(gradient, edges, basis, least)
        entering = _advance(normals, slack, edges[leaving], factor, move) if factor else _FREE
        if entering == _FREE:
            break
        basis[leaving] = entering
        _pivot(edges, leaving, normals[:, entering])
    _differentiate(top, bottom, move, gradient)
    duals[:] = 0.0
    for edge in range(size):
        if basis[edge] != _FREE:
            duals[basis[edge]] = _dot(edges[edge], gradient)
