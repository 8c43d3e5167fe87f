"""The system whose reachable sets are wanted, and its simulation in float64."""

from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.reach.templates import RotatedBox
from lyapcert.analyses.system.simulation import Trajectories, simulate
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.balls import evaluate_in_balls
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box, Polytope
from lyapcert.encoders.dynamics import Flow, closed_loop, disturbed_states

LARGEST_SIZE = 10_000_000
"""The most that steps * states**2 may be: the sets hold about six times as many numbers."""

_SIMULATED_NUMBERS = 4_000_000
_MOST_RUNS = 2000
_STEPS_BETWEEN_POLLS = 64


@dataclass(frozen=True, eq=False)
class ReachProblem:
    """x' = field(x, w), under any flow whose domain holds x, for any w in `uncertainty`.

    For a later segment of the horizon, the starts are those of `entry`, whose box is `initial`.
    """

    problem: Problem
    flows: tuple[Flow, ...]
    domains: tuple[Polytope, ...]
    initial: Box
    steps: int
    entry: RotatedBox | None = None

    @classmethod
    def of(cls, problem: Problem) -> ReachProblem:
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
        domains = tuple(domain for _, domain in problem.plants)
        return cls(problem, closed_loop(problem), domains, problem.initial, problem.steps)

    @property
    def uncertainty(self) -> Box:
        return self.flows[0].uncertainty

    @property
    def states(self) -> int:
        return len(self.initial.lower)

    @property
    def default_tolerance(self) -> float:
        """The share of a set's width by which each face may be off, for about 2% in volume."""
        return 0.01 / self.states

    def inputs(self, steps: int) -> Box:
        """Return a new box of the start, followed by the w of each of the first `steps`."""
        boxes = [self.initial] + [self.uncertainty] * steps
        return Box(*np.hstack([(box.lower, box.upper) for box in boxes]))

    def w_in(self, inputs: np.ndarray, steps: int) -> np.ndarray:
        """Return the (steps, k) w in a point of `inputs`."""
        return inputs[self.states :].reshape(steps, len(self.uncertainty.lower))

    def disturbances_in(self, w: np.ndarray) -> np.ndarray | None:
        """Return what `w` adds to each state, if the problem has a disturbance."""
        if self.problem.disturbance is None:
            return None
        added = np.zeros((*w.shape[:-1], self.states), w.dtype)
        added[..., disturbed_states(self.problem)] = w[..., len(self.problem.range_names) :]
        return added


def spread(box: Box, rng: np.random.Generator, *shape: int) -> Floats:
    """Return points of `box`, many of them on its faces and corners, where extremes tend to lie."""
    overhang = rng.choice([0.0, 0.5, 4.0], (shape[-1], 1))
    share = rng.uniform(-overhang, 1 + overhang, (*shape, len(box.lower))).clip(0, 1)
    return ((1 - share) * box.lower + share * box.upper).clip(box.lower, box.upper)


def random_inputs(system: ReachProblem, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return (runs, n) starts and (steps, runs, k) w, some of it held for long stretches."""
    steps, box = system.steps, system.uncertainty
    numbers = steps * max(system.states, len(box.lower))
    runs = int(np.clip(_SIMULATED_NUMBERS // numbers, 4, _MOST_RUNS))
    starts = spread(system.initial, rng, runs)
    starts[-1] = system.initial.centre.clip(system.initial.lower, system.initial.upper)
    changes = rng.random((steps, runs)) < rng.choice([1.0, 0.2, 0.01], runs)
    latest = np.maximum.accumulate(changes * np.arange(steps)[:, None])
    return starts, spread(box, rng, steps, runs)[latest, np.arange(runs)]


def explore(system: ReachProblem, budget: Budget) -> Trajectories:
    """Simulate random runs."""
    return run(system, *random_inputs(system, np.random.default_rng(0)), budget)


def run(
    system: ReachProblem, starts: Floats, w: Floats, budget: Budget, wishes: Ints | None = None
) -> Trajectories:
    """`simulate` for as many steps as `w` has. The runs are NaN from where the budget ends.

    Raise `Undefined` if one of them meets a state at which the system has no value.
    """
    rng = np.random.default_rng(0)
    states = np.full((len(w) + 1, *starts.shape), np.nan)
    modes = np.full(w.shape[:2], -1)
    states[0] = starts
    for first in range(0, len(w), _STEPS_BETWEEN_POLLS):
        span = slice(first, first + _STEPS_BETWEEN_POLLS)
        own = None if wishes is None else wishes[span]
        part = simulate(system.flows, states[first], len(w[span]), w=w[span], wishes=own, seed=rng)
        states[1:][span], modes[span] = part.states[1:], part.modes
        _refuse_undefined(system, part)
        if budget.expired:
            break
    return Trajectories(states, modes, w)


def _refuse_undefined(system: ReachProblem, runs: Trajectories) -> None:
    ended = (runs.modes < 0) & np.isfinite(runs.states[:-1]).all(-1)
    for step, row in np.argwhere(ended)[:1]:
        x = runs.states[step, row]
        for flow, domain in zip(system.flows, system.domains, strict=True):
            if flow.field.smooth and domain.contains(x):
                evaluate_in_balls(flow.at(runs.w[step, row]).field, x)
