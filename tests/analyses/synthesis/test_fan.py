import numpy as np
import pytest

from lyapcert.analyses.synthesis.fan import fan_network, unit_vectors


def random_fan(seed, count):
    rng = np.random.default_rng(seed)
    angles = (np.arange(count) + rng.uniform(0, 0.4, count)) * 2 * np.pi / count
    return angles, rng.uniform(1, 3, count)


@pytest.mark.parametrize("count", [3, 4, 7, 40])
@pytest.mark.parametrize("seed", range(3))
def test_network_interpolates_any_values_on_any_fan(seed, count):
    angles, values = random_fan(seed, count)
    rays, shares = unit_vectors(angles), np.linspace(0, 1, 9)[:, None]
    states = shares[..., None] * rays + (1 - shares[..., None]) * np.roll(rays, 1, 0)
    expected = shares * values + (1 - shares) * np.roll(values, 1)
    assert fan_network(angles, values)(5 * states)[..., 0] == pytest.approx(5 * expected, rel=1e-7)


def test_an_even_function_takes_one_unit_for_two_rays():
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    assert fan_network(angles, np.ones(40)).kinks == 2 + 20
