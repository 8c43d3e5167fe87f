"""LipSDP: an incremental quadratic constraint on a network, as a linear matrix inequality.

Between two inputs, a unit with slopes from a to b changes its value by dw and its input by dz,
where (dw - a dz)(b dz - dw) >= 0. Each such product gets a multiplier. No multiplier couples two
units: that variant ("LipSDP-Network") is unsound.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from lyapcert.core.arrays import Bools, Floats, Ints, dense
from lyapcert.core.definite import is_negative_definite
from lyapcert.core.folding import Folded, fold
from lyapcert.core.graph import Graph, piecewise_linear
from lyapcert.core.rounding import growth, magnitude
from lyapcert.core.units import TwoSlope
from lyapcert.encoders.sdp.lmi import LMI


@dataclass(frozen=True, eq=False)
class _Rows:
    """Linear forms of (dx, dw), each entry known up to an error."""

    value: Floats
    error: Floats

    def times(self, matrix: Floats) -> _Rows:
        spread = self.error + growth(matrix.shape[1]) * magnitude(self.value)
        return _Rows(matrix @ self.value, magnitude(matrix) @ magnitude(spread))


@dataclass(frozen=True, eq=False)
class LipSDP:
    """Minimise t, the first variable, such that q(dx, dy) + t |dx|**2 >= 0 for any two inputs.

    Attributes:
        errors: Bounds on the errors of `lmi.first` and `lmi.second`.
        units: For each further variable, the signal of a unit that it multiplies.
    """

    lmi: LMI
    errors: tuple[Floats, Floats]
    inputs: int
    units: Ints

    def proves(self, y: Floats) -> bool:
        """Check, rounding included, that the multipliers `y[1:]` prove the claim for t = y[0]."""
        lmi, (first, second) = self.lmi, self.errors
        matrix, rounding = lmi.matrix(y)
        weights = 2 * magnitude(lmi.offset + lmi.weights @ y)[:, None]
        drift = magnitude(first).T @ magnitude(weights * (np.abs(lmi.second) + second))
        drift += magnitude(lmi.first).T @ magnitude(weights * second)
        return bool((y[1:] >= 0).all()) and is_negative_definite(matrix, rounding + drift + drift.T)

    def condensed(self) -> LMI:
        """Return an LMI with the same optimum that is cheaper to solve.

        Its coordinates are the first factors of the inputs' and units' terms, so `first` is sparse.
        """
        lmi = self._on_seen_inputs()
        # Transposed, this is upper triangular with ones on its diagonal, so no pivot can vanish.
        turn = np.linalg.inv(lmi.first[: lmi.size].T).T
        first = np.vstack([np.eye(lmi.size), lmi.first[lmi.size :] @ turn])
        return replace(lmi, first=first, second=lmi.second @ turn)

    def _on_seen_inputs(self) -> LMI:
        """Return the LMI on the inputs that the other terms can see."""
        lmi, n = self.lmi, self.inputs
        seen = np.vstack([lmi.first[n:, :n], lmi.second[n:, :n]])
        seen = seen[seen.any(1)]
        if not 0 < len(seen) < 2 * n:
            return lmi
        unit = seen / np.abs(seen).max(1, keepdims=True)
        _, sizes, basis = np.linalg.svd(unit, full_matrices=False)
        basis = basis[sizes > 1e-12 * sizes[0]]
        rank, dropped = len(basis), n - len(basis)
        own = np.eye(rank, lmi.size - dropped)
        first, second = (
            np.vstack([own, np.hstack([rows[n:, :n] @ basis.T, rows[n:, n:]])])
            for rows in (lmi.first, lmi.second)
        )
        offset, weights = lmi.offset[dropped:], lmi.weights[dropped:]
        return replace(lmi, first=first, second=second, offset=offset, weights=weights)


def lipsdp(graph: Graph[TwoSlope], *, by_layer: bool = False, form: Floats | None = None) -> LipSDP:
    """Encode a graph whose `left` and `right` bound the slopes of its units.

    Args:
        by_layer: The units of a stage share one multiplier.
        form: The matrix of q on (dx, dy). By default q is -|dy|**2, and t the squared constant.
    """
    folded, n = fold(graph), graph.inputs
    rows = _assembled(folded)
    kept = _influential(rows, n, len(folded.signals))
    hidden = piecewise_linear(folded.graph, "LipSDP", "Bound its slopes first.").stages[:-1]
    bent = np.flatnonzero(kept[n:])
    z = _Rows(*(part[bent][:, kept] for part in (rows.value, rows.error)))
    outputs = _Rows(*(part[len(kept) - n :][:, kept] for part in (rows.value, rows.error)))
    left, right = np.hstack([np.empty((2, 0)), *((s.unit.left, s.unit.right) for s in hidden)])[
        :, bent
    ]
    identity = np.eye(int(kept.sum()))
    dx, dw = _Rows(identity[:n], np.zeros_like(identity[:n])), identity[n:]
    if form is None:
        claim = outputs, outputs
    else:
        both = _stacked(dx, outputs)
        claim = both, both.times(-form)
    first = _stacked(dx, _beyond(dw, left, z, 1.0), claim[0])
    second = _stacked(dx, _beyond(dw, right, z, -1.0), claim[1])
    units = folded.signals[n:][bent]
    layers = np.searchsorted([span.stop for span in graph.spans], units, side="right")
    _, leaders, groups = np.unique(layers if by_layer else units, True, True)
    lmi = _program(first.value, second.value, n, groups)
    return LipSDP(lmi, (first.error, second.error), n, units[leaders])


def _program(first: Floats, second: Floats, inputs: int, groups: Ints) -> LMI:
    """The terms are those of the inputs, then the units in their `groups`, then the claim."""
    weighted, variables = inputs + len(groups), 2 + int(groups.max(initial=-1))
    signs = np.where(np.arange(weighted) < inputs, -1.0, 1.0)
    columns = np.append(np.zeros(inputs, int), 1 + groups)
    weights = csr_array((signs, (np.arange(weighted), columns)), shape=(len(first), variables))
    offset = (np.arange(len(first)) >= weighted).astype(float)
    return LMI(first, second, offset, weights, np.eye(1, variables)[0], np.arange(variables) > 0)


def _assembled(folded: Folded) -> _Rows:
    """Return the input of each unit, and then the outputs, as forms of the inputs and units."""
    graph = folded.graph
    value, error = np.zeros((2, graph.signals - graph.inputs, len(folded.signals)))
    for stage, span, known in zip(graph.stages, graph.spans, folded.weight_errors, strict=True):
        rows = slice(span.start - graph.inputs, span.stop - graph.inputs)
        value[rows, stage.reads], error[rows, stage.reads] = dense(stage.weight), dense(known)
    return _Rows(value, error)


def _influential(rows: _Rows, inputs: int, signals: int) -> Bools:
    """Mark the inputs, and the units that lie on a path from an input to an output.

    The others never change or never matter, and their multipliers would run off to infinity or 0.
    """
    reads = (rows.value != 0) | (rows.error != 0)
    moves, matters = np.arange(signals) < inputs, reads[signals - inputs :].any(0)
    for unit in range(inputs, signals):
        moves[unit] = (reads[unit - inputs] & moves).any()
    for unit in range(signals - 1, inputs - 1, -1):
        matters |= matters[unit] & reads[unit - inputs]
    matters[:inputs] = True
    return moves & matters


def _beyond(dw: Floats, slopes: Floats, z: _Rows, sign: float) -> _Rows:
    """Return sign * (dw - slopes * dz). No unit reads itself, so only the product rounds."""
    spread = magnitude(z.error + growth(1) * magnitude(z.value))
    return _Rows(sign * (dw - slopes[:, None] * z.value), magnitude(slopes)[:, None] * spread)


def _stacked(*parts: _Rows) -> _Rows:
    return _Rows(np.vstack([p.value for p in parts]), np.vstack([p.error for p in parts]))
