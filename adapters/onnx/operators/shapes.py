"""Operators that only move elements: reshaping, slicing, and indexing at constant positions."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.operators.types import literal
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import Value, discrete, listed, numpy_type, positions, same_kind
from lyapcert.core.errors import InputError

Integers = list[int] | None


def identity(tape: Tape, x: Value) -> Value:
    return x


def dropout(
    tape: Tape,
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    is_test: int = 1,
) -> Value:
    if not is_test or (training is not None and training.integers.any()):
        raise InputError("it drops units at random; export the model in evaluation mode")
    return x


def shape(tape: Tape, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return discrete(np.array(x.shape[start:end], np.int64))


def size(tape: Tape, x: Value) -> Value:
    return discrete(np.int64(x.data.size))


def reshape(tape: Tape, x: Value, target: Value, *, allowzero: int = 0) -> Value:
    sizes = [n if n or allowzero else x.shape[axis] for axis, n in enumerate(listed(target))]
    if min(sizes, default=0) < -1:
        raise ValueError(f"the shape {sizes} has a negative size")
    return x.like(x.data.reshape(sizes))


def flatten(tape: Tape, x: Value, *, axis: int = 1) -> Value:
    return x.like(x.data.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(tape: Tape, x: Value, given: Value | None = None, *, axes: Integers = None) -> Value:
    return x.like(x.data.squeeze(tuple(listed(given or axes)) or None))


def unsqueeze(tape: Tape, x: Value, given: Value | None = None, *, axes: Integers = None) -> Value:
    return x.like(np.expand_dims(x.data, tuple(listed(given or axes))))


def transpose(tape: Tape, x: Value, *, perm: Integers = None) -> Value:
    return x.like(x.data.transpose(perm))


def concat(tape: Tape, *parts: Value, axis: int = 1) -> Value:
    limits.elements([sum(part.data.size for part in parts)])
    return parts[0].like(np.concatenate(same_kind(*parts), axis))


def split(
    tape: Tape,
    x: Value,
    given: Value | None = None,
    *,
    axis: int = 0,
    split: Integers = None,
    num_outputs: int = 1,
) -> list[Value]:
    total = x.shape[axis]
    most = -(-total // num_outputs)
    sizes = listed(given or split) or [most] * (num_outputs - 1) + [
        total - most * (num_outputs - 1)
    ]
    if len(sizes) != num_outputs or sum(sizes) != total or min(sizes) < 0:
        raise ValueError(f"{total} elements do not split into {num_outputs} parts of {sizes}")
    return [x.like(part) for part in np.split(x.data, np.cumsum(sizes[:-1], dtype=int), axis)]


def slice_(
    tape: Tape,
    x: Value,
    firsts: Value | None = None,
    lasts: Value | None = None,
    given: Value | None = None,
    steps: Value | None = None,
    *,
    starts: Integers = None,
    ends: Integers = None,
    axes: Integers = None,
) -> Value:
    starts, ends = listed(firsts or starts), listed(lasts or ends)
    axes = listed(given or axes) or list(range(len(starts)))
    index = [slice(None)] * x.data.ndim
    for axis, start, end, step in zip(
        axes, starts, ends, listed(steps) or [1] * len(starts), strict=True
    ):
        # Going backwards from before the first element, ONNX takes it and Python does not.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x.like(x.data[tuple(index)])


def expand(tape: Tape, x: Value, target: Value) -> Value:
    limits.elements(listed(target))
    sizes = np.broadcast_shapes(x.shape, tuple(listed(target)))
    limits.elements(sizes)
    return x.like(np.broadcast_to(x.data, sizes))


def tile(tape: Tape, x: Value, repeats: Value) -> Value:
    limits.elements(n * times for n, times in zip(x.shape, listed(repeats), strict=True))
    return x.like(np.tile(x.data, listed(repeats)))


def pad(
    tape: Tape,
    x: Value,
    given: Value | None = None,
    filler: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    pads: Integers = None,
    value: float = 0.0,
) -> Value:
    widths = np.zeros((x.data.ndim, 2), np.int64)
    chosen = listed(axes) or list(range(x.data.ndim))
    widths[chosen] = np.reshape(listed(given or pads), (2, len(chosen))).T
    margins = list(zip(x.shape, widths.tolist(), strict=True))
    limits.elements(n + max(before, 0) + max(after, 0) for n, (before, after) in margins)
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ValueError(f"unknown mode {mode!r}")
    # A negative width crops. With a constant, that may reach into the other side's padding.
    crop = tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)
    added = np.maximum(widths, 0)
    if mode != "constant":
        return x.like(np.pad(x.data[crop], added, mode))  # type: ignore[call-overload]
    _, fill = same_kind(x, filler or literal(tape, np.array(value, x.dtype)))
    return x.like(np.pad(x.data, added, constant_values=fill.item())[crop])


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
    "Concat": concat,
    "Dropout": dropout,
    "Expand": expand,
    "EyeLike": eye_like,
    "Flatten": flatten,
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "Identity": identity,
    "Pad": pad,
    "Reshape": reshape,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "Shape": shape,
    "Size": size,
    "Slice": slice_,
    "Split": split,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": transpose,
    "Trilu": trilu,
    "Unsqueeze": unsqueeze,
}
