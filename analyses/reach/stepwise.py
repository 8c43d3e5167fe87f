"""Reachability one step at a time, from one rotated box to the next.

Reach-SDP and ReachLipBnB work like this. They differ in how they bound a face.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lyapcert.analyses.reach.system import System
from lyapcert.analyses.reach.templates import principal_axes, slabs
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.intervals import extent
from lyapcert.core.rounding import FLOOR, growth, upward
from lyapcert.core.sets import Box, Polytope
from lyapcert.engines.zonotopes import Zonotopes


@dataclass(frozen=True, eq=False)
class Frame:
    """The states `axes.T @ y` for y in `box`. Only those that also lie `within` matter."""

    axes: Floats
    box: Box
    within: Polytope

    @classmethod
    def around(cls, axes: Floats, along: Box, within: Polytope) -> "Frame":
        """Cover the states with `axes @ x` in `along`, for rows that are nearly orthonormal.

        With x = axes.T @ y, y differs from axes @ x by (I - axes @ axes.T) y.
        """
        size = len(axes)
        skew = np.abs(axes @ axes.T - np.eye(size)).sum(1).max() + size * growth(size)
        pad = 2 * skew * extent(along).max() if skew < 0.25 else np.inf
        return cls(axes, Box(along.lower - pad, along.upper + pad), within)

    def pulled_back(self, polytope: Polytope) -> Polytope:
        """Return a polytope that holds every y of the box whose state lies in `polytope`."""
        sizes = np.abs(polytope.P) @ (np.abs(self.axes.T) @ extent(self.box))
        limits = upward(polytope.q + growth(len(self.axes)) * sizes + FLOOR)
        return Polytope(polytope.P @ self.axes.T, limits)


FaceBounds: TypeAlias = Callable[[Frame, Floats], Floats]
"""Bounds the undisturbed successors of a frame along (k, n) directions, and then against them."""


def march(system: System, clouds: Floats, bound: FaceBounds, budget: Budget) -> list[Polytope]:
    """Enclose one step after another, along the axes of the simulated `clouds`, while it can."""
    size = system.states
    frame = Frame(np.eye(size), system.initial, Polytope(np.empty((0, size)), np.empty(0)))
    sets = []
    for cloud in clouds[1:]:
        if budget.expired or not np.isfinite([frame.box.lower, frame.box.upper]).all():
            break
        budget.progress(f"step {len(sets) + 1} of {system.steps}")
        axes, _ = principal_axes(cloud)
        directions = np.vstack([np.eye(size), axes])
        supports = bound(frame, directions)
        if system.disturbance is not None:
            least, most = _enclosure(system.disturbance).mapped(directions).range
            supports = upward(supports + np.append(most, -least))
        sets.append(slabs(directions, supports))
        upper, along, minus_lower, against = np.split(supports, 4)
        frame = Frame.around(axes, Box(-against, along), Box(-minus_lower, upper).polytope)
    return sets


def semidefinite_faces(system: System, budget: Budget) -> FaceBounds:
    """Reach-SDP: one semidefinite program for each face and each mode that may act."""
    from lyapcert.engines.sdp import sdp_bounds

    def bound(frame: Frame, directions: Floats) -> Floats:
        both = np.vstack([directions, -directions])
        supports = np.full(len(both), -np.inf)
        for flow, domain in zip(system.flows, system.domains, strict=True):
            rows, limits = (
                np.vstack([frame.within.P, domain.P]),
                np.append(frame.within.q, domain.q),
            )
            cut = frame.pulled_back(Polytope(rows, limits))
            if (_enclosure(frame.box).mapped(cut.P, -cut.q).range[0] <= 0).all():
                graph = compose(affine_graph(frame.axes.T), flow.field)
                supports = np.maximum(supports, sdp_bounds(graph, frame.box, both, budget, cut))
        return supports

    return bound


def _enclosure(box: Box) -> Zonotopes:
    return Zonotopes.of_boxes(box.lower[:, None], box.upper[:, None])
