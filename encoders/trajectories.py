"""Whether a trajectory with given modes can end in a forbidden state, as a query."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.builder import Builder
from lyapcert.core.query import Query
from lyapcert.core.sets import Box, Polytope
from lyapcert.encoders.dynamics import Flow


@dataclass(frozen=True, eq=False)
class UnsafeSet:
    """States that are forbidden at some steps.

    For "avoid" they are those *in* its one set, the obstacle numbered `index`. For "goal" and
    "gap" they are those in *none* of the sets: the goal, or the domains of the modes.
    """

    condition: Literal["avoid", "goal", "gap"]
    sets: tuple[Polytope, ...]
    steps: Ints
    index: int | None = None

    @property
    def inside(self) -> bool:
        return self.condition == "avoid"

    def depth(self, x: Floats) -> Floats:
        """Return how far the states (..., n) lie in this set, in float64; negative outside."""
        heights = [(x @ s.P.T - s.q).max(-1, initial=-1e300) for s in self.sets]
        outside: Floats = np.array(heights).min(0)
        return -outside if self.inside else outside


def trajectory_query(unsafe: UnsafeSet, flows: Sequence[Flow], inputs: Box) -> Query:
    """Return the query that holds if no trajectory through `flows` ends in `unsafe`.

    `inputs` bounds the start, and then the w of each step.
    """
    builder = Builder(len(inputs.lower))
    sizes = [unsafe.sets[0].P.shape[1], *(len(flow.uncertainty.lower) for flow in flows)]
    x, *uncertain = np.split(builder.input, np.cumsum(sizes)[:-1])
    guards = []
    for flow, w in zip(flows, uncertain, strict=True):
        guards.append(builder.call(flow.guard, x))
        x = builder.call(flow.field, np.append(x, w))
    return Query(builder.finish(_violation(builder, unsafe, x), *guards), inputs, unsafe.inside)


def _violation(builder: Builder, unsafe: UnsafeSet, x: Ints) -> Ints:
    """Add an objective, and constraints after it, that fail on the states `x` of `unsafe`."""
    rows = [builder.affine(x, part.P, -part.q) for part in unsafe.sets]
    if not unsafe.inside:
        return builder.extreme(np.concatenate([builder.extreme(r, 1.0) for r in rows]), -1.0)
    if not len(rows[0]):
        return builder.constant(np.ones(1))
    return np.concatenate([builder.combine((-1.0, rows[0][:1])), rows[0][1:]])
