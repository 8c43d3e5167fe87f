"""Naming a query by its content."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from lyapcert.core.graph import Graph
from lyapcert.core.query import Query
from lyapcert.core.sets import Box
from lyapcert.core.units import Gated, Product, Secant, Smooth, TwoSlope


def digest(queries: Sequence[Query]) -> str:
    """Return a SHA-256 that changes with anything that the answers to `queries` depend on."""
    total = hashlib.sha256()
    for query in queries:
        domain = query.domain
        bounds = (domain.lower, domain.upper) if isinstance(domain, Box) else (domain.size,)
        graphs = *_parts(query.graph, Gated), *_parts(query.secant, Secant)
        for part in ("query", query.strict, *bounds, *graphs):
            array = np.asarray(part)
            content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            total.update(repr((array.dtype.str, array.shape, len(content))).encode() + content)
    return total.hexdigest()


def _parts(graph: Graph | None, usual: type[Gated | Secant]) -> Iterator[object]:
    """Stored checkpoints fix this order, and that two-slope and `usual` units go unnamed."""
    if graph is None:
        return
    yield from ("graph", graph.inputs, graph.outputs)
    for stage in graph.stages:
        weight = stage.weight
        sparse = not isinstance(weight, np.ndarray)
        yield from (weight.data, weight.indices, weight.indptr) if sparse else (weight,)  # type: ignore[union-attr]
        yield from (stage.reads, stage.bias)
        if not isinstance(unit := stage.unit, TwoSlope | usual):
            yield type(unit).__name__
        match unit:
            case TwoSlope() | Gated() | Secant():
                yield from (unit.left, unit.right, unit.gates)
            case Smooth():
                yield unit.function.name
            case Product():
                yield unit.factors
        yield stage.irrational
        yield from (stage.exact.get("weight"), stage.exact.get("bias"))
