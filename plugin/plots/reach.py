"""Reachable sets over simulations: projected on the first two states, and each against time."""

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
from lyapcert.plots.drawing import BLUE, GREEN, GREY, ORANGE, RED, Plane, canvas, draw_paths

_MOST_SETS = 40
_MOST_PANELS = 6
_MOST_POINTS = 150
_MOST_LINES = 20
_SHADOW_FACES = 32
_WIDEST = 5
"""How many times the extent of the simulations the figure may show."""


def plot_reach(path: PathLike, problem: Problem, result: Reachability) -> None:
    """Write the figure of `result` to `path`."""
    if problem.initial is None:
        raise ValueError("a problem with no initial set has no reachable sets")
    size, boxes = problem.states, [problem.initial, *result.boxes]
    window = _window(boxes, result)
    panels = [str(state) for state in range(min(size, _MOST_PANELS))]
    layout: Any = [["plane"] * (size > 1) + [panel] for panel in panels]
    title = f"{Path(problem.name).name}: {result.verdict}"
    with canvas(path, title, (11, 7 if size > 3 else 5.5)) as figure:
        axes = figure.subplot_mosaic(layout)
        if size > 1:
            _draw_plane(axes["plane"], problem, result, window)
        for panel in panels:
            _draw_history(axes[panel], int(panel), problem, result, boxes, window)
            axes[panel].tick_params(labelbottom=panel == panels[-1])
        axes[panels[-1]].set_xlabel("step")


def _window(boxes: list[Box], result: Reachability) -> Box:
    """Return the states to show. Sets that diverge must not shrink the simulations to a dot."""
    runs = result.simulations[np.isfinite(result.simulations).all(-1)]
    seen = Box.around(runs)
    corners = np.array([(box.lower, box.upper) for box in boxes]).reshape(-1, runs.shape[1])
    limit = _WIDEST * np.where(seen.radius > 0, seen.radius, np.inf)
    corners = np.vstack([corners.clip(seen.centre - limit, seen.centre + limit), runs])
    width = np.ptp(corners, axis=0)
    margin = np.where(width > 0, 0.4 * width, np.maximum(0.1 * np.abs(corners[0]), 0.1))
    return Box(corners.min(0) - margin, corners.max(0) + margin)


def _draw_plane(axes: Axes, problem: Problem, result: Reachability, window: Box) -> None:
    def fill(polytope: Polytope, colour: str, label: str, alpha: float = 0.2) -> None:
        if len(outline := _shadow(polytope, window)):
            axes.fill(*outline.T, facecolor=(colour, alpha), edgecolor=colour, lw=0.7, label=label)

    shown = np.unique(np.linspace(1, len(result.sets), _MOST_SETS).round().astype(int))
    if len(result.sets) > _MOST_SETS:  # A long run moves most in its first steps.
        shown = np.unique(np.geomspace(1, len(result.sets), _MOST_SETS // 2).round().astype(int))
    for step in shown if result.sets else ():
        fill(result.sets[step - 1], BLUE, "proved sets", min(0.2, 1.5 / len(shown)))
    for obstacle in problem.avoid:
        fill(obstacle, RED, "avoid")
    if problem.goal is not None:
        fill(problem.goal, GREEN, "goal")
    if problem.initial is not None:
        fill(problem.initial.polytope, GREY, "initial set", 0.3)
    points = result.simulations[shown, :_MOST_POINTS, :2].reshape(-1, 2)
    axes.plot(*points.T, ".", color="black", markersize=1, alpha=0.5, label="simulations")
    if result.counterexample is not None:
        states = result.counterexample.states[:, None, :2]
        draw_paths(axes, states, True, color=ORANGE, linewidth=1.5, label="counterexample")
    Plane(window, window.centre, [0, 1]).frame(axes, problem.state_names)
    axes.set_title("projection" if problem.states > 2 else "", size=9)


def _draw_history(
    axes: Axes, state: int, problem: Problem, result: Reachability, boxes: list[Box], window: Box
) -> None:
    """An obstacle is a band if it limits this state alone, and else dotted lines at its extent."""
    lower, upper = np.array([(box.lower[state], box.upper[state]) for box in boxes]).T
    steps, last = np.arange(len(boxes)), len(result.simulations) - 1
    axes.fill_between(steps, lower, upper, color=(BLUE, 0.2), edgecolor=BLUE, label="proved sets")
    runs = result.simulations[:, : _MOST_LINES if last < 1000 else 3, state]
    axes.plot(runs, color="black", linewidth=0.3, alpha=0.5, label="simulations")
    for obstacle in problem.avoid[:_MOST_SETS]:
        if obstacle.P[:, state].any() and len(ends := _extent(obstacle, state, window)):
            if np.delete(obstacle.P, state, axis=1).any():
                label = "extent of an obstacle"
                axes.hlines(ends, 0, last, color=RED, linestyle=":", linewidth=1, label=label)
            else:
                axes.axhspan(*ends, facecolor=(RED, 0.2), edgecolor=RED, label="avoid")
    goal = problem.goal
    if goal is not None and goal.P[:, state].any() and len(ends := _extent(goal, state, window)):
        axes.plot([last] * 2, ends, color=GREEN, linewidth=5, solid_capstyle="butt", label="goal")
    if result.counterexample is not None:
        axes.plot(result.counterexample.states[:, state], color=ORANGE, label="counterexample")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlim=(0, 1.02 * last), ylim=(window.lower[state], window.upper[state]))
    axes.set_ylabel(problem.state_names[state], parse_math=False)


def _extent(polytope: Polytope, state: int, window: Box) -> Floats:
    """Return the least and the largest value of `state` on the part of `polytope` in `window`."""
    along = np.eye(len(window.lower))[state]
    return _tips(polytope, np.array([along, -along]), window)[:, state]


def _tips(polytope: Polytope, views: Floats, window: Box) -> Floats:
    """Return the furthest state along each of `views`, or none if the set misses `window`."""
    solve = partial(solve_lp, lower=window.lower, upper=window.upper)
    tips = [solve(view, polytope.P, polytope.q).x for view in views]
    return np.reshape([tip for tip in tips if tip is not None], (-1, views.shape[1]))


def _shadow(polytope: Polytope, window: Box) -> Floats:
    """Return the corners of the part of `polytope` in `window`, seen along the other states."""
    size = len(window.lower)
    if size > 2:
        angles = np.linspace(0, 2 * np.pi, _SHADOW_FACES, endpoint=False)
        views = np.column_stack([np.cos(angles), np.sin(angles)]) @ np.eye(2, size)
        return _tips(polytope, views / (window.upper - window.lower), window)[:, :2]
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
