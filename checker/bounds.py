"""Second-order bounds on a circuit over a batch of boxes, in float64 with the rounding included.

A box is centre + radius * t, for t in [-1, 1]^n. Going forward, each signal gets an affine form in
t and an error (affine arithmetic), from which each unit gets its model. Going back, the models are
substituted into an output, as in CROWN, and their quadratic terms are collected.

Rounding is bounded in advance (Higham, "Accuracy and stability of numerical algorithms", ch. 3): a
sum of k products, in any order, is off by at most k 2**-53 times the sum of their sizes. Every
such sum of sizes is charged `gamma`, which is over four times that for the longest sum here.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lyapcert.checker.circuits import SMALLEST, Affine, Circuit, Gated, Layer, Piecewise
from lyapcert.checker.rules import Model, model
from lyapcert.core.arrays import ROUNDOFF, Bools, Floats, Ints

_LARGEST = 2.0**200
"""While all sizes are below this, `SMALLEST` covers underflow. Above it, nothing is bounded."""
_NARROW = 8
"""The errors of a deep block with at most so many arguments are traced back to their sources."""


def _gamma(terms: int) -> float:
    return 4 * (terms + 32) * ROUNDOFF


@dataclass(frozen=True, eq=False)
class Rows:
    """Affine functions weight @ columns[reads], each weight known to within its `doubt`."""

    reads: Ints
    weight: Floats
    doubt: Floats


@dataclass(frozen=True, eq=False)
class Block:
    """Units of one kind that do not read each other, with their `arguments` and their `columns`.

    At `depth` 1 the arguments are affine in the inputs.
    """

    layer: Layer
    arguments: Rows
    columns: slice
    depth: int


class Folded:
    """A circuit with its affine layers multiplied out, and only the units that `outputs` need.

    Its *columns* are the constant 1, the inputs, and then the units of the `blocks`.

    Attributes:
        depends: (outputs, columns), what each output is computed from.
    """

    @np.errstate(all="ignore")
    def __init__(self, circuit: Circuit, outputs: Ints) -> None:
        weight, doubt, layers = _multiply_out(circuit)
        depends = doubt[outputs] != 0
        for layer, columns in reversed(layers):
            depends |= depends[:, columns] @ (doubt[layer.reads] != 0).any(0).astype(float) > 0
        needed, depths = depends.any(0), np.zeros(weight.shape[1], int)
        self.inputs = len(circuit.inputs)
        groups = defaultdict(list)
        for layer, columns in layers:
            depths[columns] = depth = 1 + depths[(doubt[layer.reads] != 0).any((0, 1))].max(
                initial=0
            )
            if needed[columns].any():
                settings = [v for name, v in vars(layer).items() if name not in ("reads", "slopes")]
                kind = int(depth), type(layer).__name__, len(layer.reads), *settings
                groups[kind].append((layer, columns))
        order, self.blocks = np.arange(1 + self.inputs), []

        def rows(signals: Ints) -> Rows:
            reads = np.flatnonzero((doubt[signals][:, order] != 0).any(0))
            weights, doubts = (array[signals][:, order[reads]] for array in (weight, doubt))
            return Rows(reads, weights, doubts + self.gamma * np.abs(weights))

        self.gamma = _gamma(4 * int(needed.sum()) + self.inputs**2)
        for kind in sorted(groups):
            columns = np.concatenate([columns for _, columns in groups[kind]])
            layer = _joined([layer for layer, _ in groups[kind]], needed[columns])
            span = slice(len(order), len(order) + layer.size)
            self.blocks.append(Block(layer, rows(layer.reads.ravel()), span, kind[0]))
            order = np.append(order, columns[needed[columns]])
        self.outputs, self.depends, self.columns = rows(outputs), depends[:, order], len(order)


def _multiply_out(circuit: Circuit) -> tuple[Floats, Floats, list[tuple[Layer, Ints]]]:
    """Return each signal's weights on all columns, their radii, and the other layers' columns."""
    width, layers = 1 + len(circuit.inputs), []
    count = width + sum(layer.size for layer in circuit.layers if not isinstance(layer, Affine))
    weight, doubt = np.zeros((2, circuit.signals, count))
    own = circuit.inputs, 1 + circuit.inputs
    weight[own], doubt[own] = 1.0, SMALLEST
    for layer, span in circuit:
        if not isinstance(layer, Affine):
            own = np.arange(span.start, span.stop), width + np.arange(layer.size)
            weight[own], doubt[own], width = 1.0, SMALLEST, width + layer.size
            layers.append((layer, own[1]))
            continue
        (factors, radii), (bias, bias_radius) = layer.weight.floats, layer.bias.floats
        gamma = _gamma(factors.shape[1])
        radii = radii + gamma * np.abs(factors)
        read, spread = weight[layer.reads, :width], doubt[layer.reads, :width]
        weight[span, :width] = np.vecmat(factors, read) if read.ndim == 3 else factors @ read
        factors = np.hstack([np.abs(factors) + radii, radii])
        read = np.concatenate([spread, np.abs(read)], -2)
        spread = np.vecmat(factors, read) if read.ndim == 3 else factors @ read
        weight[span, 0] += bias
        spread[:, 0] += bias_radius + gamma * np.abs(bias)
        doubt[span, :width] = spread * (1 + gamma) + SMALLEST * (spread != 0)
    return weight, doubt, layers


def _joined(layers: list[Layer], kept: Bools) -> Layer:
    names = ("reads", "slopes") if isinstance(layers[0], Piecewise) else ("reads",)
    arrays = {name: np.hstack([getattr(layer, name) for layer in layers]) for name in names}
    return replace(layers[0], **{name: array[:, kept] for name, array in arrays.items()})


@dataclass(frozen=True, eq=False)
class Forms:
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
class Quadratic:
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
    arguments: Forms
    model: Model
    pad: Floats
    departure: Floats


class Bounds:
    """The forward pass over the boxes from `lower` to `upper`, each (inputs, boxes)."""

    @np.errstate(all="ignore")
    def __init__(self, folded: Folded, lower: Floats, upper: Floats) -> None:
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
            signal: side * known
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

    def _forms(self, rows: Rows, shape: tuple[int, ...]) -> Forms:
        read = self._terms[rows.reads].reshape(len(rows.reads), self._terms[0].size)
        terms = (rows.weight @ read).reshape(*shape, *self._terms.shape[1:])
        rounding = rows.doubt @ self._sizes[rows.reads] + SMALLEST
        error = np.abs(rows.weight) @ self._errors[rows.reads] + rounding
        spread = np.abs(terms[..., 1:, :]).sum(-2)
        return Forms(terms, spread, error.reshape(spread.shape), rounding.reshape(spread.shape))

    def _relax(self, block: Block) -> _Relaxed:
        """Choose the block's model, and give its units their forms."""
        z = self._forms(block.arguments, block.layer.reads.shape)
        if block.depth > 2 and block.layer.reads.size <= _NARROW:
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

    def quadratics(self) -> list[Quadratic]:
        """Bound every output from above."""
        return [self._quadratic(output) for output in range(len(self._void))]

    @np.errstate(all="ignore")
    def _quadratic(self, output: int) -> Quadratic:
        """Bound one output from above. The constant is infinite where it may be undefined.

        An argument is its affine form a plus an error e, so a quadratic term has the parts a a,
        a e and e e. The first is collected, and the last is bounded at once. The second is an error
        with a weight that is linear in t, which `cross` traces back as `_traced_errors` does.
        """
        folded, rows, size = self.folded, self.folded.outputs, self.folded.inputs
        weights, cross = np.zeros((folded.columns, self.count)), None
        weights[rows.reads] = rows.weight[output, :, None]
        constant = rows.doubt[output] @ self._sizes[rows.reads] + SMALLEST
        curvature, slack = None, np.zeros((size, self.count))
        for relaxed in reversed(self._relaxed):
            block, unit, z = relaxed.block, relaxed.model, relaxed.arguments
            if not folded.depends[output, block.columns].any():
                continue
            weight, extra = weights[block.columns], np.zeros_like(unit.error)
            if cross is not None:
                extra += np.abs(cross[block.columns]).sum(1) * relaxed.departure
            if cross is None and unit.curvature and block.depth > 1:
                cross = np.zeros((folded.columns, size, self.count))
            traced = None
            if cross is not None and block.depth > 1:
                traced = unit.slopes[:, :, None] * cross[block.columns]
            for factor, i, j in unit.curvature:
                scale = weight * factor
                first = scale[:, None] * z.slopes[i]
                square = np.einsum("uib,ujb->ijb", first, z.slopes[j])
                curvature = square if curvature is None else curvature + square
                rounding = z.spread[i] * z.rounding[j] + z.spread[j] * z.rounding[i]
                extra += np.abs(scale) * (z.error[i] * z.error[j] + 2 * rounding)
                if traced is not None:
                    traced[j] += first
                    traced[i] += first if i == j else scale[:, None] * z.slopes[j]
            if traced is not None and cross is not None:
                _pass_back(cross, block, traced)
            passed, offset = _substituted(unit, weight)
            _pass_back(weights, block, passed)
            constant += (offset + np.abs(weight) * relaxed.pad + (1 + folded.gamma) * extra).sum(0)
            shares = (np.abs(weight) * unit.error + extra) / z.radius
            slack += np.einsum("aub,aunb->nb", shares, np.abs(z.slopes))
        linear = np.einsum("cb,cnb->nb", weights[: 1 + size], self._terms[: 1 + size])
        constant = np.where(self._void[output], np.inf, constant + linear[0])
        return Quadratic(constant, linear[1:], curvature, slack)


def _substituted(unit: Model, weight: Floats) -> tuple[Floats, Floats]:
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
