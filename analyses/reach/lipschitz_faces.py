"""ReachLipBnB: faces bounded by branch and bound, from values at points and Lipschitz constants."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.lipschitz.layerwise import CHEAP_FLOPS
from lyapcert.analyses.lipschitz.norms import partial_bounds
from lyapcert.analyses.lipschitz.pairs import length
from lyapcert.analyses.lipschitz.semidefinite import solver_flops
from lyapcert.analyses.lipschitz.slopes import Slopes
from lyapcert.analyses.lipschitz.upper import best_bound, by_neuron
from lyapcert.analyses.reach.frames import Frame
from lyapcert.analyses.reach.stepwise import FaceBounds
from lyapcert.analyses.reach.system import System
from lyapcert.analyses.reach.templates import widths
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import extent
from lyapcert.core.rounding import FLOOR, growth, upward
from lyapcert.core.sets import Box, Polytope
from lyapcert.engines.bounds.zonotopes import Zonotopes, propagate

type Values = Callable[[Floats], Zonotopes]
"""Encloses a function at the columns of an (n, batch) array."""

_MOST_BOXES = 8192
_MOST_HALVINGS = 200


@dataclass(frozen=True, eq=False)
class Sampled:
    """A function known by its values, and by its Lipschitz constants along some directions.

    Attributes:
        constants: (directions,), in the 2-norm.
        partials: (directions, n), in each input alone.
    """

    values: Values
    constants: Floats
    partials: Floats

    def reach(self, radius: Floats) -> Floats:
        """Bound how far it strays from its value at the centre of a box, along each direction."""
        bound = np.fmin(self.constants * length(radius, 2), self.partials @ radius)
        return bound * (1 + growth(len(radius))) + FLOOR


def network_faces(system: System, tolerance: float, budget: Budget) -> FaceBounds:
    """Bound faces with a constant from LipSDP for each direction, local to the frame."""

    def bound(frame: Frame, directions: Floats) -> Floats:
        supports = np.full(2 * len(directions), -np.inf)
        for flow, domain in zip(system.flows, system.domains, strict=True):
            graph = compose(affine_graph(frame.axes.T), flow.field)
            slopes = Slopes.on_box(graph, frame.box, budget)
            whole = np.array([_constant(slopes.along(row), budget) for row in directions])
            function = Sampled(_values_of(graph), whole, partial_bounds(slopes.along(directions)))
            cut = frame.pulled_back(domain)
            found = branch_and_bound(function, directions, frame.box, cut, tolerance, budget)
            supports = np.maximum(supports, found)
        return supports

    return bound


def _constant(slopes: Slopes, budget: Budget) -> float:
    """Go straight to LipSDP where it is cheap: this runs once for each direction of each step."""
    value = by_neuron(slopes, budget).value if solver_flops(slopes.graph) < CHEAP_FLOPS else np.inf
    return value if value < np.inf else best_bound(slopes, budget).value


def _values_of(graph: Graph) -> Values:
    return lambda y: propagate(graph, Zonotopes.of_points(y), watched=0)[0]


def branch_and_bound(
    function: Sampled,
    directions: Floats,
    box: Box,
    cut: Polytope,
    tolerance: float,
    budget: Budget,
) -> Floats:
    """Bound a function on the part of `box` in `cut`, along `directions` and then against them.

    All open boxes have one shape, and one evaluation at a centre serves every face.
    """
    size = len(box.lower)
    centres, radius = box.centre[:, None], box.radius
    drift = growth(_MOST_HALVINGS) * extent(box) + FLOOR
    settled = seen = np.full(2 * len(directions), -np.inf)
    best = -settled
    for _ in range(_MOST_HALVINGS):
        boxes = Zonotopes(centres[:, None], np.tile((radius + drift)[:, None], centres.shape[1]))
        centres = centres[:, boxes.placed(cut)[0]]
        if not centres.size:
            return np.minimum(best, settled)
        least, most = function.values(centres).mapped(directions).range
        at_centres = np.vstack([most, -least])
        reach = np.tile(function.reach(radius + drift), 2)
        supports = upward(at_centres + reach[:, None])
        best = np.minimum(best, np.maximum(settled, supports.max(1)))
        seen = np.maximum(seen, at_centres.max(1))
        loose = (supports > (seen + tolerance * widths(seen, size))[:, None]).any(0)
        if not 0 < 2 * loose.sum() <= _MOST_BOXES or (radius <= drift).all() or budget.expired:
            break
        settled = np.maximum(settled, supports[:, ~loose].max(1, initial=-np.inf))
        blame = (np.fmin(function.partials.T, function.constants) / reach[: len(directions)]).sum(1)
        step = 0.5 * radius * (np.arange(size) == (blame * radius).argmax())
        centres, radius = centres[:, loose], radius - step
        centres = np.hstack([centres - step[:, None], centres + step[:, None]])
    return best
