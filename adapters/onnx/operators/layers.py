"""Matrix products and normalisation."""

import math
import string

import numpy as np
from onnx import TensorProto

from lyapcert.adapters.onnx.constants import folded, reciprocal, square_root
from lyapcert.adapters.onnx.operators.arithmetic import (
    SMOOTH_CONSTANT,
    minus,
    over,
    plus,
    root,
    times,
    variability,
)
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import ONE, Value, positions
from lyapcert.core.arrays import Ints
from lyapcert.core.errors import InputError

_FLOAT32_EPSILON = float(np.float32(1e-5))
_LARGE_MATRIX = 2**18
_GEMM_KEEPS_AXES = 29
"""From this opset on, Gemm's first operand may have any rank, as MatMul's may."""


def layer(tape: Tape, operand: Ints, columns: Ints, weights: Ints) -> Ints:
    """Return `Tape.linear` for a layer."""
    return _as_layer(tape, tape.linear(operand, columns, folded(tape, weights)), weights)


def _as_layer(tape: Tape, result: Ints, weights: Ints) -> Ints:
    """Return the result of a layer, whose weights are trainable if they meet the input."""
    if tape.varies(result).any():
        tape.pool.mark_trainable(weights)
        tape.layers |= tape.stages_of(result.ravel())
    return result


def _weighted(tape: Tape, operand: Ints, weights: Ints) -> Ints:
    """Return operand @ weights. A large matrix is not repeated for each row of the operand."""
    rows = operand.reshape(math.prod(operand.shape[:-1]), operand.shape[-1])
    result = _as_layer(tape, tape.dense(rows, folded(tape, weights).T), weights)
    return result.reshape(*operand.shape[:-1], -1)


def _product(tape: Tape, a: Ints, b: Ints) -> Ints:
    """Return a @ b for stacks of matrices. The side that is more nearly constant is the weight."""
    if a.shape[-1] != b.shape[-2]:
        raise InputError(f"shapes {a.shape} and {b.shape} do not multiply; check the layers' sizes")

    first, second = (0 if (r < 0).all() else variability(tape, r).max() for r in (a, b))
    if first == second >= SMOOTH_CONSTANT:
        terms = times(tape, a[..., None, :], b.mT[..., None, :, :])
        return terms[..., 0] if a.shape[-1] == 1 else tape.linear(terms, positions(terms), ONE)
    if first > second and b.ndim == 2 and b.size >= _LARGE_MATRIX:
        return _weighted(tape, a, b)
    if second > first and a.ndim == 2 and a.size >= _LARGE_MATRIX:
        return _weighted(tape, b.mT, a.T).mT
    if (first, -a.size) >= (second, -b.size):
        return layer(tape, a, positions(a)[..., None, :], b.mT[..., None, :, :])
    return layer(tape, b, positions(b).mT[..., None, :, :], a[..., None, :])


def matmul(tape: Tape, a: Value, b: Value) -> Value:
    row, column = a.data.ndim == 1, b.data.ndim == 1
    result = _product(tape, a.refs[None] if row else a.refs, b.refs[:, None] if column else b.refs)
    return a.like(result.squeeze((-2,) * row + (-1,) * column))


