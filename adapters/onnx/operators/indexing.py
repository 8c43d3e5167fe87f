"""Operators that read or write elements at constant positions."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.operators.types import literal
from lyapcert.adapters.onnx.tape import Tape, positions
from lyapcert.adapters.onnx.values import Value, listed, numpy_type, same_kind
from lyapcert.core.errors import InputError


def gather(tape: Tape, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = normalize_axis_index(axis, x.data.ndim)
    limits.elements(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return x.like(np.take(x.data, indices.integers, axis))


def gather_elements(tape: Tape, x: Value, indices: Value, *, axis: int = 0) -> Value:
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices.integers
    limits.elements(indices.shape + x.shape[len(index) :])
    return x.like(x.data[tuple(index)])


def gather_nd(tape: Tape, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    outer = indices.shape[:-1]
    limits.elements(outer + x.shape[batch_dims + indices.shape[-1] :])
    batches = np.indices(outer, sparse=True)[:batch_dims]
    return x.like(x.data[(*batches, *np.moveaxis(indices.integers, -1, 0))])


def scatter_elements(
    tape: Tape, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    targets = gather_elements(tape, x.like(positions(x.data)), indices, axis=axis)
    return _assigned(x, targets, updates, reduction)


def scatter_nd(
    tape: Tape, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    return _assigned(x, gather_nd(tape, x.like(positions(x.data)), indices), updates, reduction)


def _assigned(x: Value, targets: Value, updates: Value, reduction: str) -> Value:
    if reduction != "none" or np.unique(targets.data).size < targets.data.size:
        raise InputError("it reduces, or writes an element twice; assign each element once")
    old, new = same_kind(x, updates)
    result = old.flatten()
    result[targets.data] = new
    return x.like(result.reshape(x.shape))


def trilu(tape: Tape, x: Value, diagonal: Value | None = None, *, upper: int = 1) -> Value:
    (offset,) = listed(diagonal) or [0]
    rows, columns = np.indices(x.shape[-2:], sparse=True)
    inside = columns - rows >= offset if upper else columns - rows <= offset
    return x.like(np.where(inside, x.data, literal(tape, np.zeros((), x.dtype)).data))


def eye_like(tape: Tape, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    return literal(tape, np.eye(rows, columns, k, x.dtype if dtype is None else numpy_type(dtype)))


OPERATORS = {
    "EyeLike": eye_like,
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "Trilu": trilu,
}
