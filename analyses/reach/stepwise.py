"""Reachability one step at a time, from one rotated box to the next.

Reach-SDP and ReachLipBnB work like this. They differ in how they bound a face.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.lipschitz.layerwise import CHEAP_FLOPS
from lyapcert.analyses.lipschitz.lower import length
from lyapcert.analyses.lipschitz.slopes import Slopes, partial_bounds
from lyapcert.analyses.lipschitz.upper import best_bound, by_neuron, solver_flops
from lyapcert.analyses.reach.system import ReachProblem
from lyapcert.analyses.reach.templates import RotatedBox, principal_axes, widths
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import extent
from lyapcert.core.rounding import FLOOR, growth, upward
from lyapcert.core.sets import Box, Polytope
from lyapcert.encoders.dynamics import Flow, closed_loop
from lyapcert.engines.bounds.zonotopes import Zonotopes, image

type FaceBounds = Callable[[RotatedBox, Floats], Floats]
"""Bounds the undisturbed successors of a box along (k, n) directions, and then against them."""
type Values = Callable[[Floats], Zonotopes]
"""Encloses a function at the columns of an (n, batch) array."""

_MOST_BOXES = 8192
_MOST_HALVINGS = 200


def step_by_step(
    system: ReachProblem, clouds: Floats, bound: FaceBounds, budget: Budget
) -> list[Polytope]:
    """Enclose one step after another, along the axes of the simulated `clouds`, while it can."""
    size = system.states
    rotated = RotatedBox(np.eye(size), system.initial, Polytope(np.empty((0, size)), np.empty(0)))
    sets: list[Polytope] = []
    for cloud in clouds[1:]:
        if budget.expired:
            break
        budget.progress(f"step {len(sets) + 1} of {system.steps}")
        axes, _ = principal_axes(cloud)
        directions = np.vstack([np.eye(size), axes])
        supports = bound(rotated, directions)
        if system.problem.disturbance is not None:
            least, most = Zonotopes.of_box(system.problem.disturbance).mapped(directions).range
            supports = upward(supports + np.append(most, -least))
        rotated = RotatedBox.around(directions, supports)
        if not np.isfinite([*supports, *rotated.box.lower, *rotated.box.upper]).all():
            break
        sets.append(rotated.within)
    return sets


def _undisturbed(system: ReachProblem) -> tuple[Flow, ...]:
    if names := system.problem.range_names:
        raise InputError(
            f"{system.problem.name}: parameters.{names[0]}: only the method `search` takes a range."
        )
    return closed_loop(system.problem.nominal)


def semidefinite_faces(system: ReachProblem, budget: Budget) -> FaceBounds:
    """Reach-SDP: one semidefinite program for each face and each mode that may act."""
    from lyapcert.engines.pwl.sdp.bounds import sdp_bounds

    flows = _undisturbed(system)

    def bound(rotated: RotatedBox, directions: Floats) -> Floats:
        both = np.vstack([directions, -directions])
        supports = np.full(len(both), -np.inf)
        for flow, domain in zip(flows, system.domains, strict=True):
            rows, limits = (
                np.vstack([rotated.within.P, domain.P]),
                np.append(rotated.within.q, domain.q),
            )
            cut = rotated.pulled_back(Polytope(rows, limits))
            if Zonotopes.of_box(rotated.box).placed(cut)[0].all():
                graph = compose(affine_graph(rotated.axes.T), flow.field)
                supports = np.maximum(supports, sdp_bounds(graph, rotated.box, both, budget, cut))
        return supports

    return bound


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


def network_faces(system: ReachProblem, tolerance: float, budget: Budget) -> FaceBounds:
    """Bound faces with a constant from LipSDP for each direction, local to the box."""
    flows = _undisturbed(system)

    def bound(rotated: RotatedBox, directions: Floats) -> Floats:
        supports = np.full(2 * len(directions), -np.inf)
        for flow, domain in zip(flows, system.domains, strict=True):
            graph = compose(affine_graph(rotated.axes.T), flow.field)
            slopes = Slopes.on_box(graph, rotated.box, budget)
            whole = np.array([_constant(slopes.along(row), budget) for row in directions])
            function = Sampled(_values_of(graph), whole, partial_bounds(slopes.along(directions)))
            cut = rotated.pulled_back(domain)
            found = branch_and_bound(function, directions, rotated.box, cut, tolerance, budget)
            supports = np.maximum(supports, found)
        return supports

    return bound


def _constant(slopes: Slopes, budget: Budget) -> float:
    """Go straight to LipSDP where it is cheap: this runs once for each direction of each step."""
    value = by_neuron(slopes, budget).value if solver_flops(slopes.graph) < CHEAP_FLOPS else np.inf
    return value if value < np.inf else best_bound(slopes, budget).value


def _values_of(graph: Graph) -> Values:
    return lambda y: image(graph, Zonotopes.of_points(y))[0]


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
        error_shares = (
            np.fmin(function.partials.T, function.constants) / reach[: len(directions)]
        ).sum(1)
        step = 0.5 * radius * (np.arange(size) == (error_shares * radius).argmax())
        centres, radius = centres[:, loose], radius - step
        centres = np.hstack([centres - step[:, None], centres + step[:, None]])
    return best
