"""Falsification: finding a trajectory into an unsafe set, and confirming it with rounding.

Random runs come first. Random disturbances stay far from the worst ones, so the most threatening
runs then follow their adjoint gradients, by the Frank-Wolfe method.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.reach.system import ReachProblem, run
from lyapcert.analyses.system.simulation import Trajectories
from lyapcert.core.arrays import Floats, Ints, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.derivatives import Linearisation
from lyapcert.core.query import Query
from lyapcert.core.rational import evaluate_exactly, rationals
from lyapcert.core.sets import Box
from lyapcert.encoders.trajectories import UnsafeSet, trajectory_query
from lyapcert.engines.bounds.zonotopes import Zonotopes, image
from lyapcert.engines.exact import replay

_REPLAYS = 3
_LONGEST_EXACT = 64
"""Fractions lengthen at every step, so a longer run is first tried with bounded rounding."""
_LONGEST_REPLAY = 1000
_CLIMBERS = 16
_STEP_SIZES = (1.0, 1.0, 1.0, 0.5, 0.3, 0.1, 0.03, 0.01)
"""In each round of the ascent, the share of the way to the corner that the gradient points at."""


@dataclass(frozen=True, eq=False)
class UnsafeTrajectory:
    """A trajectory that enters the obstacle `avoid[obstacle]`, or misses the goal, at `step`.

    Attributes:
        x, x_exact: Its start, as the nearest floats and as fractions.
        states: (step + 1, n), its states in float64.
        modes: (step,), the mode of each step.
        disturbances, disturbances_exact: (step, n), if the system has any.
        parameters: The (step,) values of each parameter that has a range.
        exact: It was replayed in exact arithmetic, rather than enclosed with its rounding.
    """

    condition: str
    obstacle: int | None
    step: int
    x: Floats
    x_exact: Rationals
    states: Floats
    modes: Ints
    disturbances: Floats | None
    disturbances_exact: Rationals | None
    parameters: dict[str, Floats] | None
    exact: bool

    @classmethod
    def of(
        cls,
        system: ReachProblem,
        unsafe: UnsafeSet,
        states: Rationals,
        modes: Sequence[int],
        w: Rationals,
        exact: bool = True,
    ) -> UnsafeTrajectory:
        rounded, disturbances = states.astype(float), system.disturbances_in(w)
        return cls(
            condition=unsafe.condition,
            obstacle=unsafe.index,
            step=len(modes),
            x=rounded[0],
            x_exact=states[0],
            states=rounded,
            modes=np.array(modes, np.int64),
            disturbances=None if disturbances is None else disturbances.astype(float),
            disturbances_exact=disturbances,
            parameters=dict(zip(system.problem.range_names, w.T.astype(float), strict=False))
            or None,
            exact=exact,
        )


def query_along(
    system: ReachProblem, unsafe: UnsafeSet, modes: Sequence[int], inputs: Box
) -> Query:
    """Ask whether the trajectories with these `modes` and `inputs` all end outside `unsafe`."""
    return trajectory_query(unsafe, [system.flows[m] for m in modes], inputs)


def unfold(
    system: ReachProblem,
    unsafe: UnsafeSet,
    modes: Sequence[int],
    inputs: Rationals,
    exact: bool = True,
) -> UnsafeTrajectory:
    """Return the trajectory of a witness to `query_along`."""
    states, w = [inputs[: system.states]], system.w_in(inputs, len(modes))
    exact = exact and not any(system.flows[mode].field.smooth for mode in modes)
    for mode, own in zip(modes, w, strict=True):
        field, arguments = system.flows[mode].field, np.append(states[-1], own)
        states.append(evaluate_exactly(field, arguments) if exact else field(arguments))
    return UnsafeTrajectory.of(system, unsafe, np.array(states, object), modes, w, exact)


def suspects(unsafe: UnsafeSet, states: Floats) -> Iterator[tuple[int, int]]:
    """Yield a few (step, run) at which simulated `states` seem to lie in `unsafe`, early first."""
    depths = _depths(unsafe, states)
    deepest = depths.max(1)
    for row in np.flatnonzero(deepest >= 0 if unsafe.inside else deepest > 0)[:_REPLAYS]:
        yield int(unsafe.steps[row]), int(depths[row].argmax())


def _depths(unsafe: UnsafeSet, states: Floats) -> Floats:
    return np.nan_to_num(unsafe.depth(states[unsafe.steps]), nan=-np.inf)


def confirm(
    system: ReachProblem, unsafe: UnsafeSet, runs: Trajectories, budget: Budget
) -> UnsafeTrajectory | None:
    """Return one of `runs` that enters `unsafe` in real arithmetic too."""
    for step, row in suspects(unsafe, runs.states):
        modes = runs.modes[:step, row].tolist()
        inputs = np.append(runs.states[0, row], runs.w[:step, row])
        smooth = any(system.flows[mode].field.smooth for mode in modes)
        enclose = smooth or step > _LONGEST_EXACT
        if enclose and _is_enclosed_in(unsafe, system, modes, inputs, budget):
            return unfold(system, unsafe, modes, rationals(inputs), exact=False)
        if smooth or step > _LONGEST_REPLAY or (enclose and budget.expired):
            continue
        if replay(query_along(system, unsafe, modes, system.inputs(step)), inputs):
            return unfold(system, unsafe, modes, rationals(inputs))
    return None


def _is_enclosed_in(
    unsafe: UnsafeSet, system: ReachProblem, modes: Sequence[int], inputs: Floats, budget: Budget
) -> bool:
    """Whether enclosures show that the trajectory can take `modes`, and then lies in `unsafe`."""
    stored = [domain for _, domain in system.problem.plants]
    x = Zonotopes.of_points(inputs[: system.states, None])
    for mode, w in zip(modes, system.w_in(inputs, len(modes)), strict=True):
        if budget.expired or not x.placed(stored[mode])[1].all():
            return False
        x, _ = image(system.flows[mode].field, x.beside(Zonotopes.of_points(w[:, None]), 0))
        x = x.reduced(0, 2 * system.states)
    meets, within = np.hstack([x.placed(part) for part in unsafe.sets])
    return bool(within.all() if unsafe.inside else not meets.any())


def ascend(
    system: ReachProblem, unsafe: UnsafeSet, runs: Trajectories, budget: Budget
) -> UnsafeTrajectory | None:
    """Steer the most threatening `runs`, by start and w, into an obstacle or off a goal."""
    (target,), size = unsafe.sets, system.states
    depths = _depths(unsafe, runs.states)
    chosen = np.resize(np.argsort(-depths.max(0)), _CLIMBERS)
    # Half of them aim at the last step, which leaves the disturbance the most time to act.
    climbers = np.arange(_CLIMBERS)
    ends = unsafe.steps[np.where(climbers % 2, depths[:, chosen].argmax(0), -1)]
    last = int(unsafe.steps[-1])
    states, modes, w = runs.states[:, chosen], runs.modes[:last, chosen], runs.w[:last, chosen]
    for share in _STEP_SIZES:
        faces = (states[ends, climbers] @ target.P.T - target.q).argmax(1)
        if not unsafe.inside:
            faces = np.where(climbers % 2, faces, climbers // 2 % len(target.q))
        aims = target.P[faces] * (-1 if unsafe.inside else 1)
        on_x, on_w = np.zeros((_CLIMBERS, size)), np.zeros_like(w)
        for step in range(last, 0, -1):
            if budget.expired:
                return None
            on_x[ends == step] = aims[ends == step]
            arguments = np.hstack([states[step - 1], w[step - 1]])
            for mode in np.setdiff1d(modes[step - 1], -1):
                own, field = modes[step - 1] == mode, system.flows[mode].field
                gradient = Linearisation(field, arguments[own]).backward(on_x[own].T).T
                on_x[own], on_w[step - 1, own] = np.hsplit(gradient[:, : field.inputs], [size])
        starts = _towards(system.initial, states[0], on_x, share)
        w = _towards(system.uncertainty, w, on_w, share)
        runs = run(system, starts, w, budget, modes)
        if found := confirm(system, unsafe, runs, budget):
            return found
        states, modes = runs.states, runs.modes
    return None


def _towards(box: Box, points: Floats, gradient: Floats, share: float) -> Floats:
    corners = np.where(gradient > 0, box.upper, np.where(gradient < 0, box.lower, points))
    return ((1 - share) * points + share * corners).clip(box.lower, box.upper)
