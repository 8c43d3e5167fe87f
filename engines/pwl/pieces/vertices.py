"""The linear program on the piece of a graph that holds a state."""

from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.graph import Graph
from lyapcert.engines.pwl.pieces.simplex import maximize_ratios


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
    rows = [inputs[bending] * signs[:, :, None], outputs[1 + ratio :], _walls(x, lower, upper)]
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


def held(graph: Graph, x: Floats, weights: Floats) -> Vertices:
    """Return the sums of outputs by `weights`, (batch, outputs), at states that do not move."""
    inputs, negative, slopes = linearise(graph, x)
    on_values = np.zeros_like(slopes)
    np.add.at(on_values, graph.outputs, weights.T)
    value = (on_values * slopes * inputs[:, :, 0]).sum(0)
    return Vertices(x, x, value, negative, slopes, on_values, np.zeros_like(slopes))


def linearise(
    graph: Graph, x: Floats, before: Floats | None = None, free: Bools | bool = True
) -> tuple[Floats, Bools, Floats]:
    """Return each z with its gradient, (signals, batch, 1 + inputs), and the sides and slopes.

    The gradient is zero along the coordinates that are not `free`.
    """
    batch, size = x.shape
    # The batch lies along memory, since NumPy's loops are slow over a short last axis.
    inputs, values = np.empty((2, graph.signals, 1 + size, batch))
    inputs[:size, 0], inputs[:size, 1:] = x.T, np.eye(size)[:, :, None] * np.atleast_2d(free).T
    values[:size] = inputs[:size]
    sides = inputs[:, 0] if before is None else before
    negative, slopes = np.zeros((graph.signals, batch), bool), np.ones((graph.signals, batch))
    flat_inputs, flat_values = (a.reshape(graph.signals, -1) for a in (inputs, values))
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        flat_inputs[span] = stage.weight @ flat_values[stage.reads]
        inputs[span, 0] += stage.bias[:, None]
        negative[span] = sides[span if stage.unit.gates is None else stage.unit.gates] < 0
        slopes[span] = np.where(negative[span], stage.unit.left[:, None], stage.unit.right[:, None])
        np.multiply(inputs[span], slopes[span, None], out=values[span])
    return inputs.swapaxes(1, 2), negative, slopes


def _walls(x: Floats, lower: Floats, upper: Floats) -> Floats:
    """Return the box as affine forms that are <= 0, (2 inputs, batch, 1 + inputs)."""
    batch, size = x.shape
    walls = np.empty((2 * size, 1 + size, batch))
    walls[:, 0] = np.hstack([x - upper, lower - x]).T
    walls[:, 1:] = np.vstack([np.eye(size), -np.eye(size)])[:, :, None]
    return walls.swapaxes(1, 2)
