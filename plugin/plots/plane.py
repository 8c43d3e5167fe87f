"""The part of the state space that a figure shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from contourpy import contour_generator
from matplotlib.axes import Axes

from lyapcert.core.arrays import Floats
from lyapcert.core.sets import Box


@dataclass(frozen=True, eq=False)
class Plane:
    """The states of `window` that differ from `anchor` only in the `shown` coordinates.

    Two coordinates are shown, unless the system has only one. Each has `side` samples, and
    an even count keeps them off the kinks through the centre.
    """

    window: Box
    anchor: Floats
    shown: list[int]
    side: int = 240

    @classmethod
    def through(cls, anchor: Floats, window: Box) -> Plane:
        """Show the coordinates in which `anchor` is farthest from the window's centre."""
        offset = np.abs(anchor - window.centre) / (window.upper - window.lower)
        return cls(window, anchor, sorted(np.argsort(-offset, kind="stable")[:2].tolist()))

    @cached_property
    def ticks(self) -> list[Floats]:
        """The sampled values of each shown coordinate."""
        lower, upper = self.window.lower, self.window.upper
        return [np.linspace(lower[i], upper[i], self.side) for i in self.shown]

    def with_side(self, side: int) -> Plane:
        return replace(self, side=side)

    def embed(self, points: Floats) -> Floats:
        """Return the states (..., n) with the shown coordinates `points`."""
        states = np.tile(self.anchor, (*points.shape[:-1], 1))
        states[..., self.shown] = points
        return states

    def sample(self, function: Callable[[Floats], np.ndarray]) -> Floats:
        """Evaluate a function of a batch of states on the grid, in parts to save memory."""
        grid = self.embed(np.stack(np.meshgrid(*self.ticks), -1))
        if len(self.shown) == 1:
            return function(grid)
        parts = np.array_split(grid.reshape(-1, len(self.anchor)), 1 + self.side**2 // 2048)
        values = np.concatenate([function(part) for part in parts])
        return values.reshape(self.side, self.side, *values.shape[1:])

    def contours(self, values: Floats, level: float) -> list[Floats]:
        """Return the curves, each (points, 2), on which sampled `values` cross `level`."""
        across, up = self.ticks
        lines = contour_generator(across, up, values, line_type="Separate").lines(level)
        return [np.asarray(line) for line in lines]

    def frame(self, axes: Axes, names: Sequence[str], titled: bool = True) -> None:
        """Set the limits of `axes`, label them with the states' names, and say where a slice is."""
        for axis, index in zip("xy", self.shown, strict=False):
            limits = self.window.lower[index], self.window.upper[index]
            axes.set(**{f"{axis}lim": limits})
            getattr(axes, f"set_{axis}label")(names[index], parse_math=False)
        hidden = [index for index in range(len(self.anchor)) if index not in self.shown]
        if hidden and titled:
            fixed = [f"{names[index]} = {self.anchor[index]:.3g}" for index in hidden[:6]]
            place = ", ".join(fixed + ["..."] * (len(hidden) > 6))
            title = f"slice at {place}; points are projected"
            axes.set_title(title, size=9, wrap=True, parse_math=False)


def padded(box: Box, share: float = 0.05) -> Box:
    """Return `box` with a margin, so that its edges show."""
    margin = share * (box.upper - box.lower)
    return Box(box.lower - margin, box.upper + margin)
