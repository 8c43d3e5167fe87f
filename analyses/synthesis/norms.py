"""Polyhedral Lyapunov functions V(y) = |rows @ y|_1: modal norms, and norms fitted by Adam.

A *modal* norm weighs the axes of a basis that makes a mode triangular, with a polygon for each
rotation. It has about as many units as states, so it is the cheapest to prove. It suits any one
stable matrix, modes that commute or share a triangular form, and positive systems.

A *fitted* norm has more rows than states. Its ratio dV / V is worst at a vertex: a ray on n - 1 of
the kinks and mode boundaries. So the rate needs no samples and no search, and its gradient follows
each vertex as the rows move it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag, expm, schur

from lyapcert.analyses.synthesis.candidates import (
    Candidate,
    ConicSystem,
    RateGoal,
    best_weights,
    square_root,
)
from lyapcert.analyses.synthesis.fan import unit_vectors
from lyapcert.core.arrangements import MOST_STATES, lines
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder

_ON_KINK = 1e-10
_MOST_SIDES = 256
_WORST_CONDITION = 1e6
_MOST_VERTICES = 4_000_000
_FLATTEST = 1e-13
"""Unit normals that span less volume than this count as dependent."""
_MOST_ROWS = 128
_WORST_KEPT = 400
_STEPS = 400
_REGION_DIRECTIONS = 1000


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


def modal_norms(system: ConicSystem, goal: RateGoal, budget: Budget) -> Iterator[Candidate]:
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
    system: ConicSystem, pairs: list[tuple[int, int]], goal: RateGoal, budget: Budget
) -> Candidate:
    """Weigh the axes and polygons. Each vertex of the unit ball is a vertex of one of them."""
    # Two rows are the axes themselves, which must be free to weigh differently: rounding turns a
    # repeated real eigenvalue into a pair that barely rotates, but shears.
    polygons, blocks, corners = {axis: rows for axis, rows in pairs if rows > 2}, [], []
    for axis in range(system.states):
        if axis in polygons:
            angles = np.pi * np.arange(polygons[axis]) / polygons[axis]
            blocks.append(unit_vectors(angles) / polygons[axis])
            corners.append(unit_vectors(angles + np.pi / 2))
        elif axis - 1 not in polygons:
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


@dataclass(frozen=True, eq=False)
class _Rays:
    """Pairs of a vertex and a cone that holds it.

    Attributes:
        planes: (k, n - 1) positions in the rows followed by the walls.
        anchors: (k, n) where the vertices were when they were listed.
        matrices: (k, n, n) the cones' matrices.
    """

    planes: Ints
    anchors: Floats
    matrices: Floats


def fitted_norms(
    system: ConicSystem, goal: RateGoal, budget: Budget, rng: np.random.Generator
) -> Iterator[Candidate]:
    """Yield fitted norms of ever more rows, while their vertices are few enough to list."""
    system = _contracting(system)
    if not _listable(system, system.states + 4):
        # Free switching includes the true one, and has fewer vertices.
        system = replace(system, cones=tuple(replace(c, guard=c.guard[:0]) for c in system.cones))
    count = system.states
    rows = np.linalg.qr(rng.normal(size=(count, count)))[0]
    while _listable(system, count) and not budget.expired:
        rows, rate = _fit_rows(system, _extended(rows, count, rng), goal, budget, rng)
        yield one_norm(rows, system.basis, rate)
        rounder = square_root(rows.T @ (rows / np.linalg.norm(rows, axis=1, keepdims=True)))
        system, rows = system.transformed(rounder), rows @ np.linalg.inv(rounder)
        count += max(2, round(count * min(0.5, 2 / system.states)))


def _contracting(system: ConicSystem) -> ConicSystem:
    """Return `system` in coordinates where the 2-norm decays about as fast as any ellipsoid's."""
    basis = np.eye(system.states)
    for step in np.geomspace(0.2, 0.005, 150):
        A = basis @ system.matrices @ np.linalg.inv(basis)
        flipped = A.swapaxes(1, 2)
        growths, v = np.linalg.eigh(flipped @ A if system.discrete else flipped + A)
        weights = _softmax_weights(growths, step / 4)
        focus = (v * weights[:, None]) @ v.swapaxes(1, 2)
        if system.discrete:
            slope = (A @ focus @ flipped - flipped @ A @ focus).sum(0)
        else:
            slope = (focus @ flipped - flipped @ focus).sum(0)
        slope += slope.T
        basis = expm(-step * slope / (np.linalg.norm(slope) + 1e-3 * system.pace)) @ basis
    return system.transformed(basis)


def _softmax_weights(growths: Floats, softness: float) -> Floats:
    """Return the gradient of a soft maximum, whose softness is a share of the values' spread."""
    weights = np.exp((growths - growths.max()) / (softness * np.ptp(growths) or 1.0))
    return weights / weights.sum()


