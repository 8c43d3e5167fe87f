"""Matrix products and batch normalisation."""

import numpy as np

from lyapcert.adapters.onnx.constants import folded, square_root
from lyapcert.adapters.onnx.operators.arithmetic import minus, over, plus, times
from lyapcert.adapters.onnx.tape import Tape, positions
from lyapcert.adapters.onnx.values import Value
from lyapcert.core.arrays import Ints
from lyapcert.core.errors import InputError

_FLOAT32_EPSILON = float(np.float32(1e-5))


def weighted_sums(tape: Tape, operand: Ints, columns: Ints, weights: Ints) -> Value:
    """Return a layer's `Tape.sums`. Weights that meet the input are trainable."""
    live = bool(tape.varies(operand).any())
    if live:
        tape.pool.mark_trainable(weights)
    return Value(tape.sums(operand, columns, folded(tape, weights)), np.dtype(float), live)


def with_bias(tape: Tape, product: Value, bias: Ints | None, like: Value) -> Value:
    """Return a layer's output, in the type of `like`."""
    if bias is None:
        return Value(product.refs, like.dtype, product.product)
    if product.product:
        tape.pool.mark_trainable(bias)
    return like.like(plus(tape, product.refs, np.broadcast_to(bias, product.shape)))


def _product(tape: Tape, a: Ints, b: Ints) -> Value:
    """Return a @ b for stacks of matrices. The side that is more nearly constant is the weight."""
    if a.shape[-1] != b.shape[-2]:
        raise InputError(f"shapes {a.shape} and {b.shape} do not multiply; check the layers' sizes")

    def rank(refs: Ints) -> tuple[bool, bool, int]:
        return bool(tape.varies(refs).any()), bool((refs >= 0).any()), -refs.size

    if rank(a) >= rank(b):
        return weighted_sums(tape, a, positions(a)[..., None, :], b.mT[..., None, :, :])
    return weighted_sums(tape, b, positions(b).mT[..., None, :, :], a[..., None, :])


def matmul(tape: Tape, a: Value, b: Value) -> Value:
    row, column = a.data.ndim == 1, b.data.ndim == 1
    result = _product(tape, a.refs[None] if row else a.refs, b.refs[:, None] if column else b.refs)
    return Value(result.refs.squeeze((-2,) * row + (-1,) * column), a.dtype, result.product)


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
    # MATLAB passes an image, and counts on the flattening of Gemm's ancestors.
    left, right = (side.refs.reshape(side.shape[0], -1) for side in (a, b))
    result = _product(tape, left.T if transA else left, right.T if transB else right)
    if alpha != 1:
        result = Value(times(tape, result.refs, tape.pool.add(alpha)), a.dtype, result.product)
    if c is None or beta == 1:
        return with_bias(tape, result, c and c.refs, a)
    if result.product:
        tape.pool.mark_trainable(c.refs)
    return with_bias(tape, result, times(tape, c.refs, tape.pool.add(beta)), a)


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


OPERATORS = {"BatchNormalization": batch_normalization, "Gemm": gemm, "MatMul": matmul}
