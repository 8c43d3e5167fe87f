"""Reachable sets over simulations: projected on the first two states, and against time."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lyapcert.adapters.files import PathLike
from lyapcert.adapters.highs import solve_lp
from lyapcert.analyses.reach.report import Reachability
from lyapcert.core.arrays import Floats
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box, Polytope
from lyapcert.plots.canvas import canvas
from lyapcert.plots.layers import BLUE, GREEN, GREY, ORANGE, RED, draw_paths
from lyapcert.plots.plane import Plane

_MOST_SETS = 40
_MOST_PANELS = 6
_SHADOW_FACES = 32


def plot_reach(path: PathLike, problem: Problem, result: Reachability) -> None:
    """Write the figure of `result` to `path`."""
    if problem.initial is None:
        raise ValueError("a problem with no initial set has no reachable sets")
    size, boxes = problem.states, [problem.initial, *result.boxes]
    panels = [] if size == 2 else [str(i) for i in range(min(size, _MOST_PANELS))]
    layout: Any = [["plane"] * (size > 1) + [panel] for panel in panels] or [["plane"]]
    title = f"{Path(problem.name).name}: {result.verdict}"
    with canvas(path, title, (11, 6.5) if size > 2 else (7, 6.5)) as figure:
        axes = figure.subplot_mosaic(layout)
        if size > 1:
            _draw_plane(axes["plane"], problem, result, boxes)
        for panel in panels:
            _draw_history(axes[panel], int(panel), result, boxes)
            axes[panel].tick_params(labelbottom=panel == panels[-1])
        if panels:
            axes[panels[-1]].set_xlabel("step")


def _draw_plane(axes: Axes, problem: Problem, result: Reachability, boxes: list[Box]) -> None:
    corners = np.array([(box.lower, box.upper) for box in boxes]).reshape(-1, problem.states)
    margin = 0.15 * np.ptp(corners, axis=0)
    margin = np.where(margin > 0, margin, np.maximum(0.1 * np.abs(corners[0]), 0.1))
    window = Box(corners.min(0) - margin, corners.max(0) + margin)

    def fill(polytope: Polytope, colour: str, label: str) -> None:
        if len(outline := _shadow(polytope, window)):
            axes.fill(*outline.T, facecolor=(colour, 0.2), edgecolor=colour, label=label)

    for obstacle in problem.avoid:
        fill(obstacle, RED, "avoid")
    if problem.goal is not None:
        fill(problem.goal, GREEN, "goal")
    fill(boxes[0].polytope, GREY, "initial set")
    shown = np.unique(np.linspace(1, len(result.sets), _MOST_SETS).round().astype(int))
    for step in shown if result.sets else ():
        fill(result.sets[step - 1], BLUE, "proved sets")
    points = result.simulations[shown, :, :2].reshape(-1, 2)
    axes.plot(*points.T, ".", color="black", markersize=1, alpha=0.5, label="simulations")
    if result.counterexample is not None:
        states = result.counterexample.states[:, None, :2]
        draw_paths(axes, states, True, color=ORANGE, linewidth=1.5, label="counterexample")
    Plane(window, window.centre, [0, 1]).frame(axes, problem.state_names)
    axes.set_title("projection" if problem.states > 2 else "", size=9)


def _draw_history(axes: Axes, state: int, result: Reachability, boxes: list[Box]) -> None:
    lower, upper = np.array([(box.lower[state], box.upper[state]) for box in boxes]).T
    steps = np.arange(len(boxes))
    axes.fill_between(steps, lower, upper, color=(BLUE, 0.2), edgecolor=BLUE, label="proved sets")
    runs = result.simulations[: len(boxes), :30, state]
    axes.plot(runs, color="black", linewidth=0.3, alpha=0.5, label="simulations")
    if result.counterexample is not None:
        axes.plot(result.counterexample.states[:, state], color=ORANGE, label="counterexample")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylabel(f"$x_{{{state + 1}}}$")


def _shadow(polytope: Polytope, window: Box) -> Floats:
    """Return the corners of the part of `polytope` in `window`, seen along the other states."""
    size = len(window.lower)
    if size > 2:
        angles = np.linspace(0, 2 * np.pi, _SHADOW_FACES, endpoint=False)
        views = np.column_stack([np.cos(angles), np.sin(angles)]) @ np.eye(2, size)
        views /= window.upper - window.lower
        solve = partial(solve_lp, lower=window.lower, upper=window.upper)
        tips = [solve(view, polytope.P, polytope.q).x for view in views]
        return np.array([tip[:2] for tip in tips if tip is not None])
    (left, bottom), (right, top) = window.lower, window.upper
    corners = np.array([[left, bottom], [right, bottom], [right, top], [left, top]])
    for row, limit in zip(polytope.P, polytope.q, strict=True):
        corners = _clipped(corners, corners @ row - limit)
    return corners


def _clipped(corners: Floats, heights: Floats) -> Floats:
    """Return the part of a convex polygon on which an affine function is at most zero."""
    kept = []
    following = zip(np.roll(corners, -1, axis=0), np.roll(heights, -1), strict=True)
    for start, height, (end, next_height) in zip(corners, heights, following, strict=True):
        if height <= 0:
            kept.append(start)
        if (height <= 0) != (next_height <= 0):
            kept.append(start + (end - start) * height / (height - next_height))
    return np.reshape(kept, (-1, 2))