def _extended(rows: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Add light rows up to `count`, each in a direction far from those of the others."""
    lengths = np.linalg.norm(rows, axis=1)
    options = rng.normal(size=(50 * count, rows.shape[1]))
    options *= 0.3 * lengths.mean() / np.linalg.norm(options, axis=1, keepdims=True)
    while len(rows) < count:
        nearness = np.abs(options @ rows.T) / np.linalg.norm(rows, axis=1)
        rows = np.vstack([rows, options[nearness.max(1).argmin()]])
    return rows


def _walls(system: ConicSystem) -> Floats:
    """Return one normal for each hyperplane that bounds a cone."""
    normals = np.vstack([cone.P for cone in system.cones])
    repeated = np.triu(np.abs(normals @ normals.T) > 1 - 1e-14, 1).any(0)
    return normals[~repeated]


def _vertex_count(system: ConicSystem, rows: int) -> int:
    return math.comb(rows + len(_walls(system)), system.states - 1)


def _listable(system: ConicSystem, rows: int) -> bool:
    few = rows <= _MOST_ROWS and _vertex_count(system, rows) <= _MOST_VERTICES
    return few and system.states <= MOST_STATES


def _fit_rows(
    system: ConicSystem, rows: Floats, goal: RateGoal, budget: Budget, rng: np.random.Generator
) -> tuple[Floats, float]:
    """Run Adam on a soft maximum of dV / V, and return the best rows that it met."""
    walls = _walls(system)
    directions = np.vstack([rng.normal(size=(_REGION_DIRECTIONS, system.states)), system.corners()])
    far = system.far(directions, np.linspace(0.25, 1, 4))
    period = min(max(4, _vertex_count(system, len(rows)) // _WORST_KEPT), 20)
    best, best_rate = rows, -math.inf
    mean, square = np.zeros_like(rows), 0.0
    for step in range(_STEPS + 1):
        if step % period == 0 or step == _STEPS:
            vertices, samples, rate = _worst(system, rows, walls, far)
            if rate > best_rate:
                best, best_rate = rows, rate
            budget.progress(f"fitting a 1-norm of {len(rows)} rows: rate {best_rate:.4g}")
            if best_rate >= goal.enough or budget.expired:
                break
        slope = _gradient(system.discrete, rows, walls, vertices, samples)
        mean = 0.8 * mean + 0.2 * slope
        square += (0.05 if step else 1.0) * (float(np.mean(slope**2)) - square)
        # Crowded rows move more slowly, or the listed vertices would soon be stale.
        pace = 0.06 * (system.states / len(rows)) ** 1.5 * 0.03 ** (step / _STEPS)
        pace *= np.sqrt(np.mean(rows**2))
        rows = rows - pace * mean / (np.sqrt(square) or 1.0)
    return best, best_rate


def _growths(discrete: bool, rows: Floats, states: Floats, motions: Floats) -> Floats:
    """Return V(y') / V(y), or dV / V in continuous time."""
    # With the states along memory, the sums over rows are several times quicker.
    z, u = (rows @ states.T).T, (rows @ motions.T).T
    return np.einsum("kr,kr->k", slopes(z, u, discrete), u) / np.abs(z).sum(1)


def _worst(
    system: ConicSystem, rows: Floats, walls: Floats, far: tuple[Floats, Floats]
) -> tuple[_Rays, tuple[Floats, Floats], float]:
    """Return the worst vertices, the worst of the `far` states and motions, and the rate."""
    planes, found = np.vstack([rows, walls]), []
    for subsets, rays in lines(planes / np.linalg.norm(planes, axis=1, keepdims=True)):
        lengths = np.sqrt(np.einsum("ki,ki->k", rays, rays))
        rays = rays / np.maximum(lengths, _FLATTEST)[:, None]
        for number, cone in enumerate(system.cones):
            # V is even, so a vertex stands for its opposite too.
            held = np.flatnonzero(cone.holds_either_way(rays) & (lengths > _FLATTEST))
            states = rays.T.take(held, 1)
            growths = _growths(system.discrete, rows, states.T, (cone.A @ states).T)
            top = _largest(growths)
            found.append(
                (growths[top], subsets[held[top]], rays[held[top]], np.full(len(top), number))
            )
    growths, subsets, rays, owners = map(np.concatenate, zip(*found, strict=True))
    top = _largest(growths)
    outer = _growths(system.discrete, rows, *far)
    chosen = np.argsort(-outer)[: _WORST_KEPT // 2]
    rate = system.discrete - max(growths.max(), outer.max(initial=-np.inf))
    vertices = _Rays(subsets[top], rays[top], system.matrices[owners[top]])
    return vertices, (far[0][chosen], far[1][chosen]), float(rate)


def _largest(growths: Floats) -> Ints:
    return np.argpartition(-growths, min(_WORST_KEPT, len(growths) - 1))[:_WORST_KEPT]


def _gradient(
    discrete: bool, rows: Floats, walls: Floats, vertices: _Rays, samples: tuple[Floats, Floats]
) -> Floats:
    """Return the gradient in `rows` of a soft maximum of the growth at vertices and samples."""
    planes = np.vstack([rows, walls])
    inverses = np.linalg.inv(np.hstack([planes[vertices.planes], vertices.anchors[:, None]]))
    rays, count = inverses[:, :, -1], len(inverses)
    states = np.vstack([rays, samples[0]])
    motions = np.vstack([np.matvec(vertices.matrices, rays), samples[1]])
    z, u = states @ rows.T, motions @ rows.T
    values, outer = np.abs(z).sum(1), slopes(z, u, discrete)
    growths = (outer * u).sum(1) / values
    weights = (_softmax_weights(growths, 0.05) / values)[:, None]
    outer, inner = weights * outer, -weights * growths[:, None] * sides(z)
    on_rays = np.vecmat(outer[:count] @ rows, vertices.matrices) + inner[:count] @ rows
    multipliers = np.zeros((len(states), len(planes)))
    np.put_along_axis(multipliers[:count], vertices.planes, np.vecmat(on_rays, inverses)[:, :-1], 1)
    return outer.T @ motions + (inner - multipliers[:, : len(rows)]).T @ states
