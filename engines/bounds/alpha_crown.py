"""Alpha- and beta-CROWN (Xu et al., Wang et al., 2021): gradient descent on CROWN's multipliers.

Three things are free: the slope of the line on each unit's open side, the multiplier of each sign
that branching has fixed, and the weights with which several objectives are averaged. The gradient
in all three is read off the point at which the relaxed network attains the bound.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from lyapcert.core.arrays import Floats, Matrix, dense
from lyapcert.core.budget import Budget
from lyapcert.encoders.relaxation import Layers, hidden_spans, hidden_vector
from lyapcert.engines.bounds.crown import dual_bound

_ALPHA_RATE, _BETA_RATE, _WEIGHT_RATE = 0.4, 0.25, 0.7
"""The first step of Adam in each kind of variable."""
_DECAY = 0.93
"""Each step is this share of the one before."""


@dataclass(frozen=True, eq=False)
class Choice:
    """Free multipliers, one row for each bound.

    Attributes:
        mix: (rows, hidden units), from 0 for a unit's left slope to 1 for its right one.
        push: (rows, hidden units), added to each unit's multiplier.
        logits: (rows, objectives), the logarithms of the weights.
    """

    mix: Floats
    push: Floats
    logits: Floats

    def __iter__(self) -> Iterator[Floats]:
        return iter((self.mix, self.push, self.logits))


@dataclass(frozen=True, eq=False)
class Estimate:
    """Proved bounds, with the point of the relaxed network that attains each.

    Attributes:
        x: (rows, inputs).
        coefficients, z: (rows, hidden units).
        gaps: (rows, hidden units), the share of the bound that each unit's chord accounts for.
        objectives: (rows, objectives), their values at that point.
    """

    upper: Floats
    x: Floats
    coefficients: Floats
    z: Floats
    gaps: Floats
    objectives: Floats


def crown_choice(layers: Layers, rows: int, objectives: int = 1) -> Choice:
    """Return CROWN's slopes, and equal weights."""
    arms = hidden_vector(layers, lambda layer: layer.leans_right)
    mix = np.tile(arms, (rows, 1))
    return Choice(mix, np.zeros_like(mix), np.zeros((rows, objectives)))


def optimised(layers: Layers, objective: Matrix, budget: Budget, steps: int = 20) -> Floats:
    """Bound each row of `objective` with its own slopes. It is never looser than CROWN."""
    start = crown_choice(layers, objective.shape[0])
    return descend(layers, dense(objective)[:, None], start, steps, budget)[0]


@np.errstate(over="ignore", invalid="ignore")
def estimate(layers: Layers, objectives: Floats, choice: Choice) -> Estimate:
    """Bound the weighted mean of `objectives`, (rows or 1, objectives, size of the last layer)."""
    spans = hidden_spans(layers)
    slopes, intercepts, coefficients, z = np.zeros((4, *choice.mix.shape))

    def rule(index: int, a: Matrix) -> Floats:
        layer, span = layers[index], spans[index]
        chordal = (a * layer.bend > 0) | ~layer.unstable
        slope = np.where(chordal, layer.chord, layer.left + choice.mix[:, span] * layer.bend)
        slopes[:, span], intercepts[:, span] = slope, chordal * layer.intercept
        coefficients[:, span] = a
        return a * slope + choice.push[:, span]

    mean = (softmax(choice.logits, axis=1)[:, None] @ objectives)[:, 0]
    dual = dual_bound(layers, mean, rule)
    values = [np.where(dense(dual.coefficients[0]) > 0, layers[0].z.upper, layers[0].z.lower)]
    for index, span in spans.items():
        z[:, span] = layers[index].inputs(values)
        values.append(z[:, span] * slopes[:, span] + intercepts[:, span])
    reached = (objectives @ layers[-1].inputs(values)[:, :, None])[:, :, 0]
    return Estimate(dual.upper, values[0], coefficients, z, coefficients * intercepts, reached)


@np.errstate(over="ignore", invalid="ignore")
def descend(
    layers: Layers,
    objectives: Floats,
    start: Choice,
    steps: int,
    budget: Budget,
    sides: Floats | None = None,
) -> tuple[Floats, Choice]:
    """Return each row's least bound in `steps` of Adam, and the choice that proves it.

    Args:
        sides: (rows, hidden units), the sign that branching has fixed, or 0. With it, the descent
            ends once every bound is negative.
    """
    choice, best = start, Choice(*(array.copy() for array in start))
    upper = np.full(len(start.mix), np.inf)
    bends = hidden_vector(layers, lambda layer: layer.bend)
    alphas, betas, weights = _Adam(_ALPHA_RATE), _Adam(_BETA_RATE), _Adam(_WEIGHT_RATE)
    for step in range(steps + 1):
        at = estimate(layers, objectives, choice)
        better = at.upper < upper
        upper[better] = at.upper[better]
        for kept, array in zip(best, choice, strict=True):
            kept[better] = array[better]
        if step == steps or budget.expired or (sides is not None and (upper < 0).all()):
            break
        tilt = np.minimum(at.coefficients * bends, 0.0) * at.z
        choice = replace(choice, mix=(choice.mix - alphas.step(tilt)).clip(0, 1))
        if sides is not None:
            push = choice.push - _push_scale(layers, at) * betas.step(at.z * np.abs(sides))
            choice = replace(choice, push=np.where(push * sides > 0, push, 0.0))
        if choice.logits.shape[1] > 1:
            shares = softmax(choice.logits, axis=1)
            excess = at.objectives - (shares * at.objectives).sum(1, keepdims=True)
            choice = replace(choice, logits=choice.logits - weights.step(excess))
    return upper, best


def _push_scale(layers: Layers, at: Estimate) -> Floats:
    """Return the size that each push is likely to need: that of the coefficients around it."""
    scale = np.abs(at.coefficients)
    for span in hidden_spans(layers).values():
        scale[:, span] += scale[:, span].mean(1, keepdims=True)
    return scale


class _Adam:
    """Steps that do not depend on the scale of the gradient, and that shrink."""

    def __init__(self, rate: float) -> None:
        self._rate, self._count = rate, 0
        self._mean: Floats | float = 0.0
        self._square: Floats | float = 0.0

    def step(self, gradient: Floats) -> Floats:
        self._count += 1
        self._mean = 0.6 * self._mean + 0.4 * gradient
        self._square = 0.95 * self._square + 0.05 * gradient**2
        rate = self._rate * _DECAY**self._count
        rate *= np.sqrt(1 - 0.95**self._count) / (1 - 0.6**self._count)
        return rate * self._mean / (np.sqrt(self._square) + 1e-300)
