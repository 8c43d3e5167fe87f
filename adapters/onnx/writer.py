"""Writing a graph as a model of plain, widely supported operators."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from scipy.sparse import csr_array

from lyapcert.adapters.onnx.reader import read_network
from lyapcert.adapters.onnx.source import updated_model
from lyapcert.core.arrays import (
    Floats,
    Ints,
    Matrix,
    Rationals,
    dense,
    diagonals,
    entries,
    entry_rows,
    with_entries,
)
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.network import Network
from lyapcert.core.rational import exact_bias, rationals
from lyapcert.core.units import Product, Smooth, TwoSlope

_OPSET, _IR_VERSION = 17, 8
_LARGEST_DENSE = 2**20


def model_from_graph(
    graph: Graph, dtype: DTypeLike = np.float64, elementary: bool = False
) -> onnx.ModelProto:
    """Return a model from "x", of shape (N, inputs), to "y", of shape (N, outputs).

    In float64 it is exactly the function of `graph`. A narrower `dtype` rounds the numbers. An
    `elementary` model has only Gemm, Add and Relu, but for fractions, smooth units and products.
    """
    if graph.gated or graph.irrational:
        cause = "the gates of a dV chain" if graph.gated else "irrational weights"
        raise InputError(f"{cause} have no exact form in plain ONNX operators")
    kind = _ElementaryWriter if elementary else _StructuredWriter if graph.smooth else _Writer
    writer = kind(graph, np.dtype(dtype))
    for stage in graph.stages:
        writer.tensors.append(writer.activation(stage, writer.affine(stage)))
    result = writer.select(graph.outputs)
    if not writer.nodes or writer.nodes[-1].output[0] != result:
        writer.node("Identity", result)
    writer.nodes[-1].output[0] = "y"
    code = onnx.helper.np_dtype_to_tensor_dtype(writer.dtype)
    x = onnx.helper.make_tensor_value_info("x", code, ["N", graph.inputs])
    y = onnx.helper.make_tensor_value_info("y", code, ["N", len(graph.outputs)])
    return onnx.helper.make_model(
        onnx.helper.make_graph(writer.nodes, "network", [x], [y], writer.initializers),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="lyapcert",
    )


def model_of(network: Network) -> onnx.ModelProto:
    """Return the network's own model with its current parameters, or a new one if it has none."""
    return model_from_graph(network.graph) if network.model is None else updated_model(network)


def as_written(network: Network) -> Network:
    """Return `network` as a reader of its ONNX file gets it."""
    return replace(read_network(model_of(network), inputs=network.graph.inputs), name=network.name)


