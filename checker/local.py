"""A violation next to x*, where it vanishes and no bound on a box can decide it: the blow-up.

Put x = x* + r B y, with y on the faces of the unit cube, and write each signal as s* + r t. The t
form a circuit of (y, w, r). An affine unit or a kink through x* passes t on, any other kink keeps
its slope, and a smooth unit or a product adds r times a term of second order (Taylor's theorem,
with the remainder enclosed on a box about x*). A row that vanishes to first or second order is then
divided by r or by r^2, and keeps a margin at r = 0. A piecewise linear circuit loses r altogether.

If rounding leaves a value v where there should be zero, it enters as v / r. The claim then holds
only for r >= `core`.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from flint import arb

from lyapcert.checker.bounds import ForwardPass
from lyapcert.checker.circuits import (
    Affine,
    Circuit,
    Difference,
    Layer,
    Numbers,
    Piecewise,
    Product,
    Ratio,
    Reals,
    Smooth,
    Violation,
    each,
    layer_values,
    smooth_values,
)
from lyapcert.checker.folding import FloatCircuit
from lyapcert.checker.outcomes import Rejected, require
from lyapcert.checker.reals import ZERO, ball, exact, sign, unknown_in, varies
from lyapcert.checker.rules import table
from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.sets import Box

NEEDS_REGION = "it is not positively homogeneous about the equilibrium, and has no region"
_NEAR = 16
"""A kink or a face counts as through x* if it passes within this many times the core."""
_PARAMETER_CELLS = 64
_OUTWARD = 1 + 2.0**-40


class TooLarge(Rejected):
    """The box about x* holds a kink that misses x*, or a unit may be undefined in it."""


class BlowUp:
    """The circuit of the t of `violation`, which is right at the states of `box`.

    Args:
        box: Holds x*, and has the axes of w too. None stands for every state.
        core: The least r, as a share of the r that reaches the walls of `box`, and that least r.
    """

    def __init__(
        self,
        violation: Violation,
        centre: Reals,
        basis: Floats,
        box: Box | None,
        uncertainty: Box,
        core: tuple[float, float] = (0.0, 0.0),
    ) -> None:
        self._violation, self._box, (self._share, self._core) = violation, box, core
        source, size = violation.circuit, len(centre)
        self._states, self.radial = size, source.smooth or self._core > 0
        self._circuit = circuit = Circuit(len(source.inputs) + self.radial)
        self._r, w = circuit.inputs[-1:], source.inputs[size:]
        if self._core:
            self._ratio = circuit.add(Ratio(self._r[None], self._core))
        self._second_order: dict[int, int] = {}
        # By signal of the source: s*, its t, and where s* depends on w, s* as a signal.
        self._values = np.resize(centre, source.signals)
        self._t, self._base = np.zeros((2, source.signals), int)
        self._t[:size] = circuit.affine(circuit.inputs[:size], basis)
        if len(w):
            ends = zip(uncertainty.lower, uncertainty.upper, strict=True)
            self._values[w] = [unknown_in(arb(low).union(arb(high)), True) for low, high in ends]
            self._t[w] = circuit.constant(np.zeros(len(w)))
            self._base[source.inputs] = np.append(circuit.constant(centre), w)
        for layer, span in source:
            self._values[span], self._t[span] = self._expand(layer)
            if len(w):
                self._base[span] = self._base_signals(layer, self._values[span])

    def violation(self, degree: int) -> Violation | None:
        """Return the violation over r^degree, or None if a constraint fails next to x*.

        Constraints that are slack at x* are dropped, which can only add violations.
        """
        objective, constraints = np.split(self._violation.rows, [1])
        through = self._through(constraints)
        failing = constraints[~through & (each(sign, self._values[constraints], int) < 0)]
        if len(failing):
            require(self._box is not None or not self._moves[failing].all(), NEEDS_REGION)
            return None
        row = self._scaled(objective) if degree == 1 else self._scaled_twice(objective)
        rows = np.append(row, self._scaled(constraints[through]))
        require(not self._violation.at_zero, "it fails at the equilibrium")
        return Violation(self._circuit, rows)

    def _expand(self, layer: Layer) -> tuple[Reals, Ints]:
        """Return the s* and the t of a layer."""
        circuit, t, z = self._circuit, self._t[layer.reads], self._values[layer.reads]
        if isinstance(layer, Piecewise):
            return self._expand_kinks(layer)
        if isinstance(layer, Affine):
            return layer_values(layer, self._values), circuit.change(layer, t, t, finite=False)
        if isinstance(layer, Product):
            gains, curves = z[::-1] * (3 - len(z)), self._moves[layer.reads].all(0)
        elif isinstance(layer, Smooth):
            gains, curves = smooth_values(layer, z[-2:], 1), self._moves[layer.reads].any(0)
            if isinstance(layer, Difference):
                gains = np.array([gains[1], gains[1] - gains[0]])
        else:
            raise TypeError(f"There is no blow-up of a {type(layer).__name__} layer.")
        if any(map(varies, gains.flat)) and not isinstance(layer, Difference):
            total = circuit.change(layer, self._base[layer.reads], t, finite=False)
        else:
            total = circuit.sum(*zip(gains, t, strict=False))
        if curves.any():
            rest = self._second_order_term(replace(layer, reads=layer.reads[:, curves]))
            curved = circuit.product(self._r, rest)
            self._second_order.update(zip(curved.tolist(), rest.tolist(), strict=True))
            total[curves] = circuit.sum((1.0, total[curves]), (1.0, curved))
        return layer_values(layer, self._values), total

    def _second_order_term(self, layer: Layer) -> Ints:
        """Return what is left of s - s* after its linear part, over r^2."""
        circuit, t = self._circuit, self._t[layer.reads]
        if not isinstance(layer, Smooth):
            return circuit.product(*t)
        bend, twist = self._remainders(layer)
        if not isinstance(layer, Difference):
            return circuit.sum((bend, circuit.product(t[0])))
        both = circuit.product(t[0], circuit.sum((1.0, t[1]), (1.0, t[2])))
        return circuit.sum((bend, both), (twist, circuit.product(t[1])))

    def _expand_kinks(self, layer: Piecewise) -> tuple[Reals, Ints]:
        """A unit through x* stays, with s* = 0. The others must keep their slopes on the box."""
        stays, values = self._through(layer.switches).any(0), np.full(layer.size, ZERO)
        through, away = (
            replace(layer, reads=layer.reads[:, part], slopes=layer.slopes[:, part])
            for part in (stays, ~stays)
        )
        t = np.empty(layer.size, int)
        reads = np.array([self._scaled(argument) for argument in through.reads])
        t[stays] = self._circuit.add(replace(through, reads=reads))
        if away.size:
            gains = away.gains(self._sides(away.switches))
            values[~stays] = (gains * self._values[away.reads]).sum(0)
            t[~stays] = self._circuit.sum(*zip(gains, self._t[away.reads], strict=True))
        return values, t

    def _base_signals(self, layer: Layer, values: Reals) -> Ints:
        varying = each(varies, values, bool)
        fixed = self._circuit.constant(np.where(varying, values * ZERO, values))
        if not varying.any():
            return fixed
        if isinstance(layer, Piecewise):
            away = replace(layer, reads=layer.reads[:, varying], slopes=layer.slopes[:, varying])
            gains = away.gains(self._sides(away.switches))
            fixed[varying] = self._circuit.sum(*zip(gains, self._base[away.reads], strict=True))
            return fixed
        signals = self._circuit.add(replace(layer, reads=self._base[layer.reads]))
        return np.where(varying, signals, fixed)

    def _through(self, signals: Ints) -> Bools:
        """Which signals vanish at x*, or within a few cores of it."""
        values = self._values[signals]
        if not self._core:
            return values == 0
        lower, upper = self._ranges[:, signals]
        sizes = each(lambda value: float(ball(value).abs_upper()), values, float)
        near = sizes <= _NEAR * self._share * (upper - lower)
        return (values == 0) | (near & self._moves[signals])

    def _sides(self, signals: Ints) -> Ints:
        """Return the sign that each signal keeps on the box."""
        if self._box is None:
            sides = each(sign, self._values[signals], int)
            require(bool(sides.all()) and not self._moves[signals].any(), NEEDS_REGION)
            return sides
        lower, upper = self._ranges[:, signals]
        if not ((lower > 0) | (upper < 0)).all():
            raise TooLarge("a kink lies too close to the equilibrium")
        return np.where(lower > 0, 1, -1)

    def _remainders(self, layer: Smooth) -> tuple[Reals, Reals]:
        """Enclose f''/2 on the box, and for a `Difference` its change from z to z + d."""
        lower, upper = self._ranges[:, layer.reads]
        if self._core:
            middle, radius = Numbers(self._values[layer.reads]).floats
            radius = radius + (_OUTWARD - 1) * abs(middle)
            lower, upper = np.minimum(lower, middle - radius), np.maximum(upper, middle + radius)
        ends = slice(len(lower) > 1, None)
        function = table(layer.name, layer.order)
        middles, spreads = function.ranges(lower[ends].min(0), upper[ends].max(0))
        spreads = _OUTWARD * spreads + (_OUTWARD - 1) * abs(middles)
        twist = 3 * _OUTWARD * (abs(middles[3]) + spreads[3]) * np.maximum(-lower[0], upper[0])
        if not np.isfinite(twist + spreads[2]).all():
            raise TooLarge(f"{layer.name} may be undefined next to the equilibrium")
        bends = [arb(middle, radius) for middle, radius in zip(middles[2], spreads[2], strict=True)]
        return np.array(bends, object), np.array([arb(0, radius) for radius in twist], object)

    def _scaled(self, signals: Ints) -> Ints:
        """Return s / r, which is s* / r + t."""
        values, t = self._values[signals], self._t[signals]
        if not any(values):
            return t
        require(self._core > 0, "it does not vanish at the equilibrium")
        ratios = np.repeat(self._ratio, len(t))
        return self._circuit.sum((1.0, t), (values * (1 / exact(self._core)), ratios))

    def _scaled_twice(self, signal: Ints) -> Ints:
        """Return s / r^2. The second-order terms of s / r lose their r; the rest gain 1 / r."""
        circuit, (scaled,) = self._circuit, self._scaled(signal)
        weights = np.full(circuit.signals, ZERO)
        weights[scaled] = exact(1)
        for layer, span in reversed(list(circuit)):
            rows = np.flatnonzero(weights[span] != 0)
            if isinstance(layer, Affine) and len(rows):
                passed = layer.weight.exact[rows] * weights[span][rows, None]
                np.add.at(
                    weights, np.broadcast_to(layer.reads, layer.weight.values.shape)[rows], passed
                )
                weights[span] = ZERO
        curved = np.array([s for s in self._second_order if weights[s] != 0], int)
        rest = np.array([self._second_order[s] for s in curved], int)
        total = circuit.affine(rest, weights[None, curved])
        weights[curved] = ZERO
        if len(linear := np.flatnonzero(weights != 0)):
            require(self._core > 0, "it has a term of first order at the equilibrium")
            first = circuit.affine(linear, weights[None, linear] * (1 / exact(self._core)))
            total = circuit.sum((1.0, total), (1.0, circuit.product(self._ratio, first)))
        return total

    @cached_property
    def _folded(self) -> tuple[FloatCircuit, Ints]:
        source = self._violation.circuit
        arguments = [
            layer.reads.ravel() for layer in source.layers if not isinstance(layer, Affine)
        ]
        signals = np.unique(np.concatenate([*arguments, self._violation.rows]))
        return FloatCircuit(source, signals), signals

    @cached_property
    def _moves(self) -> Bools:
        """Which arguments and rows depend on the state."""
        (folded, signals), moves = self._folded, np.ones(len(self._t), bool)
        moves[signals] = folded.depends[:, 1 : 1 + self._states].any(1)
        return moves

    @cached_property
    def _ranges(self) -> Floats:
        """The least and the greatest value of each argument and row on the box."""
        if self._box is None:
            raise Rejected(NEEDS_REGION)
        (folded, signals), corners = self._folded, np.array([self._box.lower, self._box.upper])
        corners, axes = corners[..., None], range(self._states, corners.shape[1])
        while axes and corners.shape[2] < _PARAMETER_CELLS:
            for axis in axes[: _PARAMETER_CELLS.bit_length()]:
                below, above = corners.copy(), corners.copy()
                below[1, axis] = above[0, axis] = (
                    (corners[:, axis] / 2).sum(0).clip(*corners[:, axis])
                )
                corners = np.concatenate([below, above], 2)
        lower, upper = ForwardPass(folded, *corners).ranges()
        ranges = np.full((2, len(self._t)), np.nan)
        ranges[:, signals] = lower.min(1), upper.max(1)
        return ranges
