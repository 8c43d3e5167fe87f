"""How far tuning moved a network."""

from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.repair.attack import sample
from lyapcert.core.arrays import Floats
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem

_SAMPLES = 4096


@dataclass(frozen=True)
class Movement:
    """The difference between a network and its tuned form.

    Attributes:
        weights: The 2-norm of the change of the trainable numbers, over that of the numbers.
        largest_weight: The largest change of any one of them.
        outputs: The 2-norm of the change of the outputs at sampled states, over that of the
            outputs' distance from their value at x*.
        largest_output: The largest change of an output at those states.
    """

    weights: float
    largest_weight: float
    outputs: float
    largest_output: float

    def describe(self, subject: str) -> str:
        """Return a sentence about `subject`."""
        if not self.largest_weight:
            return f"{subject} is unchanged."
        return (
            f"{subject} moved by {100 * self.weights:.3g}% in its weights (at most "
            f"{self.largest_weight:.2g} each) and by {100 * self.outputs:.3g}% in its outputs (at "
            f"most {self.largest_output:.2g} at sampled states)."
        )


def movement(problem: Problem, before: Network, after: Network) -> Movement:
    """Compare two forms of one network, with outputs taken in the region or on the unit box."""
    x = sample(problem, np.random.default_rng(0), _SAMPLES)
    weights = before.parameters.copy()
    for tensor in before.tensors:
        weights[tensor.span] *= tensor.trainable
    outputs = before.graph(x)
    return Movement(
        *_sizes(after.parameters - before.parameters, weights),
        *_sizes(after.graph(x) - outputs, outputs - before.graph(problem.equilibrium)),
    )


def _sizes(change: Floats, reference: Floats) -> tuple[float, float]:
    if not change.any():
        return 0.0, 0.0
    size = float(np.linalg.norm(reference))
    relative = float(np.linalg.norm(change)) / size if size else np.inf
    return relative, float(np.abs(change).max())
