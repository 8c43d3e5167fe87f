"""Code for two-slope units must never read a smooth unit as one."""

import numpy as np
import pytest

from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.query import Query
from lyapcert.core.sets import Box
from lyapcert.encoders.sdp.lipsdp import lipsdp
from lyapcert.engines.pwl import branching, pieces
from lyapcert.engines.pwl.sdp.bounds import sdp_bounds
from tests.support.tangles import curved

BOX, STATES = Box(-np.ones(3), np.ones(3)), np.zeros((1, 3))
ENGINES = {
    "branching": lambda graph: branching.decide([Query(graph, BOX)], Budget()),
    "deepsdp": lambda graph: sdp_bounds(graph, BOX, np.eye(2), Budget()),
    "lipsdp": lipsdp,
    "climb": lambda graph: pieces.climb(graph, STATES, BOX.lower, BOX.upper),
}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_smooth_unit_is_refused_by_name(engine):
    with pytest.raises(InputError, match=r"piecewise linear.*has tanh"):
        ENGINES[engine](curved(np.random.default_rng(0), "sin"))
