import numpy as np

from lyapcert.core.builder import Builder
from lyapcert.encoders.sdp.lipsdp import lipsdp


def ramp(extra_rows=(), extra_weights=()):
    """relu(x + 1) - relu(x - 1), whose constant is 1, and any further units."""
    builder = Builder(1)
    rows = np.array([1.0, 1.0, *extra_rows])[:, None]
    units = builder.affine(builder.input, rows, [1, -1] + [0] * len(extra_rows), left=0.0)
    return builder.finish(builder.affine(units, np.array([[1.0, -1.0, *extra_weights]])))


def test_multipliers_prove_only_what_is_true():
    program = lipsdp(ramp())
    assert program.proves(np.array([1.001, 2.0001, 2.0001]))
    assert not program.proves(np.array([0.999, 2.0001, 2.0001]))
    rng = np.random.default_rng(0)
    assert not any(
        program.proves(np.append(1 - 1e-15, 2 + 1e-8 * rng.normal(size=2))) for _ in range(200)
    )


def test_dead_and_unused_units_get_no_multiplier():
    assert lipsdp(ramp(extra_rows=[0.0, 5.0], extra_weights=[7.0, 0.0])).units.tolist() == [1, 2]


def test_a_stage_shares_one_multiplier_by_layer():
    assert len(lipsdp(ramp(), by_layer=True).lmi.cost) == 2
