"""Second-order bounds on a circuit over a batch of boxes, in float64 with the rounding included.

A box is centre + radius * t, for t in [-1, 1]^n. Going forward, each signal gets an affine form in
t and an error (affine arithmetic), from which each unit gets its model. Going back, the models are
substituted into an output, as in CROWN, and their quadratic terms are collected.

Every sum is charged for its rounding as `folding` describes.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations

import numpy as np

from lyapcert.checker.circuits import SMALLEST, Gated, Piecewise
from lyapcert.checker.folding import Block, FloatCircuit, Rows
from lyapcert.checker.rules import TaylorModel, model
from lyapcert.core.arrays import ROUNDOFF, Floats, Ints

_LARGEST = 2.0**200
"""While all sizes are below this, `SMALLEST` covers underflow. Above it, nothing is bounded."""
_MOST_CUBIC_AXES = 8
"""With more axes than this, terms of third order cost too much to collect."""
_NARROW = 8
"""The errors of a deep block with at most so many units are traced back to their sources."""


@dataclass(frozen=True, eq=False)
class AffineForms:
    """Signals on each box. Each is centre + slopes . t, give or take `error`.

    Attributes:
        terms: (..., 1 + n, boxes), the centre and then the slopes.
        spread: The sum of the slopes' sizes.
        rounding: The part of `error` that is the doubt in the weights, and their rounding.
    """

    terms: Floats
    spread: Floats
    error: Floats
    rounding: Floats

    @property
    def centre(self) -> Floats:
        return self.terms[..., 0, :]

    @property
    def slopes(self) -> Floats:
        return self.terms[..., 1:, :]

    @cached_property
    def radius(self) -> Floats:
        return self.spread + self.error

    @property
    def signs(self) -> Ints:
        """1 or -1 where a signal keeps that sign on the box, else 0."""
        return (self.centre > self.radius).astype(int) - (-self.centre > self.radius)


@dataclass(frozen=True, eq=False)
class QuadraticBound:
    """An upper bound on each box: constant + slopes . t + t . curvature . t. Boxes come last.

    Attributes:
        slack: (n, boxes), a guess at how much of the bound's excess is due to each axis.
    """

    constant: Floats
    slopes: Floats
    curvature: Floats | None
    slack: Floats


@dataclass(frozen=True, eq=False)
class _Relaxed:
    """A block on each box.

    Attributes:
        pad: Covers the rounding of its model and of its arguments.
        departure: How far each unit may be from its affine form, were its arguments on theirs.
    """

    block: Block
    arguments: AffineForms
    model: TaylorModel
    pad: Floats
    departure: Floats


class ForwardPass:
    """The forward pass over the boxes from `lower` to `upper`, each (inputs, boxes)."""

    @np.errstate(all="ignore")
    def __init__(self, folded: FloatCircuit, lower: Floats, upper: Floats) -> None:
        self.folded, (size, self.count) = folded, lower.shape
        centre = lower / 2 + upper / 2
        radius = np.maximum(upper - centre, centre - lower) * (1 + 4 * ROUNDOFF)
        self._terms = np.empty((folded.columns, 1 + size, self.count))
        self._errors, self._sizes = np.zeros((2, folded.columns, self.count))
        self._undefined = np.zeros((folded.columns, self.count), bool)
        own = slice(1, 1 + size)
        self._terms[: own.stop] = 0.0
        self._terms[0, 0] = self._sizes[0] = 1.0
        self._terms[own, 0], self._sizes[own] = centre, np.abs(centre) + radius
        self._terms[np.r_[own], np.r_[own]] = radius
        self._relaxed: list[_Relaxed] = []
        for block in folded.blocks:
            self._relaxed.append(self._relax(block))
        self._undefined[0] = ~(self._sizes.max(0) < _LARGEST)
        self._void = self._undefined[0] | np.zeros((len(folded.depends), 1), bool)
        if self._undefined[1:].any():
            self._void |= folded.depends.astype(float) @ self._undefined > 0

    @np.errstate(all="ignore")
    def ranges(self) -> tuple[Floats, Floats]:
        """Bound every output from below and from above; NaN where it may be undefined."""
        forms = self._forms(self.folded.outputs, (-1,))
        radius = np.where(self._void, np.nan, forms.radius)
        return forms.centre - radius, forms.centre + radius

    def signs(self, box: int) -> dict[int, int]:
        """For the circuit's signals that choose a slope: their sign in one box, or 0 if unknown."""
        known = not self._undefined[:, box].any()
        return {
            int(signal): int(side) * known
            for layer, sides in self._switches
            for signal, side in zip(layer.switches.flat, sides[..., box].flat, strict=True)
        }

    def open_kinks(self) -> Ints:
        """Count, for each box, the kinks that may bend in it."""
        kinks = (sides[-1] for layer, sides in self._switches if not isinstance(layer, Gated))
        return sum(((sides == 0).sum(0) for sides in kinks), np.zeros(self.count, int))

    @cached_property
    def _switches(self) -> list[tuple[Piecewise, Ints]]:
        pairs = ((relaxed.block.layer, relaxed.arguments) for relaxed in self._relaxed)
        return [(at, z.signs[-len(at.switches) :]) for at, z in pairs if isinstance(at, Piecewise)]

    def _forms(self, rows: Rows, shape: tuple[int, ...]) -> AffineForms:
        read = self._terms[rows.reads].reshape(len(rows.reads), self._terms[0].size)
        terms = (rows.weight @ read).reshape(*shape, *self._terms.shape[1:])
        rounding = rows.doubt @ self._sizes[rows.reads] + SMALLEST
        error = np.abs(rows.weight) @ self._errors[rows.reads] + rounding
        spread = np.abs(terms[..., 1:, :]).sum(-2)
        return AffineForms(
            terms, spread, error.reshape(spread.shape), rounding.reshape(spread.shape)
        )

    def _relax(self, block: Block) -> _Relaxed:
        """Choose the block's model, and give its units their forms."""
        z = self._forms(block.arguments, block.layer.reads.shape)
        width = block.layer.reads.size if isinstance(block.layer, Piecewise) else block.layer.size
        if block.depth > 2 and width <= _NARROW:
            z = replace(z, error=np.fmin(z.error, self._traced_errors(block) + z.rounding))
        radius = z.radius
        unit = model(block.layer, z.centre, radius)
        if (undefined := ~(unit.error < _LARGEST)).any():
            self._undefined[block.columns] = undefined
            unit.offset[undefined], unit.error[undefined] = 0.0, 1.0
            for array in (*unit.slopes, *(q for q, _, _ in unit.curvature)):
                array[undefined] = 0.0
        used, steepness = slice(len(unit.slopes)), np.abs(unit.slopes)
        terms = self._terms[block.columns]
        np.einsum("aub,aunb->unb", unit.slopes, z.terms[used], out=terms)
        terms[:, 0] += unit.offset
        departure, bend = unit.error, 0.0
        for factor, i, j in unit.curvature:
            extreme = factor * radius[i] * radius[j]
            terms[:, 0] += extreme / 2 if i == j else 0.0
            departure = departure + np.abs(extreme) / (2 if i == j else 1)
            bend += np.abs(extreme)
        error = departure + (steepness * z.error[used]).sum(0)
        if isinstance(block.layer, Piecewise):
            pad = 4 * np.abs(block.layer.slopes).max(0)[:, None] * z.rounding.sum(0)
        else:
            pad = 2 * ((steepness + SMALLEST) * z.rounding[used]).sum(0)
        pad += self.folded.gamma * (np.abs(unit.offset) + error + bend) + SMALLEST
        self._errors[block.columns] = error = error + pad
        size = np.abs(terms[:, 0]) + (steepness * z.spread[used]).sum(0) + error
        self._sizes[block.columns] = np.where(radius.max(0) + pad < _LARGEST, size, np.inf)
        return _Relaxed(block, z, unit, pad, departure + pad)

    def _traced_errors(self, block: Block) -> Floats:
        """Bound the errors of a block's arguments by the departures of the units before it.

        Each counts with the signed sum of its paths, where the forward pass adds up their sizes.
        """
        rows = block.arguments
        weights = np.zeros((block.columns.start, len(rows.weight), self.count))
        weights[rows.reads] = rows.weight.T[..., None]
        total = np.zeros(weights.shape[1:])
        for relaxed in reversed(self._relaxed):
            if (weight := weights[relaxed.block.columns]).any():
                total += np.einsum("umb,ub->mb", np.abs(weight), relaxed.departure)
                if relaxed.block.depth > 1:
                    _pass_back(weights, relaxed.block, relaxed.model.slopes[:, :, None] * weight)
        return (1 + self.folded.gamma) * total.reshape(*block.layer.reads.shape, -1)

    def quadratics(self) -> list[QuadraticBound]:
        """Bound every output from above."""
        return [self._quadratic(output) for output in range(len(self._void))]

    @np.errstate(all="ignore")
    def _quadratic(self, output: int) -> QuadraticBound:
        """Bound one output from above. The constant is infinite where it may be undefined."""
        folded, rows = self.folded, self.folded.outputs
        total = _Sum(folded, rows.doubt[output] @ self._sizes[rows.reads] + SMALLEST)
        total.weights[rows.reads] = rows.weight[output, :, None]
        for relaxed in reversed(self._relaxed):
            if folded.depends[output, relaxed.block.columns].any():
                total.substitute(relaxed)
        bound = total.bound(self._terms[: 1 + folded.inputs])
        return replace(bound, constant=np.where(self._void[output], np.inf, bound.constant))


