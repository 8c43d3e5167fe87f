"""Reachability of a function that can only be called, given its Lipschitz constant."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lyapcert.analyses.reach.frames import Frame
from lyapcert.analyses.reach.lipschitz_faces import Sampled, branch_and_bound
from lyapcert.analyses.reach.report import Reachability, hazards_of, report
from lyapcert.analyses.reach.safety import Finding
from lyapcert.analyses.reach.stepwise import march
from lyapcert.analyses.reach.system import System, random_inputs
from lyapcert.analyses.reach.templates import extent_of
from lyapcert.analyses.reach.witnesses import Violation, suspects
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.rational import rationals
from lyapcert.core.result import Verdict
from lyapcert.core.rounding import FLOOR, growth, orthogonality_error
from lyapcert.core.sets import Polytope
from lyapcert.encoders.trajectories import Hazard, enclosure_query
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
    system = System.of(problem)
    states, images = _simulate(box, system, budget)

    def bound(frame: Frame, directions: Floats) -> Floats:
        stretch = (1 + growth(system.states)) * (1 + orthogonality_error(frame.axes))
        constants = box.constant * np.linalg.norm(directions, axis=1) * stretch
        partials = np.outer(constants, np.ones(system.states))
        function = Sampled(partial(box.values, frame.axes), constants, partials)
        cut, accuracy = frame.pulled_back(frame.within), tolerance or system.default_tolerance
        return branch_and_bound(function, directions, frame.box, cut, accuracy, budget)

    sets = march(system, states, bound, budget)

    def judge(hazard: Hazard) -> Finding:
        if violation := _confirm(system, hazard, states, images):
            return Finding(Verdict.REFUTED, violation)
        return _separate(hazard, [system.initial.polytope, *sets], budget)

    result = report(problem, "lipschitz", sets, states, hazards_of(problem), judge, budget)
    if result.verdict != Verdict.PROVED:
        return result
    caveat = f" This rests on the stated Lipschitz constant, {box.constant}."
    return replace(result, summary=result.summary + caveat)


def _simulate(box: BlackBox, system: System, budget: Budget) -> tuple[Floats, Floats]:
    """Return random runs, and the successor of each state before its disturbance."""
    starts, pushes = random_inputs(system, np.random.default_rng(0))
    if system.disturbance is not None:
        # A disturbance on a face of its box could leave it when the sum is rounded.
        pushes += 1e-6 * (system.disturbance.centre - pushes)
    states = np.full((system.steps + 1, *starts.shape), np.nan)
    images, states[0] = np.empty_like(pushes), starts
    for step in range(system.steps):
        if budget.expired:
            break
        images[step] = box(states[step])
        box.check_constant(states[step], images[step])
        states[step + 1] = images[step] + pushes[step]
    return states, images


def _confirm(system: System, hazard: Hazard, states: Floats, images: Floats) -> Violation | None:
    """Return a run whose disturbances are allowed and whose last state is forbidden, exactly."""
    for step, run in suspects(hazard, states):
        path = rationals(states[: step + 1, run])
        pushes = None
        if (box := system.disturbance) is not None:
            pushes = path[1:] - rationals(images[:step, run])
            if not box.contains(pushes).all():
                continue
        (target,) = hazard.sets
        if (rationals(target.P).dot(path[-1]) <= target.q).all() == hazard.inside:
            return Violation.of(hazard, path, [0] * step, pushes)
    return None


def _separate(hazard: Hazard, sets: list[Polytope], budget: Budget) -> Finding:
    """Decide whether the `sets` of steps 0, 1 and so on all stay out of `hazard`."""
    from lyapcert.engines.search import decide

    if hazard.steps[-1] >= len(sets):
        return Finding(Verdict.UNKNOWN, reason=f"step {len(sets)} was not enclosed")
    queries = [enclosure_query(hazard, sets[k], extent_of(sets[k])) for k in hazard.steps]
    decision = decide(queries, budget)
    if decision.witness is not None:
        step = hazard.steps[decision.index or 0]
        reason = f"the set of step {step} fails it, but no simulated trajectory does"
        return Finding(Verdict.UNKNOWN, reason=reason)
    return Finding(decision.verdict, reason=decision.reason)
