"""Piecewise linear Lyapunov functions on a simplicial fan, for two states, by linear programming.

V is linear between the rays of the fan, and the program sets its values on them. On cones that is
exact. The conditions are linear between the rays, the boundaries of the modes and, in discrete
time, the states that step onto a ray; so they are imposed just there.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import csr_array, vstack

from lyapcert.analyses.synthesis.candidates import (
    Candidate,
    ConicSystem,
    RateGoal,
    best_weights,
    square_root,
)
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph

_TURN = 2 * np.pi
_SAME_RAY = 1e-9
_FINE = 512
_REGION_ROWS = 4096
_QUARTER = np.pi / 2
_FLAT = 1e-9
"""A kink below this share of the least value is no kink."""


def fans(
    system: ConicSystem, goal: RateGoal, budget: Budget, sizes: Sequence[int]
) -> Iterator[Candidate]:
    """Yield a candidate for each size of fan, each in coordinates that make the last one round.

    A proof costs the square of the size, so fine fans that suffice stop once they gain little.
    """
    rate = goal.needed
    for size in sizes:
        angles, previous = _rays(system, size), rate
        values, rate = best_weights(*_conditions(system, angles), goal, budget, rate)
        yield Candidate(fan_network(angles, values), system.basis, rate)
        if size > _FINE and goal.needed < rate < 1.02 * previous:
            return
        system = system.transformed(_rounding(angles, values))


def _rays(system: ConicSystem, size: int) -> Floats:
    """Return sorted angles: an even fan, the modes' boundaries and their real eigenvectors.

    In continuous time both sectors at a boundary must suit both modes. That costs decay across
    their whole width, so the boundary gets a thin sector on each side.
    """
    step = _TURN / size
    even = step * (np.arange(size // 2) + 0.3)
    walls = _distinct(_angles(np.vstack([cone.P for cone in system.cones])) + _TURN / 4)
    special = [walls] if system.discrete else [walls, walls - step / 16, walls + step / 16]
    if system.discrete and len(walls) and size >= _FINE:
        special.append(_histories(system, walls, size))
        even = even[_distances(even, special[-1]) > step]
    for cone in system.cones:
        values, vectors = np.linalg.eig(cone.A)
        real = vectors.T[values.imag == 0].real
        special.append(_angles(real[cone.holds(real) | cone.holds(-real)]))
    angles = _distinct(np.concatenate([*special, even]))
    return np.concatenate([angles, angles + np.pi])


def _histories(system: ConicSystem, angles: Floats, count: int) -> Floats:
    """Return about `count` angles of the states that reach `angles`, the soonest first.

    Rays that step onto rays lose nothing to interpolation, which otherwise blurs V at every step.
    """
    found = front = angles
    while len(front) and len(found) < count:
        sources, _ = _preimages(system, unit_vectors(np.append(front, front + np.pi)))
        front = _distinct(_angles(sources))
        front = front[_distances(front, found) > 0.01 / count]
        found = np.append(found, front)
    return found[:count]


def _preimages(system: ConicSystem, rays: Floats) -> tuple[Floats, Floats]:
    """Return the unit states that a cone maps onto one of the `rays` or zero, and their images."""
    sources, images = [], []
    for cone in system.cones:
        (a, b), (c, d) = cone.A
        found = rays @ np.array([[d, -c], [-b, a]]) * (1 if a * d >= b * c else -1)
        found = unit_vectors(_angles(found[found.any(1)]))
        sources.append(found[cone.holds(found)])
        images.append(sources[-1] @ cone.A.T)
    return np.vstack(sources), np.vstack(images)


def _conditions(system: ConicSystem, angles: Floats) -> tuple[csr_array, csr_array]:
    """Return dV and V at the deciding states, as matrices that act on V's values at the rays."""
    rays = unit_vectors(angles)
    pairs = [system.near(rays)]
    if system.discrete:
        pairs.append(_preimages(system, rays))
    between = unit_vectors(np.linspace(0, _TURN, 96, endpoint=False))
    directions = np.vstack([rays, between, system.corners()])
    shares = np.linspace(0, 1, 1 + max(8, _REGION_ROWS // len(directions)))[1:] ** 2
    pairs.append(system.far(directions, shares))
    states, motions = (np.vstack(part) for part in zip(*pairs, strict=True))
    at = _angles(states)
    value = _slopes(angles, at, states)
    if system.discrete:
        return _slopes(angles, _angles(motions), motions) - value, value
    sides = [_slopes(angles, at + nudge, motions) for nudge in (-_SAME_RAY / 2, _SAME_RAY / 2)]
    return vstack(sides, "csr"), vstack([value, value], "csr")


def _slopes(angles: Floats, at: Floats, vectors: Floats) -> csr_array:
    """Return the rows that apply the gradient of V's sector around each of `at` to `vectors`."""
    second = np.searchsorted(angles, at % _TURN) % len(angles)
    columns = np.column_stack([(second - 1) % len(angles), second])
    sectors = unit_vectors(angles)[columns].swapaxes(1, 2)
    shares = np.linalg.solve(sectors, vectors[..., None])
    starts = 2 * np.arange(len(at) + 1)
    return csr_array((shares.ravel(), columns.ravel(), starts), shape=(len(at), len(angles)))


def _rounding(angles: Floats, values: Floats) -> Floats:
    """Return a change of coordinates that makes V's level set rounder, by a bounded stretch."""
    points = unit_vectors(angles) / values[:, None]
    areas = np.diff(angles, append=angles[0] + _TURN) / values**2
    moments = (points.T * areas) @ points
    return square_root(np.linalg.inv(moments + 0.05 * np.trace(moments) * np.eye(2)))


def _angles(vectors: Floats) -> Floats:
    return np.arctan2(vectors[:, 1], vectors[:, 0])


def _distinct(angles: Floats) -> Floats:
    """Return the sorted lines through the origin at `angles`, each once, as angles below pi."""
    angles = np.sort(angles % np.pi)
    return angles[np.diff(angles, append=angles[:1] + np.pi) > _SAME_RAY]


def _distances(angles: Floats, others: Floats) -> Floats:
    """Return the sine of the angle from each line to the nearest of the `others`."""
    return np.abs(np.sin(angles[:, None] - others)).min(1)


def unit_vectors(angles: Floats) -> Floats:
    """Return the vectors (..., 2) of length 1 at `angles`."""
    return np.stack([np.cos(angles), np.sin(angles)], -1)


def fan_network(angles: Floats, values: Floats) -> Graph:
    """Return the function that takes `values` at the sorted `angles`, and is linear in between.

    The first hidden layer is |u| and |v|, for two perpendicular axes that lie on no ray. With the
    state itself they span the functions that are linear on each quadrant. The magnitude of one such
    function bends once in a quadrant and once in the opposite one, by any two amounts. So each unit
    of the second layer makes two of the kinks, and kinks that could cancel never coincide: rounding
    the weights cannot open a sliver whose gradient the function does not have.
    """
    rays = unit_vectors(angles)
    sectors = np.stack([rays, np.roll(rays, -1, 0)], 1)
    ends = np.column_stack([values, np.roll(values, -1)])
    gradients = np.linalg.solve(sectors, ends[..., None])[..., 0]
    jumps = ((gradients - np.roll(gradients, 1, 0)) * unit_vectors(angles + _QUARTER)).sum(1)
    start = _free_angle(angles)
    axis_angles = start + _QUARTER * np.arange(4)
    axes = unit_vectors(axis_angles)
    on_axes = (gradients[np.searchsorted(angles, axis_angles % (2 * np.pi)) - 1] * axes).sum(1)
    units, signs = _paired((angles - start) % (2 * np.pi), jumps, _FLAT * values.min())
    # From values on the four half-axes to weights on the state and the first layer.
    to_weights = np.hstack([axes, np.tile(np.eye(2), (2, 1))]) / 2
    builder = Builder(2)
    features = np.append(builder.input, builder.affine(builder.input, axes[:2], left=-1.0))
    weight = (on_axes - signs @ np.abs(units)) @ to_weights
    if len(units):
        features = np.append(features, builder.affine(features, units @ to_weights, left=-1.0))
    return builder.finish(builder.affine(features, np.append(weight, signs)[None]))


def _free_angle(angles: Floats) -> float:
    """Return the angle of a pair of axes that lies as far as it can from every ray."""
    folded = np.sort(angles % _QUARTER)
    gaps = np.diff(folded, append=folded[0] + _QUARTER)
    return float(folded[gaps.argmax()] + gaps.max() / 2)


def _paired(angles: Floats, jumps: Floats, flat: float) -> tuple[Floats, Floats]:
    """Return each unit's input on the four half-axes, and the sign of its output weight."""
    quadrants, offsets = np.divmod(angles, _QUARTER)
    units, signs = [np.empty((0, 4))], []
    for quadrant in (0, 1):
        for sign in (1.0, -1.0):
            chosen = [(quadrants == q) & (sign * jumps > flat) for q in (quadrant, quadrant + 2)]
            count = max(int(kinks.sum()) for kinks in chosen)
            near, far = (_crossings(offsets[k], sign * jumps[k], count, flat) for k in chosen)
            units.append(np.roll(np.hstack([near, -far]), quadrant, 1))
            signs += [sign] * count
    return np.vstack(units), np.array(signs)


def _crossings(offsets: Floats, jumps: Floats, count: int, flat: float) -> Floats:
    """Return `count` linear functions whose magnitudes add up to the kinks of one quadrant.

    Each is given by its values on the quadrant's two edges. Kinks are shared out if there are too
    few, and if there is none, one too small to matter stands in.
    """
    if not len(offsets):
        offsets, jumps = np.array([_QUARTER / 2]), np.array([flat])
    kinks = np.arange(count) * len(offsets) // max(count, 1)
    heights = jumps[kinks] / np.bincount(kinks)[kinks] / 2
    return heights[:, None] * unit_vectors(offsets[kinks] + _QUARTER)