class _Writer:
    """Collects nodes. `tensors` names the input and the value of each stage so far."""

    def __init__(self, graph: Graph, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.tensors = ["x"]
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._starts = np.array([0, *(span.start for span in graph.spans), graph.signals])

    def node(self, kind: str, *operands: str, **attributes: Any) -> str:
        name = f"{kind.lower()}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, operands, [name], name, **attributes))
        return name

    def store(self, role: str, numbers: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = f"{role}_{len(self.initializers)}"
        array = np.asarray(numbers, dtype or self.dtype)
        self.initializers.append(onnx.numpy_helper.from_array(array, name))
        return name

    def select(self, signals: Ints) -> str:
        """Return a tensor whose columns are `signals`."""
        owners = np.searchsorted(self._starts, signals, "right") - 1
        used = list(dict.fromkeys(owners.tolist()))
        sizes = np.diff(self._starts)[used]
        offsets = np.zeros(len(self._starts), np.int64)
        offsets[used] = np.cumsum(sizes) - sizes
        columns = signals - self._starts[owners] + offsets[owners]
        parts = [self.tensors[owner] for owner in used]
        joined = parts[0] if len(parts) == 1 else self.node("Concat", *parts, axis=1)
        if np.array_equal(columns, np.arange(sizes.sum())):
            return joined
        return self.node("Gather", joined, self.store("columns", columns, np.int64), axis=1)

    def affine(self, stage: Stage) -> str:
        """Return z. Fractions become a sum of layers of floats, divided by odd integers."""
        operand = self.select(stage.reads) if len(stage.reads) else "x"
        weight = stage.weight if len(stage.reads) else np.zeros((stage.size, self._starts[1]))
        if not stage.exact:
            return self._layer(operand, weight, stage.bias)
        weights = rationals(stage.exact.get("weight", entries(weight)))
        numbers = np.concatenate([weights, exact_bias(stage)])
        rows = np.concatenate([entry_rows(weight), np.arange(stage.size)])
        divisors = _odd_denominators(numbers, rows, stage.size)
        total, *rest = (
            self._layer(operand, with_entries(weight, part[: len(weights)]), part[len(weights) :])
            for part in _float_terms(numbers * divisors[rows])
        )
        for layer in rest:
            total = self.node("Add", total, layer)
        if (divisors == 1).all():
            return total
        return self.node("Div", total, self.store("divisor", divisors))

    def activation(self, stage: Stage, z: str) -> str:
        """Return the value of a stage, given its z."""
        match unit := stage.unit:
            case TwoSlope():
                return self._sloped(unit, z)
            case Smooth():
                # The square is the one function that has no operator.
                return self.node(op, z) if (op := unit.function.onnx) else self.node("Mul", z, z)
            case Product():
                return self.node("Mul", z, self.select(unit.factors))
        raise TypeError(f"{type(unit).__name__} units cannot be written")

    def _sloped(self, unit: TwoSlope, z: str) -> str:
        left, right = unit.left, unit.right
        if not unit.bends.any():
            return self._scaled(z, right)
        if (right == 1).all() and (left == left[0]).all():
            if left[0] in (0, -1):
                return self.node("Abs" if left[0] else "Relu", z)
            # The attribute is a float32 whatever the model's type.
            if self.dtype != np.float64 or float(np.float32(left[0])) == left[0]:
                return self.node("LeakyRelu", z, alpha=float(left[0]))
        positive = self.node("Relu", z)
        if not left.any():
            return self._scaled(positive, right)
        negative = self._scaled(self.node("Sub", z, positive), left)
        return self.node("Add", self._scaled(positive, right), negative)

    def _scaled(self, operand: str, slopes: Floats) -> str:
        if (slopes == 1).all():
            return operand
        return self.node("Mul", operand, self.store("slope", slopes))

    def _layer(self, operand: str, weight: Matrix, bias: Floats) -> str:
        biases = [self.store("bias", bias)] if bias.any() else []
        if isinstance(weight, np.ndarray) or math.prod(weight.shape) <= _LARGEST_DENSE:
            matrix = self.store("weight", dense(weight))
            return self.node("Gemm", operand, matrix, *biases, transB=1)
        product = self._sparse_product(operand, weight)
        return self.node("Add", product, *biases) if biases else product

    def _sparse_product(self, operand: str, weight: csr_array) -> str:
        counts = np.diff(weight.indptr)
        present = np.arange(max(counts.max(), 1)) < counts[:, None]
        columns, factors = np.zeros(present.shape, np.int64), np.zeros(present.shape)
        columns[present], factors[present] = weight.indices, weight.data
        gathered = self.node("Gather", operand, self.store("columns", columns, np.int64), axis=1)
        terms = self.node("Mul", gathered, self.store("weight", factors))
        return self.node("ReduceSum", terms, self.store("axes", [2], np.int64), keepdims=0)


class _StructuredWriter(_Writer):
    """Keeps a form such as |f(x) - f(0)|^2 intact when the model is read back and trained.

    Constants, sums and differences are written without weights, and the layers that a graph calls
    twice share their tensors.
    """

    def __init__(self, graph: Graph, dtype: np.dtype[Any]) -> None:
        super().__init__(graph, dtype)
        self._layers: dict[object, list[str]] = {}

    def affine(self, stage: Stage) -> str:
        if stage.exact:
            return super().affine(stage)
        if not len(stage.reads):
            shape = self.node("Shape", "x", end=1), self.store("size", [stage.size], np.int64)
            constant = self.store("constant", stage.bias)
            return self.node("Expand", constant, self.node("Concat", *shape, axis=0))
        if "weight" not in stage.origin and (total := self._without_weights(stage)):
            if not stage.bias.any():
                return total
            return self.node("Add", total, self.store("bias", stage.bias))
        if not isinstance(weight := stage.weight, np.ndarray):
            return super().affine(stage)
        origins = [stage.origin[name].tobytes() for name in sorted(stage.origin)]
        key = weight.shape, weight.tobytes(), stage.bias.tobytes(), *origins
        if key not in self._layers:
            biased = stage.bias.any() or "bias" in stage.origin
            self._layers[key] = [self.store("weight", weight)]
            self._layers[key] += [self.store("bias", stage.bias)] if biased else []
        return self.node("Gemm", self.select(stage.reads), *self._layers[key], transB=1)

    def _without_weights(self, stage: Stage) -> str | None:
        """Return the product with a weight that only adds and subtracts whole tensors, or None."""
        if len(stage.reads) % stage.size or not np.isin(entries(stage.weight), (-1, 0, 1)).all():
            return None
        signs = dense(stage.weight[:1])[0, :: stage.size]
        if stage.size == 1 < len(signs) and (signs == 1).all():
            return self.node(
                "ReduceSum", self.select(stage.reads), self.store("axes", [1], np.int64)
            )
        blocks = diagonals(np.outer(signs, np.ones(stage.size)))
        if not signs.all() or abs(csr_array(blocks) - csr_array(stage.weight)).sum():
            return None
        first, *others = map(self.select, stage.reads.reshape(len(signs), -1))
        total = first if signs[0] > 0 else self.node("Neg", first)
        for sign, other in zip(signs[1:], others, strict=True):
            total = self.node("Add" if sign > 0 else "Sub", total, other)
        return total


class _ElementaryWriter(_Writer):
    """Selections and slopes become matrices."""

    def select(self, signals: Ints) -> str:
        parts = []
        for tensor, (start, stop) in zip(self.tensors, pairwise(self._starts), strict=False):
            picks = signals[:, None] == np.arange(start, stop)
            if np.array_equal(signals, np.arange(start, stop)):
                return tensor
            if picks.any():
                parts.append(self._layer(tensor, picks.astype(float), np.zeros(len(signals))))
        return reduce(partial(self.node, "Add"), parts)

    def _sloped(self, unit: TwoSlope, z: str) -> str:
        if not unit.bends.any():
            return self._scaled(z, unit.right)
        positive = self.node("Relu", z)
        value = self._scaled(positive, unit.right)
        if not unit.left.any():
            return value
        negative = self.node("Add", z, self._scaled(positive, -np.ones(len(unit.left))))
        return self.node("Add", value, self._scaled(negative, unit.left))

    def _scaled(self, operand: str, slopes: Floats) -> str:
        return operand if (slopes == 1).all() else self._layer(operand, np.diag(slopes), 0 * slopes)

    def _layer(self, operand: str, weight: Matrix, bias: Floats) -> str:
        matrix = self.store("weight", dense(weight))
        return self.node("Gemm", operand, matrix, self.store("bias", bias), transB=1)


def _odd_denominators(numbers: Rationals, rows: Ints, size: int) -> Rationals:
    """Return for each row the least integer that leaves only powers of two below its numbers."""
    divisors = [1] * size
    for number, row in zip(numbers, rows.tolist(), strict=True):
        below = number.denominator
        divisors[row] = math.lcm(divisors[row], below // (below & -below))
    if max(divisors) > 2**53:
        raise InputError("a weight has a denominator too long for ONNX's floating-point numbers")
    return np.array(divisors, object)


def _float_terms(numbers: Rationals) -> list[Floats]:
    """Return float64 vectors that add up to exactly `numbers`."""
    terms = [numbers.astype(float)]
    while (numbers := numbers - [Fraction(term) for term in terms[-1]]).any():
        terms.append(numbers.astype(float))
        if not terms[-1].any():
            raise InputError("a weight has digits too small for ONNX's floating-point numbers")
    return terms
