"""A solver-neutral semidefinite program with one linear matrix inequality."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_matrix, csr_array, diags_array, eye_array, vstack

from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.rounding import growth, longest_row, magnitude, matrix_magnitude


@dataclass(frozen=True, eq=False)
class LMI:
    """Minimise `cost @ y` while a quadratic form in v is negative semidefinite.

    The form is the sum over terms t of w[t] * (first[t] @ v) * (second[t] @ v), with weights
    w = offset + weights @ y. Quadratic constraints on activations are products of this kind.

    Attributes:
        first, second: (terms, size).
        offset: (terms,).
        weights: (terms, variables).
        cost, nonnegative: (variables,). The other variables are free.
    """

    first: Floats
    second: Floats
    offset: Floats
    weights: csr_array
    cost: Floats
    nonnegative: Bools

    @property
    def size(self) -> int:
        return self.first.shape[1]

    @np.errstate(over="ignore", invalid="ignore")
    def matrix(self, y: Floats) -> tuple[Floats, Floats]:
        """Return the form's symmetric matrix at `y`, and a bound on the rounding of each entry."""
        product = self.first.T @ ((self.offset + self.weights @ y)[:, None] * self.second)
        sizes = magnitude(self.offset) + matrix_magnitude(self.weights) @ magnitude(y)
        scale = magnitude(self.first).T @ magnitude(
            magnitude(sizes)[:, None] * magnitude(self.second)
        )
        rounding = growth(len(self.offset) + longest_row(self.weights))
        return 0.5 * (product + product.T), 0.5 * rounding * (scale + scale.T)

    def conic(self, rows: Ints, columns: Ints) -> tuple[csc_matrix, Floats]:
        """Return (A, b), such that b - A y lies in a nonnegative cone and a semidefinite one.

        The second cone lists the entries at `rows` and `columns`, which cover one triangle, with
        those off the diagonal times the root of 2.
        """
        outer = _outer_products(csr_array(self.first), csr_array(self.second)).T.tocsr()
        both = outer[rows * self.size + columns] + outer[columns * self.size + rows]
        triangle = diags_array(np.where(rows == columns, 0.5, np.sqrt(0.5))) @ both
        signs = -eye_array(len(self.cost), format="csr")[self.nonnegative]
        side = np.concatenate([np.zeros(signs.shape[0]), -(triangle @ self.offset)])
        return csc_matrix(vstack([signs, triangle @ self.weights])), side


def _outer_products(first: csr_array, second: csr_array) -> csr_array:
    """Return the matrix whose row t is the flattened outer product of the two rows t."""
    terms, size = first.shape
    left = first.tocoo()
    right = second[left.row].tocoo()
    columns = left.col[right.row].astype(np.int64) * size + right.col
    data = left.data[right.row] * right.data
    return csr_array((data, (left.row[right.row], columns)), shape=(terms, size * size))
