"""Eight float64 lanes as a numba type, and raw pointers.

The search's loops are too short for LLVM's own vectoriser, so they say which numbers go side by
side. Nothing here reassociates or assumes finite numbers; a product and a sum may fuse, which only
removes a rounding.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 8
type Pointer = Any
type Lanes = Any

kernel = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""The decorator of functions that only compiled code calls."""
inlined = njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
)
"""The same for short ones, which cost less than passing them the workspace would."""

_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INDEX = ir.IntType(32)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


_LANES = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _instruction(result: Any, emit: Any) -> Any:
    """Return the signature-and-code pair of an intrinsic that `emit(builder, *values)` writes."""
    return result, lambda context, builder, signature, values: emit(builder, *values)


def _address(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), _VECTOR.as_pointer())


def _call(builder: Any, name: str, *values: Any) -> Any:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * len(values))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f64")
    return builder.call(function, values)


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    """Return pointer[index : index + 8]."""
    return _instruction(
        _LANES(pointer, types.intp), lambda b, p, i: b.load(_address(b, p, i), align=8)
    )


@intrinsic
def store(_: Any, pointer: Any, index: Any, lanes: Any) -> Any:
    """Set pointer[index : index + 8]."""

    def emit(builder: Any, pointer: Any, index: Any, lanes: Any) -> None:
        builder.store(lanes, _address(builder, pointer, index), align=8)

    return _instruction(types.void(pointer, types.intp, _LANES), emit)


@intrinsic
def gather(_: Any, pointer: Any, start: Any, offsets: Any) -> Any:
    """Return pointer[start + offset] for a tuple of eight offsets."""

    def emit(builder: Any, pointer: Any, start: Any, offsets: Any) -> Any:
        lanes, base = _VECTOR(ir.Undefined), builder.gep(pointer, [start])
        for lane in range(WIDTH):
            value = builder.load(builder.gep(base, [builder.extract_value(offsets, lane)]))
            lanes = builder.insert_element(lanes, value, _INDEX(lane))
        return lanes

    return _instruction(_LANES(pointer, types.intp, offsets), emit)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Return `value` in every lane."""

    def emit(builder: Any, value: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), value, _INDEX(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, WIDTH)(None))

    return _instruction(_LANES(types.float64), emit)


@intrinsic
def fused(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c."""
    return _instruction(_LANES(_LANES, _LANES, _LANES), lambda b, *v: _call(b, "fmuladd", *v))


@intrinsic
def magnitude(_: Any, lanes: Any) -> Any:
    return _instruction(_LANES(_LANES), lambda b, v: _call(b, "fabs", v))


@intrinsic
def by_sign(_: Any, test: Any, positive: Any, otherwise: Any) -> Any:
    """Return `positive` in the lanes where `test` > 0, and `otherwise` in the rest."""
    return _instruction(
        _LANES(_LANES, _LANES, _LANES),
        lambda b, t, p, o: b.select(b.fcmp_ordered(">", t, _VECTOR(None)), p, o),
    )


@intrinsic
def any_nonzero(_: Any, lanes: Any) -> Any:
    """Test whether some lane is not zero. NaN is not zero."""

    def emit(builder: Any, lanes: Any) -> Any:
        flags = builder.fcmp_unordered("!=", lanes, _VECTOR(None))
        mask = builder.bitcast(flags, ir.IntType(WIDTH))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return _instruction(types.boolean(_LANES), emit)


def _define(function: Any, name: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _instruction(_LANES(_LANES, _LANES), lambda b, x, y: getattr(b, name)(x, y))

    @overload(function)
    def choose(a, b):  # type: ignore[no-untyped-def]  # numba compares annotations too
        return (lambda a, b: apply(a, b)) if a == b == _LANES else None


_define(operator.add, "fadd")
_define(operator.mul, "fmul")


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
