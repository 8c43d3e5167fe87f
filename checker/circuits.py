"""The checker's own form of a function: layers of units, with exact weights.

A circuit numbers its *signals*: first the inputs, then the units of each layer in order. Every
layer but an affine one has a row of `reads` for each argument of its units.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from flint import arb, fmpq

from lyapcert.checker.reals import SERIES, ZERO, ball, derivative, exact, sign, unknown_in
from lyapcert.core import units
from lyapcert.core.arrays import Floats, Ints, entries, entry_rows
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage

type Reals = Any
"""An object array of `fmpq` and `Symbolic` numbers."""

SMALLEST = 2.0**-400
"""An absolute error that covers underflow. The product of two such numbers does not underflow."""
_IRRATIONAL = 2.0**-199
"""The relative error of the importer's fraction for an irrational weight."""


class Numbers:
    """An array of float64s, or of `Reals`, or of Arb balls where only an enclosure matters."""

    def __init__(self, values: Any) -> None:
        self.values = np.asarray(values)

    @cached_property
    def exact(self) -> Reals:
        if self.values.dtype == object:
            return self.values
        numbers = [exact(value) if value else ZERO for value in self.values.ravel().tolist()]
        return np.array(numbers, object).reshape(self.values.shape)

    @cached_property
    def rational(self) -> bool:
        return self.values.dtype != object or all(isinstance(v, fmpq) for v in self.values.flat)

    @cached_property
    def floats(self) -> tuple[Floats, Floats]:
        """Midpoints and radii. A radius is zero only where the number is."""
        if self.values.dtype != object:
            return self.values.astype(float), SMALLEST * (self.values != 0)
        middle, radius = np.zeros((2, self.values.size))
        for index, number in enumerate(map(ball, self.values.flat)):
            if not number.is_zero():
                middle[index] = float(number.mid())
                radius[index] = 1.001 * float((number - middle[index]).abs_upper()) + SMALLEST
        return middle.reshape(self.values.shape), radius.reshape(self.values.shape)


@dataclass(frozen=True, eq=False)
class Layer:
    reads: Ints

    @property
    def size(self) -> int:
        return self.reads.shape[1]


@dataclass(frozen=True, eq=False)
class Affine(Layer):
    """The sums along the rows of weight * signals[reads], plus bias. `reads` may be one row."""

    weight: Numbers
    bias: Numbers

    @property
    def size(self) -> int:
        return len(self.bias.values)

    def sums(self, weight: Reals, signals: Reals) -> Reals:
        operands = signals[self.reads]
        used = np.atleast_2d(operands != 0).any(0)
        return (weight[:, used] * operands[..., used]).sum(1, initial=ZERO)


@dataclass(frozen=True, eq=False)
class Piecewise(Layer):
    """Units with a left and a right slope, the two rows of `slopes`."""

    slopes: Floats

    @property
    def switches(self) -> Ints:
        """The signals whose signs choose the slopes."""
        return self.reads[-1:]

    def gains(self, sides: Ints) -> Reals:
        """Return the factor on each argument, given the signs of the `switches`."""
        gains = np.full(self.reads.shape, ZERO)
        gains[: len(sides)] = np.where(sides < 0, *Numbers(self.slopes).exact)
        return gains


class Kink(Piecewise):
    """left * z where z < 0, and right * z elsewhere."""


class Gated(Piecewise):
    """A kink's derivative along d, of (d, z). At z = 0 it may take either slope."""


class Secant(Piecewise):
    """A kink's change from z to z + d, of (d, z, z + d)."""

    @property
    def switches(self) -> Ints:
        return self.reads[1:]

    def gains(self, sides: Ints) -> Reals:
        before, after, zero = super().gains(sides)
        return np.array([after, after - before, zero])


@dataclass(frozen=True, eq=False)
class Smooth(Layer):
    """The `order`th derivative of the function `name`, of (z,)."""

    name: str
    order: int = 0


class Difference(Smooth):
    """A smooth function's change from z to z + d, of (d, z, z + d)."""


