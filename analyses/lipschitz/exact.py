"""Local Lipschitz constants with few inputs, by branch and bound on the network's derivative.

The constant on a box is the largest c @ J @ d over its Jacobians J, for d in the
unit ball and c in the dual ball. For fixed c and d that is one query.
"""

import heapq
import math
from dataclasses import dataclass, field
from itertools import count, product

import numpy as np

from lyapcert.analyses.lipschitz.lower import Pair
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.definite import largest_eigenvalue
from lyapcert.core.derivatives import Linearisation
from lyapcert.core.graph import Graph
from lyapcert.core.query import Maximum, Query
from lyapcert.core.rounding import growth, orthogonality_error
from lyapcert.core.sets import Box
from lyapcert.encoders.transforms.tangent import call_with_tangent

TOLERANCE = 1e-3
MOST_INPUTS = 8
_MOST_SIGNS = 10
"""Each coordinate whose sign is enumerated doubles the number of queries."""
_DEEPEST = 48
"""Until then, halving an edge between dyadic rays is exact."""


def obstacle(graph: Graph, box: Box | None, norm: float) -> str | None:
    """Say why the search does not apply, if so."""
    if box is None:
        return "it needs a box"
    inputs, outputs = box.dimension, len(graph.outputs)
    if not 0 < inputs <= MOST_INPUTS:
        return f"it takes 1 to {MOST_INPUTS} free inputs, not {inputs}"
    if {1: outputs, 2: inputs + outputs, np.inf: inputs}[norm] > _MOST_SIGNS:
        return f"{outputs} outputs are too many in this norm"
    return None


@dataclass
class _Support:
    """Brackets on the largest c @ J @ d, with c and d written in the columns of `bases`."""

    graph: Graph
    box: Box
    bases: tuple[Floats, Floats]
    budget: Budget
    places: list[Floats] = field(default_factory=list)

    def __call__(self, pairs: list[tuple[Floats, Floats]], absolute: float = 0.0) -> Maximum:
        # Only now, because loading the compiled search takes longer than most bounds do.
        from lyapcert.engines.search import maximize

        queries = [self._query(c, d) for c, d in pairs]
        found = maximize(queries, self.budget, absolute=absolute, relative=TOLERANCE / 4)
        if found.x is not None:
            self.places.append(found.x)
        return found

    def _query(self, c: Floats, d: Floats) -> Query:
        builder = Builder(self.graph.inputs)
        dx = builder.affine(builder.constant(d), self.bases[1])
        _, dy = call_with_tangent(builder, self.graph, builder.input, dx)
        objective = builder.affine(builder.affine(dy, self.bases[0].T), c[None])
        return Query(builder.finish(objective), self.box)


def search_constant(
    graph: Graph, box: Box, norm: float, known: Pair, budget: Budget
) -> tuple[float, Floats]:
    """Return a proved constant, within `TOLERANCE` if the budget allows, and some steep inputs."""
    free = np.eye(graph.inputs)[:, box.free]
    inputs, outputs = free.shape[1], len(graph.outputs)
    if norm == 2:
        # In the singular bases of a steep piece, most entries of most Jacobians are small.
        jacobian = Linearisation(graph, known.points[:1]).forward(free)[1]
        left, _, right = np.linalg.svd(np.nan_to_num(jacobian))
        support = _Support(graph, box, (left, free @ right.T), budget)
        upper = _euclidean(support, outputs, inputs, known.slope(norm))
        upper *= 1 + 2 * (orthogonality_error(left.T) + orthogonality_error(right))
    else:
        support = _Support(graph, box, (np.eye(outputs), free), budget)
        vertices = (_signs(outputs), np.eye(inputs)), (np.eye(outputs), _signs(inputs))
        pairs = list(product(*vertices[norm != 1]))
        upper = support(pairs, TOLERANCE / 4 * known.slope(norm)).upper
    return upper, np.array(support.places or [box.centre])


def _signs(size: int) -> Floats:
    return np.array(list(product((1.0, -1.0), repeat=size)))


def _euclidean(support: _Support, outputs: int, inputs: int, lower: float) -> float:
    """Branch and bound over pairs of simplicial cones, one of c and one of d.

    The support is convex in each of c and d, so on a pair of cones its values at the rays bound it.
    """
    values: dict[bytes, float] = {}
    order = count()

    def value(c: Floats, d: Floats) -> float:
        nonlocal lower
        key = max((sign * np.append(c, d) + 0.0).tobytes() for sign in (1, -1))
        if key not in values and not support.budget.expired:
            size = float(np.linalg.norm(c) * np.linalg.norm(d))
            found = support([(c, d)], TOLERANCE / 4 * lower * size)
            values[key], lower = max(found.upper, 0.0), max(lower, found.lower / size)
        return values.get(key, math.inf)

    def node(cones: tuple[Floats, Floats], parent: float, depth: int) -> tuple:
        table = np.array([[value(c, d) for d in cones[1]] for c in cones[0]])
        return -min(_interpolated(table, cones), parent), next(order), depth, cones

    # (c, d) and (-c, -d) agree, so half of the orthants of d are enough.
    orthants = product(_signs(outputs), _signs(inputs)[: 2 ** (inputs - 1)])
    heap = sorted(node((np.diag(c), np.diag(d)), math.inf, 0) for c, d in orthants)
    while True:
        bound, _, depth, cones = heap[0]
        done = -bound <= (1 + TOLERANCE) * lower or inputs == outputs == 1 or depth == _DEEPEST
        if done or support.budget.expired:
            return float(-bound)
        support.budget.progress(f"the constant is between {lower:.6g} and {-bound:.6g}")
        heapq.heappop(heap)
        for half in _halves(cones):
            heapq.heappush(heap, node(half, -bound, depth + 1))


def _interpolated(table: Floats, cones: tuple[Floats, Floats]) -> float:
    """Bound a @ table @ b for a, b >= 0 that combine the rays of the cones into unit vectors.

    No two rays are obtuse, so such an a has norm at most 1 when it is scaled by their lengths.
    """
    scaled = table / np.outer(*(np.linalg.norm(rays, axis=1) for rays in cones))
    spectral = math.sqrt(largest_eigenvalue(scaled.T @ scaled))
    linear = (table / np.outer(*map(_heights, cones))).max()
    return min(spectral, linear) * (1 + growth(table.size + sum(table.shape)))


def _heights(rays: Floats) -> Floats:
    """Return h > 0 such that any unit vector a @ rays with a >= 0 has a @ h <= 1."""
    axis = (rays / np.linalg.norm(rays, axis=1, keepdims=True)).sum(0)
    return rays @ axis / np.linalg.norm(axis) * (1 - growth(2 * len(axis)))


def _halves(cones: tuple[Floats, Floats]) -> list[tuple[Floats, Floats]]:
    """Halve the widest edge of either cone."""
    units = [rays / np.linalg.norm(rays, axis=1, keepdims=True) for rays in cones]
    cosines = [rays @ rays.T + np.eye(len(rays)) for rays in units]
    side = int(cosines[1].min() < cosines[0].min())
    ends = list(np.unravel_index(cosines[side].argmin(), cosines[side].shape))
    halves = []
    for end in ends:
        rays = cones[side].copy()
        rays[end] = cones[side][ends].mean(0)
        halves.append((cones[0], rays) if side else (rays, cones[1]))
    return halves
