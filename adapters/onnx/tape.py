"""The record of stages that operators write to, in terms of references."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.pool import ONE, ZERO, Pool
from lyapcert.adapters.onnx.values import broadcast
from lyapcert.core.arrays import Bools, Ints, Matrix, diagonals
from lyapcert.core.errors import InputError
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.graph import Stage
from lyapcert.core.units import Product, Smooth, TwoSlope, partners

LARGEST_DENSE = 4096


class Tape:
    """The stages of one model so far. Their origins count entries of `pool`.

    Weights, biases and slopes are passed as references into the pool, and operands as references
    of either kind. Operands that are all constant give stages too, so nothing is rounded.

    Attributes:
        opset: The version of the operators.
        label: What messages call the node that is being read.
        starts: Each stage's first signal.
        copies: The stages whose weight is the identity, which may merge with the stage they read.
        products: The stages of layers, so that a constant added to one is known as its bias.
        coarsest: The limits of the least precise type met.
        drift: A bound on the relative error that a runtime makes in any folded constant.
    """

    def __init__(self, inputs: int, opset: int) -> None:
        self.inputs = self.size = inputs
        self.opset = opset
        self.label = ""
        self.pool = Pool()
        self.stages: list[Stage] = []
        self.starts: list[int] = []
        self.copies: set[int] = set()
        self.products: set[int] = set()
        self.coarsest: np.finfo = np.finfo(np.float64)
        self.drift = 0.0
        self.fractions = limits.Allowance(limits.FRACTIONS, "exact operations on constants")
        self._weights = limits.Allowance(limits.WEIGHTS, "weights")
        # These are indexed by signal, and end with a spare entry that stands for the pool.
        self._varies = np.arange(inputs + 1) < inputs
        self._smooth = np.zeros(inputs + 1, bool)
        self._owners = np.full(inputs + 1, -1)

    def varies(self, refs: ArrayLike) -> Bools:
        """Return which references may depend on the input."""
        return self._varies[np.maximum(refs, -1)]

    def smooth(self, refs: ArrayLike) -> Bools:
        """Return which references may depend on a smooth unit, and so may be irrational."""
        return self._smooth[np.maximum(refs, -1)]

    def stage_of(self, ref: int) -> int:
        """Return the number of the stage that emits a signal, or -1 for an input or a constant."""
        return int(self._owners[max(ref, -1)])

    def stages_of(self, signals: Ints) -> set[int]:
        """Return the numbers of the stages that emit any of `signals`."""
        return set(self._owners[signals].tolist()) - {-1}

    def signals(self, refs: Ints) -> Ints:
        """Return `refs` with each entry of the pool replaced by a constant signal."""
        stored = refs < 0
        if not stored.any():
            return refs
        bias, inverse = np.unique(refs[stored], return_inverse=True)
        self._reserve(len(bias), 0)
        units = self._append(np.empty(0, np.int64), np.empty((len(bias), 0)), {"bias": bias})
        signals = refs.copy()
        signals[stored] = units[inverse]
        return signals

    def bend(
        self,
        operand: Ints,
        left: ArrayLike = ONE,
        right: ArrayLike = ONE,
        bias: ArrayLike = ZERO,
    ) -> Ints:
        """Return `operand + bias`, elementwise, bent by the slopes."""
        shape = np.broadcast(operand, left, right, bias).shape
        size = limits.elements(shape)
        self._reserve(size, size)
        reads = self.signals(np.full(shape, operand).ravel())
        numbers = {"left": left, "right": right, "bias": bias}
        refs = {name: np.full(shape, at).ravel() for name, at in numbers.items()}
        if self.pool.inexact(refs["left"]):
            raise InputError("its slope is computed, and no float64 holds it; store the slope")
        return self._copy(reads, refs).reshape(shape)

    def apply(self, function: str, operand: Ints) -> Ints:
        """Return one of the `FUNCTIONS` of each element."""
        distinct, inverse = np.unique(operand, return_inverse=True)
        self._reserve(len(distinct), len(distinct))
        refs, unit = {"bias": np.full(len(distinct), ZERO)}, Smooth(FUNCTIONS[function], self.label)
        return self._copy(self.signals(distinct), refs, unit)[inverse].reshape(operand.shape)

    def multiply(self, a: Ints, b: Ints) -> Ints:
        """Return a * b, elementwise, with neither as a weight. Equal factors make a square."""
        a, b = map(self.signals, broadcast(a, b))
        result, same = np.empty(a.shape, np.int64), a == b
        result[same] = self.apply("square", a[same])
        # The later signal is the unit's z, so that the stage which emits it may merge with this.
        pairs = np.maximum(a, b)[~same] * limits.UNITS + np.minimum(a, b)[~same]
        distinct, inverse = np.unique(pairs, return_inverse=True)
        later, earlier = np.divmod(distinct, limits.UNITS)
        self._reserve(len(later), len(later))
        units = self._copy(later, {"bias": np.full(len(later), ZERO)}, Product(earlier))
        result[~same] = units[inverse]
        return result

    def combine(self, *terms: tuple[ArrayLike, ArrayLike], bias: ArrayLike = ZERO) -> Ints:
        """Return the elementwise sum of `weight * operand` over `terms`, plus `bias`."""
        pairs = [broadcast(weight, operand) for weight, operand in terms]
        *weights, bias = broadcast(*(weight for weight, _ in pairs), bias)
        limits.require(bias.size, limits.UNITS, "units")
        limits.elements([len(terms), bias.size])
        operands = np.stack([np.broadcast_to(operand, bias.shape) for _, operand in pairs])
        columns = np.moveaxis(positions(operands), 0, -1)
        return self.sums(operands, columns, np.stack(weights, -1), bias)

    def sums(
        self, operand: Ints, columns: Ints, weights: ArrayLike, bias: ArrayLike = ZERO
    ) -> Ints:
        """Return the sums of `weights * operand.flat[columns]` over the last axis, plus `bias`.

        A column of -1 is skipped. The others must increase along that axis: SciPy sorts any other
        sparse matrix in place, which would part its entries from their origins.
        """
        columns, weights = broadcast(columns, weights)
        shape = columns.shape[:-1]
        units, width = math.prod(shape), operand.size
        self._reserve(units, columns.size)
        refs = {"bias": np.full(shape, bias).ravel()}
        reads = self.signals(operand.ravel())
        present = columns >= 0
        counts = present.sum(-1).ravel()
        if columns.shape[-1] == width and present.all():
            refs["weight"] = weights.ravel()
            weight: Matrix = self.pool.finite(refs["weight"]).reshape(units, width)
        elif units * width <= LARGEST_DENSE:
            matrix = np.full((units, width), ZERO)
            matrix[np.repeat(np.arange(units), counts), columns[present]] = weights[present]
            refs["weight"], weight = matrix.ravel(), self.pool.finite(matrix)
        else:
            refs["weight"] = weights[present]
            layout = columns[present].astype(np.int32), np.append(0, counts).cumsum(dtype=np.int32)
            weight = csr_array((self.pool.finite(refs["weight"]), *layout), shape=(units, width))
        return self._append(reads, weight, refs).reshape(shape)

    def make_constant(self, index: int, values: Ints) -> None:
        """Replace a stage that does not depend on the input by its `values` in the pool."""
        nothing = np.empty(0, np.int64), np.empty((len(values), 0))
        self.stages[index] = self._stage(*nothing, {"bias": values}, None)
        self.copies.discard(index)

    def _reserve(self, units: int, weights: int) -> None:
        limits.require(self.size + units, limits.UNITS, "units")
        limits.require(len(self.stages), limits.STAGES, "stages")
        self._weights.spend(weights)

    def _copy(
        self, reads: Ints, refs: dict[str, Ints], unit: Smooth | Product | None = None
    ) -> Ints:
        self.copies.add(len(self.stages))
        return self._append(reads, diagonals(np.ones((1, len(reads)))), refs, unit)

    def _append(
        self,
        reads: Ints,
        weight: Matrix,
        refs: dict[str, Ints],
        unit: Smooth | Product | None = None,
    ) -> Ints:
        size = len(refs["bias"])
        if not size:
            self.copies.discard(len(self.stages))
            return np.empty(0, np.int64)
        self.stages.append(stage := self._stage(reads, weight, refs, unit))
        start, self.size = self.size, self.size + size
        self.starts.append(start)
        if self.size >= len(self._owners):
            self._varies = np.append(self._varies, np.zeros(self.size + 1024, bool))
            self._smooth = np.append(self._smooth, np.zeros(self.size + 1024, bool))
            self._owners = np.append(self._owners, np.full(self.size + 1024, -1))
        sources = np.append(reads, partners(stage.unit))
        self._varies[start : self.size] = self._varies[sources].any()
        self._smooth[start : self.size] = unit is not None or self._smooth[sources].any()
        self._owners[start : self.size] = len(self.stages) - 1
        return np.arange(start, self.size)

    def _stage(
        self, reads: Ints, weight: Matrix, refs: dict[str, Ints], unit: Smooth | Product | None
    ) -> Stage:
        pool = self.pool
        bias, left, right = (
            pool.finite(refs[name]) if name in refs else np.ones(len(refs["bias"]))
            for name in ("bias", "left", "right")
        )
        exact = {name: pool.fractions(at) for name, at in refs.items() if pool.inexact(at)}
        irrational = any(pool.irrational(refs[name]) for name in exact)
        origin = {name: ~at for name, at in refs.items()}
        return Stage(reads, weight, bias, unit or TwoSlope(left, right), exact, irrational, origin)


def positions(array: Ints) -> Ints:
    """Return where each element of `array` lies once it is flattened."""
    return np.arange(array.size).reshape(array.shape)
