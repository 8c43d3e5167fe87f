"""Trust-region sequential quadratic programming (SQP) on the worst violations of the conditions.

The conditions are two ratios over all states: V / |x - x*|_1 >= eps1 and -dV / V >= eps2. One
iteration:

1. The attack finds the states where each ratio is locally worst.
2. Each such state gives one inequality, linearised in the parameters.
3. A quadratic program gives the shortest step that meets them all, or that comes closest within the
   trust region.
4. The trust region grows if the worst violation fell, and shrinks if not.

Nothing here proves: `cegis` asks the verifier once the attack finds no violation.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from lyapcert.analyses.training.attack import Peaks, VertexAttack
from lyapcert.analyses.training.design import Design, sample
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.engines.pwl.pieces import parameter_gradients

_MOST_ROWS = 200
_LEAST_DAMPING, _MOST_DAMPING, _DAMPING_GROWTH = 1e-6, 1e12, 4.0
_OWN_SLACK = 1e-3
"""How far each inequality may give way alone, relative to how far all may together."""
_STATES_PER_RATIO = 120
_WIDEST_RADIUS, _NARROWEST_RADIUS = 0.3, 1e-3
"""The range of the trust region's radius, as a share of the size of the parameters."""
_GROWTH, _SHRINKAGE = 1.3, 0.6
_POSITIVITY_WEIGHT = 10.0
"""A V that falls to zero counts as missing the rate by this many typical rates."""
_PATIENCE, _PROGRESS = 15, 0.02
"""The run has stalled once so many steps in a row fail to lower the shortfall by this share."""


@dataclass(frozen=True, eq=False)
class Inequalities:
    """The conditions excess + gradients @ step <= 0, with `gradients` (rows, parameters)."""

    gradients: Floats
    excess: Floats

    def after(self, step: Floats) -> Inequalities:
        """Return the conditions on a further step."""
        return Inequalities(self.gradients, self.excess + self.gradients @ step)


def shortest_step(rows: Inequalities, radius: float, damping: float = 0.0) -> tuple[Floats, float]:
    """Return a step no longer than `radius`, and the damping that kept it so.

    It minimises |step|^2 + t^2 / damping, where t is the largest excess that remains. The dual of
    that program is a non-negative least-squares problem in as many unknowns as there are rows.
    `damping` is where the search for the least sufficient one starts.
    """
    lengths = np.linalg.norm(rows.gradients, axis=1)
    movable = np.flatnonzero(lengths > 1e-12 * lengths.max(initial=0.0))
    if not len(movable):
        return np.zeros(rows.gradients.shape[1]), damping
    nearest = movable[np.argsort(-rows.excess[movable] / lengths[movable])[:_MOST_ROWS]]
    lengths = lengths[nearest]
    normals, distances = rows.gradients[nearest] / lengths[:, None], rows.excess[nearest] / lengths
    gram, relief, ridge = normals @ normals.T, np.median(lengths) / lengths, np.eye(len(nearest))
    # Each row may also give way a little alone, so that a hopeless one does not excuse the rest.
    slack = np.outer(relief, relief) + _OWN_SLACK * np.diag(1 + relief**2)
    damping = max(damping, _LEAST_DAMPING)
    while True:
        factor = np.linalg.cholesky(gram + damping * slack + 1e-10 * ridge)
        target = solve_triangular(factor, distances, lower=True)
        step = -normals.T @ nnls(factor.T, target, maxiter=100 * len(target))[0]
        length = np.linalg.norm(step)
        if length <= radius:
            return step, damping
        if damping > _MOST_DAMPING:
            return step * radius / length, damping
        damping *= _DAMPING_GROWTH


@dataclass(frozen=True, eq=False)
class Iterate:
    """Parameters, and the worst states that the attack found for them: positivity's first."""

    parameters: Floats
    peaks: list[Peaks]

    @property
    def eps1(self) -> float:
        """The least V / |x - x*|_1 that was found."""
        return -float(self.peaks[0].vertices.value[0])

    @property
    def rate(self) -> float:
        """The least -dV / V that was found."""
        return -max((float(p.vertices.value[0]) for p in self.peaks[1:]), default=-math.inf)


