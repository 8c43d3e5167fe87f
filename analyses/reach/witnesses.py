"""Trajectories into a hazard, confirmed in exact arithmetic or, if long, by enclosures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lyapcert.analyses.reach.system import System
from lyapcert.analyses.system.simulation import Trajectories
from lyapcert.core.arrays import Floats, Ints, Rationals
from lyapcert.core.query import Query
from lyapcert.core.rational import evaluate_exactly, rationals
from lyapcert.core.sets import Box
from lyapcert.encoders.trajectories import Hazard, trajectory_query
from lyapcert.engines.bounds.zonotopes import Zonotopes, propagate
from lyapcert.engines.pwl.exact import replay

_REPLAYS = 3
_LONGEST_EXACT = 64
"""Fractions lengthen at every step, so a longer run is first tried with bounded rounding."""


@dataclass(frozen=True, eq=False)
class Violation:
    """A trajectory that enters the obstacle `avoid[obstacle]`, or misses the goal, at `step`.

    Attributes:
        x, x_exact: Its start, as the nearest floats and as fractions.
        states: (step + 1, n), its states in float64.
        modes: (step,), the mode of each step.
        disturbances, disturbances_exact: (step, n), if the system has any.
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
    exact: bool = True

    @classmethod
    def of(
        cls, hazard: Hazard, states: Rationals, modes: Sequence[int], pushes: Rationals | None
    ) -> Violation:
        rounded = states.astype(float)
        return cls(
            condition=hazard.condition,
            obstacle=hazard.index,
            step=len(modes),
            x=rounded[0],
            x_exact=states[0],
            states=rounded,
            modes=np.array(modes, np.int64),
            disturbances=None if pushes is None else pushes.astype(float),
            disturbances_exact=pushes,
        )


def query_along(system: System, hazard: Hazard, modes: Sequence[int], inputs: Box) -> Query:
    """Ask whether the trajectories with these `modes` and `inputs` all end outside `hazard`."""
    return trajectory_query(hazard, [system.flows[m] for m in modes], inputs, system.states)


def unfold(system: System, hazard: Hazard, modes: Sequence[int], inputs: Rationals) -> Violation:
    """Return the trajectory of a witness to `query_along`."""
    rows = inputs.reshape(-1, system.states)
    pushes = None if system.disturbance is None else rows[1:]
    states = [rows[0]]
    for step, mode in enumerate(modes):
        successor = evaluate_exactly(system.flows[mode].field, states[-1])
        states.append(successor if pushes is None else successor + pushes[step])
    return Violation.of(hazard, np.array(states), modes, pushes)


def suspects(hazard: Hazard, states: Floats) -> Iterator[tuple[int, int]]:
    """Yield a few (step, run) at which simulated `states` seem to lie in `hazard`, early first."""
    depths = np.nan_to_num(hazard.depth(states[hazard.steps]), nan=-np.inf)
    deepest = depths.max(1)
    for row in np.flatnonzero(deepest >= 0 if hazard.inside else deepest > 0)[:_REPLAYS]:
        yield int(hazard.steps[row]), int(depths[row].argmax())


def confirm(system: System, hazard: Hazard, runs: Trajectories) -> Violation | None:
    """Return one of `runs` that enters `hazard` in real arithmetic too."""
    for step, run in suspects(hazard, runs.states):
        modes, inputs = runs.modes[:step, run].tolist(), runs.states[0, run]
        if system.disturbance is not None:
            inputs = np.append(inputs, runs.disturbances[:step, run])
        if step > _LONGEST_EXACT and _is_enclosed_in(hazard, system, modes, inputs):
            start, *pushes = rationals(inputs).reshape(-1, system.states)
            states = np.vstack([start, runs.states[1 : step + 1, run]])
            found = Violation.of(hazard, states, modes, np.array(pushes) if pushes else None)
            return replace(found, exact=False)
        query = query_along(system, hazard, modes, system.inputs(step))
        if replay(query, rationals(inputs)) is not None:
            return unfold(system, hazard, modes, rationals(inputs))
    return None


def _is_enclosed_in(hazard: Hazard, system: System, modes: Sequence[int], inputs: Floats) -> bool:
    """Whether enclosures show that the trajectory can take `modes`, and then lies in `hazard`."""
    x, *pushes = (Zonotopes.of_points(v) for v in inputs.reshape(-1, system.states, 1))
    for step, mode in enumerate(modes):
        if not x.placed(system.domains[mode])[1].all():
            return False
        x, _ = propagate(system.flows[mode].field, x, watched=0)
        x = (x.plus(pushes[step], 0) if pushes else x).reduced(0, 2 * system.states)
    meets, within = np.hstack([x.placed(part) for part in hazard.sets])
    return bool(within.all() if hazard.inside else not meets.any())
