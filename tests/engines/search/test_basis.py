import numpy as np
import pytest

from lyapcert.engines.search.basis import surely_nonsingular


@pytest.mark.parametrize("size", [2, 5, 200])
def test_one_ulp_separates_a_singular_matrix_from_a_sure_one(size):
    matrix = np.random.default_rng(size).integers(-(2**30), 2**30, (size, size)) / 2**40
    matrix[-1] = 3 * matrix[:-1].sum(0)
    assert not surely_nonsingular(matrix)
    matrix[-1, 0] = np.nextafter(matrix[-1, 0], np.inf)
    assert surely_nonsingular(matrix)
