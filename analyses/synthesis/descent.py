"""1-norms with more rows than states, fitted by descent on their exact rate.

For V = |rows @ y|_1 the ratio dV / V is worst at a vertex: a ray on n - 1 of the kinks and mode
boundaries. So the rate needs no samples and no search, and its gradient follows each vertex as the
rows move it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import expm

from lyapcert.analyses.synthesis.one_norm import one_norm, sides, slopes
from lyapcert.analyses.synthesis.system import Candidate, Goal, System, square_root
from lyapcert.core.arrangements import MOST_STATES, lines
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget

_MOST_VERTICES = 4_000_000
_FLATTEST = 1e-13
"""Unit normals that span less volume than this count as dependent."""
_MOST_ROWS = 128
_WATCHED = 400
_STEPS = 400
_REGION_DIRECTIONS = 1000


@dataclass(frozen=True, eq=False)
class _Vertices:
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
    system: System, goal: Goal, budget: Budget, rng: np.random.Generator
) -> Iterator[Candidate]:
    """Yield fitted norms of ever more rows, while their vertices are few enough to list."""
    system = _contracting(system)
    if not _listable(system, system.states + 4):
        # Free switching includes the true one, and has fewer vertices.
        system = replace(system, cones=tuple(replace(c, guard=c.guard[:0]) for c in system.cones))
    count = system.states
    rows = np.linalg.qr(rng.normal(size=(count, count)))[0]
    while _listable(system, count) and not budget.expired:
        rows, rate = _descend(system, _extended(rows, count, rng), goal, budget, rng)
        yield one_norm(rows, system.basis, rate)
        rounder = square_root(rows.T @ (rows / np.linalg.norm(rows, axis=1, keepdims=True)))
        system, rows = system.transformed(rounder), rows @ np.linalg.inv(rounder)
        count += max(2, round(count * min(0.5, 2 / system.states)))


def _contracting(system: System) -> System:
    """Return `system` in coordinates where the 2-norm decays about as fast as any ellipsoid's."""
    basis = np.eye(system.states)
    for step in np.geomspace(0.2, 0.005, 150):
        A = basis @ system.matrices @ np.linalg.inv(basis)
        flipped = A.swapaxes(1, 2)
        growths, v = np.linalg.eigh(flipped @ A if system.discrete else flipped + A)
        weights = _emphasis(growths, step / 4)
        focus = (v * weights[:, None]) @ v.swapaxes(1, 2)
        if system.discrete:
            slope = (A @ focus @ flipped - flipped @ A @ focus).sum(0)
        else:
            slope = (focus @ flipped - flipped @ focus).sum(0)
        slope += slope.T
        basis = expm(-step * slope / (np.linalg.norm(slope) + 1e-3 * system.pace)) @ basis
    return system.transformed(basis)


def _emphasis(growths: Floats, softness: float) -> Floats:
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


def _walls(system: System) -> Floats:
    """Return one normal for each hyperplane that bounds a cone."""
    normals = np.vstack([cone.P for cone in system.cones])
    repeated = np.triu(np.abs(normals @ normals.T) > 1 - 1e-14, 1).any(0)
    return normals[~repeated]


def _vertex_count(system: System, rows: int) -> int:
    return math.comb(rows + len(_walls(system)), system.states - 1)


def _listable(system: System, rows: int) -> bool:
    few = rows <= _MOST_ROWS and _vertex_count(system, rows) <= _MOST_VERTICES
    return few and system.states <= MOST_STATES


def _descend(
    system: System, rows: Floats, goal: Goal, budget: Budget, rng: np.random.Generator
) -> tuple[Floats, float]:
    """Run Adam on a soft maximum of dV / V, and return the best rows that it met."""
    walls = _walls(system)
    directions = np.vstack([rng.normal(size=(_REGION_DIRECTIONS, system.states)), system.corners()])
    far = system.far(directions, np.linspace(0.25, 1, 4))
    period = min(max(4, _vertex_count(system, len(rows)) // _WATCHED), 20)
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
    system: System, rows: Floats, walls: Floats, far: tuple[Floats, Floats]
) -> tuple[_Vertices, tuple[Floats, Floats], float]:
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
    chosen = np.argsort(-outer)[: _WATCHED // 2]
    rate = system.discrete - max(growths.max(), outer.max(initial=-np.inf))
    vertices = _Vertices(subsets[top], rays[top], system.matrices[owners[top]])
    return vertices, (far[0][chosen], far[1][chosen]), float(rate)


def _largest(growths: Floats) -> Ints:
    return np.argpartition(-growths, min(_WATCHED, len(growths) - 1))[:_WATCHED]


def _gradient(
    discrete: bool, rows: Floats, walls: Floats, vertices: _Vertices, samples: tuple[Floats, Floats]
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
    weights = (_emphasis(growths, 0.05) / values)[:, None]
    outer, inner = weights * outer, -weights * growths[:, None] * sides(z)
    on_rays = np.vecmat(outer[:count] @ rows, vertices.matrices) + inner[:count] @ rows
    multipliers = np.zeros((len(states), len(planes)))
    np.put_along_axis(multipliers[:count], vertices.planes, np.vecmat(on_rays, inverses)[:, :-1], 1)
    return outer.T @ motions + (inner - multipliers[:, : len(rows)]).T @ states
