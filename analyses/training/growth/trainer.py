"""Counterexample-guided growth of a sublevel set, after Yang et al. (2024).

V is measured in units of the set's level. The loss pulls simulated converging states under 1.
Against that stands a hinge on min(violation, -log V) over the falsifier's population: a state where
V does not fall must be mended, or leave the set. The hinge's weight grows during a run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from lyapcert.analyses.system.basin import Basin
from lyapcert.analyses.system.linearised import LinearLoop
from lyapcert.analyses.training.growth.falsifier import CORE, POPULATION, Falsifier, drawn
from lyapcert.analyses.training.growth.networks import Model, round_frame
from lyapcert.analyses.training.growth.soap import Soap
from lyapcert.analyses.training.growth.violations import (
    BatchedLoop,
    BatchedLyapunov,
    Change,
    required_rate,
)
from lyapcert.analyses.verification.counterexamples import Counterexample
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box

_BATCH = 192
_GAP = 0.04
"""How far above the level, in log V, the conditions are trained to hold."""
_EDGE, _REACH = 0.05, 0.4
"""The pull on a state fades over these distances in log V, inside the set and outside it."""
_WARM_UP = 30
_CONTROLLER_PACE = 0.3
_SPIKE = 3.0
"""A gradient is cut to this multiple of the usual length."""
_INITIAL_WEIGHT = 3.0
"""The pull on the problem's `initial` box, relative to that on the whole basin."""
_FLOOR_WEIGHT = 1.0
_SPARE = 0.1
"""The share of the margin that must hold under the level that is handed to the proof."""
_LEAST_HEIGHT = 1e-3
"""How far a given V must rise, relative to a cone or a quadratic that fills the set."""


@dataclass(frozen=True)
class Schedule:
    """One run of training.

    Attributes:
        pace: The learning rate, which falls to zero towards the end.
        weights: The hinge's weight at the start and at the end.
        margin: How fast V must fall, as a share of the loop's typical rate. Proofs need some.
        decay: The weight decay, which keeps V smooth and so its proof short.
        grows: If not, states are pulled only once they have left the set.
    """

    steps: int
    pace: float = 0.01
    weights: tuple[float, float] = (3.0, 100.0)
    margin: float = 0.03
    decay: float = 0.1
    grows: bool = True