class Product(Layer):
    """The product of two arguments, or the square of one."""


@dataclass(frozen=True, eq=False)
class Ratio(Layer):
    """least / z, for z >= `least` > 0."""

    least: float


class Circuit:
    """A function that is built by adding layers. Methods take and return vectors of signals."""

    def __init__(self, inputs: int) -> None:
        self.inputs: Ints = np.arange(inputs)
        self.outputs: Ints = self.inputs
        self.layers: list[Layer] = []
        self.signals = inputs

    def __iter__(self) -> Iterator[tuple[Layer, slice]]:
        """Yield each layer with its signals."""
        start = len(self.inputs)
        for layer in self.layers:
            yield layer, slice(start, start := start + layer.size)

    @property
    def smooth(self) -> bool:
        return not all(isinstance(layer, Affine | Piecewise) for layer in self.layers)

    @property
    def rational(self) -> bool:
        """Whether it is piecewise linear with rational weights, as exact arithmetic needs."""
        affine = (layer for layer in self.layers if isinstance(layer, Affine))
        return not self.smooth and all(a.weight.rational and a.bias.rational for a in affine)

    def add(self, layer: Layer) -> Ints:
        self.layers += [layer] if layer.size else []
        self.signals += layer.size
        return np.arange(self.signals - layer.size, self.signals)

    def affine(self, reads: Ints, weight: Any, bias: Any = 0.0) -> Ints:
        return self.add(Affine(reads, Numbers(weight), _repeated(bias, len(weight))))

    def sum(self, *terms: tuple[Any, Ints], bias: Any = 0.0) -> Ints:
        """Add the elementwise sum of weight * signals over `terms`."""
        reads = np.column_stack([signals for _, signals in terms])
        columns = [_repeated(weight, len(reads)) for weight, _ in terms]
        floats = all(column.values.dtype != object for column in columns)
        weight = np.column_stack([c.values if floats else c.exact for c in columns])
        return self.affine(reads, weight, bias)

    def constant(self, values: Any) -> Ints:
        return self.affine(self.inputs[:0], np.empty((len(values), 0)), values)

    def product(self, *factors: Ints) -> Ints:
        return self.add(Product(np.array(np.broadcast_arrays(*factors))))

    def call(self, function: Circuit, x: Ints) -> Ints:
        return self.inline(function, x)[function.outputs]

    def inline(self, function: Circuit, x: Ints) -> Ints:
        """Add `function`, and return the new number of each of its signals."""
        signals = np.resize(x, function.signals)
        for layer, span in function:
            signals[span] = self.add(replace(layer, reads=signals[layer.reads]))
        return signals

    def call_with_change(
        self, function: Circuit, x: Ints, step: Ints, finite: bool
    ) -> tuple[Ints, Ints]:
        """Add f(x), and its derivative along `step` or, if `finite`, f(x + step) - f(x)."""
        values, changes = self.inline(function, x), np.resize(step, function.signals)
        for layer, span in function:
            changes[span] = self.change(layer, values[layer.reads], changes[layer.reads], finite)
        return values[function.outputs], changes[function.outputs]

    def change(self, layer: Layer, z: Ints, d: Ints, finite: bool) -> Ints:
        """Add the change of a layer of a network, whose arguments `z` change by `d`."""
        if isinstance(layer, Affine):
            return self.add(replace(layer, reads=d, bias=_repeated(0.0, layer.size)))
        end = self.sum((1.0, z[-1]), (1.0, d[-1])) if finite else z[-1]
        ends = np.array([d[0], z[0], end])
        match layer:
            case Kink(slopes=slopes):
                return self.add(Secant(ends, slopes) if finite else Gated(ends[:2], slopes))
            case Smooth(name=name, order=order) if finite:
                return self.add(Difference(ends, name, order))
            case Smooth(name=name, order=order):
                return self.product(d[0], self.add(Smooth(z, name, order + 1)))
            case Product() if len(z) == 1:
                return self.product(d[0], self.sum((1.0, z[0]), (1.0, end)))
            case Product():
                return self.sum((1.0, self.product(d[0], end)), (1.0, self.product(z[0], d[1])))
        raise TypeError(f"A network has no {type(layer).__name__} layer.")

    def call_graph(self, graph: Graph, x: Ints, name: str) -> Ints:
        """Add an imported network. A unit without a rule here is refused."""
        signals = np.resize(x, graph.signals)
        for stage, span in zip(graph.stages, graph.spans, strict=True):
            z = self.add(_affine_part(stage, signals))
            match unit := stage.unit:
                case units.TwoSlope(left=left, right=right):
                    bends, scales = left != right, (left == right) & (right != 1)
                    z[bends] = self.add(Kink(z[None, bends], np.array([left, right])[:, bends]))
                    z[scales] = self.sum((right[scales], z[scales]))
                case units.Product():
                    z = self.product(z, signals[unit.factors])
                case units.Smooth() if unit.function.name == "square":
                    z = self.product(z)
                case units.Smooth() if unit.function.name in SERIES:
                    z = self.add(Smooth(z[None], unit.function.name))
                case _:
                    what = unit if isinstance(unit, units.Smooth) else "a unit that jumps"
                    raise InputError(f"{name}: the certificate checker has no rule for {what}.")
            signals[span] = z
        return signals[graph.outputs]


