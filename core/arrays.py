"""Array types, and the few operations that treat dense and sparse matrices alike."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]
type Rationals = NDArray[Any]
"""An object array of `Fraction`s or Python integers."""
type Matrix = Floats | csr_array

ROUNDOFF = 2.0**-53
"""The largest relative error of one float64 operation."""

_LARGEST_DENSE_DIAGONAL = 64


def entries(array: Matrix) -> Floats:
    """Return the stored numbers of a vector or matrix, row by row."""
    return array.ravel() if isinstance(array, np.ndarray) else array.data


def entry_rows(matrix: Matrix) -> Ints:
    """Return the row of each of the `entries`."""
    counts = matrix.shape[1] if isinstance(matrix, np.ndarray) else np.diff(matrix.indptr)
    return np.repeat(np.arange(matrix.shape[0]), counts)


def entry_columns(matrix: Matrix) -> Ints:
    """Return the column of each of the `entries`."""
    if isinstance(matrix, np.ndarray):
        return np.tile(np.arange(matrix.shape[1]), matrix.shape[0])
    return matrix.indices


def with_entries(array: Matrix, values: Floats) -> Matrix:
    """Return an array of the same shape and sparsity as `array` that stores `values`."""
    if isinstance(array, np.ndarray):
        return values.reshape(array.shape)
    return csr_array((values, array.indices, array.indptr), shape=array.shape)


def dense(matrix: Matrix) -> Floats:
    """Return `matrix` as a NumPy array."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def diagonals(blocks: Floats) -> Matrix:
    """Return [diag(blocks[0]), diag(blocks[1]), ...], sparse if it is large."""
    count, size = blocks.shape
    if size <= _LARGEST_DENSE_DIAGONAL:
        return (np.eye(size)[:, None, :] * blocks).reshape(size, count * size)
    columns = np.arange(count * size).reshape(count, size).T.ravel()
    starts = np.arange(size + 1) * count
    return csr_array((blocks.T.ravel(), columns, starts), shape=(size, count * size))
