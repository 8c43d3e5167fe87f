"""The things that figures draw on a plane. With one state, a curve becomes a vertical line."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from lyapcert.core.arrays import Floats
from lyapcert.core.graph import Graph
from lyapcert.core.sets import Polytope
from lyapcert.plots.plane import Plane

BLUE, GREEN, ORANGE, RED, GREY = "#0072b2", "#009e73", "#e69f00", "#d7191c", "#bbbbbb"
PURPLE = "#a05195"

_MOST_KINKS = 200
"""With more units than this, the edges of the pieces would only blacken the figure."""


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
