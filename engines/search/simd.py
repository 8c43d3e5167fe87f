"""SIMD for numba: eight float64 lanes as one type with the usual operators, and raw pointers.

The search's loops are too short for LLVM's own vectoriser, so they say which numbers go side by
side. Nothing here reassociates or assumes finite numbers; a product and a sum may fuse, which only
removes a rounding. A float stands for itself in every lane.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

from lyapcert.core.arrays import Floats

WIDTH = 8
type Pointer = Any
type Lanes = Any
type Mask = Any
"""Eight truth values, as a comparison of lanes gives."""

kernel = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""The decorator of functions that only compiled code calls."""
inlined = njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
)
"""The same for short ones, which cost less than passing them the workspace would."""

VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_FLAGS = ir.VectorType(ir.IntType(1), WIDTH)
_INDEX = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if self == LANES and isinstance(other, types.Number) else None


LANES, _MASK = _VectorType("Lanes"), _VectorType("Mask")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, VECTOR if kind == LANES else _FLAGS)


def _instruction(result: Any, emit: Any) -> Any:
    """Return the signature-and-code pair of an intrinsic that `emit(builder, *values)` writes."""
    return result, lambda context, builder, signature, values: emit(builder, *values)


def _address(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), VECTOR.as_pointer())


def call_llvm(builder: Any, name: str, *values: Any) -> Any:
    kind = ir.FunctionType(VECTOR, [VECTOR] * len(values))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f64")
    return builder.call(function, values)


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    """Return pointer[index : index + 8]."""
    return _instruction(
        LANES(pointer, types.intp), lambda b, p, i: b.load(_address(b, p, i), align=8)
    )


@intrinsic
def store(_: Any, pointer: Any, index: Any, lanes: Any) -> Any:
    """Set pointer[index : index + 8]."""

    def emit(builder: Any, pointer: Any, index: Any, lanes: Any) -> None:
        builder.store(lanes, _address(builder, pointer, index), align=8)

    return _instruction(types.void(pointer, types.intp, LANES), emit)


@intrinsic
def gather(_: Any, pointer: Any, start: Any, offsets: Any) -> Any:
    """Return pointer[start + offset] for a tuple of eight offsets."""

    def emit(builder: Any, pointer: Any, start: Any, offsets: Any) -> Any:
        lanes, base = VECTOR(ir.Undefined), builder.gep(pointer, [start])
        for lane in range(WIDTH):
            value = builder.load(builder.gep(base, [builder.extract_value(offsets, lane)]))
            lanes = builder.insert_element(lanes, value, _INDEX(lane))
        return lanes

    return _instruction(LANES(pointer, types.intp, offsets), emit)


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(VECTOR(ir.Undefined), value, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, WIDTH)(None))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Return `value` in every lane."""
    return _instruction(LANES(types.float64), _splat)


@lower_cast(types.Number, LANES)
def _cast(context: Any, builder: Any, kind: Any, _: Any, value: Any) -> Any:
    return _splat(builder, context.cast(builder, value, kind, types.float64))


@intrinsic
def lane_of(_: Any, lanes: Any, index: Any) -> Any:
    """Return the number in one lane."""
    return _instruction(types.float64(LANES, types.intp), lambda b, v, i: b.extract_element(v, i))


@intrinsic
def fused(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c."""
    return _instruction(LANES(LANES, LANES, LANES), lambda b, *v: call_llvm(b, "fmuladd", *v))


@intrinsic
def magnitude(_: Any, lanes: Any) -> Any:
    return _instruction(LANES(LANES), lambda b, v: call_llvm(b, "fabs", v))


@intrinsic
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    """Return `chosen` in the lanes of `mask`, and `otherwise` in the rest."""
    return _instruction(LANES(_MASK, LANES, LANES), lambda b, *values: b.select(*values))


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    def emit(builder: Any, mask: Any) -> Any:
        bits = builder.bitcast(mask, ir.IntType(WIDTH))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return _instruction(types.boolean(_MASK), emit)


