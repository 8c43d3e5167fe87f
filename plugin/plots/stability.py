"""The figures of `verify` and `attraction`: V, the proved set, the simulated basin, runs."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from lyapcert.adapters.files import PathLike
from lyapcert.analyses.attraction.analysis import Attraction
from lyapcert.analyses.system.basin import converges, drawn_into
from lyapcert.analyses.system.linearised import LinearLoop
from lyapcert.analyses.system.simulation import simulate, time_step
from lyapcert.analyses.verification.analysis import Verification
from lyapcert.core.arrays import Bools, Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.lyapunov import decrease, positivity, vanishing_at
from lyapcert.encoders.dynamics import closed_loop
from lyapcert.plots import drawing
from lyapcert.plots.drawing import Plane, canvas, padded, plot_format

_STARTS = 8
_MOST_PAIRED = 6
"""A grid shows the pairs of at most this many states."""
_STEPS_PER_LOOK, _MOST_STEPS = 50, 20_000
_MOST_DOTS = 60
"""Longer discrete trajectories are drawn as lines."""
_ARRIVED = 5e-3
"""A trajectory has arrived within this share of the window."""
_SECONDS, _LEAST_SECONDS = 4.0, 0.3
"""For each of the two simulations: at most the first, and the second even after a timeout."""
_BASIN_STATES = 20_000
_SMALLEST_SHOWN = 0.1
"""A set narrower than this share of the region, in every state, is shown enlarged."""
_SMALLEST_ZOOM = 1e-9


@dataclass(frozen=True)
class Request:
    """The file to write, the states to show if they were chosen, and values for the others."""

    path: PathLike
    shown: list[int] | None
    fixed: dict[int, float]

    @classmethod
    def of(cls, path: PathLike, slice: str | Sequence[str] | None, problem: Problem) -> Request:
        """Check a verb's `plot` and `slice`, such as "theta,omega" or "x,y,theta=0.5"."""
        plot_format(path)
        if slice is None:
            return cls(path, None, {})
        names, shown, fixed = problem.state_names, [], {}
        try:
            for entry in slice.split(",") if isinstance(slice, str) else slice:
                name, equals, value = (word.strip() for word in entry.partition("="))
                if equals:
                    fixed[names.index(name)] = float(np.asarray_chkfinite(float(value)))
                else:
                    shown.append(names.index(name))
        except ValueError, TypeError, AttributeError:
            shown = []
        if not len(shown) == len(set(shown) - fixed.keys()) == min(2, problem.states):
            raise InputError(
                f"slice must name two states of {', '.join(names)}, and may give others a value, "
                f"as in a,b,c=0.5. It is {slice!r}."
            )
        return cls(path, shown, fixed)


