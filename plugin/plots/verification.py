"""The figure of `verify`: V on the state space, and V along trajectories."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from lyapcert.adapters.files import PathLike
from lyapcert.analyses.system.simulation import simulate, time_step
from lyapcert.core.arrays import Floats
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.lyapunov import decrease, positivity, vanishing_at
from lyapcert.encoders.dynamics import Flow, closed_loop
from lyapcert.plots import layers
from lyapcert.plots.canvas import canvas
from lyapcert.plots.plane import Plane, padded

_STARTS = 6
_STEPS = 1000
_SMALLEST_ZOOM = 1e-9


def plot_verification(
    path: PathLike, problem: Problem, network: Network, counterexample_x: ArrayLike | None = None
) -> None:
    """Write the figure to `path`. Above two states it is a slice through the counterexample."""
    witness = None if counterexample_x is None else np.asarray(counterexample_x, float)
    anchor = problem.equilibrium if witness is None else witness
    plane = Plane.through(anchor, _window(problem, anchor))
    lyapunov, flows = vanishing_at(network.graph, problem.equilibrium), closed_loop(problem)
    title = f"{Path(network.name).name} on {Path(problem.name).name}"
    with canvas(path, title, (10.5, 6.2)) as figure:
        space, history = figure.subplots(1, 2, width_ratios=(5, 4))
        layers.draw_values(space, plane, lyapunov)
        layers.draw_pieces(space, plane, network.graph)
        draw_problem(space, plane, problem)
        violation = violations(plane, problem, lyapunov, flows)
        layers.shade(space, plane, violation, layers.RED, "a condition fails (sampled)")

        def position(x: Floats) -> Floats:
            return x[..., plane.shown] if problem.states > 1 else np.append(x, lyapunov(x), -1)

        times, states = trajectories(problem, flows, plane, _starts(plane, witness))
        layers.draw_paths(space, position(states), problem.discrete)
        _draw_history(history, times, lyapunov(states)[..., 0], problem, witness is not None)
        space.plot(*position(problem.equilibrium), "k+", markersize=10, label="equilibrium")
        if witness is not None:
            space.plot(*position(witness), "X", color=layers.RED, ms=11, label="counterexample")
        plane.frame(space)


def _window(problem: Problem, anchor: Floats) -> Box:
    """Return the region, or a smaller box where the counterexample would merge with x*."""
    centre = problem.equilibrium
    if problem.region is None:
        radius = 1.3 * np.abs(anchor - centre).max() or 1.0
        return Box(centre - radius, centre + radius)
    extent = problem.region.upper - problem.region.lower
    share = (np.abs(anchor - centre) / extent).max()
    if not 0 < share < 0.02:
        return padded(problem.region)
    radii = 1.5 * max(share, _SMALLEST_ZOOM) * extent
    return Box(centre - radii, centre + radii)


def draw_problem(axes: Axes, plane: Plane, problem: Problem) -> None:
    """Draw the boundaries of the modes and of the region."""
    domains = [mode.domain for mode in problem.modes]
    layers.draw_outlines(axes, plane, domains, color=layers.ORANGE, label="mode boundaries")
    if problem.region is not None:
        layers.draw_outlines(axes, plane, [problem.region.polytope], color="k", label="region")


def violations(plane: Plane, problem: Problem, lyapunov: Graph, flows: Sequence[Flow]) -> Floats:
    """Sample the worst violation, less a margin so that rounding at a tie is not tinted."""
    conditions = [positivity(lyapunov, problem.equilibrium, problem.eps1 or 0.0)]
    conditions += [decrease(lyapunov, f, problem.discrete, problem.eps2 or 0.0) for f in flows]

    def worst(x: Floats) -> Floats:
        inside = np.True_ if problem.region is None else problem.region.contains(x)
        outputs = [condition(x) for condition in conditions]
        values = [np.where(inside & (y[:, 1:] <= 0).all(1), y[:, 0], -np.inf) for y in outputs]
        return np.max(values, 0) - 1e-12 * np.abs(lyapunov(x)[:, 0])

    return plane.sample(worst)


def _starts(plane: Plane, witness: Floats | None) -> Floats:
    """Return states on a ring, and then the counterexample, if any."""
    angles = 2 * np.pi * (np.arange(_STARTS) + 0.25) / _STARTS
    circle = np.column_stack([np.cos(angles), np.sin(angles)])[:, : len(plane.shown)]
    extent = plane.window.upper - plane.window.lower
    starts = plane.embed(plane.window.centre[plane.shown] + 0.42 * extent[plane.shown] * circle)
    return starts if witness is None else np.vstack([starts, witness])


def trajectories(
    problem: Problem, flows: Sequence[Flow], plane: Plane, starts: Floats
) -> tuple[Floats, Floats]:
    """Return the times and states of runs, for as long as one is in sight and away from x*."""
    extent = plane.window.upper - plane.window.lower
    dt = None if problem.discrete else time_step(flows, starts, problem.equilibrium)
    states = simulate(flows, starts, _STEPS, dt=dt).states
    distance = (np.abs(states - problem.equilibrium) / extent).max(-1)
    states[distance > 2] = np.nan
    moving = np.flatnonzero(((distance > 5e-3) & (distance <= 2)).any(1))
    states = states[: moving.max(initial=0) + 2]
    return np.arange(len(states), dtype=np.float64) * (dt or 1.0), states


def _draw_history(
    axes: Axes, times: Floats, values: Floats, problem: Problem, refuted: bool
) -> None:
    axes.plot(times, values, color=layers.BLUE, linewidth=0.8)
    if refuted:
        axes.plot(times, values[:, -1], color=layers.RED, label="from the counterexample")
    axes.set(xlabel="step" if problem.discrete else "time", ylabel="V along the trajectories")
    axes.grid(alpha=0.3)
