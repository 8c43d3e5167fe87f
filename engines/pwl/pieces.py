"""Maxima over single linear pieces of a graph, and their gradients in the weights.

This is the gradient of Dai et al. (2021): a maximum lies at a vertex of its piece, and moves with
the weights as the Lagrangian of that piece's linear program does. Float64, and never a proof.
"""

from dataclasses import dataclass

import numpy as np
from numba import njit

from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.derivatives import Trace, reverse_mode
from lyapcert.core.graph import Graph, piecewise_linear
from lyapcert.engines.compiling import cached

_FLAT = 1e-10
"""A rate of change below this share of its natural size counts as zero."""
_PIVOTS_PER_STATE = 10
_FREE = -1

_kernel = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@dataclass(frozen=True, eq=False)
class Vertices:
    """A batch of maximisers, each with the Lagrangian of its linear program.

    The Lagrangian sums `on_values` times the signals' values and `on_inputs` times their inputs z.
    Its derivative at a fixed `x` and fixed `slopes` is that of the maximum, whose place moves.

    Attributes:
        x, start: (batch, inputs), the maximiser and the state that chose its piece.
        value: (batch,).
        negative: (signals, batch), which units take their left slope on the piece.
        slopes, on_values, on_inputs: (signals, batch).
    """

    x: Floats
    start: Floats
    value: Floats
    negative: Bools
    slopes: Floats
    on_values: Floats
    on_inputs: Floats

    def __getitem__(self, which: Ints | slice) -> Vertices:
        return Vertices(*(r[which] for r in self._rows), *(c[:, which] for c in self._columns))

    def join(self, other: Vertices) -> Vertices:
        """Return both batches as one."""
        columns = map(np.hstack, zip(self._columns, other._columns, strict=True))
        return Vertices(*map(np.concatenate, zip(self._rows, other._rows, strict=True)), *columns)

    @property
    def _rows(self) -> tuple[np.ndarray, ...]:
        return self.x, self.start, self.value

    @property
    def _columns(self) -> tuple[np.ndarray, ...]:
        return self.negative, self.slopes, self.on_values, self.on_inputs


def climb(
    graph: Graph,
    x: Floats,
    lower: Floats,
    upper: Floats,
    before: Floats | None = None,
    *,
    ratio: bool = False,
) -> Vertices:
    """Maximise output 0 over the piece of each row of `x`, where the other outputs are <= 0.

    A constraint that a start misses is loosened until it holds there.

    Args:
        x: (batch, inputs).
        lower, upper: A finite box for all starts, or one for each.
        before: (signals, batch), signs that choose the pieces in place of those at `x`.
        ratio: Output 1 is no constraint, but a positive number that divides output 0.
    """
    # A coordinate that cannot move then costs no pivot.
    inputs, negative, slopes = linearise(graph, x, before, free=lower < upper)
    outputs = inputs[graph.outputs] * slopes[graph.outputs][:, :, None]
    top, bottom = outputs[0], outputs[1] if ratio else np.eye(1, graph.inputs + 1).repeat(len(x), 0)
    bending = graph.kink_signals
    guards = graph.outputs[1 + ratio :]
    signs = np.where(negative[bending], 1.0, -1.0)
    rows = [inputs[bending] * signs[:, :, None], outputs[1 + ratio :], _box_faces(x, lower, upper)]
    forms = np.concatenate(rows).transpose(1, 0, 2)
    moves, duals = maximize_ratios(top, bottom, forms[..., 1:], np.maximum(-forms[..., 0], 0.0))
    numerator, denominator = (f[:, 0] + (f[:, 1:] * moves).sum(1) for f in (top, bottom))
    value = numerator / denominator
    on_values, on_inputs = np.zeros_like(slopes), np.zeros_like(slopes)
    on_values[graph.outputs[0]] = 1 / denominator
    if ratio:
        on_values[graph.outputs[1]] -= value / denominator
    np.subtract.at(on_values, guards, duals.T[len(bending) : len(bending) + len(guards)])
    on_inputs[bending] = -signs * duals.T[: len(bending)]
    peaks = (x + moves).clip(lower, upper)
    return Vertices(peaks, x, value, negative, slopes, on_values, on_inputs)


