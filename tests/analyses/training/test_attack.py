import numpy as np
import pytest

import lyapcert
from lyapcert.analyses.training.design import design
from lyapcert.analyses.training.fitting import random_start, trainable
from lyapcert.analyses.training.sqp import TrustRegionSQP
from lyapcert.core.budget import Budget
from tests.support.switching import contracting


@pytest.mark.parametrize("time", ["discrete", "continuous"])
@pytest.mark.parametrize("states", [2, 3])
def test_the_attack_finds_the_rate_that_the_verifier_brackets(time, states):
    rng = np.random.default_rng(states)
    system = contracting(time, states, seed=0).replace(eps2=0.05)
    layout = design(
        system, trainable(random_start(system, (8, 4), -0.5, np.eye(states), rng)), False
    )
    descent = TrustRegionSQP(layout, rng, Budget())
    iterate = descent.run(layout.start)
    rate = lyapcert.verify(system, layout.stored(iterate.parameters)[0], best_rate=True).rate
    assert rate.lower - 1e-9 <= iterate.rate <= rate.upper + 1e-9
