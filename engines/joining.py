"""Merging queries on one box into one graph, in which the stages that they share appear once."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.query import Query
from lyapcert.core.sets import Box
from lyapcert.core.units import Product, Smooth, partners, renumbered


@dataclass(frozen=True, eq=False)
class Joined:
    """The outputs of several queries, as one graph.

    Attributes:
        conditions: For each query's index, a matrix (its outputs, all outputs) that picks its
            objective and its negated constraints. It can fail only where they are all >= 0. A row
            has one entry, 1 or -1, so a rounded sum with weights >= 0 is still such a sum.
    """

    graph: Graph
    box: Box
    conditions: dict[int, Floats]


def box_of(query: Query) -> Box:
    """Return the domain of a query that must be on a box."""
    if not isinstance(query.domain, Box):
        raise TypeError("This engine takes only queries on boxes.")
    return query.domain


def join(queries: Sequence[Query]) -> list[Joined]:
    """Group `queries`, whose domains are boxes, by box."""
    groups: dict[bytes, dict[int, Graph]] = defaultdict(dict)
    boxes = {}
    for index, query in enumerate(queries):
        box = box_of(query)
        key = np.array([box.lower, box.upper], float).tobytes()
        groups[key][index], boxes[key] = query.graph, box
    return [_joined(graphs, boxes[key]) for key, graphs in groups.items()]


def _joined(graphs: dict[int, Graph], box: Box) -> Joined:
    builder = Builder(len(box.lower))
    seen: dict[Hashable, Ints] = {}
    outputs = [_add_new_stages(builder, graph, seen) for graph in graphs.values()]
    signals = np.unique(np.concatenate(outputs))
    conditions = {}
    for index, own in zip(graphs, outputs, strict=True):
        signs = np.where(np.arange(len(own)) == 0, 1.0, -1.0)
        conditions[index] = signs[:, None] * (own[:, None] == signals)
    return Joined(builder.finish(signals), box, conditions)


def _add_new_stages(builder: Builder, graph: Graph, seen: dict[Hashable, Ints]) -> Ints:
    """Add `graph` and return its outputs. Copies of a stage are known by the arrays they share."""
    numbers = np.arange(graph.signals)
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        reads = numbers[stage.reads]
        unit = renumbered(stage.unit, numbers)
        function = unit.function if isinstance(unit, Smooth) else None
        slopes = () if isinstance(unit, Smooth | Product) else (unit.left, unit.right)
        arrays = stage.weight, stage.bias, stage.exact, *slopes
        key = (
            type(unit).__name__,
            function,
            *map(id, arrays),
            reads.tobytes(),
            partners(unit).tobytes(),
        )
        if key not in seen:
            seen[key] = builder.add(replace(stage, reads=reads, unit=unit))
        numbers[span] = seen[key]
    return numbers[graph.outputs]
