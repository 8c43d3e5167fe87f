"""Matrix products and batch normalisation."""

import math
import re
import string

import numpy as np

from lyapcert.adapters.onnx.constants import folded, square_root
from lyapcert.adapters.onnx.operators.arithmetic import minus, over, plus, times
from lyapcert.adapters.onnx.tape import Tape, positions
from lyapcert.adapters.onnx.values import Value
from lyapcert.core.arrays import Ints
from lyapcert.core.errors import InputError

_FLOAT32_EPSILON = float(np.float32(1e-5))


def layer(tape: Tape, operand: Ints, columns: Ints, weights: Ints) -> Ints:
    """Return `Tape.sums` for a layer. Its weights are trainable if they meet the input."""
    result = tape.sums(operand, columns, folded(tape, weights))
    if tape.varies(result).any():
        tape.pool.mark_trainable(weights)
        tape.products.add(len(tape.stages) - 1)
    return result


def _product(tape: Tape, a: Ints, b: Ints) -> Ints:
    """Return a @ b for stacks of matrices. The side that is more nearly constant is the weight."""
    if a.shape[-1] != b.shape[-2]:
        raise InputError(f"shapes {a.shape} and {b.shape} do not multiply; check the layers' sizes")

    def rank(refs: Ints) -> tuple[int, int]:
        if refs.max(initial=-1) < 0:
            return 0, -refs.size
        return 2 if tape.varies(refs).any() else 1, -refs.size

    if rank(a) >= rank(b):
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
    # MATLAB passes an image, and counts on the flattening that Gemm's ancestors did.
    left, right = (side.refs.reshape(side.shape[0], -1) for side in (a, b))
    result = _product(tape, left.T if transA else left, right.T if transB else right)
    if alpha != 1:
        result = times(tape, result, tape.pool.add(alpha))
    if c is None:
        return a.like(result)
    if tape.varies(result).any():
        tape.pool.mark_trainable(c.refs)
    bias = c.refs if beta == 1 else times(tape, c.refs, tape.pool.add(beta))
    return a.like(plus(tape, result, bias))


def einsum(tape: Tape, a: Value, b: Value, *, equation: str = "") -> Value:
    """Read a product of two tensors, in which each index occurs in two of the three terms."""
    first, second, result = _subscripts(equation, a.data.ndim, b.data.ndim)
    sizes = dict(zip(first + second, a.shape + b.shape, strict=True))
    stack = [i for i in result if i in first and i in second]
    summed = [i for i in first if i not in result and i in second]
    rows, columns = ([i for i in result if i not in other] for other in (second, first))

    def matrices(refs: Ints, term: str, *groups: list[str]) -> Ints:
        arranged = refs.transpose([term.index(i) for group in groups for i in group])
        return arranged.reshape([math.prod(sizes[i] for i in group) for group in groups])

    left = matrices(a.refs, first, stack, rows, summed)
    product = _product(tape, left, matrices(b.refs, second, stack, summed, columns))
    order = stack + rows + columns
    product = product.reshape([sizes[i] for i in order])
    return a.like(product.transpose([order.index(i) for i in result]))


def _subscripts(equation: str, *ranks: int) -> list[str]:
    """Return the three terms of an equation, with a digit for each axis of an ellipsis."""
    if not (match := re.fullmatch(r"([\w.]*),([\w.]*)->([\w.]*)", equation.replace(" ", ""))):
        raise InputError(f"the equation {equation!r} is not of the form 'ij,jk->ik'; use MatMul")
    terms = match.groups()
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=False)]
    return [
        term.replace("...", string.digits[:span][::-1])
        for term, span in zip(terms, [*spans, max(spans)], strict=True)
    ]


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


OPERATORS = {
    "BatchNormalization": batch_normalization,
    "Einsum": einsum,
    "Gemm": gemm,
    "MatMul": matmul,
}