@dataclass(frozen=True, eq=False)
class Scene:
    """What a figure shows of a problem and its V.

    Attributes:
        level, box: The proved set, if there is a bounded one. With a disturbance, its trajectories
            end under `floor`.
        counterexample, obstacle: A state that refutes the claim, or that keeps the level down.
        degree: The power of |x - x*|_1 in the condition of positivity.
    """

    problem: Problem
    network: Network
    level: float | None = None
    box: Box | None = None
    floor: float | None = None
    counterexample: Floats | None = None
    obstacle: Floats | None = None
    degree: int = 1

    @classmethod
    def of(cls, problem: Problem, network: Network, result: Verification) -> Scene:
        """Return what `verify` or `attraction` found."""
        scene = cls(problem, network, degree=result.degree or 1)
        if result.counterexample is not None:
            return replace(scene, counterexample=result.counterexample.x)
        if result.verdict != Verdict.PROVED or not result.level:
            return scene
        obstacle = result.obstacle if isinstance(result, Attraction) else None
        place = None if obstacle is None else obstacle.x
        return replace(
            scene, level=result.level, box=result.box, floor=result.floor, obstacle=place
        )

    @cached_property
    def lyapunov(self) -> Graph:
        return vanishing_at(self.network.graph, self.problem.equilibrium)

    @property
    def has_set(self) -> bool:
        return self.box is not None and self.level is not None and self.level < math.inf

    def depth(self, x: Floats) -> Floats:
        """Return a number that is positive in the proved set, and continuous across its edge."""
        assert self.box is not None and self.level is not None
        walls = (1 - np.abs(x - self.box.centre) / self.box.radius).min(1)
        return np.minimum(1 - self.lyapunov(x)[:, 0] / self.level, walls)

    def holds(self, x: Floats) -> Bools:
        """Test the rows of `x` for the proved set."""
        return self.depth(x) >= 0

    def position(self, x: Floats, plane: Plane) -> Floats:
        """Return where states (..., n) are drawn. One state alone is drawn against V."""
        return x[..., plane.shown] if len(plane.shown) > 1 else np.append(x, self.lyapunov(x), -1)

    @cached_property
    def window(self) -> Box:
        """The region, or a box that suits a small set or a counterexample close to x*."""
        centre, region = self.problem.equilibrium, self.problem.region
        if self.has_set and self.box is not None:
            scouts = self.box.sample(np.random.default_rng(0), 4096)
            reach = np.abs(drawn_into(self.holds, scouts, centre) - centre).max(0)
            if region is None or (reach < _SMALLEST_SHOWN * region.radius).all():
                return Box(centre - 1.6 * reach, centre + 1.6 * reach)
        away = np.abs(0.0 if self.counterexample is None else self.counterexample - centre)
        if region is None:
            radius = 1.3 * away.max() or 1.0
            return Box(centre - radius, centre + radius)
        if not 0 < (share := (away / region.radius).max()) < 0.04:
            return padded(region)
        radii = 1.5 * max(share, _SMALLEST_ZOOM) * region.radius
        return Box(centre - radii, centre + radii)


