"""Coordinates in which boxes fit a query well.

Any nonsingular basis is sound: it keeps the set of directions, and a box is covered by a larger one
with the walls as constraints. A good one saves nodes.
"""

from dataclasses import replace

import numpy as np

from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.query import Query
from lyapcert.core.rational import integers, rationals, round_down, round_up
from lyapcert.core.sets import Box
from lyapcert.core.units import Product, Smooth

_FEWEST_STATES = 4
_PRIME = 2**31 - 1
_ROUNDS = 4
_SAMPLES = 48
_ALIGNED_SHARE = 0.4
"""If n planes carry this share of all the bending, they become the coordinate planes."""

_FEWEST_SHEARED, _MOST_SHEARED = 3, 16
_WORTH_SHEARING = 0.6
"""A shear must shrink the box around the feasible states to this share of its volume."""
_NOISE = 0.15
"""A smaller correlation is taken for chance."""
_SYMMETRIC = 0.9
"""The share of the feasible states that must stay feasible when an axis is mirrored."""
_DRAWS, _MOST_DRAWS, _ELITE, _ENOUGH, _WIDENING = 768, 24, 48, 400, 1.25
"""Each round draws so many states, from a widened normal fit to the best of the round before."""


def choose_basis(graph: Graph) -> Floats | None:
    """Return an exactly nonsingular basis for a homogeneous graph, or None if none is worth it."""
    if graph.inputs < _FEWEST_STATES:
        return None
    with np.errstate(all="ignore"):
        effects, concave = _kink_effects(graph)
        try:
            basis, normals = _whitened(graph, effects)
            planes = _main_planes(normals, effects, concave)
            if planes is not None:
                basis = basis @ np.linalg.inv(planes / np.abs(planes).max())
        except np.linalg.LinAlgError:
            return None
    return basis if np.isfinite(basis).all() and surely_nonsingular(basis) else None


def surely_nonsingular(matrix: Floats) -> bool:
    """Whether a whole multiple of the determinant is not zero modulo a prime, and so not zero."""
    rest = (integers(matrix)[0] % _PRIME).astype(np.int64)
    while len(rest) and rest[:, 0].any():
        row = rest[:, 0].argmax()
        pivot, others = rest[row], np.delete(rest, row, 0)
        rest = (others[:, 1:] * pivot[0] - np.outer(others[:, 0], pivot[1:])) % _PRIME
    return not len(rest)


def in_basis(query: Query, basis: Floats | None) -> Query:
    """Return the query in y, where its own input is `basis @ y`."""
    if basis is None:
        return query
    domain, walls = query.domain, np.empty(0, np.int64)
    if isinstance(box := query.domain, Box):
        domain, walls = _cover(box, basis), np.flatnonzero(np.tril(basis, -1).any(1))

    def turned(graph: Graph) -> Graph:
        builder = Builder(graph.inputs)
        x = builder.affine(builder.input, basis)
        outputs = [builder.call(graph, x)]
        if isinstance(box, Box):
            outputs += [builder.combine((1.0, x[walls]), bias=-box.upper[walls])]
            outputs += [builder.combine((-1.0, x[walls]), bias=box.lower[walls])]
        return builder.finish(*outputs)

    secant = query.secant and turned(query.secant)
    return replace(query, graph=turned(query.graph), domain=domain, secant=secant)


def _cover(box: Box, shear: Floats) -> Box:
    """Return the least box that holds every y with `shear @ y` in `box`, by exact substitution."""
    inverse = rationals(np.eye(len(shear)))
    for index, row in enumerate(rationals(np.tril(shear, -1))):
        inverse[index] -= row @ inverse
    ends = inverse * rationals(box.lower), inverse * rationals(box.upper)
    lower, upper = np.minimum(*ends).sum(1), np.maximum(*ends).sum(1)
    return Box(np.array(list(map(round_down, lower))), np.array(list(map(round_up, upper))))


@np.errstate(all="ignore")
def choose_shear(graph: Graph, box: Box) -> Floats | None:
    """Return a unit lower triangular basis in which the feasible states are uncorrelated.

    Returns None if they are nearly so already. The first axis stays as it is, and so does any on
    which the box is thin, so the slabs around a hole keep their walls.
    """
    free = np.flatnonzero(box.free)
    if len(graph.outputs) == 1 or not _FEWEST_SHEARED <= len(free) <= _MOST_SHEARED:
        return None
    try:
        factor = np.linalg.cholesky(_feasible_covariance(graph, box, free))
    except np.linalg.LinAlgError:
        return None
    own = np.diag(factor)
    if not np.prod(own / np.linalg.norm(factor, axis=1)) < _WORTH_SHEARING:
        return None
    slopes = np.where(np.abs(factor) > _NOISE * own[:, None], factor / own, 0.0)
    shear = np.eye(graph.inputs)
    shear[np.ix_(free, free)] = slopes * (box.radius[free, None] / box.radius[free])
    return shear if np.isfinite(shear).all() else None


