"""The loss of eq. 21 of Dai et al.: violations on pools of states, plus the worst violations."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lyapcert.analyses.descent.pools import Pools
from lyapcert.analyses.descent.worst import Seeker, Worst
from lyapcert.analyses.verification.obligations import Condition
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget

CONDITIONS: tuple[Condition, Condition] = ("positivity", "decrease")


class Weights(NamedTuple):
    """w1 to w4: on the two pools' sums of violations, and on the two worst violations."""

    positivity_pool: float
    decrease_pool: float
    worst_positivity: float
    worst_decrease: float


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The loss, its gradient, and the worst violation of each condition that has one."""

    value: float
    gradient: Floats
    worst: dict[Condition, Worst]

    def teach(self, pools: Pools) -> None:
        """Add the counterexamples to their pools."""
        for worst in self.worst.values():
            pools.add(worst.index, worst.x[None])


def evaluate(
    pools: Pools, weights: Weights, parameters: Floats, seeker: Seeker | None, budget: Budget
) -> Evaluation:
    """Return the loss at `parameters`. Without a `seeker` it is eq. 22, the pools' terms alone.

    The paper's box holds x*, where the violation is zero. So its optimum is the larger of zero and
    the optimum on the box's boundary, which is far cheaper to find.
    """
    value, gradient, found = 0.0, np.zeros(len(parameters)), {}
    for position, condition in enumerate(CONDITIONS):
        on_pool, on_worst = weights[position::2]
        if on_pool:
            total, slope = pools.violation(condition, parameters)
            value, gradient = value + on_pool * total, gradient + on_pool * slope
        if seeker and (worst := seeker.find(pools.conditions, condition, parameters, budget, 0.0)):
            found[condition] = worst
            value, gradient = value + on_worst * worst.value, gradient + on_worst * worst.gradient
    return Evaluation(value, gradient, found)
