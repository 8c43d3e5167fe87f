"""Rotated boxes, from which an analysis starts again after some steps."""

from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.reach.templates import slabs
from lyapcert.core.arrays import Floats
from lyapcert.core.intervals import extent
from lyapcert.core.rounding import FLOOR, growth, orthogonality_error, upward
from lyapcert.core.sets import Box, Polytope


@dataclass(frozen=True, eq=False)
class Frame:
    """The states `axes.T @ y` for y in `box`. Only those that also lie `within` matter."""

    axes: Floats
    box: Box
    within: Polytope

    @classmethod
    def around(cls, directions: Floats, supports: Floats) -> Frame:
        """Cover `slabs(directions, supports)`. Rows n to 2 n must be nearly orthonormal axes.

        With x = axes.T @ y, y differs from axes @ x by (I - axes @ axes.T) y.
        """
        size = directions.shape[1]
        axes, (upper, against) = (
            directions[size : 2 * size],
            supports.reshape(2, -1)[:, size : 2 * size],
        )
        along = Box(-against, upper)
        skew = orthogonality_error(axes)
        pad = 2 * skew * extent(along).max() if skew < 0.25 else np.inf
        return cls(axes, Box(along.lower - pad, along.upper + pad), slabs(directions, supports))

    def pulled_back(self, polytope: Polytope) -> Polytope:
        """Return a polytope that holds every y of the box whose state lies in `polytope`."""
        sizes = np.abs(polytope.P) @ (np.abs(self.axes.T) @ extent(self.box))
        limits = upward(polytope.q + growth(len(self.axes)) * sizes + FLOOR)
        return Polytope(polytope.P @ self.axes.T, limits)
