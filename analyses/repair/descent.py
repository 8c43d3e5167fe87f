"""Lowering the worst violation that the attack finds, by sequential quadratic programs."""

import math
from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.repair.attack import Attack, Peaks, sample
from lyapcert.analyses.repair.design import Design
from lyapcert.analyses.repair.steps import Rows, shortest_step
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.encoders.conditions.ratios import decay_ratio
from lyapcert.engines.pwl.pieces import parameter_gradients

_ROWS_PER_RATIO = 120
_WIDEST_RADIUS, _NARROWEST_RADIUS = 0.3, 1e-3
_GROWTH, _SHRINKAGE = 1.3, 0.6
_FIRMNESS = 10.0
"""How many typical rates it costs to let V fall to zero: a flat V is a dead end."""
_PATIENCE = 15
"""How many steps in a row may fail to lower the worst excess by 2%."""


@dataclass(frozen=True, eq=False)
class Iterate:
    """Parameters, and what the attack found on them.

    Attributes:
        height: The least V / |x - x*|_1.
        rate: The least -dV / V.
    """

    parameters: Floats
    peaks: list[Peaks]

    @property
    def height(self) -> float:
        return -float(self.peaks[0].vertices.value[0])

    @property
    def rate(self) -> float:
        return -max((float(p.vertices.value[0]) for p in self.peaks[1:]), default=-math.inf)


class Descent:
    """Moves the parameters of a design until the attack finds both conditions to hold.

    Attributes:
        rate: The eps2 to reach.
        margin: How far past it to aim: a proof costs more the thinner that is.
        effort: How hard the attack tries.
    """

    def __init__(self, design: Design, rng: np.random.Generator, budget: Budget) -> None:
        problem = design.problem
        x = sample(problem, rng, 256)
        heights = np.abs(design.lyapunov(x)[:, 0]) / np.abs(x - problem.equilibrium).sum(1)
        self._floor = problem.eps1 or 1e-3 * float(heights.mean()) or 1.0
        self._speed = _typical_rate(design, x, self._floor)
        self._design, self._budget = design, budget
        self.attack = Attack(design, self._floor, rng)
        self.effort, self.steps = 1, 0
        self.aim_at(problem.eps2 or 0.0)

    def aim_at(self, rate: float) -> None:
        """Set the eps2 to reach, with a margin to suit it."""
        self.rate, self.margin = rate, max(0.02 * rate, 1e-3 * self._speed)
        self._exchange = _FIRMNESS * max(rate, self._speed) / self._floor

    def assess(self, parameters: Floats) -> Iterate:
        """Attack `parameters`, and report the worst violation as progress."""
        iterate = Iterate(parameters, self.attack(parameters, self.effort, self._budget))
        self._budget.progress(f"step {self.steps}: worst violation {self.violation(iterate):.3g}")
        return iterate

    def violation(self, iterate: Iterate) -> float:
        """Return the worse of eps1 - V / |x - x*|_1 and dV / V + eps2."""
        problem = self._design.problem
        return max((problem.eps1 or 0.0) - iterate.height, (problem.eps2 or 0.0) - iterate.rate)

    def excess(self, iterate: Iterate) -> float:
        """Return the worst violation of the present aims, with both conditions counted as rates."""
        return max(self._exchange * (self._floor - iterate.height), self.rate - iterate.rate)

    def run(self, parameters: Floats, steps: int = 500) -> Iterate:
        """Return the first iterate that clears the aims, or the best once progress has stalled."""
        best = iterate = self._confirmed(parameters)
        size = self._design.size
        radius, damping, idle = _WIDEST_RADIUS, 0.0, 0
        for _ in range(steps):
            if self.clears(best) or idle >= _PATIENCE or self._budget.expired:
                break
            step, damping = shortest_step(self._rows(iterate), radius * size, damping / 30)
            self.steps += 1
            # A step that does worse is still taken: what it uncovers, the next one mends.
            previous, iterate = iterate, self._confirmed(self._moved(iterate, step))
            before, now, least = map(self.excess, (previous, iterate, best))
            taken = min(radius, 2 * float(np.linalg.norm(step)) / size)
            radius = _GROWTH * radius if now < before else _SHRINKAGE * taken
            radius = min(max(radius, _NARROWEST_RADIUS), _WIDEST_RADIUS)
            rising = 0 < 1.1 * best.height < iterate.height < self._floor
            idle = 0 if now < least - 0.02 * abs(least) or (now < least and rising) else idle + 1
            best = iterate if now < least else best
        return best

    def drawn_back(self, iterate: Iterate, share: float) -> Floats:
        """Undo `share` of the way from the start, as far as the linearised conditions allow."""
        back = -share * self._design.displacement(iterate.parameters)
        step, _ = shortest_step(self._rows(iterate).after(back), float(np.linalg.norm(back)))
        return self._moved(iterate, back + step)

    def clears(self, iterate: Iterate) -> bool:
        """Whether `iterate` meets the aims with enough of the margin."""
        return self.excess(iterate) < -self.margin / 3

    def _moved(self, iterate: Iterate, step: Floats) -> Floats:
        return self._design.restore(iterate.parameters + step * self._design.scales)

    def _confirmed(self, parameters: Floats) -> Iterate:
        """Attack once more, from what the first attack found, before the aims count as met."""
        iterate = self.assess(parameters)
        return self.assess(parameters) if self.clears(iterate) else iterate

    def _rows(self, iterate: Iterate) -> Rows:
        """Linearise the worst vertices, aiming a little further the more remains to be done."""
        count, gradients, excesses = len(iterate.parameters), [], []
        aim = self.margin + np.clip(0.1 * (self.rate - iterate.rate), 0.0, 3 * self.margin)
        for index, peaks in enumerate(iterate.peaks):
            vertices = peaks.vertices[:_ROWS_PER_RATIO]
            weight, level = (1.0, self.rate) if index else (self._exchange, 1.01 * self._floor)
            gradients.append(weight * parameter_gradients(peaks.graph, vertices, count))
            excesses.append(weight * (vertices.value + level) + aim)
        projected = self._design.project(np.vstack(gradients), iterate.parameters)
        return Rows(projected, np.concatenate(excesses))


def _typical_rate(design: Design, x: Floats, floor: float) -> float:
    """Return the median of |dV / V| over the states `x`."""
    problem = design.problem
    ratios = [
        decay_ratio(design.lyapunov, flow, problem.discrete, problem.equilibrium, floor)(x)
        for flow in design.flows
    ]
    return float(np.median([np.abs(ratio[:, 0]) / ratio[:, 1] for ratio in ratios])) or 1.0
