from fractions import Fraction

import numpy as np
import pytest

from lyapcert.core.rational import integers


@pytest.mark.parametrize("extremes", [[], [0.0, -0.0], [5e-324, -1.7976931348623157e308]])
@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
def test_many_floats_become_the_same_integers_as_their_fractions(dtype, extremes):
    values = np.append((20 * np.random.default_rng(0).normal(size=200)).astype(dtype), extremes)
    values = values.reshape(-1, 2)
    numerators, denominator = integers(values)
    expected, common = integers(np.vectorize(Fraction, otypes=[object])(values))
    assert (numerators.tolist(), denominator) == (expected.tolist(), common)
    assert {type(entry) for entry in numerators.flat} == {int}
