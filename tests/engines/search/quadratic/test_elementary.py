import numpy as np
import pytest
from flint import arb, ctx
from numba import njit

from lyapcert.core.functions import FUNCTIONS, UNDERFLOW, VALUE_ERROR
from lyapcert.engines.search.quadratic import elementary
from lyapcert.engines.search.quadratic.layout import FLOOR, LARGEST
from lyapcert.engines.search.simd import load, pointers, store
from lyapcert.engines.search.walks import Goal


@njit(error_model="numpy")
def in_lanes(code, arrays):
    lower, upper, values, fifths, clearances, count, _ = pointers(arrays)
    for start in range(0, count, 8):
        a, b = load(lower, start), load(upper, start)
        store(values, start, elementary.value(code, a))
        store(fifths, start, elementary.fifth(code, a, b))
        store(clearances, start, elementary.clearance(code, a, b))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_formulas_agree_with_arb_and_numpy(name):
    rng, function = np.random.default_rng(0), FUNCTIONS[name]
    quarter_turns = np.pi / 2 * rng.integers(-600_000, 600_000, 200)
    scattered = rng.choice([-1, 1], 600) * 10 ** rng.uniform(-20, 3, 600)
    lower = np.concatenate([rng.uniform(-8, 8, 592), scattered, quarter_turns, np.zeros(8)])
    upper = lower + rng.uniform(0, 2, len(lower))
    values, fifths, clearances = np.empty((3, len(lower)))
    in_lanes(elementary.CODES[name], Goal(lower, upper, values, fifths, clearances, len(lower), 0))
    defined = function.defined(lower, upper)
    assert ((clearances > 0) == defined).all()
    with np.errstate(all="ignore"):
        expected = np.broadcast_to(function.fifth(np, lower, upper), lower.shape)
    usual = defined & (expected > FLOOR) & (expected < LARGEST)
    np.testing.assert_allclose(fifths[usual], expected[usual], 1e-12)
    with ctx.workprec(200):
        for z, found in zip(lower[defined], values[defined], strict=True):
            true = function.ball(arb(z))
            allowed = VALUE_ERROR * abs(true) / 2 + UNDERFLOW
            assert abs(true - found) < allowed or min(found, true) > LARGEST, z