def gemm(
    tape: Tape,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Value:
    left, right = a.refs, b.refs
    if tape.opset < _GEMM_KEEPS_AXES:
        # MATLAB passes an image, and counts on the flattening that Gemm's ancestors did.
        left, right = (side.reshape(len(side), -1) for side in (left, right))
    left = left.mT if transA and left.ndim > 1 else left
    result = matmul(tape, a.like(left), b.like(right.T if transB else right)).refs
    if alpha != 1:
        result = times(tape, result, tape.pool.add(alpha))
    if c is None or (beta == 0 and tape.opset >= _GEMM_KEEPS_AXES):
        return a.like(result)
    if tape.varies(result).any():
        tape.pool.mark_trainable(c.refs)
    bias = c.refs if beta == 1 else times(tape, c.refs, tape.pool.add(beta))
    return a.like(plus(tape, result, bias))


def einsum(tape: Tape, *operands: Value, equation: str = "") -> Value:
    """Multiply the operands from left to right, as in "bi,ij,bj->b" for a quadratic form."""
    *terms, result = _subscripts(equation, [operand.data.ndim for operand in operands])
    refs, term = operands[0].refs, terms[0]
    for at in range(1, len(terms)):
        later = "".join([result, *terms[at + 1 :]])
        kept = "".join(i for i in dict.fromkeys(later) if i in term + terms[at])
        refs, term = _summed(tape, refs, term, kept + terms[at])
        other = _summed(tape, operands[at].refs, terms[at], kept + term)
        refs, term = _contracted(tape, refs, term, *other, kept), kept
    refs, term = _summed(tape, refs, term, result)
    return operands[0].like(refs.transpose([term.index(i) for i in result]))


def _summed(tape: Tape, refs: Ints, term: str, wanted: str) -> tuple[Ints, str]:
    """Return a tensor summed over its indices that are not `wanted`, and those that remain."""
    kept = "".join(i for i in term if i in wanted)
    if kept == term:
        return refs, term
    rows = np.moveaxis(refs, [term.index(i) for i in kept], range(len(kept)))
    rows = rows.reshape(*rows.shape[: len(kept)], -1)
    return tape.linear(rows, positions(rows), ONE), kept


def _contracted(tape: Tape, a: Ints, first: str, b: Ints, second: str, result: str) -> Ints:
    """Return a product of two tensors, in which each index occurs in two of the three terms."""
    sizes = dict(zip(first + second, a.shape + b.shape, strict=True))
    if tuple(sizes[i] for i in first) != a.shape:
        raise ValueError(f"shapes {a.shape} and {b.shape} give an index two sizes")
    stack = [i for i in result if i in first and i in second]
    summed = [i for i in first if i not in result and i in second]
    rows, columns = ([i for i in result if i not in other] for other in (second, first))

    def matrices(refs: Ints, term: str, *groups: list[str]) -> Ints:
        arranged = refs.transpose([term.index(i) for group in groups for i in group])
        return arranged.reshape([math.prod(sizes[i] for i in group) for group in groups])

    left = matrices(a, first, stack, rows, summed)
    product = _product(tape, left, matrices(b, second, stack, summed, columns))
    order = stack + rows + columns
    return product.reshape([sizes[i] for i in order]).transpose([order.index(i) for i in result])


def _subscripts(equation: str, ranks: list[int]) -> list[str]:
    """Return the operands' terms and the result's, with a digit for each axis of an ellipsis."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(i for i in given if i.isalpha() and given.count(i) == 1))
    terms = given.split(",")
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    terms = [
        term.replace("...", string.digits[:span][::-1])
        for term, span in zip([*terms, result], [*spans, max(spans)], strict=True)
    ]
    if any(len(set(term)) < len(term) for term in terms) or list(map(len, terms[:-1])) != ranks:
        raise InputError(
            f"the equation {equation!r} repeats an index or misses an axis; use MatMul"
        )
    return terms


def batch_normalization(
    tape: Tape,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = _FLOAT32_EPSILON,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 1,
    training_mode: int = 0,
) -> Value:
    if training_mode or not is_test:
        raise InputError("it uses the statistics of a batch; export the model in evaluation mode")

    def per_channel(refs: Ints) -> Ints:
        return refs.reshape(refs.shape + (1,) * (x.data.ndim - 1 - refs.ndim))

    deviation = square_root(tape, plus(tape, variance.refs, tape.pool.add(epsilon)))
    standard = over(tape, minus(tape, x.refs, per_channel(mean.refs)), per_channel(deviation))
    scaled = times(tape, standard, per_channel(scale.refs))
    return x.like(plus(tape, scaled, per_channel(bias.refs)))


def layer_normalization(
    tape: Tape,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = _FLOAT32_EPSILON,
    stash_type: int = 1,
) -> Value:
    if stash_type == TensorProto.FLOAT and tape.coarsest.bits > 32:
        tape.coarsest = np.finfo(np.float32)  # A runtime may compute the statistics in this type.
    rows = x.refs.reshape(*x.shape[:axis], -1)
    share = reciprocal(tape, tape.pool.add(rows.shape[-1]))
    centred = minus(tape, rows, tape.linear(rows, positions(rows), share)[..., None])
    squares = times(tape, centred, centred)
    variance = tape.linear(squares, positions(squares), share, tape.pool.add(epsilon))
    standard = over(tape, centred, root(tape, variance)[..., None]).reshape(x.shape)
    scaled = times(tape, standard, scale.refs)
    return x.like(scaled if bias is None else plus(tape, scaled, bias.refs))


def scaler(
    tape: Tape, x: Value, *, offset: list[float] | None = None, scale: list[float] | None = None
) -> Value:
    """scikit-learn's StandardScaler and its kin: (x - offset) * scale along the features."""
    if x.data.ndim > 2:
        raise InputError("it has more axes than samples and features; flatten its input")
    centred = minus(tape, x.refs, tape.pool.add(offset or [0.0]))
    return Value(times(tape, centred, tape.pool.add(scale or [1.0])), np.dtype(np.float32))


def linear_regressor(
    tape: Tape,
    x: Value,
    *,
    coefficients: list[float] | None = None,
    intercepts: list[float] | None = None,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    if post_transform != "NONE":
        raise InputError(f"the transform {post_transform} is not supported; export without it")
    weights = tape.pool.add(coefficients or []).reshape(targets, -1)
    result = _product(tape, np.atleast_2d(x.refs), weights.T)
    if intercepts:
        result = plus(tape, result, tape.pool.add(intercepts).reshape(targets))
    return Value(result, np.dtype(np.float32))


OPERATORS = {
    "ai.onnx.ml.LinearRegressor": linear_regressor,
    "ai.onnx.ml.Scaler": scaler,
    "BatchNormalization": batch_normalization,
    "Einsum": einsum,
    "Gemm": gemm,
    "LayerNormalization": layer_normalization,
    "MatMul": matmul,
}
