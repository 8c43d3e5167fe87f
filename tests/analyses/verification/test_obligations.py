import numpy as np
import pytest

from lyapcert.adapters.onnx import read_network
from lyapcert.analyses.system.centring import centre
from lyapcert.analyses.verification.obligations import decrease_obligations, exit_conditions
from lyapcert.core.sets import Box
from tests.support.loops import random_loop


@pytest.mark.parametrize("seed", range(4))
def test_the_cone_and_the_boxes_give_the_true_violation_at_every_state(seed):
    loop, rng = random_loop(seed, 2 + seed % 2), np.random.default_rng(seed)
    problem = loop.problem
    cone, *slabs = decrease_obligations(centre(problem, read_network(loop.model)), 0.25)
    d = (problem.region.sample(rng, 2000) - problem.equilibrium) * rng.uniform(0, 1, (2000, 1)) ** 3
    x = problem.equilibrium + d
    boxed = np.any([slab.query.domain.contains(x) for slab in slabs], 0)
    found = np.where(boxed, slabs[0].query.graph(x)[:, 0], cone.query.graph(d)[:, 0])
    assert 0 < boxed.mean() < 1
    assert found == pytest.approx(loop.value(loop.step(x)) - 0.75 * loop.value(x), abs=1e-12)


def test_invariance_asks_about_each_jump_over_a_wall():
    loop, box = random_loop(0), Box(*np.array([[1, 2], [3, 5.0]]))
    conditions = exit_conditions(centre(loop.problem, read_network(loop.model)), box)[:4]
    ((first, second),) = loop.step(box.centre[None])
    overshoots = [condition.graph(box.centre)[0] for condition in conditions]
    assert overshoots == pytest.approx([first - 3, 1 - first, second - 5, 2 - second])
    assert [condition.wall for condition in conditions] == [0, 1, 2, 3]
