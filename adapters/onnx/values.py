"""What a tensor is while a model is being read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from lyapcert.adapters.onnx import limits
from lyapcert.core.arrays import Ints
from lyapcert.core.errors import InputError

_TYPES = "float16 float32 float64 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_DTYPES: dict[int, np.dtype[Any]] = {
    onnx.helper.np_dtype_to_tensor_dtype(t): t for t in map(np.dtype, _TYPES.split())
}


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor.

    Integers and booleans never depend on the input, and `data` holds them as they are. For a
    floating-point tensor it holds *references*: a signal's number, or ~i for entry i of the pool of
    constants. Either way, an operator that only moves elements is NumPy indexing on `data`.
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
    limits.elements(tensor.dims)
    return onnx.numpy_helper.to_array(tensor)
