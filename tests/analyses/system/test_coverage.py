from fractions import Fraction

import numpy as np
import pytest

import lyapcert
from tests.support.models import norm_model

HALF, L1 = 0.5 * np.eye(2), norm_model(np.eye(2))


def halves(gap, through, other=HALF):
    """Two modes whose shared face, x1 + x2 / 3 = `through`, was written twice."""
    first = {"A": HALF, "P": [[1, 1 / 3]], "q": [through]}
    second = {"A": other, "P": [[-1, -1 / 3 - gap]], "q": [-through]}
    return lyapcert.Problem(
        time="discrete", modes=[first, second], region={"lower": -1, "upper": 1}
    )


@pytest.mark.parametrize("through", [0.0, 0.5])
def test_faces_that_differ_by_rounding_are_widened_and_a_real_gap_is_refused(through):
    result = lyapcert.verify(halves(2.0**-52, through), L1)
    assert result.verdict == "proved" and "widened" in result.summary
    assert "widened" not in lyapcert.verify(halves(0, through), L1).summary
    with pytest.raises(lyapcert.InputError, match="do not cover the region"):
        lyapcert.verify(halves(1e-9, through), L1)


def test_a_counterexample_lies_in_the_mode_as_it_is_stored():
    problem = halves(2.0**-52, 0.5, other=np.diag([0.5, 1.5]))
    found = lyapcert.verify(problem, L1).counterexample
    row = [Fraction(entry) for entry in problem.modes[1].domain.P[0]]
    assert found.mode == 1 and found.x_exact @ row <= -0.5
