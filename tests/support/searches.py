"""A verification that takes the search some thousands of nodes."""

import numpy as np

import lyapcert
from tests.support.models import mlp_model


def long_proof(eps2=0.01, states=6):
    rng = np.random.default_rng(0)
    spins = [0.55 * np.linalg.qr(rng.normal(size=(states, states)))[0] for _ in range(2)]
    problem = lyapcert.Problem(time="discrete", modes=[{"A": A} for A in spins], eps1=1, eps2=eps2)
    rows = rng.normal(size=(24, states))
    # The second ReLU changes no value, but it leaves the proof no shortcut.
    return problem, mlp_model([np.vstack([rows, -rows]), np.ones((1, 48)), [[1]]])
