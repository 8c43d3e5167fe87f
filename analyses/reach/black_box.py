"""Reachability of a function that can only be called, given its Lipschitz constant."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lyapcert.analyses.reach.report import Reachability, report, unsafe_sets_of
from lyapcert.analyses.reach.safety import Finding, narrowed
from lyapcert.analyses.reach.stepwise import Sampled, branch_and_bound, step_by_step
from lyapcert.analyses.reach.system import ReachProblem, random_inputs
from lyapcert.analyses.reach.templates import RotatedBox
from lyapcert.analyses.reach.witnesses import UnsafeTrajectory, suspects
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.rational import rationals
from lyapcert.core.result import Verdict
from lyapcert.core.rounding import FLOOR, growth, orthogonality_error
from lyapcert.encoders.dynamics import disturbed_states
from lyapcert.encoders.trajectories import UnsafeSet
from lyapcert.engines.bounds.zonotopes import Zonotopes


@dataclass(frozen=True)
class BlackBox:
    """x' = function(x), where |function(x) - function(y)|_2 <= constant |x - y|_2 on trust."""

    function: Callable[[Floats], Floats]
    constant: float
    vectorized: bool

    def __call__(self, x: Floats) -> Floats:
        """Return the successors of the rows of `x`."""
        x = x.copy()
        y = np.array(self.function(x) if self.vectorized else [self.function(s) for s in x], float)
        if y.shape != x.shape:
            raise InputError(
                f"function: states of shape {x.shape[1 - self.vectorized :]} gave successors of "
                f"shape {y.shape[1 - self.vectorized :]}. The two must be the same."
            )
        if not np.isfinite(y).all():
            raise InputError("function: it returned a number that is not finite.")
        return y

    def values(self, axes: Floats, y: Floats) -> Zonotopes:
        """Enclose the successors of the states `axes.T @ y`, which are rounded for the call."""
        x = Zonotopes.of_points(y).mapped(axes.T)
        slack = self.constant * (x.slack.sum(0) * (1 + growth(len(y)))) + FLOOR
        return Zonotopes(self(x.terms[:, 0].T).T[:, None], np.tile(slack, (len(y), 1)))

    def check_constant(self, x: Floats, y: Floats) -> None:
        """Raise InputError if the successors `y` of `x` plainly contradict the constant."""
        run, rise = (np.linalg.norm(np.diff(points, axis=0), axis=1) for points in (x, y))
        steep = rise > self.constant * run + 1e-6 * np.abs(y).max()
        if steep.any():
            at = steep.argmax()
            raise InputError(
                f"constant is {self.constant}, but states {x[at].tolist()} and {x[at + 1].tolist()}"
                f" are {run[at]:.4g} apart and their successors {rise[at]:.4g}. Raise it."
            )


@np.errstate(all="ignore")
def reach_black_box(
    box: BlackBox, problem: Problem, budget: Budget, tolerance: float | None = None
) -> Reachability:
    """Answer the question of `problem` for the dynamics `box`, in place of its own."""
    system = ReachProblem.of(problem)
    states, images = _simulate(box, system, budget)

    def bound(rotated: RotatedBox, directions: Floats) -> Floats:
        stretch = (1 + growth(system.states)) * (1 + orthogonality_error(rotated.axes))
        constants = box.constant * np.linalg.norm(directions, axis=1) * stretch
        partials = np.outer(constants, np.ones(system.states))
        function = Sampled(partial(box.values, rotated.axes), constants, partials)
        cut, accuracy = rotated.pulled_back(rotated.within), tolerance or system.default_tolerance
        return branch_and_bound(function, directions, rotated.box, cut, accuracy, budget)

    sets = step_by_step(system, states, bound, budget)

    def judge(unsafe: UnsafeSet) -> Finding:
        if not len(unsafe.steps):
            return Finding(Verdict.PROVED)
        if violation := _confirm(system, unsafe, states, images):
            return Finding(Verdict.REFUTED, violation)
        reason = f"no set rules it out at step {unsafe.steps[0]}, yet no simulation fails there"
        return Finding(Verdict.UNKNOWN, reason=reason)

    unsafe_sets = [narrowed(part, system, sets, budget) for part in unsafe_sets_of(problem)]
    findings = {part: judge(part) for part in unsafe_sets}
    cause = budget.reason if budget.expired else "the bounds overflowed"
    result = report(problem, "lipschitz", sets, states, findings, cause)
    if result.verdict != Verdict.PROVED:
        return result
    caveat = f" This rests on the stated Lipschitz constant, {box.constant}."
    return replace(result, summary=result.summary + caveat)


def _simulate(box: BlackBox, system: ReachProblem, budget: Budget) -> tuple[Floats, Floats]:
    """Return random runs, and the successor of each state before its disturbance."""
    starts, w = random_inputs(system, np.random.default_rng(0))
    # A disturbance on a face of its box could leave it when the sum is rounded.
    pushes = system.disturbances_in(w + 1e-6 * (system.uncertainty.centre - w))
    states = np.full((system.steps + 1, *starts.shape), np.nan)
    images, states[0] = np.empty_like(states[1:]), starts
    for step in range(system.steps):
        if budget.expired:
            break
        images[step] = box(states[step])
        box.check_constant(states[step], images[step])
        states[step + 1] = images[step] + (0 if pushes is None else pushes[step])
    return states, images


def _confirm(
    system: ReachProblem, unsafe: UnsafeSet, states: Floats, images: Floats
) -> UnsafeTrajectory | None:
    """Return a run whose disturbances are allowed and whose last state is forbidden, exactly."""
    for step, run in suspects(unsafe, states):
        path = rationals(states[: step + 1, run])
        w = (path[1:] - rationals(images[:step, run]))[:, disturbed_states(system.problem)]
        if not system.uncertainty.contains(w).all():
            continue
        (target,) = unsafe.sets
        if (rationals(target.P).dot(path[-1]) <= target.q).all() == unsafe.inside:
            return UnsafeTrajectory.of(system, unsafe, path, [0] * step, w)
    return None
