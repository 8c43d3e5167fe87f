"""Linear upper bounds over a box, in integers.

Kinks are positively homogeneous, so each signal can be scaled until all weights and slopes are
whole numbers. A box is scaled likewise, and the constant signal with it. Nothing is rounded, except
in choosing the slope of a line, and any slope is sound.
"""

import math
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from flint import fmpq

from lyapcert.core.arrays import Ints, Rationals
from lyapcert.core.sets import Box
from lyapcert.engines.checker.circuits import Form
from lyapcert.engines.checker.claims import Violation
from lyapcert.engines.checker.farkas import contradictory
from lyapcert.engines.checker.system import ONE

_SLOPE_BITS = 24
_PLANE_BITS = 60
_GRID = 2**16
"""How much finer than a box's own corners those of its parts may be."""


@dataclass(frozen=True, eq=False)
class Layer:
    """The inputs of `signals` are `weight @ reads`."""

    signals: Ints
    reads: Ints
    weight: Rationals


class Program:
    """A violation in integers: layers of the kinks that it depends on, and then its rows."""

    def __init__(self, violation: Violation) -> None:
        circuit, self.at_zero = violation.circuit, violation.at_zero
        self.width = 1 + circuit.size
        self.signals = self.width + len(circuit.kinks)
        self._scales, depths = [ONE] * self.width, [0] * self.width
        self.slopes: dict[int, tuple[int, int]] = {}
        self.gates = {signal: kink.gates for signal, kink in circuit.kinks.items()}
        rows = {}
        for signal, kink in circuit.kinks.items():
            rows[signal], scale = self._whole(kink.z)
            factor = math.lcm(int(kink.left.q), int(kink.right.q))
            factor <<= max(0, _SLOPE_BITS - int((kink.right - kink.left) * factor).bit_length())
            self.slopes[signal] = int(kink.left * factor), int(kink.right * factor)
            self._scales.append(scale * factor)
            depths.append(1 + max((depths[s] for s in (*kink.z, *kink.gates)), default=0))
        needed = {signal for row in violation.rows for signal in row}
        for signal, kink in reversed(circuit.kinks.items()):
            needed.update((*kink.z, *kink.gates) if signal in needed else ())
        order = sorted((depths[s], circuit.kinks[s].group, s) for s in needed & rows.keys())
        groups = ([s for *_, s in group] for _, group in groupby(order, lambda item: item[:2]))
        self.layers = [_layer(group, [rows[signal] for signal in group]) for group in groups]
        self.rows = _layer([], [self._whole(row)[0] for row in violation.rows])

    def _whole(self, form: Form) -> tuple[dict[int, int], fmpq]:
        """Return a positive multiple of `form` over the scaled signals, and the factor."""
        row = {signal: weight / self._scales[signal] for signal, weight in form.items()}
        common = math.gcd(*(int(weight.p) for weight in row.values())) or 1
        scale = fmpq(math.lcm(*(int(weight.q) for weight in row.values())), common)
        return {signal: int(weight * scale) for signal, weight in row.items()}, scale


def _layer(signals: list[int], rows: list[dict[int, int]]) -> Layer:
    reads = sorted(set().union(*rows))
    weight = np.array([[row.get(signal, 0) for signal in reads] for row in rows], object)
    return Layer(np.array(signals, np.int64), np.array(reads, np.int64), weight)


class Bounds:
    """What holds throughout `box`. Those of a `parent`, on a box around it, are kept.

    Attributes:
        scale: The value of the constant signal, and the factor on each coordinate.
        sides: For each kink, 1 or -1 if it keeps its right or its left slope, else 0.
        planes: For each row, an upper bound that is linear in (1, the scaled coordinates).
    """

    def __init__(self, program: Program, box: Box, parent: "Bounds | None" = None) -> None:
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
        for index, layer in enumerate(program.layers):
            self._tighten(index, layer, parent)
        self.planes = self._substitute(program.rows.weight, program.rows.reads, len(program.layers))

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

    def _tighten(self, index: int, layer: Layer, parent: "Bounds | None") -> None:
        """Bound the inputs of the layer's open kinks, and enclose each kink between two lines."""
        rows = []
        for row in np.flatnonzero(self.sides[layer.signals] == 0):
            signal = layer.signals[row]
            sides = {self.sides[gate] for gate in self.program.gates[signal]}
            if sides in ({1}, {-1}):
                self._settle(signal, sides.pop())
            else:
                rows.append(row)
        if not rows:
            return
        weight = layer.weight[rows]
        planes = self._substitute(np.vstack([weight, -weight]), layer.reads, index)
        slopes = planes[:, 1:]
        peaks = planes[:, 0] + (slopes * np.where(slopes > 0, self._upper, self._lower)).sum(1)
        for signal, high, low in zip(layer.signals[rows], peaks, -peaks[len(rows) :], strict=False):
            if parent:
                least, most = (z * (self.scale // parent.scale) for z in parent._ranges[signal])
                low, high = max(low, least), min(high, most)
            if not self.program.gates[signal] and (low > 0 or high < 0):
                self._settle(signal, 1 if low > 0 else -1)
            else:
                self._ranges[signal] = low, high
                gated = bool(self.program.gates[signal])
                self._lines[:, signal] = _lines(*self.program.slopes[signal], low, high, gated)

    def _settle(self, signal: int, side: int) -> None:
        self.sides[signal] = side
        self._lines[:2, signal] = self.program.slopes[signal][int(side > 0)]

    def _substitute(self, weight: Rationals, reads: Ints, layers: int) -> Rationals:
        """Bound `weight @ reads` from above, replacing kinks by lines from the last layer down."""
        coefficients = np.zeros((len(weight), self.program.signals), object)
        coefficients[:, reads] = weight
        reached = np.zeros(self.program.signals, bool)
        reached[reads] = True
        offsets = np.zeros(len(weight), object)
        for layer in reversed(self.program.layers[:layers]):
            if reached[layer.signals].any():
                block, lines = coefficients[:, layer.signals], self._lines[:, layer.signals]
                positive = block > 0
                offsets += (block * np.where(positive, lines[2], lines[3])).sum(1)
                on_inputs = block * np.where(positive, lines[0], lines[1])
                coefficients[:, layer.reads] += on_inputs.dot(layer.weight)
                reached[layer.reads] = True
        coefficients[:, 0] = coefficients[:, 0] * self.scale + offsets
        return coefficients[:, : self.program.width]


def _lines(left: int, right: int, low: int, high: int, gated: bool) -> tuple[int, int, int, int]:
    """Return the slopes and offsets of lines above and below a kink with low <= z <= high.

    Its graph lies in the convex hull of the `corners`, and the offsets put the lines beyond them.
    """
    least, most = min(left, right), max(left, right)
    above, span = max(high, 0), max(high, 0) + max(-low, 0) or 1
    chord = (most - least) * above // span
    tangent = left + (right - left) * min(max(12 * above - 5 * span, 0), 2 * span) // (2 * span)
    upper = least + chord if gated or left < right else tangent
    lower = most - chord if gated or left > right else tangent
    if gated:
        corners = [(z, slope * z) for z in (low, high) for slope in (left, right)]
    else:
        corners = [(z, (left if z < 0 else right) * z) for z in (low, 0, high)]
    return (
        upper,
        lower,
        max(y - upper * z for z, y in corners),
        min(y - lower * z for z, y in corners),
    )


def _shortened(plane: Rationals) -> Rationals:
    """Divide a plane by a power of two, rounding up. Where t >= 0 it can only rise."""
    shift = max(0, max(abs(plane)).bit_length() - _PLANE_BITS)
    return -(-plane >> shift)
