from fractions import Fraction

import numpy as np
import pytest

from lyapcert.core.definite import is_negative_definite, largest_eigenvalue
from lyapcert.core.rational import rationals


def exactly_negative_definite(matrix):
    rest = -rationals(matrix)
    while len(rest):
        if rest[0, 0] <= 0:
            return False
        rest = rest[1:, 1:] - np.outer(rest[1:, 0], rest[0, 1:]) / rest[0, 0]
    return True


def nearly_singular(rng, size):
    factor = rng.normal(size=(size, size - 1))
    matrix = -factor @ factor.T
    return (matrix + matrix.T) / 2


def test_a_matrix_that_only_rounding_makes_look_definite_is_refused():
    rng = np.random.default_rng(0)
    matrices = [nearly_singular(rng, 4) for _ in range(200)]
    assert any(np.linalg.eigvalsh(m)[-1] < 0 and not exactly_negative_definite(m) for m in matrices)
    assert not any(map(is_negative_definite, matrices))


def test_a_thin_margin_is_enough_whatever_the_scales_of_the_rows():
    rng = np.random.default_rng(1)
    scales = 10.0 ** rng.integers(-30, 30, 6)
    matrix = (nearly_singular(rng, 6) - 1e-11 * np.eye(6)) * np.outer(scales, scales)
    assert is_negative_definite(matrix) and exactly_negative_definite(matrix)


def test_the_error_counts_against_the_margin():
    assert is_negative_definite(-np.eye(3), 0.33)
    assert not is_negative_definite(-np.eye(3), 0.34)
    assert largest_eigenvalue(-np.eye(3), 0.5) == pytest.approx(0.5)


@pytest.mark.parametrize("scale", [1e-100, 1.0, 1e100])
def test_the_eigenvalue_bound_is_exactly_above_and_close(scale):
    rng = np.random.default_rng(2)
    for _ in range(10):
        matrix = rng.normal(size=(5, 5)) * scale
        matrix += matrix.T
        upper = largest_eigenvalue(matrix)
        assert exactly_negative_definite(rationals(matrix) - Fraction(upper) * np.eye(5, dtype=int))
        assert upper - np.linalg.eigvalsh(matrix)[-1] < 1e-11 * scale


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_numbers_that_are_not_finite_prove_nothing(bad):
    matrix = np.diag([-1.0, bad])
    assert not is_negative_definite(matrix)
    assert largest_eigenvalue(matrix) == np.inf