@dataclass(frozen=True, eq=False)
class Violation:
    """The inputs at which signal `rows[0]` is > 0 (or >= 0, if `at_zero`) and the others >= 0."""

    circuit: Circuit
    rows: Ints
    at_zero: bool = False


def _repeated(numbers: Any, size: int) -> Numbers:
    return Numbers(np.broadcast_to(numbers, size))


def _affine_part(stage: Stage, signals: Ints) -> Affine:
    weight, bias = entries(stage.weight), stage.bias
    if "weight" in stage.exact:
        weight = _true_values(stage.exact["weight"], stage.irrational)
    if "bias" in stage.exact:
        bias = _true_values(stage.exact["bias"], stage.irrational)
    if isinstance(stage.weight, np.ndarray):
        return Affine(
            signals[stage.reads], Numbers(weight.reshape(stage.weight.shape)), Numbers(bias)
        )
    rows, starts = entry_rows(stage.weight), stage.weight.indptr
    places = rows, np.arange(len(rows)) - starts[rows]
    reads = np.zeros((stage.size, np.diff(starts).max(initial=0)), np.int64)
    matrix = np.full(reads.shape, ZERO if weight.dtype == object else 0.0)
    reads[places], matrix[places] = signals[stage.reads[stage.weight.indices]], weight
    return Affine(reads, Numbers(matrix), Numbers(bias))


def _true_values(fractions: Any, irrational: bool) -> Reals:
    numbers = [exact(fraction) for fraction in np.ravel(fractions).tolist()]
    if irrational:
        return np.array([n and unknown_in(n * arb(1, _IRRATIONAL)) for n in numbers], object)
    return np.array(numbers, object)


def each(function: Any, values: Any, dtype: Any = object) -> Any:
    """Apply `function` to every entry of an array."""
    return np.array([*map(function, values.flat)], dtype).reshape(values.shape)


def smooth_values(layer: Smooth, z: Reals, extra_order: int = 0) -> Reals:
    return each(lambda entry: derivative(layer.name, layer.order + extra_order, entry), z)


def layer_values(layer: Layer, signals: Reals) -> Reals:
    """Evaluate a layer exactly. A switch whose sign is in doubt must have been dealt with."""
    z = signals[layer.reads]
    match layer:
        case Affine():
            sums = layer.sums(layer.weight.exact, signals) if (z != 0).any() else ZERO
            return sums + layer.bias.exact
        case Piecewise():
            return (layer.gains(each(sign, signals[layer.switches], int)) * z).sum(0)
        case Difference():
            return smooth_values(layer, z[2]) - smooth_values(layer, z[1])
        case Smooth():
            return smooth_values(layer, z[0])
        case Product():
            return z[0] * z[-1]
    raise TypeError(f"A {type(layer).__name__} layer has no exact value.")
