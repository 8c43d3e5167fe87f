from fractions import Fraction

import numpy as np

import lyapcert
from lyapcert.core.builder import Builder
from lyapcert.core.network import Network
from lyapcert.core.rational import evaluate_exactly, rationals
from lyapcert.encoders.dynamics import closed_loop
from tests.support.switching import localised, problem, quadrants

BOX = {"lower": [-1, -1], "upper": [1, 1]}


def test_linear_modes_are_their_own_cones():
    matrices = np.random.default_rng(0).normal(size=(4, 3, 3))
    local = localised(problem("discrete", matrices, quadrants(3)))
    assert local.everywhere
    for cone, A, P in zip(local.cones, matrices, quadrants(3), strict=True):
        assert (cone.matrix == rationals(A)).all()
        assert (cone.guard == rationals(P)).all()


def test_a_mode_away_from_the_equilibrium_has_no_cone():
    modes = [
        {"A": np.eye(2) / 2, "P": [[1, 0]], "q": [0.5]},
        {"A": np.eye(2), "P": [[-1, 0]], "q": [-0.5]},
    ]
    local = localised(lyapcert.Problem(time="discrete", modes=modes, region=BOX))
    assert [(cone.mode, len(cone.guard)) for cone in local.cones] == [(0, 0)]
    assert not local.everywhere


def test_pieces_of_a_controller_equal_the_closed_loop_next_to_the_equilibrium():
    rng, builder = np.random.default_rng(0), Builder(2)
    hidden = builder.affine(builder.input, rng.normal(size=(3, 2)), [0, 0, -0.5], left=0.0)
    policy = Network(builder.finish(builder.affine(hidden, rng.normal(size=(1, 3)))))
    loop = lyapcert.Problem(
        time="discrete",
        modes=[{"A": np.eye(2), "B": [[0.3], [1]]}],
        controller={"onnx": policy, "lower": [-1], "upper": [1]},
        region=BOX,
    )
    cones, (flow,) = localised(loop).cones, closed_loop(loop)
    assert len(cones) == 4
    for d in rationals(rng.normal(size=(20, 2))) * Fraction(1, 1000):
        (cone,) = [cone for cone in cones if (cone.guard @ d <= 0).all()]
        assert (cone.matrix @ d == evaluate_exactly(flow.field, d)).all()