def linearise(
    graph: Graph, x: Floats, before: Floats | None = None, free: Bools | bool = True
) -> tuple[Floats, Bools, Floats]:
    """Return each z with its gradient, (signals, batch, 1 + inputs), and the sides and slopes.

    The gradient is zero along the coordinates that are not `free`.
    """
    sloped = piecewise_linear(graph, "The gradient at a vertex")
    batch, size = x.shape
    # The batch lies along memory, since NumPy's loops are slow over a short last axis.
    inputs, values = np.empty((2, graph.signals, 1 + size, batch))
    inputs[:size, 0], inputs[:size, 1:] = x.T, np.eye(size)[:, :, None] * np.atleast_2d(free).T
    values[:size] = inputs[:size]
    sides = inputs[:, 0] if before is None else before
    negative, slopes = np.zeros((graph.signals, batch), bool), np.ones((graph.signals, batch))
    flat_inputs, flat_values = (a.reshape(graph.signals, -1) for a in (inputs, values))
    for stage, span in zip(sloped.stages, graph.spans, strict=True):
        flat_inputs[span] = stage.weight @ flat_values[stage.reads]
        inputs[span, 0] += stage.bias[:, None]
        negative[span] = sides[span if stage.unit.gates is None else stage.unit.gates] < 0
        slopes[span] = np.where(negative[span], stage.unit.left[:, None], stage.unit.right[:, None])
        np.multiply(inputs[span], slopes[span, None], out=values[span])
    return inputs.swapaxes(1, 2), negative, slopes


def _box_faces(x: Floats, lower: Floats, upper: Floats) -> Floats:
    """Return the box as affine forms that are <= 0, (2 inputs, batch, 1 + inputs)."""
    batch, size = x.shape
    faces = np.empty((2 * size, 1 + size, batch))
    faces[:, 0] = np.hstack([x - upper, lower - x]).T
    faces[:, 1:] = np.vstack([np.eye(size), -np.eye(size)])[:, :, None]
    return faces.swapaxes(1, 2)


def parameter_gradients(
    graph: Graph, vertices: Vertices, count: int, *, summed: bool = False
) -> Floats:
    """Return the gradient of each maximum in `count` parameters, (batch, count), or their sum.

    It is the gradient of the Lagrangian: eq. 20 of Dai et al., with the duals in place of a
    pseudo-inverse.
    """
    inputs, values = _replay(graph, vertices)
    trace = Trace(inputs, values, vertices.slopes, vertices.negative)
    seeds = vertices.on_values.copy(), vertices.on_inputs
    return reverse_mode(graph, trace, *seeds, count, summed=summed)


def _replay(graph: Graph, vertices: Vertices) -> tuple[Floats, Floats]:
    """Trace the graph with the slopes of the piece: on a kink, the signs of z are mere rounding."""
    inputs, values = np.empty_like(vertices.slopes), np.empty_like(vertices.slopes)
    values[: graph.inputs] = vertices.x.T
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        inputs[span] = stage.weight @ values[stage.reads] + stage.bias[:, None]
        values[span] = inputs[span] * vertices.slopes[span]
    return inputs, values


# The simplex method on a batch of small programs, each started from a feasible point.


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
    moves, duals = np.empty(normals.shape[::2]), np.empty(slack.shape)
    # One layout for all calls keeps numba to one compile.
    _maximize_each(
        *(np.array(a, float, order="C") for a in (top, bottom, normals, slack)), moves, duals
    )
    return moves, duals


@cached
def _maximize_each(
    top: Floats, bottom: Floats, normals: Floats, slack: Floats, moves: Floats, duals: Floats
) -> None:
    for row in range(len(top)):
        _maximize(top[row], bottom[row], normals[row], slack[row], moves[row], duals[row])


@_kernel
def _maximize(
    top: Floats, bottom: Floats, normals: Floats, slack: Floats, move: Floats, duals: Floats
) -> None:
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
