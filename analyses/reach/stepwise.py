"""Reachability one step at a time, from one rotated box to the next.

Reach-SDP and ReachLipBnB work like this. They differ in how they bound a face.
"""

from collections.abc import Callable

import numpy as np

from lyapcert.analyses.reach.frames import Frame
from lyapcert.analyses.reach.system import System
from lyapcert.analyses.reach.templates import principal_axes
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.rounding import upward
from lyapcert.core.sets import Box, Polytope
from lyapcert.engines.bounds.zonotopes import Zonotopes

type FaceBounds = Callable[[Frame, Floats], Floats]
"""Bounds the undisturbed successors of a frame along (k, n) directions, and then against them."""


def march(system: System, clouds: Floats, bound: FaceBounds, budget: Budget) -> list[Polytope]:
    """Enclose one step after another, along the axes of the simulated `clouds`, while it can."""
    size = system.states
    frame = Frame(np.eye(size), system.initial, Polytope(np.empty((0, size)), np.empty(0)))
    sets: list[Polytope] = []
    for cloud in clouds[1:]:
        if budget.expired:
            break
        budget.progress(f"step {len(sets) + 1} of {system.steps}")
        axes, _ = principal_axes(cloud)
        directions = np.vstack([np.eye(size), axes])
        supports = bound(frame, directions)
        if system.disturbance is not None:
            least, most = _enclosure(system.disturbance).mapped(directions).range
            supports = upward(supports + np.append(most, -least))
        frame = Frame.around(directions, supports)
        if not np.isfinite([*supports, *frame.box.lower, *frame.box.upper]).all():
            break
        sets.append(frame.within)
    return sets


def semidefinite_faces(system: System, budget: Budget) -> FaceBounds:
    """Reach-SDP: one semidefinite program for each face and each mode that may act."""
    from lyapcert.engines.pwl.sdp.bounds import sdp_bounds

    def bound(frame: Frame, directions: Floats) -> Floats:
        both = np.vstack([directions, -directions])
        supports = np.full(len(both), -np.inf)
        for flow, domain in zip(system.flows, system.domains, strict=True):
            rows, limits = (
                np.vstack([frame.within.P, domain.P]),
                np.append(frame.within.q, domain.q),
            )
            cut = frame.pulled_back(Polytope(rows, limits))
            if _enclosure(frame.box).placed(cut)[0].all():
                graph = compose(affine_graph(frame.axes.T), flow.field)
                supports = np.maximum(supports, sdp_bounds(graph, frame.box, both, budget, cut))
        return supports

    return bound


def _enclosure(box: Box) -> Zonotopes:
    return Zonotopes.of_boxes(box.lower[:, None], box.upper[:, None])
