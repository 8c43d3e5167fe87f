"""Coordinates in which boxes fit a homogeneous graph well.

Any basis is sound, since a nonsingular map keeps the set of directions; a good one saves nodes.
"""

from dataclasses import replace

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.graph import Graph
from lyapcert.core.query import Query
from lyapcert.core.rational import integers

_FEWEST_STATES = 4
_PRIME = 2**31 - 1
_ROUNDS = 4
_SAMPLES = 48
_ALIGNED_SHARE = 0.4
"""If n planes carry this share of all the bending, they become the coordinate planes."""


def choose_basis(graph: Graph) -> Floats | None:
    """Return an exactly nonsingular basis, or None if none is worth it."""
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
    change = affine_graph(basis)
    secant = query.secant and compose(change, query.secant)
    return replace(query, graph=compose(change, query.graph), secant=secant)


def _kink_effects(graph: Graph) -> tuple[Floats, Floats]:
    """Estimate how much of each unit's bend reaches the objective, and whether it bends it down."""
    squares, gains, effects, concave = np.zeros((4, graph.signals))
    squares[graph.outputs[0]] = gains[graph.outputs[0]] = 1.0
    for stage, span in zip(graph.stages[::-1], graph.spans[::-1], strict=True):
        bend = stage.unit.right - stage.unit.left
        effects[span if stage.unit.gates is None else stage.unit.gates] += np.sqrt(
            squares[span]
        ) * abs(bend)
        concave[span] = gains[span] * bend < 0
        passed = squares[span] * (stage.unit.left**2 + stage.unit.right**2) / 2
        np.add.at(squares, stage.reads, (stage.weight**2).T @ passed)
        np.add.at(
            gains,
            stage.reads,
            (gains[span] * (stage.unit.left + stage.unit.right) / 2) @ stage.weight,
        )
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
