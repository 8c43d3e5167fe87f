"""Coordinates in which a homogeneous graph bends about equally in every direction.

Boxes fit a function badly when its kinks crowd into a thin cone. Any basis is sound, since a
nonsingular map keeps the set of directions; a good one only saves nodes.
"""

from dataclasses import replace

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.graph import Graph
from lyapcert.core.query import Query

_FEWEST_STATES = 4
_ROUNDS = 3
_SAMPLES = 48


def rounding_basis(graph: Graph) -> Floats | None:
    """Return a lower triangular basis with a positive diagonal, or None if none is worth it.

    It whitens the normals of the kinks, each weighted by its effect on the objective. Being
    triangular, it keeps modes that are cut along the first axes nearly aligned with the boxes.
    """
    size = graph.inputs
    if size < _FEWEST_STATES:
        return None
    rng, basis = np.random.default_rng(0), np.eye(size)
    with np.errstate(all="ignore"):
        effects = _kink_effects(graph)
        try:
            for _ in range(_ROUNDS):
                y = rng.normal(size=(_SAMPLES * (1 + size // 16), size))
                z, _ = graph.trace(np.vstack([y, -y]) @ basis.T)
                normals = (z[:, : len(y)] - z[:, len(y) :]) @ np.linalg.pinv(y).T
                weights = effects / (np.linalg.norm(normals, axis=1) + 1e-300)
                metric = (normals.T * weights) @ normals
                metric = metric / np.trace(metric) + 1e-4 * np.eye(size) / size
                basis = basis @ np.linalg.cholesky(np.linalg.inv(metric))
                basis = np.tril(basis / np.abs(basis).max())
        except np.linalg.LinAlgError:
            return None
    return basis if np.isfinite(basis).all() and (np.diag(basis) > 0).all() else None


def in_basis(query: Query, basis: Floats | None) -> Query:
    """Return the query in y, where its own input is `basis @ y`."""
    if basis is None:
        return query
    change = affine_graph(basis)
    secant = query.secant and compose(change, query.secant)
    return replace(query, graph=compose(change, query.graph), secant=secant)


def _kink_effects(graph: Graph) -> Floats:
    """Estimate how much of each unit's bend reaches the objective."""
    squares, effects = np.zeros(graph.signals), np.zeros(graph.signals)
    squares[graph.outputs[0]] = 1.0
    for stage, span in zip(graph.stages[::-1], graph.spans[::-1], strict=True):
        bend = np.sqrt(squares[span]) * np.abs(stage.right - stage.left)
        effects[span if stage.gates is None else stage.gates] += bend
        passed = squares[span] * (stage.left**2 + stage.right**2) / 2
        np.add.at(squares, stage.reads, (stage.weight**2).T @ passed)
    return effects