class Trainer:
    """Trains `model`, and the `controller` if one is given, on the set V <= `level` of a `basin`.

    Args:
        level: If infinite, the conditions are trained on the whole region, which states may leave.
        floor: Under a disturbance, the P of the ellipsoid in which V need not fall.

    Attributes:
        unit: The value of V that counts as 1.
    """

    def __init__(
        self,
        problem: Problem,
        linear: LinearLoop,
        basin: Basin,
        model: Model,
        rng: np.random.Generator,
        *,
        level: float = 1.0,
        controller: Model | None = None,
        floor: Floats | None = None,
    ) -> None:
        self._problem, self._linear, self._rng = problem, linear, rng
        self._models = [model, *([controller] if controller else [])]
        self._parameters = [each.network.parameters.copy() for each in self._models]
        self._optimisers = [Soap(each.network.tensors) for each in self._models]
        self._usual_lengths = [math.inf] * len(self._models)
        self._everywhere, self._disturbed = level == math.inf, floor is not None
        typical = (
            np.median(np.abs(BatchedLyapunov(model, 1.0)(basin.inside.T)))
            if self._everywhere
            else 0
        )
        self.unit = (float(typical) or 1.0) if self._everywhere else level
        self.lyapunov = BatchedLyapunov(model, self.unit)
        frame = round_frame(basin.inside, problem.equilibrium)
        self._loop = BatchedLoop(problem, basin.envelope.box, frame, controller)
        self._core = frame / CORE if floor is None else np.linalg.cholesky(floor).T
        self._margin = self._required_rate = required_rate(problem)
        self.falsifier = Falsifier(self._loop, basin.envelope, self._core, rng)
        self._inside, self._outside = basin.inside.T.copy(), basin.outside.T.copy()

    def aim_at(self, basin: Basin) -> None:
        """Pull the states of `basin` into the set from now on, and attack around it."""
        self.falsifier.restock(basin.envelope)
        self._inside, self._outside = basin.inside.T.copy(), basin.outside.T.copy()

    def add(self, found: Counterexample) -> None:
        """Train on a counterexample of the verifier. In float64 the core shrinks if need be."""
        reach = np.linalg.norm(self._core @ (found.x - self._problem.equilibrium))
        if self._models[0].frame is None and not self._disturbed and 0 < reach < 1:
            self._core = self.falsifier.core = self._core * min(2 / reach, 1 / CORE)
        self.falsifier.add(found)

    @property
    def samples(self) -> Floats:
        """Some states of the set and around it, at all scales, as rows."""
        return drawn(self.falsifier.stock[: self._problem.states], 10 * _BATCH, self._rng).T

    @property
    def worst_violation(self) -> float:
        """The largest dV / V + eps2 among the climbers inside the set."""
        change = self.lyapunov.along(self._loop(self.falsifier.population))[0]
        inside = self._gap(change) >= _GAP
        return float(np.nanmax(change.rate[inside], initial=-math.inf)) + self._required_rate

    @property
    def models(self) -> tuple[Model, Model | None]:
        """V and the controller as they are now."""
        pairs = zip(self._models, self._parameters, strict=True)
        model, *controller = (each.with_parameters(parameters) for each, parameters in pairs)
        return model, controller[0] if controller else None

    def run(self, schedule: Schedule, budget: Budget, report: Callable[[float], None]) -> None:
        """Follow `schedule`, faster if the budget would end first. `report` gets the share done."""
        linear, seconds = self._linear, budget.remaining
        # V is about quadratic, so it falls twice as fast as the state.
        margin = 2 * min(schedule.margin * linear.typical_rate, 0.3 * max(linear.slowest_rate, 0))
        self._margin = max(margin, 1e-3 * linear.typical_rate) + self._required_rate
        first, last = schedule.weights
        # On matrices this small, a second thread of BLAS only waits.
        with threadpool_limits(1), np.errstate(all="ignore"):
            for step in range(schedule.steps):
                hurry = 1 - budget.remaining / seconds if 0 < seconds < math.inf else 0.0
                if budget.expired or (done := max(step / schedule.steps, hurry)) >= 1:
                    break
                report(done)
                pace = schedule.pace * min(1.0, (step + 1) / _WARM_UP, 1.6 * (1 - done) + 0.005)
                self._update(
                    self._gradients(first * (last / first) ** done, schedule.grows),
                    pace,
                    schedule.decay,
                )

    @np.errstate(all="ignore")
    def attacked_level(self, generations: int, budget: Budget) -> float:
        """Return the lowest V, in its own units, at which the falsifier finds a failure."""
        lowest, falsifier = math.inf, self.falsifier
        rate = self._required_rate + _SPARE * (self._margin - self._required_rate)

        def score(change: Change) -> Floats:
            nonlocal lowest
            violation = self._violation(change, rate)
            if self._disturbed:
                # A failure next to the floor only raises the floor.
                offsets = change.motion.x - self._problem.equilibrium[:, None]
                near = np.linalg.norm(self._core @ offsets, axis=0) < 1.5
                violation[near & ~change.motion.barred] = -1.0
            lowest = min(lowest, change.height[violation > 0].min(initial=math.inf))
            return np.minimum(10 * violation, lowest + 0.01 - change.height)

        for _ in range(generations):
            falsifier.climb(self.lyapunov, score)
            if budget.expired:
                break
        return self.unit * math.exp(lowest)

    def _violation(self, change: Change, rate: float) -> Floats:
        """Return by how much V misses falling at `rate`, or being positive, in typical units."""
        violation = np.maximum(self._rise(change, rate), 1 - change.value / self._least(change))
        return violation if self._everywhere else np.where(change.motion.barred, np.inf, violation)

    def _rise(self, change: Change, rate: float) -> Floats:
        return (change.rate + rate) / (2 * self._linear.typical_rate)

    def _least(self, change: Change) -> Floats:
        """Return the least that a given V may be. Growth's own is scaled afterwards."""
        model, offsets = self._models[0], change.motion.x - self._problem.equilibrium[:, None]
        if model.frame is not None:
            return np.full(offsets.shape[1], 1e-30)
        stated = 1.1 * (self._problem.eps1 or 0.0) * np.abs(offsets).sum(0) ** model.degree
        slight = _LEAST_HEIGHT * np.linalg.norm(self._loop.frame @ offsets, axis=0) ** model.degree
        return np.maximum(stated / self.unit, slight)

    def _gap(self, change: Change) -> Floats:
        return _GAP - change.height + (np.inf if self._everywhere else 0.0)

    def _gradients(self, weight: float, grows: bool) -> list[Floats]:
        """Run one generation of the falsifier, and return the loss's gradient for each model."""
        scores = self.falsifier.climb(
            self.lyapunov, lambda c: np.minimum(self._violation(c, self._margin), self._gap(c))
        )
        failing = self._rng.permutation(np.flatnonzero(scores > 0))
        motion = self._loop(self.falsifier.population[:, failing[:_BATCH]])
        groups = self._pulled_states()
        change, values, activations = self.lyapunov.along(motion, *groups)
        weight *= max(1.0, len(failing) / _BATCH) / POPULATION
        on_values = [*self._hinge(change, weight), self._pull(values, groups, grows)]
        gradients = [np.zeros_like(parameters) for parameters in self._parameters]
        on_states = self.lyapunov.backward(activations, np.concatenate(on_values), gradients[0])
        if len(gradients) > 1:
            count = len(motion.barred)
            on_before, on_after, _ = np.split(on_states, [count, 2 * count], 1)
            self._loop.backward(motion, on_before, on_after, gradients[1])
        return gradients

    def _hinge(self, change: Change, weight: float) -> tuple[Floats, Floats]:
        """Return the gradient of Huber's hinge in V before and after."""
        violation, gap = self._violation(change, self._margin), self._gap(change)
        force = weight * np.clip(np.minimum(violation, gap) / _GAP, 0, 1)
        leaves = gap < violation
        too_low = ~leaves & (violation > self._rise(change, self._margin))
        size = np.maximum(np.abs(change.value), self._least(change))
        on_rate = force * ~(leaves | too_low) / (2 * self._linear.typical_rate)
        return change.pulled_back(-force * (leaves | too_low) / size, on_rate)

    def _pulled_states(self) -> list[Floats]:
        """Return states inside the basin, outside it, of `initial`, and on the floor's edge."""
        problem, rng, none = self._problem, self._rng, self._inside[:, :0]
        initial, edge = none, none
        if (box := problem.initial) is not None and not self._everywhere:
            wider = Box(box.centre - 3 * box.radius, box.centre + 3 * box.radius)
            initial = wider.sample(rng, _BATCH // 4).clip(box.lower, box.upper).T
        if self._disturbed:
            rays = rng.standard_normal((problem.states, _BATCH // 4))
            edge = np.linalg.solve(self._core, rays / np.linalg.norm(rays, axis=0))
            edge += problem.equilibrium[:, None]
        return [
            drawn(self._inside, _BATCH, rng),
            drawn(self._outside, _BATCH // 2, rng),
            initial,
            edge,
        ]

    def _pull(self, values: Floats, groups: list[Floats], grows: bool) -> Floats:
        """Return the gradient in `values` of the terms that shape the set."""
        heights = np.log(np.maximum(values, 1e-30))
        inside, outside, initial, edge = np.split(
            heights, np.cumsum([g.shape[1] for g in groups[:-1]])
        )

        def inwards(heights: Floats) -> Floats:
            edge = 0.5 + 0.5 * np.tanh((heights / _EDGE + 1) / 2) if grows else heights > 0
            return edge / (1 + np.maximum(heights, 0) / _REACH) ** 2

        if len(self._models) > 1:
            # A better controller may yet bring these in.
            on_outside = inwards(outside) * np.exp(-2 * np.maximum(outside, 0) / _REACH)
        else:
            on_outside = -1.0 * (outside < _GAP)
        # With no edge to the set, this term only keeps V from shrinking or growing as a whole.
        on_inside = (
            np.full(len(inside), 0.1 * np.median(inside)) if self._everywhere else inwards(inside)
        )
        on_initial = 4 * _INITIAL_WEIGHT * inwards(initial + _GAP)
        # The floor is the least level that holds its ellipsoid, so V should be constant on that.
        on_edge = 4 * _FLOOR_WEIGHT * (edge - edge.sum() / max(1, len(edge)))
        on_heights = np.concatenate([on_inside, on_outside, on_initial, on_edge]) / _BATCH
        return np.where(values > 1e-30, on_heights / values, 0.0)

    def _update(self, gradients: list[Floats], pace: float, decay: float) -> None:
        functions = self.lyapunov.function, self._loop.law
        for index, (model, gradient) in enumerate(zip(self._models, gradients, strict=True)):
            parameters, usual = self._parameters[index], self._usual_lengths[index]
            gradient = model.reduced_gradient(gradient, parameters)
            if not 0 < (length := float(np.linalg.norm(gradient))) < math.inf:
                continue
            kept = min(length, _SPIKE * usual)
            self._usual_lengths[index] = min(usual, 100 * kept) * 0.9 + 0.1 * kept
            step = model.scales * self._optimisers[index].direction(gradient * kept / length)
            # Growth's own weights decay towards zero, and the user's towards what they were.
            step += decay * (parameters - (model.frame is None) * model.network.parameters)
            parameters = model.restored(parameters - pace * _CONTROLLER_PACE**index * step)
            self._parameters[index] = parameters
            if (function := functions[index]) is not None:
                function.load(parameters)
