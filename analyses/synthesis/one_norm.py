"""Functions of the form V(y) = |rows @ y|_1."""

import numpy as np

from lyapcert.analyses.synthesis.system import Candidate
from lyapcert.core.arrays import Floats
from lyapcert.core.builder import Builder

_ON_KINK = 1e-10


def one_norm(rows: Floats, basis: Floats, rate: float) -> Candidate:
    """Return the candidate |rows @ y|_1: one hidden layer, with a unit for each row."""
    builder = Builder(rows.shape[1])
    units = builder.affine(builder.input, rows * np.abs(np.linalg.pinv(rows)).max(), left=-1.0)
    return Candidate(builder.finish(builder.affine(units, np.ones((1, len(rows))))), basis, rate)


def sides(z: Floats) -> Floats:
    """Return the signs of the units' inputs (states, rows), with 0 for a unit on its kink."""
    return np.sign(z) * (np.abs(z) > _ON_KINK * np.abs(z).max(1, keepdims=True))


def slopes(z: Floats, u: Floats, discrete: bool) -> Floats:
    """Return the s for which the sum of s * u is V(y'), or in continuous time the worst dV.

    `z` and `u` are `rows` applied to the states and to their motions.
    """
    if discrete:
        return np.sign(u)
    signs = sides(z)
    return np.where(signs == 0, np.sign(u), signs)