def plot_stability(request: Request, scene: Scene, budget: Budget) -> None:
    """Write the figure: one plane, or above two states a grid of them."""
    problem, planes = scene.problem, _planes(request, scene)
    title = f"{Path(scene.network.name).name} on {Path(problem.name).name}"
    if scene.has_set:
        title = f"Region of attraction: V(x) ≤ {scene.level:.6g}\n{title}"
    rows = max(plane.shown[-1] for plane in planes) if len(planes) > 1 else 1
    if rows > 1:
        title += "\nSlices through x*; trajectories are projected."
        title += " Choose a slice to see the other states." * (rows + 1 < problem.states)
    size = (7.4, 6.8) if scene.has_set else (10.5, 6.2)
    with canvas(request.path, title, size if rows == 1 else (6 + rows, 6 + rows)) as figure:
        if rows > 1:
            grid = figure.add_gridspec(rows, rows)
            panels = [figure.add_subplot(grid[p.shown[1] - 1, p.shown[0]]) for p in planes]
            history = figure.add_subplot(grid[: rows // 2, (rows + 1) // 2 :])
        elif scene.has_set:
            panels, history = [figure.subplots()], None
        else:
            *panels, history = figure.subplots(1, 2, width_ratios=(5, 4))
        starts = [_starts(scene, plane, _STARTS if rows == 1 else 4) for plane in planes]
        times, states, left = _trajectories(scene, np.vstack(starts), _moment(budget))
        owners = np.repeat(np.arange(len(planes)), [len(own) for own in starts])
        basins = _basins(scene, planes, _moment(budget))
        for index, (axes, plane) in enumerate(zip(panels, planes, strict=True)):
            _draw_sets(axes, plane, scene, basins[index], alone=rows == 1)
            _draw_runs(axes, plane, scene, states[:, owners == index], left[owners == index])
            plane.frame(axes, problem.state_names, titled=rows == 1)
            if rows > 1:
                axes.label_outer()
        if history is not None:
            _draw_history(history, scene, times, states, left)


def _moment(budget: Budget) -> Budget:
    return Budget().within(float(np.clip(budget.remaining / 2, _LEAST_SECONDS, _SECONDS)))


def _planes(request: Request, scene: Scene) -> list[Plane]:
    """Return the slices. They pass through the counterexample, if any, and else through x*."""
    witness, size = scene.counterexample, scene.problem.states
    anchor = np.array(scene.problem.equilibrium if witness is None else witness, float)
    anchor[list(request.fixed)] = list(request.fixed.values())
    if request.shown is not None:
        return [Plane(scene.window, anchor, request.shown)]
    if size <= 2 or witness is not None:
        return [Plane.through(anchor, scene.window)]
    pairs = combinations(range(min(size, _MOST_PAIRED)), 2)
    return [Plane(scene.window, anchor, list(pair), side=80) for pair in pairs]


def _basins(scene: Scene, planes: list[Plane], budget: Budget) -> list[Floats | None]:
    """Return 1 where a coarser grid of each plane reaches the proved set; None if time runs out."""
    if not scene.has_set:
        return [None] * len(planes)
    side = 2 * int(math.sqrt(_BASIN_STATES / max(len(planes), 1.5)) / 2)
    grids = np.array([plane.with_side(side).sample(np.asarray) for plane in planes])
    rows, region = grids.reshape(-1, scene.problem.states), scene.problem.region
    good = np.ones(len(rows), bool) if region is None else region.contains(rows)
    good[good] = converges(scene.problem, rows[good], scene.holds, budget)
    return [None] * len(planes) if budget.expired else list(good.reshape(grids.shape[:-1]) * 1.0)


def _draw_sets(axes: Axes, plane: Plane, scene: Scene, basin: Floats | None, alone: bool) -> None:
    problem = scene.problem
    if basin is not None:
        coarse = plane.with_side(len(basin))
        drawing.shade(axes, coarse, basin - 0.5, drawing.GREY, "simulated basin (estimate)", 0.5)
    if scene.has_set:
        depth = plane.sample(scene.depth)
        label = "proved to converge" if scene.floor is None else "proved invariant"
        drawing.shade(axes, plane, depth, drawing.GREEN, label, 0.35)
        drawing.draw_zeros(axes, plane, depth[..., None], color=drawing.GREEN)
    if basin is None:
        failing = _violations(plane, scene)
        drawing.shade(axes, plane, failing, drawing.RED, "a condition fails (sampled)")
    if not scene.has_set or problem.states == 1:
        drawing.draw_values(axes, plane, scene.lyapunov)
    if alone and not scene.has_set:
        drawing.draw_pieces(axes, plane, scene.network.graph)
    if scene.floor is not None:
        excess = plane.sample(scene.lyapunov) - scene.floor
        drawing.draw_zeros(axes, plane, excess, color="k", linestyle=":", label="the final set")
    domains = [mode.domain for mode in problem.modes]
    drawing.draw_outlines(axes, plane, domains, color=drawing.ORANGE, label="mode boundaries")
    drawing.draw_outlines(axes, plane, problem.avoid, color=drawing.RED, label="avoid")
    if problem.region is not None:
        drawing.draw_outlines(axes, plane, [problem.region.polytope], color="k", label="region")


def _violations(plane: Plane, scene: Scene) -> Floats:
    """Sample the nominal loop's worst violation, less a margin so that rounding is not tinted."""
    problem, lyapunov = scene.problem.nominal, scene.lyapunov
    flows = closed_loop(problem)
    falls = [decrease(lyapunov, flow, problem.discrete, problem.eps2 or 0.0) for flow in flows]
    rises = positivity(lyapunov, problem.equilibrium, problem.eps1 or 0.0, scene.degree)

    def worst(x: Floats) -> Floats:
        inside = np.True_ if problem.region is None else problem.region.contains(x)
        outputs = [condition(x) for condition in (rises, *falls)]
        values = [np.where(inside & (y[:, 1:] <= 0).all(1), y[:, 0], -np.inf) for y in outputs]
        return np.max(values, 0) - 1e-12 * np.abs(lyapunov(x)[:, 0])

    return plane.sample(worst)


def _starts(scene: Scene, plane: Plane, count: int) -> Floats:
    """Return states on a ring, then along the proved set's edge, and last any counterexample."""
    angles = 2 * np.pi * (np.arange(count) + 0.25) / count
    circle = np.column_stack([np.cos(angles), np.sin(angles)])[:, : len(plane.shown)]
    window = plane.window
    ring = plane.embed(window.centre[plane.shown] + 0.84 * window.radius[plane.shown] * circle)
    if scene.has_set:
        rays = plane.anchor + np.geomspace(1.5, 1e-3, 400)[:, None, None] * (ring - plane.anchor)
        inside = scene.holds(rays.reshape(-1, ring.shape[1])).reshape(rays.shape[:2])
        edge = rays[inside.argmax(0), np.arange(count)][inside.any(0)]
        return np.vstack([ring[~scene.holds(ring)][:: _STARTS // count], edge])
    return ring if scene.counterexample is None else np.vstack([ring, scene.counterexample])


def _trajectories(scene: Scene, starts: Floats, budget: Budget) -> tuple[Floats, Floats, Bools]:
    """Run until each start has arrived or left. Return the times, the states, and which left."""
    problem, window, flows = scene.problem, scene.window, closed_loop(scene.problem)
    allowed = problem.region or padded(window, 1.5)
    times, states, rng = [np.zeros(1)], [starts[None]], np.random.default_rng(0)
    going, longest = allowed.contains(starts), math.inf
    with suppress(
        InputError
    ):  # Runge-Kutta's steps must resolve the fastest mode, if there is one.
        longest = 2 / np.abs(LinearLoop.of(problem, window).exponents).max()
    while going.any() and len(states) * _STEPS_PER_LOOK < _MOST_STEPS and not budget.expired:
        x = states[-1][-1][going]
        dt = (
            None if problem.discrete else min(2 * time_step(flows, x, problem.equilibrium), longest)
        )
        run = simulate(flows, x, _STEPS_PER_LOOK, dt=dt, seed=rng).states[1:]
        near = (np.abs(run - problem.equilibrium) < _ARRIVED * window.radius).all(-1)
        if scene.floor is not None:
            near |= scene.lyapunov(run)[..., 0] <= scene.floor / 2
        over = np.logical_or.accumulate(near | ~allowed.contains(run))
        run[1:][over[:-1]] = np.nan
        states.append(np.full((_STEPS_PER_LOOK, *starts.shape), np.nan))
        states[-1][:, going] = run
        times.append(times[-1][-1] + (dt or 1.0) * np.arange(1, _STEPS_PER_LOOK + 1))
        going[going] = ~over[-1]
    paths = np.concatenate(states)
    left = (np.isfinite(paths).all(-1) & ~allowed.contains(paths)).any(0)
    return np.concatenate(times), paths, left


def _draw_runs(axes: Axes, plane: Plane, scene: Scene, states: Floats, left: Bools) -> None:
    paths = scene.position(states, plane)
    discrete = scene.problem.discrete and bool(np.isnan(states[_MOST_DOTS:]).all())
    if not left.all():
        drawing.draw_paths(axes, paths[:, ~left], discrete)
    if left.any():
        label = "leaves the region" if scene.problem.region else "leaves the figure"
        drawing.draw_paths(axes, paths[:, left], discrete, color=drawing.PURPLE, label=label)
        last = np.isfinite(states).all(-1).sum(0)[left] - 2
        axes.plot(*paths[last.clip(0), left].T, "x", color=drawing.PURPLE, markersize=7)
    axes.plot(*scene.position(scene.problem.equilibrium, plane), "k+", ms=10, label="equilibrium")
    if scene.counterexample is not None:
        place = scene.position(scene.counterexample, plane)
        axes.plot(*place, "X", color=drawing.RED, ms=11, label="counterexample")
    if scene.obstacle is not None and scene.problem.states <= 2:
        place = scene.position(scene.obstacle, plane)
        axes.plot(*place, "X", color=drawing.RED, ms=9, label="what limits the level")


def _draw_history(axes: Axes, scene: Scene, times: Floats, states: Floats, left: Bools) -> None:
    values = scene.lyapunov(states)[..., 0]
    for runs, color in ((left, drawing.PURPLE), (~left, drawing.BLUE)):
        axes.plot(times, values[:, runs], color=color, linewidth=0.8)
    if scene.counterexample is not None:
        axes.plot(times, values[:, -1], color=drawing.RED, label="from the counterexample")
    if scene.has_set and scene.level is not None:
        axes.set_ylim(0, 2 * scene.level)
    axes.set(xlabel="step" if scene.problem.discrete else "time", ylabel="V along the trajectories")
    axes.grid(alpha=0.3)
