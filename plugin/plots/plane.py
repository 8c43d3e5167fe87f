"""The part of the state space that a figure shows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from contourpy import contour_generator
from matplotlib.axes import Axes

from lyapcert.core.arrays import Floats
from lyapcert.core.sets import Box

_SIDE = 240
"""Samples along each axis. An even count keeps them off the kinks through the centre."""


@dataclass(frozen=True, eq=False)
class Plane:
    """The states of `window` that differ from `anchor` only in the `shown` coordinates.

    Two coordinates are shown, unless the system has only one.
    """

    window: Box
    anchor: Floats
    shown: list[int]

    @classmethod
    def through(cls, anchor: Floats, window: Box) -> Plane:
        """Show the coordinates in which `anchor` is farthest from the window's centre."""
        offset = np.abs(anchor - window.centre) / (window.upper - window.lower)
        return cls(window, anchor, sorted(np.argsort(-offset, kind="stable")[:2].tolist()))

    @cached_property
    def ticks(self) -> list[Floats]:
        """The sampled values of each shown coordinate."""
        return [np.linspace(self.window.lower[i], self.window.upper[i], _SIDE) for i in self.shown]

    def embed(self, points: Floats) -> Floats:
        """Return the states (..., n) with the shown coordinates `points`."""
        states = np.tile(self.anchor, (*points.shape[:-1], 1))
        states[..., self.shown] = points
        return states

    def sample(self, function: Callable[[Floats], np.ndarray]) -> Floats:
        """Evaluate a function of a batch of states on the grid, a row at a time to save memory."""
        grid = self.embed(np.stack(np.meshgrid(*self.ticks), -1))
        if len(self.shown) == 1:
            return function(grid)
        return np.stack([function(row) for row in grid])

    def contours(self, values: Floats, level: float) -> list[Floats]:
        """Return the curves, each (points, 2), on which sampled `values` cross `level`."""
        across, up = self.ticks
        lines = contour_generator(across, up, values, line_type="Separate").lines(level)
        return [np.asarray(line) for line in lines]

    def frame(self, axes: Axes) -> None:
        """Set the limits and labels of `axes`, and say where a slice lies."""
        for name, index in zip("xy", self.shown, strict=False):
            limits = self.window.lower[index], self.window.upper[index]
            axes.set(**{f"{name}lim": limits, f"{name}label": f"$x_{{{index + 1}}}$"})
        hidden = [index for index in range(len(self.anchor)) if index not in self.shown]
        if hidden:
            fixed = [f"$x_{{{index + 1}}}$ = {self.anchor[index]:.3g}" for index in hidden[:6]]
            place = ", ".join(fixed + ["..."] * (len(hidden) > 6))
            axes.set_title(f"slice at {place}; points are projected", size=9, wrap=True)


def padded(box: Box, share: float = 0.05) -> Box:
    """Return `box` with a margin, so that its edges show."""
    margin = share * (box.upper - box.lower)
    return Box(box.lower - margin, box.upper + margin)
