"""Linear upper bounds over a box, in integers.

The box is scaled until its corners are whole, and the constant signal with it. Nothing is rounded,
except in choosing the slope of a line, and any slope is sound.
"""

import math
from functools import cached_property

import numpy as np

from lyapcert.checker.farkas import contradictory
from lyapcert.checker.programs import Layer, Program
from lyapcert.core.arrays import Ints, Rationals
from lyapcert.core.sets import Box

_PLANE_BITS = 60
_GRID = 2**16
"""How much finer than a box's own corners those of its parts may be."""


class Bounds:
    """What holds throughout `box`. Those of a `parent`, on a box around it, are kept.

    Attributes:
        scale: The value of the constant signal, and the factor on each coordinate.
        sides: For each kink, 1 or -1 if it keeps its right or its left slope, else 0.
        layers: Those of the program, or shorter ones that equal them in the box.
        planes: For each row, an upper bound that is linear in (1, the scaled coordinates).
    """

    def __init__(self, program: Program, box: Box, parent: Bounds | None = None) -> None:
        self.program = program
        ratios = [value.as_integer_ratio() for value in (*box.lower, *box.upper)]
        self.scale: int = math.lcm(parent.scale if parent else 1, *(q * _GRID for _, q in ratios))
        self._lower, self._upper = self.corners(box)
        self.sides: Ints = parent.sides.copy() if parent else np.zeros(program.signals, np.int64)
        # By signal, the slopes and then the offsets of its upper and lower line.
        self._lines: Rationals = np.zeros((4, program.signals), object)
        if parent:
            self._lines[:2] = parent._lines[:2]
        self._ranges: dict[int, tuple[int, int]] = {}
        self.layers: list[Layer] = parent._shorter_layers if parent else program.layers
        for index, layer in enumerate(self.layers[:-1]):
            self._tighten(index, layer, parent)
        self.planes = self._planes(self.layers[-1].weight, len(self.layers) - 1)

    @property
    def kinks(self) -> int:
        """The number of kinks whose own input may be zero in the box."""
        return sum(not self.program.gates[signal] for signal in self._ranges)

    def corners(self, box: Box) -> tuple[Rationals, Rationals]:
        """Return the scaled corners of `box`, rounded outwards."""
        lower = [p * self.scale // q for p, q in map(float.as_integer_ratio, box.lower)]
        upper = [-(-p * self.scale // q) for p, q in map(float.as_integer_ratio, box.upper)]
        return np.array(lower, object), np.array(upper, object)

    def exclude(self, box: Box) -> bool:
        """Whether the planes leave no room for a violation in `box`, a part of their own."""
        lower, upper = self.corners(box)
        free = lower < upper
        # The planes in terms of t in [0, 1], where a coordinate is lower + t (upper - lower).
        starts = self.planes[:, 0] + self.planes[:, 1:].dot(lower)
        rises = (self.planes[:, 1:] * (upper - lower))[:, free]
        peaks = starts + np.maximum(rises, 0).sum(1)
        if (peaks < 0).any() or (peaks[0] == 0 and not self.program.at_zero):
            return True
        if len(peaks) == 1:
            return False
        planes = [_shortened(plane) for plane in np.column_stack([starts, rises])]
        one, *t = np.eye(1 + free.sum(), dtype=object)
        return contradictory([*planes, *t, *(one - axis for axis in t)], [one])

    def _tighten(self, index: int, layer: Layer, parent: Bounds | None) -> None:
        """Bound the inputs of the layer's open kinks, and enclose each kink between two lines."""
        rows = []
        for row in np.flatnonzero(self.sides[layer.signals] == 0).tolist():
            gates = self.program.gates[layer.signals[row]]
            if gates and {self.sides[gate] for gate in gates} in ({1}, {-1}):
                self._settle(layer.signals[row], self.sides[gates[0]])
            else:
                rows.append(row)
        if not rows:
            return
        weight = layer.weight[rows]
        planes = self._planes(np.vstack([weight, -weight]), index)
        slopes = planes[:, 1:]
        peaks = planes[:, 0] + (slopes * np.where(slopes > 0, self._upper, self._lower)).sum(1)
        highs, lows = peaks[: len(rows)], -peaks[len(rows) :]
        for signal, low, high in zip(layer.signals[rows].tolist(), lows, highs, strict=True):
            if parent:
                (least, most), factor = parent._ranges[signal], self.scale // parent.scale
                low, high = max(low, least * factor), min(high, most * factor)
            gated = bool(self.program.gates[signal])
            if gated or low <= 0 <= high:
                self._ranges[signal] = low, high
                self._lines[:, signal] = _lines(*self.program.slopes[signal], low, high, gated)
            else:
                self._settle(signal, 1 if low > 0 else -1)

    def _settle(self, signal: int, side: int) -> None:
        self.sides[signal] = side
        self._lines[:2, signal] = self.program.slopes[signal][int(side > 0)]

    def _planes(self, weight: Rationals, index: int) -> Rationals:
        """Bound from above some rows over the reads of layer `index`."""
        coefficients, offsets = self._substitute(weight, index, self._lines)
        coefficients[:, 0] = coefficients[:, 0] * self.scale + offsets
        return coefficients[:, : self.program.width]

    def _substitute(
        self, weight: Rationals, index: int, lines: Rationals
    ) -> tuple[Rationals, Rationals]:
        """Replace kinks by `lines`, latest first. Return all coefficients, and the offsets.

        A kink takes its upper line if its coefficient is positive, else its lower one.
        """
        coefficients = np.zeros((len(weight), self.program.signals), object)
        reached, offsets = np.zeros(self.program.signals, bool), np.zeros(len(weight), object)
        coefficients[:, self.layers[index].reads], reached[self.layers[index].reads] = weight, True
        for layer in reversed(self.layers[:index]):
            if reached[layer.signals].any():
                block = coefficients[:, layer.signals]
                upper, lower, above, below = lines[:, layer.signals]
                positive = block > 0
                offsets += (block * np.where(positive, above, below)).sum(1)
                on_inputs = block * np.where(positive, upper, lower)
                coefficients[:, layer.reads] += on_inputs.dot(layer.weight)
                reached[layer.reads] = True
        return coefficients, offsets

    @cached_property
    def _shorter_layers(self) -> list[Layer]:
        """The layers with the settled kinks multiplied out, once there are enough to repay it."""
        if 2 * len(self._ranges) >= sum(len(layer.signals) for layer in self.layers):
            return self.layers
        kept, layers = self.sides == 0, []
        settled_lines = np.where(kept, 0, self._lines)
        for index, layer in enumerate(self.layers):
            rows = kept[layer.signals]
            weight = layer.weight[rows] if len(layer.signals) else layer.weight
            if len(weight):
                coefficients = self._substitute(weight, index, settled_lines)[0]
                reads = np.flatnonzero(kept & (coefficients != 0).any(0))
                layers.append(Layer(layer.signals[rows], reads, coefficients[:, reads]))
        return layers


def _lines(left: int, right: int, low: int, high: int, gated: bool) -> tuple[int, int, int, int]:
    """Return the slopes, then the offsets, of lines above and below a kink with z in [low, high].

    The kink less a line has its extremes at the ends of the range, or at z = 0 if it bends there.
    """
    least, most = (left, right) if left < right else (right, left)
    above = max(high, 0)
    span = above + max(-low, 0) or 1
    chord = (most - least) * above // span
    upper, lower = least + chord, most - chord
    if gated:
        ends = [(slope, z) for slope in (left, right) for z in (low, high)]
    else:
        ends = [(left, low), (right, high), (0, 0)]
        tangent = left + (right - left) * min(max(12 * above - 5 * span, 0), 2 * span) // (2 * span)
        upper, lower = (upper, tangent) if left < right else (tangent, lower)
    rise = max([(slope - upper) * z for slope, z in ends])
    return upper, lower, rise, min([(slope - lower) * z for slope, z in ends])


def _shortened(plane: Rationals) -> Rationals:
    """Divide a plane by a power of two, rounding up. Where t >= 0 it can only rise."""
    shift = max(0, max(abs(plane)).bit_length() - _PLANE_BITS)
    return -(-plane >> shift)
