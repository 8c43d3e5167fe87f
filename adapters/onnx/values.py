"""What a tensor is while a model is being read: an array of references.

A *reference* is an integer. One from 0 up is the number of a signal of the graph, which is an input
or a unit. A negative one, ~i, is entry i of the `ConstantPool`.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from lyapcert.adapters.onnx import limits
from lyapcert.core.arrays import Floats, Ints, Rationals
from lyapcert.core.errors import InputError
from lyapcert.core.network import Tensor

_TYPES = "float16 float32 float64 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_DTYPES: dict[int, np.dtype[Any]] = {
    onnx.helper.np_dtype_to_tensor_dtype(t): t for t in map(np.dtype, _TYPES.split())
}


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor.

    Integers and booleans never depend on the input, and `data` holds them as they are. For a
    floating-point tensor it holds references. Either way, an operator that only moves elements is
    NumPy indexing on `data`.
    """

    data: NDArray[Any]
    dtype: np.dtype[Any]

    @property
    def real(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def refs(self) -> Ints:
        if not self.real:
            raise TypeError(f"found {self.dtype} where a floating-point tensor belongs")
        return self.data

    @property
    def integers(self) -> NDArray[Any]:
        if self.real:
            raise TypeError(f"found {self.dtype} where an integer or boolean tensor belongs")
        return self.data

    def like(self, data: ArrayLike) -> Value:
        """Return a tensor of the same type with other elements."""
        return Value(np.asarray(data), self.dtype)


@dataclass(frozen=True, eq=False)
class SignTest:
    """The boolean tensor `above > below`, of references that depend on the input.

    What it gives at equality is not recorded: only a continuous Where may use it.
    """

    above: Ints
    below: Ints


def discrete(data: ArrayLike) -> Value:
    """Return the tensor of these integers or booleans."""
    array = np.asarray(data)
    return Value(array, array.dtype)


def listed(operand: Value | list[int] | None) -> list[int]:
    """Return integers that older opsets give as an attribute and newer ones as an input."""
    if not isinstance(operand, Value):
        return list(operand or [])
    return operand.integers.ravel().tolist()


def positions(array: Ints) -> Ints:
    """Return where each element of `array` lies once it is flattened."""
    return np.arange(array.size).reshape(array.shape)


def same_kind(*values: Value) -> list[NDArray[Any]]:
    """Return the data of tensors that are all floating-point, or all not."""
    return [value.refs if values[0].real else value.integers for value in values]


def broadcast(*arrays: ArrayLike) -> tuple[NDArray[Any], ...]:
    """Return `arrays` at their common shape, which must be within the limit."""
    shape = np.broadcast(*arrays).shape
    limits.elements(shape)
    given = map(np.asarray, arrays)
    return tuple(a if a.shape == shape else np.broadcast_to(a, shape) for a in given)


def numpy_type(code: int) -> np.dtype[Any]:
    """Return the dtype of an ONNX element type that is supported."""
    if code not in _DTYPES:
        known = code in onnx.TensorProto.DataType.values()
        found = onnx.TensorProto.DataType.Name(code) if known else code
        raise InputError(f"the type {found} is not supported; export in float16, 32 or 64")
    return _DTYPES[code]


def stored_array(tensor: onnx.TensorProto) -> NDArray[Any]:
    """Return the numbers of a stored tensor."""
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError("its external data was not loaded; pass the model's path instead")
    numpy_type(tensor.data_type)
    limits.elements(tensor.dims, limits.STORED)
    return onnx.numpy_helper.to_array(tensor)


ZERO, ONE, MINUS_ONE, INFINITY, MINUS_INFINITY = ~0, ~1, ~2, ~3, ~4
"""References to the numbers that every pool starts with."""

_FROZEN, _TRAINABLE, _INEXACT, _IRRATIONAL = 1, 2, 4, 8
_REFERENCE: np.dtype[Any] = np.dtype(np.int32)
"""Wide enough for any pool, and half the memory of the usual integers."""
_SPARE = 2**12
"""Room in the pool for the constants that operators add."""


class ConstantPool:
    """A growing list of numbers. A reference ~i names entry i.

    A stage records which entry each of its numbers is a copy of. Any other use of an entry
    *freezes* its tensor: changing it later would not change the graph as it changes the model.
    """

    def __init__(self, stored: int) -> None:
        """Make room for the `stored` numbers of a model's tensors, so that they never move."""
        self._size, self._limit = 0, limits.WEIGHTS + stored
        self._floats, self._flags = np.empty(stored + _SPARE), np.zeros(stored + _SPARE, np.uint8)
        self.add([0.0, 1.0, -1.0, np.inf, -np.inf])
        self._fractions: dict[int, Fraction] = {}
        self._tensors: list[Tensor] = []

    def add(self, numbers: ArrayLike) -> Ints:
        """Return references to new entries."""
        array = np.asarray(numbers)
        start, stop = self._size, self._size + array.size
        limits.require(stop, self._limit, "constants")
        if stop > len(self._floats):
            more = array.size + stop // 4
            self._floats = np.concatenate([self._floats[:start], np.empty(more)])
            self._flags = np.concatenate([self._flags[:start], np.zeros(more, np.uint8)])
        self._floats[start:stop] = array.ravel()
        self._size = stop
        return np.arange(~start, ~stop, -1, dtype=_REFERENCE).reshape(array.shape)

    def add_tensor(self, name: str, array: NDArray[Any]) -> Ints:
        """Add a stored tensor, which becomes part of the parameters unless it is frozen."""
        span = slice(self._size, self._size + array.size)
        self._tensors.append(Tensor(name, array.shape, array.dtype, span))
        return self.add(array)

    def add_fractions(self, numbers: Rationals, irrational: ArrayLike = False) -> Ints:
        """Add numbers that float64 may not hold. `irrational` marks approximated square roots."""
        nearest = numbers.astype(float)
        refs = self.add(nearest)
        inexact = np.asarray((numbers != nearest) | irrational)
        self._fractions.update(zip((~refs[inexact]).tolist(), numbers[inexact], strict=True))
        self._flags[~refs] = _INEXACT * inexact + _IRRATIONAL * np.asarray(irrational)
        return refs

    def floats(self, refs: Ints) -> Floats:
        """Return the nearest float64 of each entry, which may be infinite."""
        return np.asarray(self._floats[~refs])

    def finite(self, refs: Ints) -> Floats:
        """Return the nearest float64 of each entry, and refuse NaN and infinity."""
        numbers = self.floats(refs)
        if np.isfinite(numbers).all():
            return numbers
        at = ~refs[~np.isfinite(numbers)][0]
        names = (f"tensor {t.name!r}" for t in self._tensors if t.span.start <= at < t.span.stop)
        found = "NaN" if np.isnan(self._floats[at]) else "an infinity"
        raise InputError(
            f"{next(names, 'a constant')} holds {found}; weights must be finite, "
            "so check whether training diverged"
        )

    def fractions(self, refs: Ints) -> Rationals:
        """Return the true value of each entry."""
        distinct, inverse = np.unique(refs, return_inverse=True)
        pairs = zip((~distinct).tolist(), self.finite(distinct).tolist(), strict=True)
        numbers = [self._fractions.get(at) or Fraction(nearest) for at, nearest in pairs]
        return np.array(numbers, object)[inverse.ravel()].reshape(refs.shape)

    def inexact(self, refs: Ints) -> bool:
        """Whether float64 fails to hold any of the entries."""
        return bool(self._fractions and (self._flags[~refs] & _INEXACT).any())

    def irrational(self, refs: Ints) -> bool:
        """Whether any of the entries stands for an irrational number."""
        return bool(self._fractions and (self._flags[~refs] & _IRRATIONAL).any())

    def freeze(self, refs: Ints) -> None:
        self._flags[~refs] |= _FROZEN

    def mark_trainable(self, refs: Ints) -> None:
        """Note that the stored entries among `refs` are a layer's weights or biases."""
        refs = refs.ravel("K")
        self._flags[~refs[refs < 0]] |= _TRAINABLE

    def parameters(self) -> tuple[Floats, tuple[Tensor, ...], Ints]:
        """Return the tunable numbers, their tensors, and each entry's place among them or -1.

        The numbers are moved together in place, so this is the last use of the pool.
        """
        places = np.full(self._size, -1, _REFERENCE)
        tensors, count = [], 0
        for tensor in self._tensors:
            numbers = self._floats[tensor.span]
            flags = np.bitwise_or.reduce(self._flags[tensor.span])
            if not flags & _FROZEN and np.isfinite(numbers).all():
                span = slice(count, count + len(numbers))
                places[tensor.span] = np.arange(span.start, span.stop, dtype=_REFERENCE)
                self._floats[span] = numbers
                tensors.append(replace(tensor, span=span, trainable=bool(flags & _TRAINABLE)))
                count = span.stop
        return self._floats[:count], tuple(tensors), places
