"""Weighted 1-norms in a basis that makes a mode triangular, with a polygon for each rotation.

They have about as many units as states, so they are the cheapest functions to prove. They suit any
one stable matrix, modes that commute or share a triangular form, and positive systems.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import block_diag, schur

from lyapcert.analyses.synthesis.fan_network import unit_vectors
from lyapcert.analyses.synthesis.one_norm import one_norm, slopes
from lyapcert.analyses.synthesis.system import Candidate, Goal, System
from lyapcert.analyses.synthesis.weights import best_weights
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget

_MOST_SIDES = 256
_WORST_CONDITION = 1e6


def modal_norms(system: System, goal: Goal, budget: Budget) -> Iterator[Candidate]:
    """Yield the best weighted norm of the problem's own axes, then those of the modes' mixture."""
    yield _weighted(system.along(system.basis), [], goal, budget)
    # Unequal shares keep eigenvalues apart that each mode alone has in common.
    shares = np.sqrt(2.0 + np.arange(len(system.cones)))
    mixture = np.tensordot(shares / shares.sum(), system.matrices, 1)
    triangular = system.transformed(_triangular_basis(mixture))
    forms = [triangular]
    diagonal = _diagonal_basis(mixture)
    if np.linalg.cond(diagonal) < _WORST_CONDITION:
        forms.insert(0, system.along(diagonal))
    for share in (0.1, 0.5, 0.9):
        for form in forms:
            mixed = np.tensordot(shares / shares.sum(), form.matrices, 1)
            pairs = _polygons(mixed, system.discrete, goal.needed, share)
            yield _weighted(form, pairs, goal, budget)
        if not pairs:
            return


def _diagonal_basis(matrix: Floats) -> Floats:
    """Return real eigenvectors as columns, and for a complex pair the two parts of one."""
    values, vectors = np.linalg.eig(matrix)
    return np.where(values.imag >= 0, vectors.real, vectors.imag)


def _triangular_basis(matrix: Floats) -> Floats:
    """Return the rows of a real Schur basis, scaled so that each 2 x 2 block is a rotation."""
    form, vectors = schur(matrix)
    scales = np.ones(len(matrix))
    for first in np.flatnonzero(np.diag(form, -1)):
        stretch = np.sqrt(abs(form[first, first + 1] / form[first + 1, first]))
        if 1e-2 < stretch < 1e2:
            scales[first + 1] = stretch
    return scales[:, None] * vectors.T


def _polygons(form: Floats, discrete: bool, needed: float, share: float) -> list[tuple[int, int]]:
    """Return each rotating pair's first axis, and the rows that keep `share` of its spare decay.

    A regular polygon of k rows loses up to tan(pi / 2k) of the angular speed in continuous time.
    """
    pairs: list[tuple[int, int]] = []
    for first in np.flatnonzero(np.abs(np.diag(form, -1)) > 1e-6 * np.abs(form).max()):
        value = np.linalg.eigvals(form[first : first + 2, first : first + 2])[0]
        if not value.imag or (pairs and pairs[-1][0] == first - 1):
            continue
        decay = 1 - abs(value) if discrete else -value.real
        rows = np.arange(2, _MOST_SIDES + 1)
        half = np.pi / (2 * rows)
        loss = abs(value.imag) * np.tan(half)
        if discrete:
            turn = np.angle(value) % (2 * half)
            loss = abs(value) * (np.cos(turn - half) / np.cos(half) - 1)
        fitting = rows[loss <= (1 - share) * (decay - needed)]
        pairs.append((int(first), int(fitting[0]) if len(fitting) else 2))
    return pairs


def _weighted(
    system: System, pairs: list[tuple[int, int]], goal: Goal, budget: Budget
) -> Candidate:
    """Weigh the axes and polygons. Each vertex of the unit ball is a vertex of one of them."""
    sides, blocks, corners = dict(pairs), [], []
    for axis in range(system.states):
        if axis in sides:
            angles = np.pi * np.arange(sides[axis]) / sides[axis]
            blocks.append(unit_vectors(angles) / sides[axis])
            corners.append(unit_vectors(angles + np.pi / 2))
        elif axis - 1 not in sides:
            blocks.append(np.ones((1, 1)))
            corners.append(np.ones((1, 1)))
    rows, vertices = block_diag(*blocks), block_diag(*corners)
    members = block_diag(*(np.ones((len(block), 1)) for block in blocks))
    states = np.tile(vertices, (len(system.cones), 1))
    motions = np.vstack(vertices @ system.matrices.swapaxes(1, 2))
    z, u = states @ rows.T, motions @ rows.T
    change = slopes(z, u, system.discrete) * u - system.discrete * np.abs(z)
    weights, rate = best_weights(change @ members, np.abs(z) @ members, goal, budget)
    return one_norm((members @ weights)[:, None] * rows, system.basis, rate)
