"""What every figure needs: a canvas without pyplot's global state, a plane, and layers to draw.

With one state, a curve on the plane becomes a vertical line.
"""

import io
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from contourpy import contour_generator
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from lyapcert.adapters.files import PathLike, write_atomically
from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.sets import Box, Polytope

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
BLUE, GREEN, ORANGE, RED, GREY = "#0072b2", "#009e73", "#e69f00", "#d7191c", "#bbbbbb"
PURPLE = "#a05195"

_LETTERS_PER_INCH = 9
_MOST_KINKS = 200
"""With more units than this, the edges of the pieces would only blacken the figure."""


def plot_format(path: PathLike) -> str:
    """Return the format that the suffix of `path` names. A verb calls this before its work."""
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        choices = ", ".join(f".{name}" for name in FORMATS)
        raise InputError(f"{path}: the name of a plot must end in one of {choices}.")
    return suffix


@contextmanager
def canvas(path: PathLike, title: str, size: tuple[float, float] = (7, 6.5)) -> Iterator[Figure]:
    """Yield a figure to draw on, then add a legend of what has a label and write it to `path`."""
    suffix = plot_format(path)
    figure = Figure(size, dpi=130, layout="constrained")
    # Titles hold file names, which may have dollar signs or bytes that are not text.
    lines = title.encode(errors="replace").decode().splitlines()
    wrapped = "\n".join(textwrap.fill(line, int(_LETTERS_PER_INCH * size[0])) for line in lines)
    figure.suptitle(wrapped, parse_math=False, usetex=False)
    with np.errstate(all="ignore"):
        yield figure
        entries = {
            label: handle
            for axes in figure.axes
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(
            entries.values(),
            entries,
            loc="outside lower center",
            ncols=int(size[0] / 2.3),
            frameon=False,
        )
        image = io.BytesIO()
        figure.savefig(image, format=suffix)
    write_atomically(path, image.getvalue())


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
            axes.set_title(textwrap.fill(title), size=9, parse_math=False)


def padded(box: Box, share: float = 0.05) -> Box:
    """Return `box` with a margin, so that its edges show."""
    margin = share * (box.upper - box.lower)
    return Box(box.lower - margin, box.upper + margin)


def draw_zeros(axes: Axes, plane: Plane, values: Floats, **style: Any) -> None:
    """Draw where each of the sampled functions `values[..., i]` changes sign."""
    functions = np.moveaxis(values, -1, 0)
    if len(plane.shown) == 1:
        edges = np.diff(functions > 0).any(0)
        middles = (plane.ticks[0][1:] + plane.ticks[0][:-1])[edges] / 2
        lines = [np.array([[x, 0], [x, 1]]) for x in middles]
        style["transform"] = axes.get_xaxis_transform()
    else:
        lines = [line for function in functions for line in plane.contours(function, 0.0)]
    if lines:
        axes.add_collection(LineCollection(lines, **style), autolim=False)


def shade(
    axes: Axes, plane: Plane, values: Floats, color: str, label: str, alpha: float = 0.2
) -> None:
    """Tint the states at which the sampled `values` are positive."""
    positive = values > 0
    if not positive.any():
        return
    if len(plane.shown) == 1:
        height = axes.get_xaxis_transform()
        axes.fill_between(
            plane.ticks[0], 0, 1, positive, color=color, alpha=alpha, transform=height
        )
    else:
        finite = np.nan_to_num(values, nan=-1.0).clip(-1e30, 1e30)
        axes.contourf(*plane.ticks, finite, levels=[0, 1e31], colors=[color], alpha=alpha)
    axes.fill([], [], color=color, alpha=alpha, label=label)


def draw_values(axes: Axes, plane: Plane, lyapunov: Graph) -> None:
    """Draw the level sets of V or, with one state, its graph."""
    values = plane.sample(lyapunov)[..., 0]
    if len(plane.shown) == 1:
        axes.plot(plane.ticks[0], values, color=GREEN, label="V")
        axes.set_ylabel("V")
        return
    levels = np.nanquantile(values, np.linspace(0.1, 0.95, 7) ** 2)
    draw_zeros(axes, plane, values[..., None] - levels, color=GREEN, label="level sets of V")


def draw_pieces(axes: Axes, plane: Plane, lyapunov: Graph) -> None:
    """Draw where the units of V bend."""
    if not 0 < lyapunov.kinks <= _MOST_KINKS:
        return
    inputs = plane.sample(lambda x: lyapunov.trace(x)[0][lyapunov.kink_signals].T)
    draw_zeros(axes, plane, inputs, color=GREY, linewidth=0.6, zorder=1, label="pieces of V")


def draw_outlines(axes: Axes, plane: Plane, sets: Sequence[Polytope], **style: Any) -> None:
    """Draw the boundaries of the slices of `sets`."""
    states = plane.sample(np.asarray)
    for part in sets:
        if len(part.q):
            excess = (states @ part.P.T - part.q).max(-1)
            draw_zeros(axes, plane, excess[..., None], **style)


def draw_paths(axes: Axes, paths: Floats, discrete: bool, **style: Any) -> None:
    """Draw trajectories (steps, batch, 2): a dot for each discrete step, a ring at each start."""
    style = {"color": BLUE, "linewidth": 0.3 if discrete else 0.8, "label": "trajectories", **style}
    axes.plot(paths[..., 0], paths[..., 1], marker="." if discrete else "", markersize=3, **style)
    axes.plot(*paths[0].T, "o", color=style["color"], markersize=4, fillstyle="none")
