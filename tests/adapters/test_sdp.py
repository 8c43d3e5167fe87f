import numpy as np
import pytest
from scipy.sparse import csr_array

from lyapcert.adapters.sdp import solve_lmi
from lyapcert.core.budget import Budget
from lyapcert.core.rational import rationals
from lyapcert.encoders.sdp.lmi import LMI


def eigenvalue_program(matrix):
    """The least y with matrix - y I negative semidefinite."""
    size = len(matrix)
    identity, ones = np.eye(size), np.ones(size)
    weights = csr_array(np.append(0 * ones, -ones)[:, None])
    factors = np.vstack([identity, identity]), np.vstack([matrix, identity])
    return LMI(*factors, np.append(ones, 0 * ones), weights, np.ones(1), np.zeros(1, bool))


MATRIX = np.random.default_rng(0).normal(size=(5, 5))


@pytest.mark.parametrize(("size", "accuracy"), [(5, 1e-6), (45, 1e-3)], ids=["clarabel", "scs"])
def test_each_solver_finds_the_largest_eigenvalue(size, accuracy):
    matrix = np.random.default_rng(0).normal(size=(size, size))
    (y,) = solve_lmi(eigenvalue_program(matrix), Budget())
    assert y == pytest.approx(np.linalg.eigvalsh(matrix + matrix.T)[-1] / 2, rel=accuracy)


def test_the_matrix_is_within_its_error_of_the_exact_one():
    found, error = eigenvalue_program(MATRIX).matrix(np.array([0.1]))
    exact = (rationals(MATRIX) + rationals(MATRIX.T)) / 2 - rationals(0.1 * np.eye(5))
    assert (abs(rationals(found) - exact) <= error).all() and error.max() < 1e-13


def test_an_expired_budget_gives_no_variables():
    assert solve_lmi(eigenvalue_program(MATRIX), Budget(deadline=0.0)) is None