class _Sum:
    """An upper bound on an output, from which the blocks are eliminated one by one, last first.

    It is a polynomial in t, plus `weights` times the columns, plus `tilts` . t times the columns'
    errors. The last arises since an argument is its affine form a plus an error e. Of the parts of
    a quadratic term, a a joins the polynomial, e e is bounded at once, and a e goes into `tilts`.
    """

    def __init__(self, folded: FloatCircuit, constant: Floats) -> None:
        self._gamma, self._constant = folded.gamma, constant
        self._slopes, self._slack = np.zeros((2, folded.inputs, len(constant)))
        self.weights = np.zeros((folded.columns, len(constant)))
        self._tilts: Floats | None = None
        self._square: Floats | None = None
        self._cube: Floats | None = None

    def substitute(self, relaxed: _Relaxed) -> None:
        block, unit, z = relaxed.block, relaxed.model, relaxed.arguments
        weight, extra, tilted = self.weights[block.columns], np.zeros_like(unit.error), None
        if self._tilts is not None and (tilt := self._tilts[block.columns]).any():
            extra += self._tilted_departures(relaxed, tilt)
            tilted = unit.slopes[:, :, None] * tilt if block.depth > 1 else None
        if tilted is None and unit.curvature and block.depth > 1:
            tilted = np.zeros_like(z.slopes[: len(unit.slopes)])
        for factor, i, j in unit.curvature:
            scale = weight * factor
            first = scale[:, None] * z.slopes[i]
            self._square = _plus(self._square, np.einsum("uib,ujb->ijb", first, z.slopes[j]))
            rounding = z.spread[i] * z.rounding[j] + z.spread[j] * z.rounding[i]
            extra += np.abs(scale) * (z.error[i] * z.error[j] + 2 * rounding)
            if tilted is not None:
                tilted[j] += first
                tilted[i] += first if i == j else scale[:, None] * z.slopes[j]
        if tilted is not None:
            if self._tilts is None:
                self._tilts = np.zeros((len(self.weights), *self._slopes.shape))
            _pass_back(self._tilts, block, tilted)
        passed, offset = _substituted(unit, weight)
        _pass_back(self.weights, block, passed)
        extra *= 1 + self._gamma
        self._constant += (offset + np.abs(weight) * relaxed.pad + extra).sum(0)
        shares = (np.abs(weight) * unit.error + extra) / z.radius
        self._slack += np.einsum("aub,aunb->nb", shares, np.abs(z.slopes))

    def _tilted_departures(self, relaxed: _Relaxed, tilt: Floats) -> Floats:
        """Bound tilt . t times each unit's departure, but keep its cubic part where that pays."""
        unit, z, size = relaxed.model, relaxed.arguments, np.abs(tilt).sum(1)
        if not unit.curvature or len(self._slopes) > _MOST_CUBIC_AXES:
            return size * relaxed.departure
        residue, lift = unit.error + relaxed.pad, np.zeros_like(size)
        for factor, i, j in unit.curvature:
            residue += np.abs(factor) * (z.error[i] * z.radius[j] + z.spread[i] * z.error[j])
            lift += factor * z.radius[i] ** 2 / 2 if i == j else 0.0
        kept = tilt * (residue < relaxed.departure)[:, None]
        for factor, i, j in unit.curvature:
            pairs = (factor[:, None] * z.slopes[i])[:, :, None] * z.slopes[j][:, None]
            self._cube = _plus(self._cube, np.einsum("ukb,uijb->kijb", kept, pairs))
        self._slopes -= np.einsum("ukb,ub->kb", kept, lift)
        return size * np.minimum(residue, relaxed.departure)

    def bound(self, inputs: Floats) -> QuadraticBound:
        """Finish, given the forms of the constant and the inputs.

        Of the cubic terms, t^3 is within 1/4 of 3 t / 4, and s t^2 within 1/2 of s / 2.
        """
        linear = np.einsum("cb,cnb->nb", self.weights[: len(inputs)], inputs)
        constant, slopes, slack = self._constant + linear[0], self._slopes + linear[1:], self._slack
        if self._cube is not None:
            cube = sum(self._cube.transpose(*axes, 3) for axes in permutations(range(3))) / 6
            pure, mixed = np.einsum("iiib->ib", cube), np.einsum("ijjb->ijb", cube)
            slopes += 1.5 * mixed.sum(1) - 0.75 * pure
            sizes = np.abs(cube).sum((1, 2))
            constant += sizes.sum(0) * (1 + self._gamma)
            constant -= (1.5 * np.abs(mixed).sum(1) - 0.75 * np.abs(pure)).sum(0)
            slack += sizes
        return QuadraticBound(constant, slopes, self._square, slack)


def _plus(total: Floats | None, term: Floats) -> Floats:
    return term if total is None else total + term


def _substituted(unit: TaylorModel, weight: Floats) -> tuple[Floats, Floats]:
    """Return the slopes and the offset of a plane above `weight` times the unit, less its curve."""
    if not unit.planes:
        return weight * unit.slopes, weight * unit.offset + np.abs(weight) * unit.error
    (above, rise), (below, drop) = unit.planes
    positive, negative = np.maximum(weight, 0.0), np.minimum(weight, 0.0)
    return positive * above + negative * below, positive * rise + negative * drop


def _pass_back(weights: Floats, block: Block, passed: Floats) -> None:
    """Turn weights on a block's first arguments, (arguments, units, ...), into those on columns."""
    rows, count = block.arguments, len(passed) * block.layer.size
    total = rows.weight[:count].T @ passed.reshape(count, -1)
    weights[rows.reads] += total.reshape(len(rows.reads), *weights.shape[1:])
