"""Operators that make constants or change types."""

import math
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.constants import exact_values, frozen
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import (
    SignTest,
    Value,
    discrete,
    listed,
    numpy_type,
    stored_array,
)
from lyapcert.core.errors import InputError


def literal(tape: Tape, array: NDArray[Any]) -> Value:
    """Return a constant that is no parameter."""
    return Value(tape.pool.add(array), array.dtype) if array.dtype.kind == "f" else discrete(array)


def constant(
    tape: Tape,
    *,
    value: onnx.TensorProto | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    if value is not None:
        return literal(tape, stored_array(value))
    if value_float is None and value_floats is None:
        return discrete(np.array(value_ints if value_int is None else value_int, np.int64))
    return literal(tape, np.array(value_floats if value_float is None else value_float, np.float32))


def constant_of_shape(tape: Tape, shape: Value, *, value: onnx.TensorProto | None = None) -> Value:
    filler = literal(tape, np.zeros(1, np.float32) if value is None else stored_array(value))
    limits.elements(listed(shape))
    return filler.like(np.broadcast_to(filler.data.reshape(()), listed(shape)))


def range_(tape: Tape, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = (
        (exact_values(tape, v.refs) if v.real else v.integers).item() for v in (start, limit, delta)
    )
    count = limits.elements([max(-((first - last) // step), 0)])
    if not start.real:
        return start.like(np.arange(first, last, step, dtype=start.dtype))
    tape.fractions.spend(count)
    return start.like(tape.pool.add_fractions(first + step * np.arange(count, dtype=object)))


def cast(
    tape: Tape, x: Value | SignTest, *, to: int = 0, saturate: int = 1, round_mode: str = "up"
) -> Value | SignTest:
    """The last two attributes concern only 8-bit floats, which are refused."""
    dtype = numpy_type(to)
    if isinstance(x, Value):
        return _converted(tape, x, dtype)
    if dtype.kind != "b":
        raise InputError("it turns a comparison of the input into a step; use Relu, Min or Max")
    return x


def cast_like(
    tape: Tape, x: Value, target: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _converted(tape, x, target.dtype)


def _converted(tape: Tape, x: Value, dtype: np.dtype[Any]) -> Value:
    if not x.real:
        return literal(tape, x.integers.astype(dtype))
    if dtype.kind != "f":
        if tape.varies(x.refs).any():
            raise InputError(f"it rounds a function of the input to {dtype}; remove the cast")
        whole = np.vectorize(bool if dtype.kind == "b" else math.trunc, [dtype])
        return discrete(whole(exact_values(tape, x.refs)))
    refs = x.refs
    if dtype.itemsize < x.dtype.itemsize:
        fixed = ~tape.varies(refs)
        refs = refs.copy()
        refs[fixed] = tape.pool.add(tape.pool.floats(frozen(tape, refs[fixed])).astype(dtype))
    return Value(refs, dtype)


OPERATORS = {
    "Cast": cast,
    "CastLike": cast_like,
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
    "Range": range_,
}