class TrustRegionSQP:
    """Moves the parameters of a design until the attack finds both targets to be met.

    Attributes:
        target_rate: The eps2 to reach. The eps1 to reach is the problem's, or a small one.
        margin: How far past the targets to aim, as a rate. A proof costs more the thinner it is.
        effort: A multiple of the number of states that the attack tries.
        steps: How many steps all runs have taken.
    """

    def __init__(self, design: Design, rng: np.random.Generator, budget: Budget) -> None:
        problem = design.problem
        x = sample(problem, rng, 256)
        heights = np.abs(design.lyapunov(x)[:, 0]) / np.abs(x - problem.equilibrium).sum(1)
        self._target_eps1 = problem.eps1 or 1e-3 * float(heights.mean()) or 1.0
        self._design, self._budget = design, budget
        self.attack = VertexAttack(design, self._target_eps1, rng)
        rates = [np.abs(r[:, 0]) / r[:, 1] for r in (ratio(x) for ratio in self.attack.ratios[1:])]
        self._typical_rate = float(np.median(rates)) or 1.0
        self.effort, self.steps = 1, 0
        self.aim_at(problem.eps2 or 0.0)

    def aim_at(self, rate: float) -> None:
        """Set the eps2 to reach, with a margin to suit it."""
        self.target_rate, self.margin = rate, max(0.02 * rate, 1e-3 * self._typical_rate)
        self._rate_per_eps1 = _POSITIVITY_WEIGHT * max(rate, self._typical_rate) / self._target_eps1

    def assess(self, parameters: Floats) -> Iterate:
        """Attack `parameters`, and report the worst violation as progress."""
        iterate = Iterate(parameters, self.attack(parameters, self.effort, self._budget))
        self._budget.progress(f"step {self.steps}: worst violation {self.violation(iterate):.3g}")
        return iterate

    def violation(self, iterate: Iterate) -> float:
        """Return the worse of eps1 - V / |x - x*|_1 and dV / V + eps2, with the problem's eps."""
        problem = self._design.problem
        return max((problem.eps1 or 0.0) - iterate.eps1, (problem.eps2 or 0.0) - iterate.rate)

    def shortfall(self, iterate: Iterate) -> float:
        """Return the merit function: by how much the worse target is missed, as a rate."""
        positivity = self._rate_per_eps1 * (self._target_eps1 - iterate.eps1)
        return max(positivity, self.target_rate - iterate.rate)

    def meets_targets(self, iterate: Iterate) -> bool:
        """Whether `iterate` meets both targets with a third of the margin."""
        return self.shortfall(iterate) < -self.margin / 3

    def run(self, parameters: Floats, steps: int = 500) -> Iterate:
        """Return the first iterate that meets the targets, or the best once it has stalled."""
        best = iterate = self._assessed_twice(parameters)
        size = self._design.size
        radius, damping, idle = _WIDEST_RADIUS, 0.0, 0
        for _ in range(steps):
            if self.meets_targets(best) or idle >= _PATIENCE or self._budget.expired:
                break
            # The search for the least damping starts a little below the last step's.
            step, damping = shortest_step(self._linearised(iterate), radius * size, damping / 30)
            self.steps += 1
            # A step that does worse is still taken: what it uncovers, the next one mends.
            previous, iterate = iterate, self._assessed_twice(self._moved(iterate, step))
            if self.shortfall(iterate) < self.shortfall(previous):
                radius *= _GROWTH
            else:
                radius = _SHRINKAGE * min(radius, 2 * float(np.linalg.norm(step)) / size)
            radius = min(max(radius, _NARROWEST_RADIUS), _WIDEST_RADIUS)
            idle = 0 if self._advances(iterate, best) else idle + 1
            best = min(best, iterate, key=self.shortfall)
        return best

    def towards_start(self, iterate: Iterate, share: float) -> Floats:
        """Undo `share` of the way from the start, as far as the linearised conditions allow."""
        back = -share * self._design.displacement(iterate.parameters)
        step, _ = shortest_step(self._linearised(iterate).after(back), float(np.linalg.norm(back)))
        return self._moved(iterate, back + step)

    def _advances(self, iterate: Iterate, best: Iterate) -> bool:
        """Whether `iterate` is clearly better. A V that is too flat need only rise by 10%."""
        now, least = self.shortfall(iterate), self.shortfall(best)
        rising = 0 < 1.1 * best.eps1 < iterate.eps1 < self._target_eps1
        return now < least - _PROGRESS * abs(least) or (now < least and rising)

    def _moved(self, iterate: Iterate, step: Floats) -> Floats:
        return self._design.restore(iterate.parameters + step * self._design.scales)

    def _assessed_twice(self, parameters: Floats) -> Iterate:
        """Attack once more, from what the first attack found, before the targets count as met."""
        iterate = self.assess(parameters)
        return self.assess(parameters) if self.meets_targets(iterate) else iterate

    def _linearised(self, iterate: Iterate) -> Inequalities:
        """Linearise the worst states, aiming a little further the more remains to be done."""
        count, gradients, excesses = len(iterate.parameters), [], []
        remaining = self.target_rate - iterate.rate
        margin = self.margin + np.clip(0.1 * remaining, 0.0, 3 * self.margin)
        # For each condition, what turns its ratio into a rate, and the value that it must reach.
        positivity = self._rate_per_eps1, 1.01 * self._target_eps1
        decrease = 1.0, self.target_rate
        for index, peaks in enumerate(iterate.peaks):
            vertices = peaks.vertices[:_STATES_PER_RATIO]
            weight, target = decrease if index else positivity
            gradients.append(weight * parameter_gradients(peaks.graph, vertices, count))
            excesses.append(weight * (vertices.value + target) + margin)
        projected = self._design.project(np.vstack(gradients), iterate.parameters)
        return Inequalities(projected, np.concatenate(excesses))
