"""The list of stages that a model's operators append to, as in the tracing of a program.

Reading a model is running it on *references* (see `values`) in place of numbers: one of 0 or more
is a signal, and a negative one is a constant in the `pool`. An operator that computes something
calls a method of the `Tape`, which appends a `Stage` and returns references to its units.
For y = Relu(W x + b):

    product = tape.linear(x, columns, W)  # MatMul: a stage with the weight W
    total = tape.two_slope(product, bias=b)  # Add: a stage that adds b to each element
    y = tape.two_slope(total, left=ZERO)  # Relu: a stage with the slopes 0 and 1

`assembly.assemble` later fuses those three stages into one.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.values import ONE, ZERO, ConstantPool, broadcast, positions
from lyapcert.core.arrays import Bools, Ints, Matrix, diagonals
from lyapcert.core.errors import InputError
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.graph import Stage
from lyapcert.core.units import Product, Smooth, TwoSlope

LARGEST_DENSE = 4096
"""A weight with gaps is stored densely up to this many entries, and sparsely beyond."""

_SIGNAL = np.dtype([("stage", np.int64), ("varies", bool), ("smooth", bool)], align=True)


class Tape:
    """The stages of one model so far.

    Weights, biases and slopes are passed as references into `pool`, and each stage's `origin` keeps
    their positions there. Operands are references of either kind. Those that are all constant give
    stages too, so nothing is rounded.

    Attributes:
        inputs, size: The numbers of the model's inputs, and of all signals so far.
        opset: The version of the operators.
        label: What messages call the node that is being read.
        starts: The first signal of each stage.
        elementwise: The stages whose weight is the identity. They may fuse with the one they read.
        layers: The stages of matrix products. A constant added to one is a trainable bias.
        coarsest: The least precise floating-point type met.
        constant_error: A bound on a runtime's relative error in the constants that were folded.
        fractions: The count of operations in rational arithmetic, which is limited.
    """

    def __init__(self, inputs: int, opset: int, stored: int) -> None:
        """`stored` counts the numbers in the model's tensors, by which the limits are raised."""
        self.inputs = self.size = inputs
        self.opset, self.label = opset, ""
        self.pool = ConstantPool(stored)
        self.stages: list[Stage] = []
        self.starts: list[int] = []
        self.elementwise: set[int] = set()
        self.layers: set[int] = set()
        self.coarsest: np.finfo = np.finfo(np.float64)
        self.constant_error = 0.0
        self.fractions = limits.Allowance(limits.FRACTIONS, "exact operations on constants")
        self._weights = limits.Allowance(limits.WEIGHTS + stored, "weights")
        # A record for each signal. The last one is always spare, and answers for the pool.
        self._signals = _blank(inputs + 1)
        self._signals["varies"][:inputs] = True

    def varies(self, refs: ArrayLike) -> Bools:
        """Return which references may depend on the model's input."""
        return self._signals["varies"][np.maximum(refs, -1)]

    def smooth(self, refs: ArrayLike) -> Bools:
        """Return which references may depend on a smooth unit, and so may be irrational."""
        return self._signals["smooth"][np.maximum(refs, -1)]

    def stage_of(self, ref: int | np.integer) -> int:
        """Return the number of the stage that emits a signal, or -1 for an input or a constant."""
        return int(self._signals["stage"][max(int(ref), -1)])

    def stages_of(self, signals: Ints) -> set[int]:
        """Return the numbers of the stages that emit any of `signals`."""
        return set(self._signals["stage"][signals].tolist()) - {-1}

    def units_of(self, index: int) -> Ints:
        """Return the signals that a stage emits."""
        return self.starts[index] + np.arange(self.stages[index].size)

    def as_signals(self, refs: Ints) -> Ints:
        """Return `refs` with each entry of the pool replaced by a unit that emits it."""
        stored = refs < 0
        if not stored.any():
            return refs
        values, inverse = np.unique(refs[stored], return_inverse=True)
        self._check_limits(len(values), 0)
        signals = refs.astype(np.int64)
        signals[stored] = self._append(self._constant_stage(values))[inverse]
        return signals

    def make_constant(self, index: int, values: Ints) -> None:
        """Replace a stage that does not depend on the input by its `values` in the pool."""
        self.stages[index] = self._constant_stage(values)
        self.elementwise.discard(index)

    def two_slope(
        self, operand: Ints, left: ArrayLike = ONE, right: ArrayLike = ONE, bias: ArrayLike = ZERO
    ) -> Ints:
        """Return `left * z` where z < 0 and `right * z` elsewhere, for z = operand + bias."""
        shape = np.broadcast(operand, left, right, bias).shape
        size = limits.elements(shape)
        self._check_limits(size, size)
        reads = self.as_signals(np.full(shape, operand).ravel())
        numbers = {"left": left, "right": right, "bias": bias}
        refs = {name: np.full(shape, at).ravel() for name, at in numbers.items()}
        if self.pool.inexact(refs["left"]):
            raise InputError("its slope is computed, and no float64 holds it; store the slope")
        return self._append_elementwise(reads, refs).reshape(shape)

    def apply(self, function: str, operand: Ints) -> Ints:
        """Return one of the `FUNCTIONS` of each element."""
        distinct, inverse = np.unique(operand, return_inverse=True)
        self._check_limits(len(distinct), len(distinct))
        unit = Smooth(FUNCTIONS[function], self.label)
        units = self._append_elementwise(self.as_signals(distinct), {}, unit)
        return units[inverse].reshape(operand.shape)

    def multiply(self, a: Ints, b: Ints) -> Ints:
        """Return a * b, elementwise, with neither as a weight. Equal factors make a square."""
        a, b = map(self.as_signals, broadcast(a, b))
        result, same = np.empty(a.shape, np.int64), a == b
        result[same] = self.apply("square", a[same])
        # The later signal is the unit's z, so that the stage which emits it may fuse with this.
        pairs = np.maximum(a, b, dtype=np.int64) * limits.UNITS + np.minimum(a, b)
        distinct, inverse = np.unique(pairs[~same], return_inverse=True)
        later, earlier = np.divmod(distinct, limits.UNITS)
        self._check_limits(len(later), len(later))
        result[~same] = self._append_elementwise(later, {}, Product(earlier))[inverse]
        return result

    def weighted_sum(self, *terms: tuple[ArrayLike, ArrayLike], bias: ArrayLike = ZERO) -> Ints:
        """Return the elementwise sum of `weight * operand` over the pairs `terms`, plus `bias`."""
        pairs = [broadcast(weight, operand) for weight, operand in terms]
        *weights, bias = broadcast(*(weight for weight, _ in pairs), bias)
        limits.require(bias.size, limits.UNITS, "units")
        limits.elements([len(terms), bias.size])
        operands = np.stack([np.broadcast_to(operand, bias.shape) for _, operand in pairs])
        columns = np.moveaxis(positions(operands), 0, -1)
        return self.linear(operands, columns, np.stack(weights, -1), bias)

    def linear(
        self, operand: Ints, columns: Ints, weights: ArrayLike, bias: ArrayLike = ZERO
    ) -> Ints:
        """Return the sums of `weights * operand.flat[columns]` over the last axis, plus `bias`.

        This is any linear map, given row by row: a matrix product, a convolution, a sum along axes.
        A column of -1 is skipped. The others must increase along that axis: SciPy sorts any other
        sparse matrix in place, which would part its entries from their origins.
        """
        columns, weights = broadcast(columns.astype(np.int32), np.asarray(weights, np.int32))
        shape = columns.shape[:-1]
        units, width = math.prod(shape), operand.size
        self._check_limits(units, columns.size)
        reads = self.as_signals(operand.ravel())
        present = columns >= 0
        counts = present.sum(-1).ravel()
        if columns.shape[-1] == width and present.all():
            weights = weights.ravel()
            matrix: Matrix = self.pool.finite(weights).reshape(units, width)
        elif units * width <= LARGEST_DENSE:
            filled = np.full((units, width), ZERO)
            filled[np.repeat(np.arange(units), counts), columns[present]] = weights[present]
            weights, matrix = filled.ravel(), self.pool.finite(filled)
        else:
            weights = weights[present]
            layout = columns[present], np.append(0, counts).cumsum(dtype=np.int32)
            matrix = csr_array((self.pool.finite(weights), *layout), shape=(units, width))
        refs = {"bias": np.full(shape, bias).ravel(), "weight": weights}
        return self._append(self._stage(reads, matrix, refs)).reshape(shape)

    def dense(self, rows: Ints, weights: Ints) -> Ints:
        """Return `rows @ weights.T`, as a stage for each row. They share one copy of the matrix."""
        self._check_limits(len(rows) * len(weights), len(rows) * weights.size)
        refs = {"bias": np.full(len(weights), ZERO), "weight": weights.ravel()}
        stage = self._stage(rows, self.pool.finite(refs["weight"]).reshape(weights.shape), refs)
        return np.array([self._append(replace(stage, reads=row)) for row in self.as_signals(rows)])

    def _check_limits(self, units: int, weights: int) -> None:
        """Refuse a stage of this size before its arrays are made, if it would pass a limit."""
        limits.require(self.size + units, limits.UNITS, "units")
        limits.require(len(self.stages), limits.STAGES, "stages")
        self._weights.spend(weights)

    def _append_elementwise(
        self, reads: Ints, refs: dict[str, Ints], unit: Smooth | Product | None = None
    ) -> Ints:
        if not len(reads):
            return np.empty(0, np.int64)
        self.elementwise.add(len(self.stages))
        refs = {"bias": np.full(len(reads), ZERO)} | refs
        return self._append(self._stage(reads, diagonals(np.ones((1, len(reads)))), refs, unit))

    def _append(self, stage: Stage) -> Ints:
        """Add a stage, unless it is empty, and return its signals."""
        start, self.size = self.size, self.size + stage.size
        if stage.size:
            if self.size >= len(self._signals):
                self._signals = np.concatenate([self._signals, _blank(self.size + 1024)])
            read = self._signals[sources(stage)]
            smooth = not isinstance(stage.unit, TwoSlope) or read["smooth"].any()
            self._signals[start : self.size] = len(self.stages), read["varies"].any(), smooth
            self.stages.append(stage)
            self.starts.append(start)
        return np.arange(start, self.size)

    def _constant_stage(self, values: Ints) -> Stage:
        return self._stage(np.empty(0, np.int64), np.empty((len(values), 0)), {"bias": values})

    def _stage(
        self,
        reads: Ints,
        weight: Matrix,
        refs: dict[str, Ints],
        unit: Smooth | Product | None = None,
    ) -> Stage:
        """Return a stage with the numbers at `refs`: "bias", and "weight", "left" or "right"."""
        pool = self.pool
        bias, left, right = (
            pool.finite(refs[name]) if name in refs else np.ones(len(refs["bias"]))
            for name in ("bias", "left", "right")
        )
        inexact = {name: at for name, at in refs.items() if pool.inexact(at)}
        exact = {name: pool.fractions(at) for name, at in inexact.items()}
        irrational = any(map(pool.irrational, inexact.values()))
        origin = {name: ~at for name, at in refs.items()}
        return Stage(reads, weight, bias, unit or TwoSlope(left, right), exact, irrational, origin)


def sources(stage: Stage) -> Ints:
    """Return every signal that a stage needs: those that it reads, and a product's factors."""
    if isinstance(stage.unit, Product):
        return np.concatenate([stage.reads, stage.unit.factors])
    return stage.reads


def _blank(count: int) -> np.ndarray:
    return np.full(count, np.array((-1, False, False), _SIGNAL))
