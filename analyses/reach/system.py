"""The system whose reachable sets are wanted, and its simulation in float64."""

from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.reach.frames import Frame
from lyapcert.analyses.system.simulation import Trajectories, simulate
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box, Polytope
from lyapcert.encoders.dynamics import Flow, closed_loop

LARGEST_SIZE = 10_000_000
"""The most that steps * states**2 may be: the sets hold about six times as many numbers."""

_SIMULATED_NUMBERS = 4_000_000
_STRETCH = 64


@dataclass(frozen=True, eq=False)
class System:
    """x' = field(x) + w, under any flow whose domain holds x, for any w in `disturbance`.

    For a later leg of a run, the starts are those of the frame `entry`, whose box is `initial`.
    """

    flows: tuple[Flow, ...]
    domains: tuple[Polytope, ...]
    initial: Box
    steps: int
    disturbance: Box | None
    entry: Frame | None = None

    @classmethod
    def of(cls, problem: Problem) -> System:
        """Raise InputError unless `problem` asks a reachability question."""
        if not problem.discrete:
            raise InputError(
                f"{problem.name}: reach needs `time: discrete`. Sets at sampled instants would say "
                "nothing of the states between them, so discretise the system yourself."
            )
        if problem.initial is None or problem.steps is None:
            raise InputError(
                f"{problem.name}: reach needs the keys `initial` and `steps`, such as "
                "`initial: {lower: [0, 0], upper: [1, 1]}` and `steps: 5`."
            )
        if problem.steps * problem.states**2 > LARGEST_SIZE:
            raise InputError(
                f"{problem.name}: with {problem.states} states, reach takes at most "
                f"{LARGEST_SIZE // problem.states**2:,} steps. Lower `steps`."
            )
        everywhere = Polytope(np.empty((0, problem.states)), np.empty(0))
        domains = tuple(mode.domain for mode in problem.modes) or (everywhere,)
        flows = closed_loop(problem.nominal)
        return cls(flows, domains, problem.initial, problem.steps, problem.disturbance)

    @property
    def states(self) -> int:
        return len(self.initial.lower)

    @property
    def default_tolerance(self) -> float:
        """The share of a set's width by which each face may be off, for about 2% in volume."""
        return 0.01 / self.states

    def inputs(self, steps: int) -> Box:
        """Return a new box of the start, followed by any disturbances of the first `steps`."""
        boxes = [self.initial] + ([] if self.disturbance is None else [self.disturbance] * steps)
        return Box(*np.hstack([(box.lower, box.upper) for box in boxes]))


def spread(box: Box, rng: np.random.Generator, *shape: int) -> Floats:
    """Return points of `box`, many of them on its faces and corners, where extremes tend to lie."""
    overhang = rng.choice([0.0, 0.5, 4.0], (shape[-1], 1))
    share = rng.uniform(-overhang, 1 + overhang, (*shape, len(box.lower))).clip(0, 1)
    return ((1 - share) * box.lower + share * box.upper).clip(box.lower, box.upper)


def random_inputs(system: System, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return (runs, n) starts and (steps, runs, n) disturbances, some held for long stretches."""
    steps, size = system.steps, system.states
    runs = int(np.clip(_SIMULATED_NUMBERS // (steps * size), 4, 2000))
    starts = spread(system.initial, rng, runs)
    if system.disturbance is None:
        return starts, np.zeros((steps, runs, size))
    changes = rng.random((steps, runs)) < rng.choice([1.0, 0.2], runs)
    latest = np.maximum.accumulate(changes * np.arange(steps)[:, None])
    return starts, spread(system.disturbance, rng, steps, runs)[latest, np.arange(runs)]


def explore(system: System, budget: Budget) -> Trajectories:
    """Simulate random runs. They are NaN from where the budget ends."""
    rng = np.random.default_rng(0)
    starts, pushes = random_inputs(system, rng)
    states = np.full((system.steps + 1, *starts.shape), np.nan)
    modes = np.full(pushes.shape[:2], -1)
    states[0] = starts
    for first in range(0, system.steps, _STRETCH):
        span = slice(first, first + _STRETCH)
        count = len(pushes[span])
        part = simulate(system.flows, states[first], count, disturbance=pushes[span], seed=rng)
        states[1:][span], modes[span] = part.states[1:], part.modes
        if budget.expired:
            break
    return Trajectories(states, modes, pushes)
