"""The figure of `attraction`: the proved set, trajectories from its edge, and what limits it."""

from pathlib import Path

import numpy as np

from lyapcert.adapters.files import PathLike
from lyapcert.analyses.attraction.analysis import Attraction
from lyapcert.analyses.verification.sampling import Outline
from lyapcert.core.arrays import Floats
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box
from lyapcert.plots import layers
from lyapcert.plots.canvas import canvas
from lyapcert.plots.plane import Plane, padded
from lyapcert.plots.verification import draw_problem, plot_verification, trajectories, violations

_STARTS = 10
_SMALLEST_SHOWN = 0.15
"""A set narrower than this share of the region is shown enlarged."""


def plot_attraction(path: PathLike, problem: Problem, network: Network, result: Attraction) -> None:
    """Write the figure to `path`. Above two states it is a slice through x*.

    Where there is no bounded set to show, it is the figure of `verify`.
    """
    centred, box, level = result.centred, result.box, result.level
    if centred is None or box is None or level is None:
        found = result.counterexample
        plot_verification(path, problem, network, None if found is None else found.x)
        return
    lyapunov, x = centred.lyapunov, problem.equilibrium
    plane = Plane(_window(problem, lyapunov, box, level), x, list(range(problem.states))[:2])

    def margin(states: Floats) -> Floats:
        return np.where(box.contains(states), level - lyapunov(states)[:, 0], -level)

    def position(states: Floats) -> Floats:
        return states[..., :2] if len(x) > 1 else np.append(states, lyapunov(states), -1)

    title = f"Region of attraction: V(x) ≤ {level} for {Path(network.name).name}"
    with canvas(path, title, (6.8, 6.2)) as figure:
        axes = figure.subplots()
        inside = plane.sample(margin)
        failing = violations(plane, problem, lyapunov, centred.flows)
        layers.shade(axes, plane, inside, layers.GREEN, "proved to converge")
        layers.shade(axes, plane, failing, layers.RED, "a condition fails (sampled)")
        if len(x) == 1:
            layers.draw_values(axes, plane, lyapunov)
        layers.draw_zeros(axes, plane, inside[..., None], color=layers.GREEN)
        draw_problem(axes, plane, problem)
        _, states = trajectories(problem, centred.flows, plane, _edge(plane, inside))
        layers.draw_paths(axes, position(states), problem.discrete)
        axes.plot(*position(x), "k+", markersize=10, label="equilibrium")
        if result.obstacle is not None:
            axes.plot(*position(result.obstacle.x), "X", color=layers.RED, ms=9, label="the limit")
        plane.frame(axes)


def _window(problem: Problem, lyapunov: Graph, box: Box, level: float) -> Box:
    """Return the region, or a box around the set where there is none or the set is small."""
    extent, region = Outline.of(lyapunov, problem.equilibrium, box, level).extent, problem.region
    if region is not None:
        widths = (extent.upper - extent.lower) / (region.upper - region.lower)
        if widths[:2].max() > _SMALLEST_SHOWN:
            return padded(region)
    return padded(extent, 0.3)


def _edge(plane: Plane, inside: Floats) -> Floats:
    """Return states of the set that are spread along its edge."""
    grid, centre = plane.sample(np.asarray)[inside > 0], plane.anchor
    if not len(grid):
        return centre[None]
    offsets = (grid - centre)[:, plane.shown]
    offsets /= np.abs(offsets).max(0)
    sectors = np.round(np.angle(offsets @ [1, 1j][: len(plane.shown)]) * 4 * _STARTS / (2 * np.pi))
    lengths = np.linalg.norm(offsets, axis=1)
    chosen = [sector for sector in np.unique(sectors) if sector % 4 == 0]
    return grid[[np.argmax(lengths * (sectors == sector)) for sector in chosen]]
