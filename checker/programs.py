"""A violation in integers.

Kinks are positively homogeneous, so each signal can be scaled by a positive number of its own until
all weights and slopes are whole. No sign changes.
"""

import math
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from flint import fmpq

from lyapcert.checker.circuits import Form
from lyapcert.checker.claims import Violation
from lyapcert.checker.system import ONE
from lyapcert.core.arrays import Ints, Rationals

_SLOPE_BITS = 24
"""A kink's slopes are scaled this far apart, to leave a fine choice of integers between them."""


@dataclass(frozen=True, eq=False)
class Layer:
    """The inputs of `signals` are `weight @ reads`."""

    signals: Ints
    reads: Ints
    weight: Rationals


class Program:
    """Layers of the kinks that a violation depends on, and a last one, of its rows."""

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
        self.layers.append(_layer([], [self._whole(row)[0] for row in violation.rows]))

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