def _feasible_covariance(graph: Graph, box: Box, free: Ints) -> Floats:
    """Estimate it, in units of the box's radius, by the cross-entropy method."""
    builder, rng = Builder(graph.inputs), np.random.default_rng(0)
    constraints = builder.finish(builder.call(graph, builder.input)[1:])
    x, y = np.tile(box.centre, (_DRAWS, 1)), rng.uniform(-1, 1, (_DRAWS, len(free)))
    found = []
    for _ in range(_MOST_DRAWS):
        x[:, free] = box.centre[free] + y * box.radius[free]
        excess = np.where(np.abs(y).max(1) <= 1, constraints(x).max(1), np.inf)
        limit = max(np.sort(excess)[_ELITE], 0.0)
        elite = y[excess <= limit]
        if not limit:
            found.append(elite)
            if len(elite := np.concatenate(found)) > _ENOUGH:
                break
        spread = np.linalg.cholesky(np.cov(elite.T))
        y = elite.mean(0) + _WIDENING * rng.normal(size=y.shape) @ spread.T
    covariance = np.cov(elite.T)
    # An axis that can be mirrored without leaving the set is correlated with others by chance only.
    # On the thin side of a slab, a shear by that chance would bring the hole into the box.
    for axis, mirror in enumerate(1 - 2 * np.eye(len(free))):
        x = np.tile(box.centre, (len(elite), 1))
        x[:, free] += elite * mirror * box.radius[free]
        if (constraints(x).max(1) <= 0).mean() > _SYMMETRIC:
            covariance[axis, mirror > 0] = covariance[mirror > 0, axis] = 0.0
    return covariance


def _kink_effects(graph: Graph) -> tuple[Floats, Floats]:
    """Estimate how much of each unit's bend reaches the objective, and whether it bends it down."""
    squares, gains, effects, concave = np.zeros((4, graph.signals))
    squares[graph.outputs[0]] = gains[graph.outputs[0]] = 1.0
    for stage, span in zip(graph.stages[::-1], graph.spans[::-1], strict=True):
        unit = stage.unit
        if isinstance(unit, Smooth | Product):
            raise TypeError("A smooth graph is not homogeneous, so its domain must be a box.")
        bend, kinks = unit.right - unit.left, span if unit.gates is None else unit.gates
        effects[kinks] += np.sqrt(squares[span]) * abs(bend)
        concave[span] = gains[span] * bend < 0
        passed = squares[span] * (unit.left**2 + unit.right**2) / 2
        np.add.at(squares, stage.reads, (stage.weight**2).T @ passed)
        np.add.at(gains, stage.reads, (gains[span] * (unit.left + unit.right) / 2) @ stage.weight)
    return effects, concave


def _whitened(graph: Graph, effects: Floats) -> tuple[Floats, Floats]:
    """Return a basis in which the kinks spread evenly, and each unit's mean normal in it.

    It is triangular, which keeps modes that are cut along the first axes nearly aligned.
    """
    size = graph.inputs
    y = np.random.default_rng(0).normal(size=(_SAMPLES + 2 * size, size))
    z, _ = graph.trace(np.vstack([y, -y]))
    normals, basis = (z[:, : len(y)] - z[:, len(y) :]) @ np.linalg.pinv(y).T, np.eye(size)
    for _ in range(_ROUNDS):
        metric = (normals.T * (effects / (np.linalg.norm(normals, axis=1) + 1e-300))) @ normals
        metric = size * metric / np.trace(metric) + 1e-6 * np.eye(size)
        step = np.linalg.cholesky(np.linalg.inv(metric))
        normals, basis = normals @ step, basis @ step
    return basis / np.abs(basis).max(), normals


def _main_planes(normals: Floats, effects: Floats, concave: Floats) -> Floats | None:
    """Return n normals that carry much of the bending, as those of a 1-norm do, or None.

    Kinks that bend the objective down go first: once they are split, its maxima lie at corners.
    """
    planes = normals * effects[:, None]
    sizes, rest, chosen = np.linalg.norm(planes, axis=1), planes * (1 + 3 * concave[:, None]), []
    for _ in range(normals.shape[1]):
        chosen.append(np.linalg.norm(rest, axis=1).argmax())
        pivot = rest[chosen[-1]] / np.linalg.norm(rest[chosen[-1]])
        rest = rest - np.outer(rest @ pivot, pivot)
    parallel = np.abs(planes @ planes[chosen].T) > (1 - 1e-9) * np.outer(sizes, sizes[chosen])
    enough = sizes @ parallel.any(1) > _ALIGNED_SHARE * sizes.sum()
    return planes[chosen] if enough else None