def _choice(comparison: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, *values: getattr(builder, name)(*values, flags=("contract",))


ARITHMETIC = {
    "add": _arithmetic("fadd"),
    "sub": _arithmetic("fsub"),
    "mul": _arithmetic("fmul"),
    "truediv": _arithmetic("fdiv"),
    "maximum": _choice(">"),
    "minimum": _choice("<"),
}
"""What emits each operation on two vectors of lanes."""


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Return the larger in each lane, or `b` if either is NaN."""
    return _instruction(LANES(LANES, LANES), ARITHMETIC["maximum"])


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """Return the smaller in each lane, or `b` if either is NaN."""
    return _instruction(LANES(LANES, LANES), ARITHMETIC["minimum"])


def _define(function: Any, signature: Any, emit: Callable[..., Any]) -> None:
    """Give a Python operator its meaning on vectors."""

    def typer(*kinds: Any) -> Any:
        return signature if signature.args[0] in kinds else None

    binary = len(signature.args) == 2
    type_callable(function)(lambda _: (lambda a, b: typer(a, b)) if binary else lambda a: typer(a))
    lower_builtin(function, *signature.args)(_instruction(signature, emit)[1])


for _name in ("add", "sub", "mul", "truediv"):
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define(_operator, LANES(LANES, LANES), ARITHMETIC[_name])
_define(operator.neg, LANES(LANES), lambda b, v: b.fneg(v))
# As for floats, a comparison with NaN is false, except that NaN differs from everything.
_define(operator.lt, _MASK(LANES, LANES), lambda b, *v: b.fcmp_ordered("<", *v))
_define(operator.le, _MASK(LANES, LANES), lambda b, *v: b.fcmp_ordered("<=", *v))
_define(operator.gt, _MASK(LANES, LANES), lambda b, *v: b.fcmp_ordered(">", *v))
_define(operator.ge, _MASK(LANES, LANES), lambda b, *v: b.fcmp_ordered(">=", *v))
_define(operator.ne, _MASK(LANES, LANES), lambda b, *v: b.fcmp_unordered("!=", *v))
_define(operator.and_, _MASK(_MASK, _MASK), lambda b, *v: b.and_(*v))
_define(operator.or_, _MASK(_MASK, _MASK), lambda b, *v: b.or_(*v))
_define(operator.invert, _MASK(_MASK), lambda b, v: b.not_(v))


@intrinsic
def as_lanes(_: Any, pointer: Any) -> Any:
    """Return a pointer to `aligned` floats as one whose items are lanes."""
    return _instruction(
        types.CPointer(LANES)(pointer), lambda b, p: b.bitcast(p, VECTOR.as_pointer())
    )


def aligned(vectors: int) -> Floats:
    """Return room for so many `vectors` of lanes, at an address that suits them."""
    room = np.empty(WIDTH * (vectors + 1))
    start = -room.__array_interface__["data"][0] // room.itemsize % WIDTH
    return room[start : start + WIDTH * vectors]


@intrinsic
def at(_: Any, pointer: Any, index: Any) -> Any:
    """Return the pointer to pointer[index]."""
    return _instruction(pointer(pointer, types.intp), lambda b, p, i: b.gep(p, [i]))


@intrinsic
def pointers(_: Any, arrays: Any) -> Any:
    """Return a named tuple with each contiguous array replaced by the pointer to its data.

    Pointers are passed without reference counts, and indexed without tests for negative indices.
    """
    kinds = [types.CPointer(t.dtype) if isinstance(t, types.Array) else t for t in arrays]
    result = types.NamedTuple(kinds, arrays.instance_class)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        items = [
            context.make_array(kind)(context, builder, item).data
            if isinstance(kind, types.Array)
            else item
            for kind, item in zip(arrays, cgutils.unpack_tuple(builder, values[0]), strict=True)
        ]
        return context.make_tuple(builder, result, items)

    return result(arrays), generate
