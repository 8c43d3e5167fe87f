"""Exact maxima of small graphs, and queries near them."""

import numpy as np

from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.query import Query
from lyapcert.engines.exact import best_vertex


def exact_maximum(graph, box, direction):
    """The largest `direction @ graph(x)`, as a fraction, by listing the linear pieces."""
    objective = compose(graph, affine_graph(np.asarray(direction, float)[None]))
    return best_vertex(objective, box, Budget()).value


def at_most(graph, box, rows, levels, strict=False):
    """The query: rows[0] @ outputs <= levels[0] wherever the other rows are within their levels."""
    head = affine_graph(np.atleast_2d(np.asarray(rows, float)), -np.asarray(levels, float))
    return Query(compose(graph, head), box, strict)
