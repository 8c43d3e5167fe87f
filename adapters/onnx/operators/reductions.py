"""Sums and extremes along axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.operators.activations import extreme
from lyapcert.adapters.onnx.operators.arithmetic import over, root, times
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import MINUS_ONE, ONE, Value, listed, positions
from lyapcert.core.arrays import Ints

Rule = Callable[[Tape, Ints], Ints]
"""Reduces the last axis of an array of references."""


def tournament(tape: Tape, refs: Ints, sign: int = 1) -> Ints:
    """Return the largest (or for `sign` -1 the least) of n, by n - 1 kinks in log n rounds."""
    while (half := refs.shape[-1] // 2) > 0:
        winners = extreme(tape, refs[..., :half], refs[..., half : 2 * half], sign)
        refs = np.concatenate([winners, refs[..., 2 * half :]], -1)
    return refs[..., 0]


def _total(tape: Tape, refs: Ints) -> Ints:
    return tape.linear(refs, positions(refs), ONE)


def _average(tape: Tape, refs: Ints) -> Ints:
    return over(tape, _total(tape, refs), tape.pool.add(refs.shape[-1]))


def _norm(tape: Tape, refs: Ints) -> Ints:
    return _total(tape, tape.two_slope(refs, MINUS_ONE))


def _sum_of_squares(tape: Tape, refs: Ints) -> Ints:
    return _total(tape, times(tape, refs, refs))


def _length(tape: Tape, refs: Ints) -> Ints:
    return root(tape, _sum_of_squares(tape, refs))


def _product(tape: Tape, refs: Ints) -> Ints:
    result = refs[..., 0]
    for factor in np.moveaxis(refs, -1, 0)[1:]:
        result = times(tape, result, np.asarray(factor))
    return result


def _reduction(on_refs: Rule, on_integers: Callable[..., Any]) -> Callable[..., Value]:
    def operator(
        tape: Tape,
        x: Value,
        given: Value | None = None,
        *,
        axes: list[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        rank = x.data.ndim
        default = [] if noop_with_empty_axes else list(range(rank))
        chosen = normalize_axis_tuple(listed(given or axes) or default, rank)
        kept = [axis for axis in range(rank) if axis not in chosen]
        length = math.prod(x.shape[axis] for axis in chosen)
        rows = x.data.transpose(*kept, *chosen).reshape(*(x.shape[axis] for axis in kept), length)
        result = on_refs(tape, rows) if x.real else on_integers(rows, axis=-1).astype(x.dtype)
        return x.like(np.expand_dims(result, chosen) if keepdims else result)

    return operator


def cumulative_sum(
    tape: Tape, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    (along,) = listed(axis)
    rows = np.moveaxis(x.refs, along, -1)
    limits.elements([*rows.shape, rows.shape[-1]])
    earlier = np.tri(rows.shape[-1], k=-bool(exclusive), dtype=bool)
    columns = np.where(earlier.T if reverse else earlier, positions(rows)[..., None, :], -1)
    return x.like(np.moveaxis(tape.linear(rows, columns, ONE), -1, along))


def _global_pool(rule: Rule) -> Callable[..., Value]:
    def operator(tape: Tape, x: Value) -> Value:
        pooled = rule(tape, x.refs.reshape(*x.shape[:2], -1))
        return x.like(pooled.reshape(pooled.shape + (1,) * (x.data.ndim - 2)))

    return operator


OPERATORS = {
    "CumSum": cumulative_sum,
    "GlobalAveragePool": _global_pool(_average),
    "GlobalMaxPool": _global_pool(tournament),
    "ReduceL1": _reduction(_norm, partial(np.linalg.norm, ord=1)),
    "ReduceL2": _reduction(_length, np.linalg.norm),
    "ReduceMax": _reduction(tournament, np.max),
    "ReduceMean": _reduction(_average, np.mean),
    "ReduceMin": _reduction(partial(tournament, sign=-1), np.min),
    "ReduceProd": _reduction(_product, np.prod),
    "ReduceSum": _reduction(_total, np.sum),
    "ReduceSumSquare": _reduction(_sum_of_squares, lambda rows, axis: (rows**2).sum(axis)),
}
